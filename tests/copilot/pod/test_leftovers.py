"""What a task leaves running may still be writing its result."""

import gzip
import os
import time
from pathlib import Path

import pytest

from copilot.formats.records import Commit
from copilot.pod import launch

pytestmark = pytest.mark.cluster

CUT = ("user", "it left a process that was still writing")
BUSY = "while :; do :; done"


@pytest.fixture
def impatient(monkeypatch):
    """The wrapper's minute of patience lasts a second."""
    script = launch.script
    monkeypatch.setattr(launch, "script", lambda name: script(name).replace("6000", "100"))


def has_ended(rig, name="pid"):
    try:
        return ") Z" in Path(f"/proc/{rig.text(name).strip()}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_compressor_that_outlives_the_task_finishes_its_output(rig):
    script = "exec 3> {{outputs.gz}}; seq 1000 > >({ sleep 1; gzip; } >&3)"
    assert rig.run(["bash", "-c", script], outputs={"gz": "file"}) == (0, 0)
    stored = Path(rig.prefix, "0/0", rig.record().outputs["gz"])
    assert len(gzip.decompress(stored.read_bytes()).split()) == 1000


@pytest.mark.parametrize("start", ["", "setsid"])
def test_a_writer_is_waited_for_past_all_patience_while_it_writes(rig, impatient, start):
    script = f"{start} sh -c 'for n in 1 2 3 4; do sleep 1; printf $n; done' > {{{{outputs.n}}}} & sleep 0.2"
    assert rig.run(script, outputs={"n": "int"}) == (0, 0)
    assert rig.record() == Commit({"n": 1234})


def test_a_process_that_computes_before_it_opens_the_output_is_waited_for(rig):
    script = f"{{ timeout 4 sh -c '{BUSY}'; echo 7 > {{{{outputs.n}}}}; }} &"
    assert rig.run(script, outputs={"n": "int"}) == (0, 0)
    assert rig.record() == Commit({"n": 7})


@pytest.mark.parametrize("start", ["", "setsid"])
def test_a_filter_of_stdout_is_waited_for_while_it_prints(rig, start):
    assert rig.run(f"{start} sh -c 'for n in 1 2 3 4; do sleep 1; printf $n; done' &") == (0, 0)
    assert (rig.record(), rig.stored_log("stdout")) == (Commit({}), "1234")


def test_a_filter_that_waits_for_the_containers_log_to_be_taken_is_not_idle(rig):
    os.mkfifo(rig.folder / "task.log")
    with open(os.open(rig.folder / "task.log", os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
        rig.set_up("seq 100000 & touch exited")
        processes = [rig.wrapper(), rig.copilot()]
        rig.wait_for("exited")
        time.sleep(4)
        os.set_blocking(log.fileno(), True)
        log.read()
    assert [process.wait() for process in processes] == [0, 0]
    assert len(rig.stored_log("stdout").split()) == 100000


@pytest.mark.parametrize("start", ["", "setsid"])
def test_an_idle_process_with_an_output_open_is_killed_and_fails_only_its_item(rig, start):
    script = (
        f"exec > {{{{outputs.n}}}}; echo 1; test {{{{item}}}} = b || {{ {start} sleep 60 & echo $! > pid; }}"
    )
    assert rig.run(script, "ab", outputs={"n": "int"}) == (0, 0)
    assert (rig.record().verdict, rig.record().cause) == CUT
    assert "End the script with `wait`" in rig.record().message
    assert (rig.record(1), has_ended(rig)) == (Commit({"n": 1}), True)


@pytest.mark.parametrize("outputs", [{}, {"n": "int"}])
def test_an_idle_server_costs_three_seconds_and_no_failure_even_near_the_timeout(rig, outputs):
    script = "echo 1 > {{outputs.n}}; exec 3< {{outputs.n}}; " if outputs else ""
    assert rig.run(script + "sleep 60 & echo $! > pid", outputs=outputs, timeout_seconds=2) == (0, 0)
    assert (type(rig.record()), has_ended(rig)) == (Commit, True)
    assert 3 <= rig.record().span.seconds < 6


def test_a_task_that_leaves_nothing_is_not_waited_for(rig):
    assert rig.run("true", "abcde") == (0, 0)
    assert min(rig.record(index).span.seconds for index in range(5)) < 0.2


def test_a_busy_process_that_cannot_write_the_result_is_killed_when_patience_ends(rig, impatient):
    assert rig.run(f"{BUSY} > /dev/null & echo $! > pid") == (0, 0)
    assert (rig.record(), has_ended(rig)) == (Commit({}), True)


def test_a_process_that_still_prints_the_result_when_patience_ends_fails_the_item(rig, impatient):
    assert rig.run("while sleep 0.1; do echo more; done &") == (0, 0)
    assert (rig.record().verdict, rig.record().cause) == CUT


def test_a_failure_is_not_waited_for_and_its_whole_session_is_killed(rig):
    assert rig.run(["bash", "-c", "set -m; sleep 60 & echo $! > pid; exit 3"]) == (3, 0)
    assert (rig.record().cause, rig.record().span.seconds < 2, has_ended(rig)) == ("exit code 3", True, True)


@pytest.mark.parametrize("end", ["stop", "timeout"])
def test_a_stop_or_a_timeout_ends_the_wait(rig, end):
    writer = "trap '' TERM; while sleep 0.1; do echo 1; done > {{outputs.f}} & echo $! > pid"
    rig.set_up(writer, outputs={"f": "file"}, timeout_seconds=8 if end == "timeout" else None)
    wrapper, copilot = rig.wrapper(), rig.copilot()
    rig.wait_for("pid")
    if end == "stop":
        time.sleep(1)
        copilot.terminate()
    assert (wrapper.wait(15), copilot.wait(5)) == (143, 143 if end == "stop" else 4)
    assert (rig.record(), has_ended(rig)) == (None, True)


def test_a_daemon_of_one_item_cannot_write_the_output_of_the_next(rig):
    late = "until test -e second; do sleep 0.1; done; echo 0 > $0; touch over"
    script = (
        "echo {{index}} > {{outputs.n}}; if test {{index}} = 0; then"
        f" setsid timeout 30 sh -c '{late}' {{{{outputs.n}}}} > /dev/null 2>&1 & sleep 0.2;"
        " else touch second; until test -e over; do sleep 0.1; done; fi"
    )
    assert rig.run(script, "ab", outputs={"n": "int"}) == (0, 0)
    assert [rig.record(index) for index in range(2)] == [Commit({"n": 0}), Commit({"n": 1})]
