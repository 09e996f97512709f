import asyncio
import os

import pytest

from copilot.pod.channel import Channel, Report
from copilot.pod.plan import PodPlan


@pytest.mark.parametrize("line", [b"exited", b"exited x", b"finished 0", b"\xff 0", b""])
def test_a_report_that_cannot_be_read_ends_the_channel(tmp_path, line):
    (pipes := tmp_path / "containers/task").mkdir(parents=True)
    for name in ("orders", "reports", "lifeline"):
        os.mkfifo(pipes / name)
    settings = {"start_seconds": 60, "grace_seconds": 1, "folder": str(tmp_path)}
    plan = PodPlan(
        prefix="p", command=["true"], outputs={}, attempts=[(0, 0)], containers=["task"], **settings
    )
    reports = []

    async def listen():
        with open(pipes / "reports", "r+b", buffering=0) as wrapper:
            channel = Channel(plan, "task", reports.append)
            wrapper.write(b"hello\nexited 3\n" + line + b"\nexited 0\n")
            return await asyncio.wait_for(channel.gone, 60)

    assert asyncio.run(listen()) == "the container 'task' sent a report that cannot be read"
    assert reports == [Report("task", "exited", 3)]
