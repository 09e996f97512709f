import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraynode import ArraySpec, MapPhase, Status, Task
from arraynode.core.events import Delivery
from arraynode.core.intake import Intake
from arraynode.core.jobs import COMMITTED, JobReport, Observation, Outcome, Stage, Verdict
from arraynode.core.packed import PAGE_LENGTH, PackedArray
from arraynode.core.step import Facts, Transfer, step
from arraynode.core.upstream import Outputs

TASK = Task(command=["true"], inputs={"x": "int"})
FAILURE = Outcome(Verdict.USER, "exit code 1")


class Map:
    """Each round, the jobs that were admitted before it have ended."""

    def __init__(self, items, failing=(), **policy):
        self.spec = ArraySpec(name="m", task=TASK, items=items, output_prefix="m", **policy)
        self.status, self.failing = Status.initial(self.spec), failing

    def rounds(self, count=3, **intake):
        for _ in range(count):
            seen = Observation({key: self.report(key) for key in self.status.job_keys})
            facts = Facts(
                now=0,
                seen=seen,
                delivery=Delivery(),
                transfer=Transfer(finished=True),
                intake=Intake(**intake),
            )
            self.status = Status.from_dict(step(self.spec, self.status, facts).status.to_dict())
        return self.status.phase

    def report(self, key):
        members = self.status.columns.members_of(key, self.spec.batch)
        return JobReport(
            Stage.ENDED, outcomes={i: FAILURE if i in self.failing else COMMITTED for i in members}
        )

    def phases(self):
        return " ".join(subtask.phase.label for subtask in self.status.subtasks())


def upstream(size):
    return {"x": Outputs(uid="up", name="y", type="int", size=size)}


def test_an_open_map_grows_and_succeeds_only_once_it_is_sealed():
    stream = Map(iter(()), batch=3)
    assert (stream.rounds(size=2), stream.phases()) == (MapPhase.RUNNING, "succeeded succeeded")
    assert (stream.rounds(size=1), stream.status.size) == (MapPhase.RUNNING, 2)
    assert stream.rounds(size=4, ended=True) is MapPhase.SUCCEEDED
    assert (stream.status.open, [each.attempts for each in stream.status.subtasks()]) == (False, [1] * 4)


def test_a_commit_is_reported_though_the_map_grows_in_the_same_round():
    stream = Map(iter(()), parallelism=1)
    for size in (1, 3, 5, PAGE_LENGTH + 2):
        stream.rounds(1, size=size)
    assert list(stream.status.columns.unreported.nonzero()) == [0, 1, 2, 3]


def test_a_broken_source_fails_the_map_once_its_rows_have_finished():
    stream = Map(iter(()), parallelism=1)
    assert stream.rounds(2, size=2, error="line 3 is wrong") is MapPhase.RUNNING
    assert stream.rounds(size=2, error="line 3 is wrong") is MapPhase.FAILED
    assert (stream.phases(), stream.status.reason) == ("succeeded succeeded", "line 3 is wrong")
    assert stream.status.open


def test_with_no_threshold_the_first_failure_ends_an_open_map():
    assert Map(iter(()), failing=[0]).rounds(size=1) is MapPhase.FAILED


@pytest.mark.parametrize(
    ("policy", "phase"),
    [
        ({"min_success_ratio": 0.75}, MapPhase.SUCCEEDED),
        ({"min_successes": 9}, MapPhase.FAILED),
        ({"keep_going": True}, MapPhase.FAILED),
    ],
)
def test_a_threshold_is_judged_when_the_map_is_sealed(policy, phase):
    stream = Map(iter(()), failing=[0], **policy)
    assert stream.rounds(size=1) is MapPhase.RUNNING
    assert stream.rounds(size=4, ended=True) is phase


def test_a_chained_item_waits_for_its_upstream_and_fails_with_it_without_a_job():
    chained = Map(upstream(3), min_successes=2)
    assert (chained.rounds(ready=0), chained.phases()) == (MapPhase.RUNNING, "pending pending pending")
    chained.rounds(1, ready=2, failed=[(0, "upstream failed")])
    assert (chained.phases(), [key.index for key in chained.status.job_keys]) == (
        "failed queued pending",
        [1],
    )
    assert chained.rounds(ready=3, failed=[(0, "upstream failed")]) is MapPhase.SUCCEEDED
    assert chained.status.subtask(0).cause == "upstream failed"


def test_a_reference_survives_the_specs_json():
    total = Task(
        command=["true"], inputs={"x": "int", "all": "list[int]"}, constants={"all": upstream(3)["x"]}
    )
    spec = ArraySpec(name="m", task=total, items=upstream(None), output_prefix="m")
    assert (spec.open, ArraySpec.from_dict(spec.to_dict())) == (True, spec)


def test_rows_with_a_length_are_lists():
    assert Map([{"x": 1}, {"x": 2}]).spec == Map({"x": [1, 2]}).spec
    with pytest.raises(ValueError, match="item 1 has the inputs"):
        Map([{"x": 1}, {"y": 2}])


@given(
    st.sampled_from([0, 1, PAGE_LENGTH - 1, PAGE_LENGTH]),
    st.sampled_from([1, PAGE_LENGTH]),
    st.booleans(),
    st.integers(0, 5),
)
def test_a_grown_array_equals_one_that_was_long_from_the_start(size, more, flag, value):
    old = {size - 1: value} if size else {}
    whole = PackedArray.flags(size + more).put(old | dict.fromkeys(range(size, size + more), flag))
    assert PackedArray.flags(size).put(old).grown(size + more, flag) == whole
