import random

import pytest
from attrs import evolve

from arraynode import ArraySpec, Status
from arraynode.core.events import Delivery, pending_event
from arraynode.core.jobs import (
    COMMITTED,
    OUT_OF_MEMORY,
    STOPPED,
    VANISHED,
    Attempt,
    Job,
    JobReport,
    Observation,
    Outcome,
    Outcomes,
    Stage,
    Verdict,
)
from arraynode.core.plan import plan
from arraynode.core.pod import PodOptions
from arraynode.core.step import Facts, Transfer, step

FAILURE = Outcome(Verdict.USER, "exit code 1")
FAILURES = [FAILURE, STOPPED, VANISHED, OUT_OF_MEMORY, Outcome(Verdict.PERMANENT, "bad")]


def advance(spec, status, reports, now=0, delivery=None):
    facts = Facts(
        now=now, seen=Observation(reports), delivery=delivery or Delivery(), transfer=Transfer(finished=True)
    )
    return step(spec, status, facts).status


def launched(spec, status):
    return plan(spec, status, Observation()).launch


def random_outcomes(rng, indexes):
    """The same outcomes as a dict and as runs, which overlap, come in any order, and hide failures."""
    failed = {
        index: rng.choice(FAILURES) for index in rng.sample(indexes, min(len(indexes), rng.randrange(3)))
    }
    cuts = [sorted(rng.choices(range(len(indexes) + 1), k=2)) for _ in range(rng.randrange(3))]
    parts = [indexes[start:stop] for start, stop in cuts] if rng.random() < 0.7 else [indexes]
    runs = [part for part in parts if isinstance(part, range)]
    runs += [range(i, i + 1) for part in parts if not isinstance(part, range) for i in part]
    return {index: COMMITTED for part in parts for index in part} | failed, Outcomes(runs, failed)


def history(seed, *, as_runs):
    rng = random.Random(seed)
    size, batch = (33_000, 20_000) if seed == 0 else (rng.randrange(1, 60), rng.choice([1, 3, 16]))
    spec = ArraySpec(
        name="m",
        size=size,
        batch=batch,
        parallelism=rng.randrange(2, 5),
        retries=rng.randrange(3),
        keep_going=rng.random() < 0.7,
        timeout_seconds=rng.choice([None, 5]),
        interruptible=rng.random() < 0.5,
        pod=PodOptions(resources={"memory": "1Mi"}, max_memory="4Mi"),
    )
    status = Status.initial(spec)
    for now in range(0, 800 if seed else 60, 20):
        reports = {}
        for job in launched(evolve(spec, parallelism=100), status) + plan(spec, status, Observation()).stop:
            outcomes = random_outcomes(rng, job.indexes)[as_runs]
            stage = rng.choice([*Stage, Stage.RUNNING, Stage.ENDED, Stage.ENDED])
            reports[job.key] = JobReport(stage, rng.choice([now, -1000]), rng.choice(job.indexes), outcomes)
        taken = pending_event(status) if rng.random() < 0.5 else None
        status = advance(spec, status, reports, now, Delivery(taken=taken))
        yield status


def test_runs_and_dicts_give_equal_statuses():
    for seed in range(25):
        assert list(history(seed, as_runs=True)) == list(history(seed, as_runs=False)), seed


def test_outcomes_behave_as_the_dicts_that_they_stand_for():
    rng = random.Random(0)
    for _ in range(300):
        (older, older_runs), (newer, newer_runs) = (random_outcomes(rng, range(12)) for _ in range(2))
        assert (list(older_runs), len(older_runs), bool(older_runs)) == (
            sorted(older),
            len(older),
            bool(older),
        )
        assert [older_runs.get(index) for index in range(-1, 13)] == list(map(older.get, range(-1, 13)))
        assert older_runs == older == Outcomes.of(older) == older_runs
        assert older_runs | newer_runs == older | newer == older_runs | newer
        assert (older_runs == newer_runs) == (older == newer)
    with pytest.raises(ValueError, match="step of 1"):
        Outcomes([range(0, 9, 2)])


def test_the_engines_job_equals_one_made_of_a_tuple():
    spec = ArraySpec(name="m", size=5, batch=8, retries=1)
    status = advance(spec, Status.initial(spec), {})
    (job,), attempts = launched(spec, status), tuple(Attempt(index, 0) for index in range(5))
    for each in (job, Job(attempts), Job(attempts=attempts)):
        assert (each, hash(each), each.attempts, each.key) == (job, hash(job), attempts, (0, 0))
        assert each.indexes == range(5)

    ended = JobReport(Stage.ENDED, outcomes=Outcomes([range(3)], {1: STOPPED}))
    (job,) = launched(spec, advance(spec, status, {job.key: ended}))
    for each in (job, Job((Attempt(1, 1), Attempt(3, 0), Attempt(4, 0)))):
        assert (each, each.indexes) == (job, [1, 3, 4])


def test_a_report_changes_nothing_outside_its_job():
    spec = ArraySpec(name="m", size=6, batch=2)
    status = advance(spec, Status.initial(spec), {})
    report = JobReport(Stage.RUNNING, current=4, outcomes=Outcomes([range(-5, 50)], {0: FAILURE}))
    status = advance(spec, status, {Attempt(2, 0): report})
    assert [each.phase.label[0] for each in status.subtasks()] == list("qqssqq")
