"""What a task leaves running when it exits."""

import gzip
import sys

import pytest

from arraynode.core.jobs import COMMITTED, Outcome, Verdict
from tests.executors.local.driving import job, log, make_spec, process_in, reach, record, run
from tests.waiting import is_gone

CUT = Outcome(Verdict.USER, "it left a process that was still writing")
FILE = {"out": "file"}
QUIET = "> /dev/null 2>&1"
BUSY = f"'{sys.executable}' -c 'import time\nwhile time.process_time() < 1.5: pass'"


@pytest.fixture
def short_idle(in_workers):
    in_workers("from copilot.job import leftovers; leftovers.IDLE_SECONDS = 1")


def bash(prefix, script, **options):
    return make_spec(prefix, ["bash", "-c", script], **options)


def stored(prefix, index=0):
    return (prefix / f"{index}/0/outputs/out").read_bytes()


@pytest.mark.parametrize(
    "script",
    [
        "seq 1000 > >({ sleep 0.5; gzip; } > $ARRAYNODE_OUTPUTS/out)",
        f"timeout 60 sh -c 'sleep 0.5; seq 1000 | gzip > $ARRAYNODE_OUTPUTS/out' {QUIET} & sleep 0.1",
        f"exec 3> $ARRAYNODE_OUTPUTS/out; setsid sh -c 'sleep 0.5; seq 1000 | gzip >&3' {QUIET} & sleep 0.1",
    ],
    ids=["in its group", "in its session", "a daemon"],
)
def test_an_output_that_is_still_being_written_is_committed_whole(executor, prefix, script):
    assert run(executor, bash(prefix, script, outputs=FILE)) == COMMITTED
    assert len(gzip.decompress(stored(prefix)).split()) == 1000


@pytest.mark.parametrize(
    "work", ["for n in $(seq 12); do sleep 0.2; printf x; done", f"{BUSY}; printf %012d 0"]
)
@pytest.mark.parametrize("outputs", [FILE, {}], ids=["output", "stdout"])
def test_a_leftover_is_waited_for_as_long_as_it_works(executor, prefix, short_idle, work, outputs):
    spec = bash(prefix, f"{{ {work}; }} {'> $ARRAYNODE_OUTPUTS/out' * bool(outputs)} &", outputs=outputs)
    assert run(executor, spec) == COMMITTED
    assert len(stored(prefix) if outputs else log(spec)) == 12


@pytest.mark.parametrize("child", ["sleep 600", f"sleep 600 {QUIET}", "timeout 600 sleep 600"])
@pytest.mark.parametrize("timeout_seconds", [None, 0.9])
def test_an_idle_server_is_ended_and_fails_nothing(executor, prefix, short_idle, child, timeout_seconds):
    spec = make_spec(prefix, f"{child} & echo $!; sleep 0.1", timeout_seconds=timeout_seconds)
    assert run(executor, spec) == COMMITTED
    assert is_gone(int(log(spec)))


def test_an_idle_writer_fails_its_item(executor, prefix, short_idle):
    spec = bash(prefix, "{ echo half; sleep 600; } > $ARRAYNODE_OUTPUTS/out & sleep 0.1", outputs=FILE)
    assert run(executor, spec) == CUT
    assert "`wait`" in record(spec).message


@pytest.mark.parametrize(("outputs", "outcome"), [(FILE, COMMITTED), ({}, CUT)])
def test_a_monitor_that_never_ends_is_not_waited_for_for_ever(executor, prefix, in_workers, outputs, outcome):
    in_workers("from copilot.job import leftovers; leftovers.PATIENCE_SECONDS = 1")
    script = "touch $ARRAYNODE_OUTPUTS/out; while :; do echo tick; sleep 0.05; done &"
    assert run(executor, bash(prefix, script, outputs=outputs)) == outcome


def test_a_stop_does_not_wait_for_a_leftover(executor, prefix, tmp_path):
    script = "while :; do echo; sleep 0.05; done > $ARRAYNODE_OUTPUTS/out & echo $! > pid"
    executor.launch(spec := bash(prefix, script, outputs=FILE), job(0), inherited=False)
    writer = process_in(tmp_path / "pid")
    executor.stop(spec, job(0))
    assert reach(executor, spec, job(0)).outcomes[0].verdict is Verdict.STOPPED
    assert is_gone(writer)


@pytest.mark.parametrize("target", ["$ARRAYNODE_OUTPUTS/out", "out"], ids=["by its path", "from inside"])
def test_a_daemon_of_one_item_cannot_write_the_output_of_the_next(executor, prefix, tmp_path, target):
    late = f"until [ -e {tmp_path}/second ]; do sleep 0.02; done; echo 0 > {target}; touch {tmp_path}/tried"
    first = f"cd $ARRAYNODE_OUTPUTS; setsid sh -c '{late}' {QUIET} & sleep 0.1"
    second = "touch second; until [ -e tried ]; do sleep 0.02; done"
    then = f"if [ $ARRAYNODE_INDEX = 0 ]; then {first}; else {second}; fi"
    spec = bash(prefix, f"echo $ARRAYNODE_INDEX > $ARRAYNODE_OUTPUTS/out; {then}", outputs=FILE)
    assert [run(executor, spec, index) for index in (0, 1)] == [COMMITTED] * 2
    assert stored(prefix, 1) == b"1\n"
