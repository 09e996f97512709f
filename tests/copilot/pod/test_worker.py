"""A pod that takes its attempts from orders. The test stands in for the host."""

import os
import time
from pathlib import Path

import pytest

from copilot import storage
from copilot.formats import layout
from copilot.formats.attempts import Attempt, Attempts
from copilot.formats.orders import SHARED_A_KILL, Orders, listed_reports, read_report

pytestmark = pytest.mark.cluster

AWAIT = "await() { until test -e $1; do sleep 0.05; done; }; "


def start(rig, script, size, *, timeout_seconds=None, **settings):
    command = AWAIT + script if isinstance(script, str) else script
    rig.set_up(command, "x" * size, attempts=[], worker=0, uid="map", **settings)
    attempts = Attempts.of(Attempt(index, 0) for index in range(size))
    terms = {"uid": "map", "interval_seconds": 0.05, "timeout_seconds": timeout_seconds}
    url = layout.orders_url(rig.prefix, 0)
    storage.write_bytes(url, Orders(**terms).encode())
    processes = rig.wrapper(**rig.plan.slot_variables), rig.copilot()
    rig.wait_for(layout.report_url(rig.prefix, 0, 0))
    storage.write_bytes(url, Orders(number=1, add=attempts, is_last=True, **terms).encode())
    return processes


def entries(rig):
    reports = (read_report(rig.prefix, *name) for name in sorted(listed_reports(rig.prefix)))
    return sorted((entry for report in reports for entry in report.entries), key=lambda entry: entry.index)


def endings(rig):
    return [(entry.verdict, entry.cause) for entry in entries(rig)]


def test_slots_run_at_once_and_each_task_has_its_own_slot_and_log(rig):
    script = "touch {{index}}; await 0; await 1; await 2; echo {{index}} {{slot}} $GPU"
    processes = start(rig, script, 3, slots=3, slot_variables={"GPU": "it's {{slot}}"})
    assert [process.wait() for process in processes] == [0, 0]
    printed = [entry.stdout.decode().split() for entry in entries(rig)]
    assert [words[0] for words in printed] == ["0", "1", "2"]
    assert sorted(words[1:] for words in printed) == [[slot, "it's", slot] for slot in "012"]
    assert sorted(line.split() for line in rig.text("task.log").splitlines()) == printed


def test_a_variable_whose_name_no_shell_takes_may_hold_the_slot(rig):
    _, copilot = start(rig, ["printenv", "gpu.id"], 2, slot_variables={"gpu.id": "is {{slot}}"})
    assert (copilot.wait(), [entry.stdout for entry in entries(rig)]) == (0, [b"is 0\n"] * 2)


def test_a_timeout_ends_only_its_own_task_and_the_slot_goes_on(rig):
    script = (
        "echo {{index}} >> ran; case {{index}} in 0) trap 'touch told' TERM; while :; do sleep 0.05; done;;"
        " 1) sleep 2;; 2) await told;; esac"
    )
    # The first task outlasts its SIGTERM, and the third is its neighbour then.
    _, copilot = start(rig, script, 4, slots=2, timeout_seconds=4, grace_seconds=1)
    assert copilot.wait() == 0
    assert endings(rig) == [("user", "timed out"), *[("committed", "")] * 3]
    # The other slot is idle when the first task is killed, and must not take that for an order.
    assert sorted(rig.text("ran").split()) == ["0", "1", "2", "3"]


def test_the_end_of_a_task_neither_waits_for_nor_kills_what_its_neighbour_left(rig):
    script = (
        "exec > {{outputs.n}}; case {{index}} in"
        " 0) { touch left; until test -e data/1/0/outputs.json; do echo; sleep 0.1; done; echo 7; } & ;;"
        " 1) await left; echo 8;; esac"
    )
    _, copilot = start(rig, script, 2, slots=2, outputs={"n": "int"})
    assert (copilot.wait(), rig.record(0).outputs, rig.record(1).outputs) == (0, {"n": 7}, {"n": 8})


@pytest.mark.parametrize(
    ("slots", "expected"), [(1, [("user", "out of memory")]), (2, [("stopped", SHARED_A_KILL)] * 2)]
)
def test_a_kill_for_memory_is_charged_only_to_a_task_that_had_the_pod_to_itself(rig, slots, expected):
    (rig.folder / "cgroup/memory.events").write_text("oom_kill 4\n")
    script = (
        f"touch {{{{index}}}}; await 0; await {slots - 1};"
        " test {{index}} = 1 || { echo oom_kill 5 > cgroup/memory.events; touch killed; }; await killed"
    )
    _, copilot = start(rig, script, 3, slots=slots)
    assert (copilot.wait(), endings(rig)) == (0, expected)


def test_a_worker_that_is_told_to_stop_saves_each_checkpoint_and_log(rig):
    script = (
        "trap 'echo bye; touch $ARRAYNODE_CHECKPOINT/n; exit 0' TERM; touch {{index}};"
        " while :; do sleep 0.05; done 2>/dev/null"
    )
    processes = start(rig, script, 3, slots=2)
    for name in "01":
        rig.wait_for(name)
    for process in processes:
        process.terminate()
    assert [process.wait() for process in processes] == [143, 143]
    assert [(entry.verdict, entry.stdout) for entry in entries(rig)] == [("", b"bye\n")] * 2
    assert all(Path(layout.checkpoint_url(rig.prefix, index)).exists() for index in range(2))


def test_the_time_limit_counts_from_when_the_pod_got_its_volume(rig, monkeypatch):
    start_wrapper = rig.wrapper

    def after_a_slow_pull():
        os.utime(rig.folder / "shared/born", (time.time() - 3594,) * 2)
        return start_wrapper()

    monkeypatch.setattr(rig, "wrapper", after_a_slow_pull)
    _, copilot = start(rig, "sleep 600", 1, life_seconds=3600)
    assert (copilot.wait(), endings(rig)) == (0, [("permanent", "it is too long for a job's time limit")])
