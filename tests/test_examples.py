"""The programs in docs/examples."""

import glob
import random
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

from arraynode import Host, LocalExecutor
from arraynode.executors import BackendExecutor
from tests.executors.on_this_machine import JobsOnThisMachine, TasksOnThisMachine
from tests.waiting import until

EXAMPLES = Path(__file__).parents[1] / "docs/examples"
Detached = runpy.run_path(EXAMPLES / "detached.py")["Detached"]


class WithDetached:
    def open_executor(self):
        return BackendExecutor(Detached(self.folder / "jobs"))


class TestDetachedJobs(WithDetached, JobsOnThisMachine):
    pass


class TestDetachedTasks(WithDetached, TasksOnThisMachine):
    pass


def test_the_example_backend_is_under_80_lines():
    assert len((EXAMPLES / "detached.py").read_text().splitlines()) < 80


@pytest.mark.parametrize("name", ["airflow_operator.py", "temporal_activity.py"])
def test_an_orchestrators_example_is_under_50_lines(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 50


def test_the_workflow_is_right_after_kills_at_random_moments(tmp_path):
    moments, command = random.Random(7), [sys.executable, EXAMPLES / "workflow.py"]

    def records():
        # Unlike Path.glob, this passes over a folder that is removed meanwhile.
        return len(glob.glob("data/*/*/*/outputs.json", root_dir=tmp_path))

    for committed in sorted(moments.sample(range(200), 8)):
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as host:
            until(lambda count=committed, host=host: records() > count or host.poll() is not None)
            time.sleep(moments.uniform(0, 0.02))
            host.kill()
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    groups = [[x * x + 1 for x in range(n * 10, n * 10 + 10)] for n in range(12)]
    assert printed.splitlines() == [" ".join(map(str, [f"group-{n}", *groups[n]])) for n in range(12)]
    with LocalExecutor() as executor, Host(executor, tmp_path / "maps.db") as host:
        attempts = [subtask.attempts for run in host.runs() for subtask in run.status.subtasks()]
    assert attempts == [1] * 240
