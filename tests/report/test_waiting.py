import pytest

from arraynode.report.counts import Estimate
from arraynode.report.waiting import backlog
from tests.host import Host, fates


def words(host):
    return backlog(host.spec, host.status, "kubernetes")


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"parallelism": 2}, "3 waiting for a slot (2 at once)"),
        ({"parallelism": 2, "batch": 2}, "3 waiting for a slot (2 at once)"),
        ({"rate": "1/h"}, "4 waiting for the rate of 1/h"),
        ({}, ""),
    ],
)
def test_items_that_wait_are_counted_with_what_they_wait_for(policy, expected):
    host = Host(fates(hang=range(5)), size=5, **policy)
    host.run(5)
    assert words(host) == expected


def test_a_map_says_what_it_waits_for_whenever_no_item_runs():
    host = Host(fates(fail=[(0, 0), 1]), size=2, parallelism=1, retries=1)
    said = set()
    while not host.status.done:
        assert words(host) or "running" in host.phases()
        said.add(words(host))
        if host.round().requeue_after != 0:
            host.pods.tick()
    assert {"1 waiting for kubernetes to start them, 1 waiting for a slot (1 at once)"} < said
    assert any("waiting for a retry" in each for each in said)


def test_no_time_left_is_shown_while_an_item_has_run_for_longer_than_that():
    assert str(Estimate(0.5, 1, oldest_seconds=1)) == "30.0/min, 0:02 left"
    assert str(Estimate(0.5, 1, oldest_seconds=600)) == "30.0/min"
