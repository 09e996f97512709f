"""Either side may start first, be told to stop, or die."""

import os
import signal
import time

import pytest

from copilot.formats.records import Commit
from tests.waiting import until

pytestmark = pytest.mark.cluster

POLITE = (
    "test {{index}} = 0 && exit; trap 'echo bye; touch told; exit 0' TERM; echo $$ > pid; touch running;"
    "while :; do sleep 0.05; done 2>/dev/null"
)


def start_polite(rig):
    rig.set_up(POLITE, "abc")
    processes = {"task": rig.wrapper(), "copilot": rig.copilot()}
    rig.wait_for("running")
    return processes


@pytest.mark.parametrize("told", [["task"], ["copilot"], ["task", "copilot"]])
def test_a_task_that_was_told_to_stop_never_commits_though_it_exits_0(rig, told):
    processes = start_polite(rig)
    for name in told:
        processes[name].terminate()
    assert [process.wait() for process in processes.values()] == [143, 143 if "copilot" in told else 1]
    assert [rig.record(index) for index in range(3)] == [Commit({}), None, None]
    assert rig.stored_log("stdout", 1).startswith("bye\n")


def test_the_task_is_stopped_when_the_copilot_dies(rig):
    processes = start_polite(rig)
    processes["copilot"].kill()
    assert processes["task"].wait() == 143
    assert (rig.folder / "told").exists()


def test_a_task_that_will_not_stop_is_killed_after_the_grace_period(rig):
    rig.set_up("trap '' TERM; touch running; sleep 600", grace_seconds=1)
    wrapper, copilot = rig.wrapper(), rig.copilot()
    rig.wait_for("running")
    copilot.kill()
    assert wrapper.wait() == 137


def test_the_copilot_keeps_what_had_finished_when_the_tasks_container_dies(rig):
    processes = start_polite(rig)
    for group in (processes["task"].pid, int(rig.text("pid"))):
        os.killpg(group, signal.SIGKILL)
    assert processes["copilot"].wait() == 1
    assert [rig.record(index) for index in range(3)] == [Commit({}), None, None]


def test_the_copilot_may_come_first(rig):
    rig.set_up("true")
    copilot = rig.copilot()
    rig.wait_for("shared/0/task.stderr")
    assert (rig.wrapper().wait(), copilot.wait(), rig.record()) == (0, 0, Commit({}))


def test_a_wrapper_that_came_and_went_is_not_waited_for(rig):
    rig.set_up("true", start_seconds=6000)
    wrapper = rig.wrapper()
    rig.wait_for("shared/wrappers/task/wrapper-came")
    wrapper.kill()
    wrapper.wait()
    assert (rig.copilot().wait(), rig.text("message")) == (1, "the container 'task' ended early")


def test_a_copilot_that_came_and_went_is_not_waited_for(rig):
    rig.set_up("touch ran", start_seconds=6000)
    copilot = rig.copilot()
    rig.wait_for("shared/0/task.stderr")
    copilot.kill()
    copilot.wait()
    rig.wrapper().wait()
    assert not (rig.folder / "ran").exists()


def test_the_copilot_gives_up_on_a_wrapper_that_never_comes(rig):
    rig.set_up("true", start_seconds=1)
    assert (rig.copilot().wait(), rig.text("message")) == (1, "the container 'task' did not start")


def test_the_wrapper_gives_up_on_a_copilot_that_never_comes(rig):
    rig.set_up("true", start_seconds=1)
    assert (rig.wrapper().wait(), rig.text("task.log")) == (143, "the copilot did not start\n")


def test_storage_out_of_reach_is_waited_for_until_the_limit(rig):
    # The tests' default endpoint is a closed port on loopback.
    assert rig.run("true", prefix="s3://bucket/run", storage_seconds=0.1) == (0, 3)
    assert rig.text("message").splitlines()[0] == "storage is out of reach"
    assert rig.text("copilot.log").startswith("waiting for storage")


def test_a_stop_ends_the_wait_for_storage(rig):
    rig.set_up("true", prefix="s3://bucket/run")
    wrapper, copilot = rig.wrapper(), rig.copilot()
    until(lambda: "waiting for storage" in rig.text("copilot.log"))
    copilot.terminate()
    assert (wrapper.wait(), copilot.wait()) == (0, 143)


def test_a_command_that_runs_past_the_timeout_is_stopped_and_the_rest_do_not_start(rig):
    assert rig.run(POLITE, "abc", timeout_seconds=3) == (143, 4)
    assert rig.text("message") == "timed out\nIt was stopped after 3 s."
    assert [rig.record(index) for index in range(3)] == [Commit({}), None, None]
    assert (rig.stored_log("stdout", 1), rig.stored_log("stdout", 2)) == ("bye\n", None)


def test_the_wait_for_a_late_container_is_not_timed(rig):
    rig.set_up("true", timeout_seconds=2)
    copilot = rig.copilot()
    rig.wait_for("shared/0/task.stderr")
    time.sleep(2.1)
    assert (rig.wrapper().wait(), copilot.wait(), rig.record()) == (0, 0, Commit({}))
