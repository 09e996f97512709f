"""The quick run of the simulation of two hosts, and proof that it can fail."""

import pytest

from arraynode.hosting.loop import ownership
from arraynode.storage.prefix import lease
from copilot.storage.fence import Fence
from tests.simulation.bucket import Bucket
from tests.simulation.schedules import checks_that_fail, run_on_hosts


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 400), marks=pytest.mark.slow)], ids=str)
def test_the_promises_hold_under_seeded_schedules(seeds):
    assert set(map(run_on_hosts, seeds)) == {"succeeded", "failed", "aborted"}


def test_a_slow_submit_does_not_undo_what_the_other_host_has_saved_in_their_store():
    assert run_on_hosts(10803) in {"succeeded", "failed"}


def test_a_submit_that_takes_nothing_from_the_prefix_does_not_undo_a_scale():
    assert run_on_hosts(200813) in {"succeeded", "failed"}


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(701, id="a follower waits out a store that does not answer"),
        pytest.param(21059, id="one lost answer is no reason to abort without the prefix"),
        pytest.param(25558, id="a status whose answer was lost is not taken back"),
        pytest.param(28070, id="a host closes while its last round is held up"),
        pytest.param(38280, id="a follower asks for no policy that it read long ago"),
    ],
)
def test_a_schedule_that_once_broke_a_promise_keeps_them_all(seed):
    assert run_on_hosts(seed) in {"succeeded", "failed", "aborted"}


def test_a_seed_decides_every_request():
    def story(seed):
        lines = []
        run_on_hosts(seed, lambda *words: lines.append(" ".join(map(str, words))))
        return lines

    assert [story(seed) for seed in range(8)] == [story(seed) for seed in range(8)]


def never_close(real):
    return property(lambda fence: fence.until >= 0 and not fence._is_closed)


def let_writes_through(real):
    return lambda fence: None


def create_over_what_is_there(real):
    return lambda bucket, url, data, mode="overwrite": real(bucket, url, data)


def ignore_the_prefix_until_the_end(real):
    def merged(saved, found):
        return real(saved, found) if found and found.status.done else saved

    return merged


def outlast_the_lease(real):
    return 1.5


ACTS_LATE = "no host acts once another's term has begun"
PAUSED = {"mishaps": ("pause",), "mishap_count": 3, "strikes": "acts", "start_together": True}
RACING = {"start_together": True, "latency_seconds": 0.05}
APART = {"stores": "separate", "has_task": True, "size": 3, "parallelism": 1}


@pytest.mark.parametrize(
    ("owner", "name", "plant", "settings", "check"),
    [
        (Fence, "is_open", never_close, PAUSED, ACTS_LATE),
        (Fence, "check", let_writes_through, PAUSED, ACTS_LATE),
        (lease, "_TRUSTED_SHARE", outlast_the_lease, PAUSED, ACTS_LATE),
        (Bucket, "pipe_file", create_over_what_is_there, RACING, ACTS_LATE),
        (ownership, "_merged", ignore_the_prefix_until_the_end, APART, "no attempt is launched twice"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, plant, settings, check):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    assert check in checks_that_fail(run_on_hosts, range(300), settings)
