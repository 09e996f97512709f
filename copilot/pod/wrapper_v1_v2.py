"""Takes over the wrappers of a plan of version 1 or 2. An earlier release's pod may pull this image.

Such a wrapper has other pipes, and runs each order as a script. Its one order is to become today's wrapper.
"""

import os
from pathlib import Path

from copilot.pod.channel import pipe_names
from copilot.pod.launch import wrapper_script
from copilot.pod.plan import PodPlan

_HAND_OVER = """\
kill -KILL "$_an_watch"
trap - EXIT
exec 3<&- 4>&- 6<&-
set -- "${_an_box%/*}" "$_an_name" "$_an_start" "$_an_grace" "$_an_cgroups" "$@"
"""


def replace_wrappers(plan: PodPlan) -> None:
    for container in plan.containers:
        old, new = Path(plan.folder, "containers", container), Path(plan.folder, "wrappers", container)
        new.mkdir(parents=True)
        for name in pipe_names(plan.slots):
            os.mkfifo(new / name)
        (new / f"{container}.sh").write_text(_HAND_OVER + wrapper_script())
        # Both pipes stay open, as the old wrapper takes the end of either for the copilot's death.
        os.open(old / "lifeline", os.O_RDWR)
        os.write(os.open(old / "orders", os.O_RDWR), os.fsencode(f"hello\nrun {new}\n"))
        (old / "copilot-came").touch()
