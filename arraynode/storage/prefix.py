"""An output prefix belongs to one run.

Records are found by index and attempt alone, so those of another run would pass for ours. A run
takes only a prefix that is empty, and writes its uid there before anything else.
"""

import json
import os
import re

from copilot import remote, storage

FORMAT_VERSION = 1
OWNER = "owner.json"
STAGED = "staged"
"""The folder that `arraynode stage` fills before any run takes the prefix."""
_DRAFT = re.compile(r"\.partial-[0-9a-f]{16}")  # as `storage.writing` names them


class OtherRun(ValueError):
    """A folder or a prefix is taken by a different map."""


def claim(prefix: str, uid: str) -> None:
    """Take the prefix. As the first use of storage, this also finds a missing bucket or permission."""
    try:
        _claim(prefix, uid)
    except (FileNotFoundError, PermissionError) as error:
        raise ValueError(f"the output prefix {prefix} cannot be used: {error.strerror}") from error


def _claim(prefix: str, uid: str) -> None:
    owner = _owner(prefix)
    if owner == uid:
        return
    if owner is not None:
        raise OtherRun(f"the output prefix {prefix} holds another run's results: choose a new one")
    if not is_vacant(prefix):
        raise OtherRun(f"the output prefix {prefix} is not empty: choose a new one, or a folder inside it")
    document = {"version": FORMAT_VERSION, "uid": uid}
    storage.write_bytes(storage.join(prefix, OWNER), json.dumps(document).encode())


def check_owner(prefix: str, uid: str) -> None:
    owner = _owner(prefix)
    if owner is None:
        raise _damaged(prefix, f"it has no {OWNER}")
    if owner != uid:
        raise OtherRun(f"the output prefix {prefix} now holds another run's results, and not this one's")


def is_vacant(place: str) -> bool:
    """Whether it holds nothing but what a kill can leave of a first write, or staged inputs."""
    if not storage.is_local(place):
        if storage.exists(storage.join(place, STAGED)):
            return not _unstaged(place)
        return not storage.exists(place)
    return all(_DRAFT.fullmatch(name) for name in os.listdir(place))


def give_up(prefix: str) -> None:
    """Remove all that a run wrote under a remote prefix."""
    for name in sorted(_unstaged(prefix), key=lambda name: name == OWNER):
        with remote.file_system(storage.join(prefix, name)) as (fs, target):
            fs.rm_file(target)


def _unstaged(prefix: str) -> list[str]:
    return [name for name in remote.names_below(prefix) if not name.startswith(f"{STAGED}/")]


def _owner(prefix: str) -> str | None:
    url = storage.join(prefix, OWNER)
    try:
        document = json.loads(storage.read_bytes(url, 0, 4096))
        version, uid = int(document["version"]), str(document["uid"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(url, "it names no run") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{url} has format version {version}, which is too new: upgrade arraynode")
    return uid


def _damaged(place: str, detail: str) -> ValueError:
    return ValueError(f"{place} is damaged ({detail}): restore it, or start again in a new place")
