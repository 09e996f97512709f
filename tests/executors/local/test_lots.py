"""Maps that come as ranges, whose attempts a slot gets several at a time."""

import enum
import uuid
from fractions import Fraction

import psutil
import pytest
from attrs import evolve

from arraynode import Host
from arraynode.core.assignment import Assignment
from arraynode.core.jobs import Outcome, Verdict
from arraynode.executors.local import LocalExecutor, lines
from copilot import storage
from copilot.formats.attempts import Attempts
from tests.executors.local.driving import drive, log, make_spec, process_in, record
from tests.waiting import is_gone, until

SIZE = 60
ALL = Assignment(attempts=Attempts.of_runs([(0, SIZE, 0)]))
HANG = "echo $$ > pid; until [ -e open ]; do sleep 0.01; done"


@pytest.fixture(autouse=True)
def long_lots(monkeypatch):
    """However slow the machine is, the second lot takes all that it may."""
    monkeypatch.setattr(lines, "_LOT_SECONDS", 1000)
    monkeypatch.setattr(lines, "_LOT_GROWTH", 1000)


@pytest.fixture
def patient_slots(in_workers):
    in_workers("from copilot.job import lot_slot; lot_slot.LONG_LOT_SECONDS = 1000")


def spec_where(prefix, index, then, **policy):
    script = f"echo {{{{index}}}} | tee -a runs; if [ {{{{index}}}} = {index} ]; then {then}; fi"
    return make_spec(prefix, script, items=range(SIZE), **policy)


def runs(folder):
    return list(map(int, (folder / "runs").read_text().split()))


def progress_when(executor, spec, condition, assignment=ALL):
    until(lambda: condition(executor.assign(spec, assignment).progress))
    return executor.assign(spec, assignment).progress


def test_a_slow_item_holds_up_nothing_else_of_its_lot(prefix, tmp_path):
    spec = spec_where(prefix, 5, HANG, parallelism=2)
    with LocalExecutor(processes=2, cwd=tmp_path) as executor:
        seen = progress_when(executor, spec, lambda seen: len(seen.committed) == SIZE - 1 and seen.running)
    assert list(seen.running) == [(5, 0)]
    assert sorted(runs(tmp_path)) == list(range(SIZE))


def test_nothing_starts_after_the_failure_that_ends_a_map(executor, prefix, tmp_path, patient_slots):
    assert drive(executor, spec_where(prefix, 5, "exit 3", keep_going=False)).phase.name == "FAILED"
    assert runs(tmp_path) == list(range(6))


def test_the_rest_of_a_lot_waits_for_the_node_to_hear_of_a_failure(executor, prefix, tmp_path, patient_slots):
    spec = spec_where(prefix, 5, "exit 3", keep_going=False)
    assert progress_when(executor, spec, lambda seen: seen.failed).failed == {
        (5, 0): Outcome(Verdict.USER, "exit code 3")
    }
    over = evolve(ALL, may_start=False, is_over=True)
    assert executor.assign(spec, over).progress.unstarted == Attempts.of_runs([(6, SIZE, 0)])
    assert runs(tmp_path) == list(range(6))


def test_a_suspended_lot_starts_no_more_and_goes_on_later(executor, prefix, tmp_path, patient_slots):
    spec, suspended = spec_where(prefix, 5, HANG), evolve(ALL, may_start=False)
    executor.assign(spec, ALL)
    worker = process_in(tmp_path / "pid").parent()
    woken = worker.io_counters().write_count
    executor.assign(spec, suspended)
    # A worker that hears of new rules wakes its slots, by a write.
    until(lambda: worker.io_counters().write_count > woken)
    (tmp_path / "open").touch()
    assert len(progress_when(executor, spec, lambda seen: (5, 0) in seen.committed, suspended).committed) == 6
    progress_when(executor, spec, lambda seen: seen.committed == ALL.attempts)
    assert runs(tmp_path) == list(range(SIZE))


@pytest.mark.parametrize("in_bucket", [False, True])
def test_only_the_item_that_ran_pays_for_a_killed_worker(
    executor, prefix, tmp_path, patient_slots, in_bucket
):
    spec = spec_where(f"memory://{uuid.uuid4().hex}" if in_bucket else prefix, 5, HANG)
    executor.assign(spec, ALL)
    (task := process_in(tmp_path / "pid")).parent().kill()
    seen = progress_when(executor, spec, lambda seen: len(seen.committed) == SIZE - 1)
    assert seen.failed == {(5, 0): Outcome(Verdict.SYSTEM, "killed by SIGKILL")}
    assert is_gone(task)
    assert runs(tmp_path) == list(range(SIZE))
    assert (log(spec, index=4), record(spec, 5).cause) == (b"4\n", "killed by SIGKILL")


def test_the_end_of_a_map_stops_what_runs_and_leaves_the_rest_unstarted(
    executor, prefix, tmp_path, patient_slots
):
    spec, over = spec_where(prefix, 5, HANG), evolve(ALL, may_start=False, is_over=True)
    executor.assign(spec, ALL)
    task = process_in(tmp_path / "pid")
    seen = progress_when(executor, spec, lambda seen: seen.failed, over)
    assert (len(seen.committed), seen.failed[5, 0].verdict, len(seen.unstarted)) == (
        5,
        Verdict.STOPPED,
        SIZE - 6,
    )
    assert is_gone(task)


def test_a_worker_reads_inputs_from_its_hosts_memory(executor, prefix):
    storage.write_bytes(f"{(url := f'memory://{uuid.uuid4().hex}')}/a/b", b"text")
    spec = make_spec(prefix, "cat {{item}}/a/b", items=[url], kind="dir")
    assert (drive(executor, spec).phase.name, log(spec)) == ("SUCCEEDED", b"text")


def test_a_worker_collects_the_orphans_that_it_adopts(executor, prefix, tmp_path):
    executor.assign(spec_where(prefix, 0, f"(sleep 0.1 & echo $! > orphan); {HANG}"), ALL)
    process_in(tmp_path / "pid")
    until(lambda: not psutil.pid_exists(int((tmp_path / "orphan").read_text())))


def test_tasks_run_on_a_python_that_was_built_for_an_old_system(prefix, in_workers):
    in_workers("""import os
def refuse(*given, **named):
    raise NotImplementedError("setsid is unavailable")
os.posix_spawn = refuse
vars(os).pop("pidfd_open", None)""")
    spec = make_spec(prefix, "[ $(cut -d' ' -f6 /proc/$$/stat) = $$ ] && cat && echo {{item}}")
    with LocalExecutor() as executor, Host(executor) as host:
        assert host.submit(spec).wait(60).phase.name == "SUCCEEDED"
    assert log(spec, index=3) == b"3\n"


def test_a_spec_may_hold_any_kind_of_text_and_number(executor, prefix):
    word = enum.Enum("Word", {"ECHO": "echo"}, type=str).ECHO
    spec = make_spec(prefix, [word, "caf\udce9"], items=[0], timeout_seconds=Fraction(121, 2))
    assert drive(executor, spec).phase.label == "succeeded"
    assert log(spec) == b"caf\xe9\n"
