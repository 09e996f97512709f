"""How many processes of this job the kernel has killed for memory."""

import re
from contextlib import suppress
from pathlib import Path


def count_memory_kills(own_cgroup: str | None, root: Path = Path("/")) -> int:
    """0 unless this process is in a cgroup of that name, or below one: any other may hold other jobs too."""
    if not own_cgroup:
        return 0
    with suppress(FileNotFoundError, PermissionError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if (name := {"memory": "memory.oom_control", "": "memory.events"}.get(controllers)) is None:
                continue
            # Under cgroup v2, the innermost cgroups may leave their memory to one further up.
            folder = root / "sys/fs/cgroup" / controllers / path.lstrip("/")
            for file in (each / name for each in (folder, *folder.parents) if own_cgroup in each.parts):
                # Before Linux 4.13 the file has no such line.
                if file.exists() and (found := re.search(r"^oom_kill (.*)", file.read_text(), re.MULTILINE)):
                    return int(found[1])
    return 0
