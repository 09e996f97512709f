"""How many processes are worth running at once."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
"""The files that hold a quota and its period, in microseconds, by the type of the mount."""
_NO_QUOTA = ("max", "-1")


def cpu_count(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, or fewer if the quota of its cgroup or of a parent is lower.

    A quota is rounded up. Raises ValueError for one that makes no sense.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *filter(None, map(_quota, _quota_files(root)))])


def _quota_files(root: Path) -> Iterator[list[Path]]:
    """The files of this process's cgroup and its parents. A container's mount may show only a subtree."""
    own = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePath(path)
    for line in _lines(root / "proc/self/mountinfo"):
        fields = line.split(" ")
        top, mount_point, kind = fields[3], fields[4], fields[fields.index("-") + 1]
        if kind in own and own[kind].is_relative_to(top):
            below = own[kind].relative_to(top)
            for folder in (below, *below.parents):
                yield [root / mount_point.lstrip("/") / folder / name for name in _QUOTA_FILES[kind]]


def _quota(files: list[Path]) -> int | None:
    """Return the quota in CPUs, or None if there is none, as when the cgroup's CPU controller is off."""
    match [word for file in files for line in _lines(file) for word in line.split()]:
        case []:
            return None
        case [quota, _] if quota in _NO_QUOTA:
            return None
        case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
            return math.ceil(int(quota) / int(period))
    raise ValueError(f"{files[0]} holds no CPU quota that can be read")


def _lines(path: Path) -> list[str]:
    """Return a file's lines, or none. Only Linux has these files, and a sandbox may hide them."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return list(filter(None, os.fsdecode(path.read_bytes()).split("\n")))
    return []
