import os

import pytest

from copilot.pod.channel import Channel, WrapperLost, pipe_names
from copilot.pod.plan import PodPlan


@pytest.mark.parametrize("line", [b"exited", b"exited x", b"finished 0", b"\xff 0", b""])
def test_a_report_that_cannot_be_read_ends_the_channel(tmp_path, line):
    (pipes := tmp_path / "wrappers/task").mkdir(parents=True)
    for name in pipe_names(1):
        os.mkfifo(pipes / name)
    settings = {"start_seconds": 60, "grace_seconds": 1, "folder": str(tmp_path)}
    plan = PodPlan(
        prefix="p", command=["true"], outputs={}, attempts=[(0, 0)], containers=["task"], **settings
    )
    with open(pipes / "0.reports", "r+b", buffering=0) as wrapper:
        channel = Channel(plan, "task")
        wrapper.write(b"lingers 0\nexited 3\n")
        assert channel.receive(0) == ("exited", 3)
        wrapper.write(line + b"\n")
        with pytest.raises(WrapperLost, match="the container 'task' sent a report that cannot be read"):
            channel.receive(0)
