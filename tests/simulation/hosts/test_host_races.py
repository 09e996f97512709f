"""Races of two hosts, each set up by hand. `finish` checks every promise."""

import itertools

import pytest

from tests.simulation.hosts.world import LEASE_SECONDS, HostsWorld, in_miniature

CALM = {
    "size": 2,
    "parallelism": 1,
    "retries": 0,
    "system_retries": 0,
    "keep_going": False,
    "has_task": True,
    "stores": "separate",
    "troubles": (),
    "hangs": False,
    "start_together": False,
    "latency_seconds": 0,
    "one_machine": False,
    "mishaps": ("pause",),
    "mishap_count": 1,
    "strikes": "anywhere",
    "seed": 0,
}
LONGER_THAN_THE_MAP = 30


def two_hosts(mishap=None, at=lambda *place: False, struck=0, **settings):
    """The first host drives. One host meets the mishap, before the first request for which `at` holds."""
    world = HostsWorld(**CALM | settings)

    def draw_mishap(kind, host, verb=None, target=None, among=None):
        if world.mishaps_left and host is world.hosts[struck] and at(verb or kind, target):
            world.mishaps_left = 0
            return mishap
        return None

    world.draw_mishap, world.draw_seconds, world.early_share = draw_mishap, lambda: LONGER_THAN_THE_MAP, 1
    world.wait(0.1)
    world.start(1)
    world.wait(0.1)
    return world


def nth(number, verbs):
    count = itertools.count()
    return lambda verb, target: verb in verbs and next(count) == number


@pytest.mark.parametrize("stores", ["shared", "separate"])
def test_a_host_may_be_paused_at_any_of_its_first_looks_at_the_clock(stores):
    """A lease that lapses between two looks at the fence must not leave a round with no fence."""
    for number in range(20):
        with in_miniature():
            world = two_hosts("pause", nth(number, ["clock"]), stores=stores)
            assert not world.mishaps_left
            world.finish()


def test_any_one_write_or_removal_may_land_after_the_other_host_has_ended_the_map():
    """Staging must send no removal of a final status or of results that are yet to be written."""
    for number in itertools.count():
        with in_miniature():
            world = two_hosts("pause", nth(number, ["create", "write", "remove"]))
            world.wait(10)
            if world.mishaps_left:
                break
            world.finish()
            assert not world.checker.excused
    assert number > 15


@in_miniature()
def test_an_abort_in_an_outage_is_not_undone_by_a_takeover():
    world = two_hosts(hangs=True)
    world.cut_off(0, leases=3)
    world.abort(0)
    world.finish()
    assert world.status.phase.label == "aborted"


@in_miniature()
def test_a_map_that_is_aborted_before_its_claim_is_not_run_by_the_other_host():
    world = two_hosts("stall", lambda verb, target: target == "items.json" and verb == "read")
    assert not world.mishaps_left
    world.abort(0)
    world.finish()
    assert [host.saved.status.phase.label for host in world.hosts] == ["aborted"] * 3


@in_miniature()
def test_a_follower_that_is_cut_off_does_not_call_the_map_aborted_while_it_runs():
    world = two_hosts("stall", lambda verb, target: target == "task.json")
    world.cut_off(1, leases=10)
    world.abort(1)
    world.finish()
    assert not world.checker.excused


@in_miniature()
def test_a_follower_stops_saying_that_storage_is_out_of_reach_once_it_is_back():
    world = two_hosts(hangs=True)
    world.wait(3)
    world.cut_off(1, leases=1)
    world.wait(3)
    assert "out of reach" in world.hosts[1].saved.status.waiting
    world.wait(5)
    assert not world.hosts[1].saved.status.waiting


@in_miniature()
def test_a_scale_on_the_host_that_drives_outlasts_that_host():
    world = two_hosts(hangs=True)
    world.scale(0)
    world.wait(2)
    world.crash(0)
    world.finish()
    assert [host.saved.spec.parallelism for host in world.hosts] == [3] * 3


def test_a_follower_that_is_paused_while_it_looks_does_not_take_a_lease_that_is_renewed():
    for number in range(24):
        with in_miniature():
            world = two_hosts("pause", nth(number, ["read"]), struck=1, hangs=True)
            world.wait(LONGER_THAN_THE_MAP + 10)
            assert not world.mishaps_left
            assert [name for name in world.checker.files if name.endswith(".lease")] == [".host/1.lease"]


@in_miniature()
def test_a_host_takes_its_own_lease_back_as_soon_as_storage_is_back():
    world = two_hosts(hangs=True)
    world.crash(1)
    world.cut_off(0, leases=2)
    world.wait(2 * LEASE_SECONDS + 1.5)
    assert ".host/2.lease" in world.checker.files


@in_miniature()
def test_a_launch_that_lands_after_the_maps_end_repeats_its_attempt_and_leaves_its_job():
    """This is a known limit. The status and the results stay right."""
    world = two_hosts("pause", lambda verb, target: verb == "launch")
    world.finish()
    assert world.checker.excused == {"an attempt was launched twice": 1, "a job was left": 1}
