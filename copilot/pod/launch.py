"""The command of each container in a pod that has a copilot."""

import functools
from importlib import resources

from copilot.pod.channel import pipe_names
from copilot.pod.plan import PodPlan

BUSYBOX = "/bin/busybox"
"""The path of busybox in the copilot's image."""

_SETUP = """\
set -e
busybox=$1 script=$2 pipes=$3
cd "$4"
shift 4
umask 022
"$busybox" touch -d "@$("$busybox" stat -c %Y .)" born
"$busybox" cp "$busybox" busybox
printf %s "$script" >wrapper.sh
for name; do
    "$busybox" mkdir -p -m 777 "wrappers/$name"
    (cd "wrappers/$name" && "$busybox" mkfifo -m 666 $pipes)
done
"""


def setup_command(plan: PodPlan, busybox: str = BUSYBOX) -> list[str]:
    """Puts the shell, the wrapper and each wrapper's pipes in the shared folder.

    The kubelet made that folder as it took on the pod, and the file `born` keeps that time.
    """
    arguments = [busybox, wrapper_script(), " ".join(pipe_names(plan.slots)), plan.folder, *plan.containers]
    return [busybox, "sh", "-c", _SETUP, "setup", *arguments]


def wrapper_script() -> str:
    return "".join(map(script, ("program.sh", "leftovers.sh", "meter.sh", "slot.sh", "wrapper.sh")))


def wrapper_command(plan: PodPlan, container: str, cgroups: str = "/sys/fs/cgroup") -> list[str]:
    """Return a wrapper's command. A container other than the task's appends its own command."""
    settings = [plan.folder, container, str(plan.start_seconds), str(plan.grace_seconds), cgroups]
    return [f"{plan.folder}/busybox", "sh", f"{plan.folder}/wrapper.sh", *settings]


def copilot_command(plan: PodPlan) -> list[str]:
    return ["arraynode-copilot", "pod", plan.encode(), "--message-file", "/dev/termination-log"]


@functools.cache
def script(name: str, package: str = "copilot.pod") -> str:
    """Return a shell script without its comments, since every pod carries the text."""
    lines = resources.files(package).joinpath(name).read_text().splitlines()
    return "".join(f"{code}\n" for line in lines if (code := line.strip()) and not code.startswith("#"))
