"""Where a job can count the processes that the kernel has killed for memory."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

_V1_FILE, _V2_FILE = "memory.oom_control", "memory.events"
_KILLS = re.compile(r"^oom_kill (.*)", re.MULTILINE)


class KillCounter(NamedTuple):
    read: Callable[[], int]
    """Returns a number that rises whenever a process of this job is killed for memory."""
    is_shared: bool
    """Whether the number may also rise for the processes of other jobs."""


NO_COUNTER = KillCounter(lambda: 0, is_shared=False)


def open_kill_counter(own_cgroup: str | None, stack: ExitStack, root: Path = Path("/")) -> KillCounter:
    """Return the counter of this process's memory cgroup, or else the machine's. It lasts as long as `stack`.

    The counter is shared unless its cgroup is named `own_cgroup`, or lies below the cgroup of that name.
    """
    if not own_cgroup:
        return NO_COUNTER
    with suppress(FileNotFoundError, PermissionError):
        for file in _cgroup_files(own_cgroup, root):
            if count := _counter_in(file) or _counter_of_notices(file, stack):
                return KillCounter(count, is_shared=own_cgroup not in file.parts)
    count = _counter_in(root / "proc/vmstat")
    return KillCounter(count, is_shared=True) if count else NO_COUNTER


def _cgroup_files(own_cgroup: str, root: Path) -> Iterator[Path]:
    """Yield the files that may count the kills in this process's cgroups, from the innermost outwards."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if (name := {"memory": _V1_FILE, "": _V2_FILE}.get(controllers)) is None:
            continue
        # In a container the path may lead to another cgroup than ours, whose count would miss our kills.
        is_inside, cgroup = False, Path(path.lstrip("/"))
        # Under cgroup v2, the innermost cgroups may leave their memory to one further up.
        for each in (cgroup, *cgroup.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            is_inside = is_inside or own_cgroup in each.parts or _holds_this_process(folder)
            if is_inside:
                yield folder / name


def _holds_this_process(cgroup: Path) -> bool:
    with suppress(OSError):
        return str(os.getpid()) in (cgroup / "cgroup.procs").read_text().split()
    return False


def _counter_in(file: Path) -> Callable[[], int] | None:
    """Return a reader of the file's count of kills, or None if it has none, as before Linux 4.13."""
    with suppress(FileNotFoundError, PermissionError):
        if _KILLS.search(file.read_text()):
            return partial(_read_count, file)
    return None


def _read_count(file: Path) -> int:
    return int(_KILLS.findall(file.read_text())[0])


def _counter_of_notices(file: Path, stack: ExitStack) -> Callable[[], int] | None:
    """Have cgroup v1 say each time that it runs out of memory, as Slurm does where Linux keeps no count."""
    # Python has no eventfd if it was built against an old C library.
    if file.name != _V1_FILE or not hasattr(os, "eventfd"):
        return None
    try:
        with file.open() as watched, file.with_name("cgroup.event_control").open("w") as control:
            notices = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            stack.callback(os.close, notices)
            control.write(f"{notices} {watched.fileno()}")
            control.flush()
    except OSError:
        return None
    total = 0

    def count() -> int:
        nonlocal total
        with suppress(BlockingIOError):
            total += os.eventfd_read(notices)
        return total

    return count
