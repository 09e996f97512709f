import pytest
from attrs import evolve

from arraynode import ArraySpec, Status
from arraynode.controller.reporting import ours, report, report_stall
from arraynode.core.phases import MapPhase
from arraynode.document.fields import read_state

RUNNING = evolve(Status.initial(ArraySpec(name="m", size=3)), phase=MapPhase.RUNNING)


def holding(shown):
    return {each["type"] for each in shown["conditions"] if each["status"] == "True"}


@pytest.mark.parametrize(
    ("phase", "done", "conditions"),
    [
        (MapPhase.GATHERING, False, set()),
        (MapPhase.SUCCEEDED, False, {"Succeeded"}),
        (MapPhase.SUCCEEDED, True, {"Succeeded", "Complete"}),
        (MapPhase.FAILED, True, {"Failed", "Complete"}),
        (MapPhase.ABORTED, False, {"Failed"}),
    ],
)
def test_conditions_follow_the_phase(phase, done, conditions):
    assert holding(report(evolve(RUNNING, phase=phase, done=done), "", {}, 1, "noon")) == conditions


def test_a_transition_time_moves_only_with_its_condition():
    first = report(RUNNING, "", {}, 1, "noon")
    assert report(RUNNING, "", first, 1, "dusk") == first
    second = report(evolve(RUNNING, phase=MapPhase.FAILED), "", first, 2, "dusk")
    moved = [each["type"] for each in second["conditions"] if each["lastTransitionTime"] == "dusk"]
    assert moved == ["Failed"]
    assert {each["observedGeneration"] for each in second["conditions"]} == {2}


def test_a_condition_of_another_writer_is_no_reason_to_write():
    shown = report(RUNNING, "", {}, 1, "noon")
    theirs = {"type": "Billed", "status": "True"}
    assert ours(shown | {"conditions": [theirs, *reversed(shown["conditions"])]}) == shown


def test_a_stall_keeps_the_state_is_written_once_and_ends_when_mended():
    before = report(RUNNING, "", {}, 1, "noon")
    stalled = report_stall("UnreadableState", "why", before, 1, "dusk")
    assert (holding(stalled), stalled["state"]) == ({"Stalled"}, before["state"])
    assert report_stall("UnreadableState", "why", stalled, 1, "night") == ours(stalled)
    assert holding(report(RUNNING, "", stalled, 1, "dawn")) == set()


def test_a_wait_is_written_as_it_begins_and_once_more_when_it_is_long():
    def at(clock, waiting, before):
        shown = report(evolve(RUNNING, waiting=waiting), "", before, 1, f"2026-01-01T00:{clock}Z")
        return shown, (shown["conditions"][-1]["status"], shown["conditions"][-1]["reason"])

    quota = "the quota q of namespace n is used up"
    begun, condition = at("00:00", quota, {})
    assert condition == ("Unknown", "Quota")
    assert at("00:59", quota, begun)[0] == begun
    long, condition = at("01:00", "not scheduled: no node", begun)
    assert condition == ("True", "Unschedulable")
    assert at("30:00", "not scheduled: no node", long)[0] == long
    assert at("30:00", "the map is suspended", long)[1] == ("False", "Suspended")
    over, condition = at("30:00", "", long)
    assert condition == ("False", "Running")
    assert at("59:00", quota, over)[1] == ("Unknown", "Quota")


def test_a_map_that_has_begun_and_lost_its_state_is_not_taken_for_a_new_one():
    assert read_state({"status": report(None, "", {}, 1, "noon")}) is None
    with pytest.raises(ValueError, match="state is missing"):
        read_state({"status": {"phase": "Running"}})
