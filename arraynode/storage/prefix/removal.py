"""Removes what a map wrote under its prefix, by name. Whatever else is there stays."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from arraynode.background import overlapped
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.prefix.owner import OWNER
from arraynode.storage.prefix.statuses import FINAL_STATUS, latest_status
from arraynode.storage.records import pieces
from arraynode.storage.sources.shelf import Shelf
from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Commit, read_record
from copilot.storage import DRAFT, remote, remove_if_empty

SQLITE_SUFFIX = "(-journal|-wal|-shm)?"

_TABLE = rf"items\.(json|rows|index)|{DRAFT}|items/([0-9a-f]{{16}}\.rows|\d+\.index|{DRAFT})?"
_OF_THE_MAP = (
    rf"(inputs/(mended/)?)?({_TABLE})|inputs/([0-9a-f]{{32}}/.*)?|task\.json|task-digest\.v\d+|results\.jsonl"
    rf"|outputs\.pb|journal\.sqlite{SQLITE_SUFFIX}|cache-used|(items/\d+\.\d+\.)?cache-keys\.v\d+"
    r"|\.(checkpoints(-[0-9a-f]{16})?|function|host|scratch|sources|workers)/.*"
    rf"|journal/{pieces.PATH}"
)
_NUMBER = "(?:0|[1-9][0-9]*)"

IsOwn = Callable[[str], object]
"""A test of whether a relative path is the map's. A folder's path ends in "/", and passes if it may hold the
map's files.
"""


def remove_data(spec: ArraySpec, status: Status) -> None:
    """Remove the map's files from a prefix that it owns. The owner goes last, so this can be repeated."""
    task, prefix = task_and_prefix(spec)
    # An earlier table may have been longer.
    size = max(status.size, len(Shelf.read(prefix, status).first_attempts))
    outputs = "|".join(map(re.escape, task.outputs))
    of_attempt = rf"(outputs|error)\.json|std(out|err)\.log|{DRAFT}|outputs/({DRAFT}|{outputs})?"
    of_attempt += rf"|(?P<output>outputs/({outputs})[./].*)"
    # An agent is given the attempt's folder, and names its files itself.
    of_item = rf"checkpoint\.tar|(?P<attempt>{_NUMBER})/({'.*' if spec.agent else of_attempt})?"
    names = re.compile(rf"(?P<index>{_NUMBER})/({of_item})?|{_OF_THE_MAP}", re.DOTALL)

    @lru_cache(maxsize=1)
    def committed(index: int, attempt: int) -> Collection[str]:
        with suppress(ValueError):
            if isinstance(record := read_record(prefix, index, attempt), Commit):
                return record.files
        return ()

    def is_own(name: str) -> bool:
        if not (found := names.fullmatch(name)) or (found["index"] and int(found["index"]) >= size):
            return False
        if (output := found.groupdict().get("output")) and not name.endswith("/"):
            # If no record lists the attempt's files, a file is judged by its name alone.
            return not (files := committed(int(found["index"]), int(found["attempt"]))) or output in files
        return True

    if storage.is_local(prefix):
        remove_own(Path(storage.local_path(prefix)), is_own)
    else:
        _remove_keys(prefix, is_own)
    for name in (FINAL_STATUS, OWNER):
        storage.remove_file(storage.join(prefix, name))


def remove_unclaimed(prefix: str, status: Status) -> bool:
    """If the map ended before it took its prefix, remove its lease and status, and return True."""
    if status.has_begun or storage.exists(storage.join(prefix, OWNER)):
        return False
    if not ((found := latest_status(prefix)) and found.status.uid == status.uid and found.status.done):
        return False
    storage.remove(layout.host_folder(prefix))
    if storage.is_local(prefix):
        remove_if_empty(storage.local_path(prefix))
    return True


def remove_own(folder: Path, is_own: IsOwn, above: str = "") -> None:
    """Remove our files, and our folders once empty. Links and other maps' prefixes are not entered."""
    for name in sorted(os.listdir(folder)):  # Outputs go before their record, `outputs.json`.
        path = folder / name
        if path.is_symlink() or not path.is_dir():
            if is_own(above + name):
                path.unlink()
        elif is_own(below := f"{above}{name}/") and not os.path.lexists(path / OWNER):
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):  # A task may leave read-only folders.
                path.chmod(0o700)
            remove_own(path, is_own, below)
            remove_if_empty(path)


def _remove_keys(prefix: str, is_own: IsOwn) -> None:
    names = remote.names_below(prefix)
    nested = tuple(name.removesuffix(OWNER) for name in names if name.endswith(f"/{OWNER}"))
    own = [name for name in names if is_own(name) and not name.startswith(nested)]
    for _ in overlapped(partial(storage.remove_file, storage.join(prefix, name)) for name in own):
        pass
