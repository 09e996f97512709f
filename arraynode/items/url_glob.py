"""A glob over object storage that matches as the local one does."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from copilot import storage
from copilot.storage import remote

_WILDCARD = re.compile(r"[*?[]")


def root_of(pattern: str) -> str:
    """Return the folder that must be listed to find the matches."""
    root = _WILDCARD.split(pattern.rstrip("/"), maxsplit=1)[0].rpartition("/")[0]
    if "://" not in root:
        raise ValueError(f"the glob {pattern!r} must name its bucket in full, and something inside it")
    return root


def matches(pattern: str, *, folders: bool) -> list[str]:
    root = root_of(pattern)
    parts = pattern[len(root) + 1 :].rstrip("/").split("/")
    paths = {tuple(name.split("/")) for name in remote.names_below(root)}
    if folders:
        paths = {path[:depth] for path in paths for depth in range(1, len(path))}
    return [storage.join(root, *path) for path in paths if path[-1] and _fits(path, parts)]


def _fits(path: Sequence[str], parts: Sequence[str]) -> bool:
    # `reached` holds how many names the parts so far can match. Backtracking over ** would be exponential.
    reached = {0}
    for part in parts:
        if part == "**":
            for at in range(len(path)):
                if at in reached and not path[at].startswith("."):
                    reached.add(at + 1)
        else:
            reached = {at + 1 for at in reached if at < len(path) and _name_fits(path[at], part)}
    return len(path) in reached


def _name_fits(name: str, part: str) -> bool:
    return fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))
