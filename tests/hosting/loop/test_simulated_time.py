import pytest
from attrs import evolve

from arraynode import ArraySpec, Host, MapPhase
from arraynode.testing import MemorySink, SimulatedPods


def test_timeouts_and_back_offs_take_no_real_time():
    pods = SimulatedPods(lambda index, attempt: "hang" if attempt < 9 else "succeed")
    with Host(pods) as host:
        run = host.submit(ArraySpec(name="m", size=1, retries=9, timeout_seconds=86_400))
        assert run.wait(timeout=30).phase is MapPhase.SUCCEEDED
    assert 9 * 86_400 < pods.clock() < 9 * 86_400 + 200


def test_the_clock_does_not_race_while_a_pod_hangs():
    pods, steps = SimulatedPods(lambda index, attempt: "hang"), []
    advance = pods.traits.advance
    pods.traits = evolve(pods.traits, advance=lambda seconds: steps.append(seconds) or advance(seconds))
    with Host(pods) as host, pytest.raises(TimeoutError):
        host.submit(ArraySpec(name="m", size=1)).wait(timeout=0.2)
    assert len(steps) < 100
    assert pods.clock() < 60


def test_a_mistake_in_outcome_is_raised_by_wait():
    with (
        Host(SimulatedPods(lambda index, attempt: "explode")) as host,
        pytest.raises(ValueError, match="explode"),
    ):
        host.submit(ArraySpec(name="m", size=1)).wait(timeout=30)


def test_a_sink_that_was_down_is_tried_again_with_no_pod_left_to_move_the_clock():
    class FailsOnce(MemorySink):
        has_failed = False

        def send(self, event):
            if event.phase.final and not self.has_failed:
                self.has_failed = True
                raise ConnectionError
            super().send(event)

    with Host(SimulatedPods(), sink=FailsOnce()) as host:
        assert host.submit(ArraySpec(name="m", size=1)).wait(timeout=30).sink_phase == "succeeded"
