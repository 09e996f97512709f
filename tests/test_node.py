"""The round: saves, stale reads, restarts and abort."""

import copy
import json
import random

import pytest
from attrs import evolve

from arraynode import ArrayNode, ArraySpec, MapPhase, Status, SubtaskPhase
from arraynode.core.columns import Columns
from arraynode.core.packed import PAGE_LENGTH, PackedArray
from arraynode.core.plan import plan
from arraynode.testing import MemorySink, SimulatedPods
from tests.host import Host, fates


def one_percent(size):
    return set(random.Random(1).sample(range(size), size // 100))


def columns_after_success(size, retried):
    blank = PackedArray.flags(size)
    phase = blank.put(dict.fromkeys(range(size), SubtaskPhase.SUCCEEDED.value))
    return evolve(Columns.initial(size), phase=phase, attempt=blank.put(dict.fromkeys(retried, 1)), due=blank)


def test_a_million_subtasks_with_one_percent_retried_fit_in_64_kb():
    """The next test shows that a map ends with these columns."""
    spec = ArraySpec(name="demo", size=1_000_000)
    status = evolve(Status.initial(spec), columns=columns_after_success(spec.size, one_percent(spec.size)))
    assert len(json.dumps(status.to_dict())) <= 64_000


def test_a_map_ends_with_only_phases_and_attempts_in_its_status():
    size = PAGE_LENGTH + 1000
    retried = one_percent(size)
    spec = ArraySpec(name="demo", size=size, parallelism=10_000, retries=1)
    pods = SimulatedPods(lambda index, attempt: "fail" if index in retried and not attempt else "succeed")
    sink = MemorySink()
    node = ArrayNode(spec, executor=pods, sink=sink, clock=pods.clock)

    saved = Status.initial(spec).to_dict()
    while not (status := Status.from_dict(saved)).done:
        saved = node.reconcile(status).status.to_dict()
        pods.tick()

    assert status.columns == columns_after_success(size, retried)
    assert len(json.dumps(saved)) <= 0.064 * size + 500
    assert (status.phase, status.counts()[SubtaskPhase.SUCCEEDED]) == (MapPhase.SUCCEEDED, size)
    assert {subtask.index for subtask in status.subtasks() if subtask.attempt} == retried
    assert all(sink.subtask(subtask.index) == subtask for subtask in status.subtasks())


def test_nothing_is_launched_until_its_admission_is_saved():
    host = Host(size=2)
    for _ in range(3):
        assert host.node.reconcile(host.status).requeue_after == 0
    assert host.pods.launched == []


def test_a_job_knows_whether_an_item_of_its_map_has_succeeded():
    spec, pods = ArraySpec(name="demo", size=3, parallelism=1), SimulatedPods(fates())
    node, status, follows = ArrayNode(spec, executor=pods, clock=pods.clock), Status.initial(spec), {}
    while not status.done:
        follows |= {
            job.key.index: job.follows_success for job in plan(spec, status, pods.observe(spec)).launch
        }
        status = node.reconcile(status).status
        pods.tick()
    assert follows == {0: False, 1: True, 2: True}


def test_a_round_leaves_its_status_alone():
    host = Host(fates(fail=[(0, 0)]), size=3, retries=1)
    while not host.status.done:
        given, before = host.status, copy.deepcopy(host.status)
        host.round()
        host.pods.tick()
        assert given == before


def test_an_idle_round_returns_an_equal_status():
    host = Host(fates(hang=[0]), size=1)
    before = host.run(5).status
    assert host.run(5).status == before


def test_a_done_map_needs_no_more_rounds():
    host = Host(size=1)
    host.finish()
    assert host.round().requeue_after is None


def test_a_stale_read_launches_nothing_again():
    host = Host(fates(evict=[(0, 0)]), size=2)
    stale = host.round().status
    newest = host.finish()
    assert host.node.reconcile(stale).status == newest
    assert host.pods.launched == [(0, 0), (1, 0), (0, 1)]


def test_a_new_node_adopts_what_runs_and_judges_what_vanished():
    host = Host(size=2)
    host.run()
    host.pods.delete(1)
    host.restart()
    assert (host.finish().phase, host.attempts()) == (MapPhase.SUCCEEDED, [0, 1])
    assert host.pods.launched == [(0, 0), (1, 0), (1, 1)]


def test_an_attempt_that_committed_and_vanished_is_not_run_again():
    host = Host(size=1)
    host.settle()
    host.pods.tick(3)
    host.pods.delete(0)
    host.restart()
    assert (host.finish().phase, host.pods.launched) == (MapPhase.SUCCEEDED, [(0, 0)])


def test_abort_launches_nothing_and_reconcile_finishes_it():
    host = Host(fates(hang=[1], fail=[2]), size=6, parallelism=3, retries=5)
    host.run(1)
    host.pods.tick()
    host.round()
    host.save(host.node.abort(host.status, "no longer needed"))
    assert (host.finish().phase, host.status.reason) == (MapPhase.ABORTED, "no longer needed")
    assert host.phases() == "succeeded aborted aborted pending pending pending"
    assert host.pods.launched == [(0, 0), (1, 0), (2, 0)]
    assert host.sink_agrees()


def test_the_first_final_phase_to_be_saved_wins():
    host = Host(size=1)
    while not host.round().status.phase.final:
        host.pods.tick()
    while not host.save(host.node.abort(host.status, "too late")).status.done:
        host.pods.tick()
    assert (host.status.phase, host.sink.phase) == (MapPhase.SUCCEEDED, MapPhase.SUCCEEDED)


def test_one_failed_launch_does_not_discard_the_round(monkeypatch):
    host = Host(size=3)
    launch = host.pods.launch

    def refuse_one(spec, job, inherited):
        if job.key.index == 1:
            raise ConnectionError
        launch(spec, job, inherited=inherited)

    monkeypatch.setattr(host.pods, "launch", refuse_one)
    host.run(3)
    assert host.phases() == "succeeded queued succeeded"
    monkeypatch.undo()
    assert (host.finish().phase, host.attempts()) == (MapPhase.SUCCEEDED, [0, 0, 0])


def test_a_status_of_another_map_is_refused():
    with pytest.raises(ValueError, match="another map"):
        Host(size=2).node.reconcile(Host(size=3).status)


def test_results_keep_a_failed_items_place():
    host = Host(fates(fail=[1]), size=3, min_successes=2)
    results = [(result.index, result.phase.label) for result in host.node.results(host.finish())]
    assert results == [(0, "succeeded"), (1, "failed"), (2, "succeeded")]


@pytest.mark.parametrize(("reason", "stored"), [("bad \udcff", "bad \\udcff"), (KeyError(3), "3")])
def test_any_reason_to_abort_can_be_stored(reason, stored):
    host = Host(size=1)
    host.save(host.node.abort(host.status, reason))
    assert host.finish().reason == stored


@pytest.mark.parametrize("slots", [-1, 1.5, "2", float("nan")])
def test_bad_slots_are_refused(slots):
    with pytest.raises(ValueError, match="slots must be"):
        Host(size=1).round(slots=slots)
