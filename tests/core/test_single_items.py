"""Steering one item: aborting it, ruling out its retry, forcing it to run again, and knowing its age."""

from random import Random

import pytest
from attrs import evolve

from arraynode import ArraySpec, MapPhase, Status
from arraynode.core.generations import forced_items, taken_over
from arraynode.core.stopwatch import longest_running
from tests.host import Host, fates


def abort(host, items):
    host.node.spec = host.spec = evolve(host.spec, abort_items=items)


def causes(host):
    return list(map(str, host.status.errors()))


@pytest.mark.parametrize("batch", [1, 3, "auto"])
def test_an_aborted_item_fails_with_no_retry_and_the_rest_go_on(batch):
    host = Host(fates(hang=[1]), size=9, parallelism=2, retries=5, batch=batch)
    host.run(4)
    abort(host, "1")
    assert (host.finish().phase, causes(host)) == (MapPhase.FAILED, ["aborted: item 1"])
    assert (host.phases().count("succeeded"), host.attempts()) == (8, [0] * 9)
    assert host.sink_agrees()


def test_items_that_wait_for_a_slot_or_a_retry_never_start_again():
    host = Host(fates(fail=[0], hang=[1]), size=4, parallelism=1, retries=5)
    while host.phases() != "retrying running pending pending":
        host.run()
    abort(host, "0,3")
    host.settle()
    assert (host.phases(), host.attempts()) == ("failed running pending failed", [0] * 4)


def test_a_batch_is_not_stopped_for_an_item_whose_turn_has_not_come():
    host = Host(fates(hang=[0]), size=3, batch=3)
    host.run(3)
    abort(host, "2")
    host.run(30)
    assert host.phases() == "running queued queued"


def test_a_real_failure_still_fails_fast_beside_an_aborted_item():
    host = Host(fates(fail=[1], hang=[2]), size=3, abort_items="0")
    assert (host.finish().phase, host.phases()) == (MapPhase.FAILED, "failed failed aborted")


@pytest.mark.parametrize("seed", range(60))
def test_aborts_end_exactly_their_items_through_restarts_and_lost_saves(seed):
    random = Random(seed)
    hung, batch = random.sample(range(12), 3), random.choice([1, 2, 5, "auto"])
    host = Host(fates(hang=hung), size=12, parallelism=random.randint(1, 4), retries=2, batch=batch)
    for count in 1, 2, 3:
        for _ in range(random.randint(0, 12)):
            lose_save = lambda: host.node.reconcile(host.status)  # noqa: E731
            random.choice([host.round, host.round, host.pods.tick, host.restart, lose_save])()
        abort(host, ",".join(map(str, hung[:count])))
    host.finish()
    ends = [(each.phase.label, each.cause) for each in host.status.subtasks()]
    assert ends == [("failed", "aborted") if index in hung else ("succeeded", "") for index in range(12)]


@pytest.mark.parametrize(("codes", "attempt"), [([1], 0), ([2, 11], 2)])
def test_only_the_named_exit_codes_are_not_retried(codes, attempt):
    host = Host(fates(fail=[0]), size=1, retries=2, no_retry_on=codes)
    host.finish()
    assert (causes(host), host.attempts()) == (["exit code 1: item 0"], [attempt])


@pytest.mark.parametrize("wrong", [{"no_retry_on": [0]}, {"no_retry_on": 3}, {"abort_items": "3-1"}])
def test_wrong_codes_and_items_are_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ArraySpec(name="m", size=4, **wrong)


def test_only_force_runs_a_success_again():
    host = Host(fates(fail=[(2, 0), 3]), size=4, keep_going=True)
    host.finish()
    with pytest.raises(ValueError, match="item 1 succeeded"):
        host.node.retry(host.status, [1, 2])
    with pytest.raises(ValueError, match="needs the items"):
        host.node.retry(host.status, force=True)
    host.save(host.node.retry(host.status, [1, 2], force=True))
    assert forced_items(host.status) == [1]
    host.finish()
    assert (host.phases(), host.attempts()) == ("succeeded succeeded succeeded failed", [0, 1, 1, 0])
    assert causes(host) == ["exit code 1: item 3"]


@pytest.mark.parametrize("batch", [1, "auto"])
def test_the_ten_oldest_attempts_keep_their_ages_under_a_new_host(batch):
    host = Host(fates(hang=range(3, 40)), size=40, parallelism=3, batch=batch)
    host.run(20)
    host.node.spec = host.spec = evolve(host.spec, parallelism=20)
    host.run(10)
    before = longest_running(host.status, host.pods.clock())
    ages = [each.seconds for each in before]
    assert (len(ages), ages) == (10, sorted(ages, reverse=True))
    assert min(ages[:3]) > 20 > 10 >= max(ages[3:])
    host.restart()
    host.run(5)
    after = longest_running(host.status, host.pods.clock())
    assert [each.seconds for each in after] == [age + 5 for age in ages]
    abort(host, str(before[0].index))
    host.run(10)
    left = longest_running(host.status, host.pods.clock())
    assert (len(left), left[0].index) == (10, before[1].index)


def test_a_map_is_taken_over_while_items_with_two_causes_wait_for_a_retry():
    host = Host(fates(fail=[0], evict=[1]), size=2, retries=1)
    while host.phases() != "retrying retrying":
        host.run()
    following = taken_over(host.status)
    assert Status.from_dict(following.to_dict()) == following
