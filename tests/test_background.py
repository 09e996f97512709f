import os
import threading
import time
from functools import partial

import pytest

from arraynode import ArraySpec, Host, LocalExecutor, Task
from arraynode.background import Again, Background, Chore, in_background, overlapped


class Stepped:
    """Chores on a pool that has no threads, and a clock that the test moves."""

    def __init__(self):
        self.now, self.calls, self.again = 0.0, [], Again()
        self.pool = Background("test", 1, lambda: self.now)

    def chore(self, name, during=lambda: None):
        def work():
            self.calls.append(name)
            during()
            return self.again

        return Chore(self.pool, work)

    def at(self, now):
        self.now, self.calls = now, []
        self.pool.run_due()
        return self.calls


@pytest.fixture
def stepped():
    return Stepped()


@pytest.fixture
def started_threads(monkeypatch):
    names, start = [], threading.Thread.start
    monkeypatch.setattr(
        threading.Thread, "start", lambda thread: (names.append(thread.name), start(thread))[1]
    )
    return names


def test_a_chore_that_is_asked_for_twice_is_done_once(stepped):
    for chore in [stepped.chore("a"), stepped.chore("b")] * 2:
        chore.wake()
    assert stepped.at(0) == ["a", "b"]


def test_a_chore_that_is_woken_during_its_call_comes_again_after_it(stepped):
    chore = stepped.chore("a", during=lambda: len(stepped.calls) == 1 and chore.wake())
    stepped.again = Again(10)
    chore.wake()
    assert stepped.at(0) == ["a", "a"]
    assert stepped.at(10) == ["a", "a"]


def test_the_earliest_request_wins_and_serves_for_the_others(stepped):
    chore = stepped.chore("a")
    for seconds in (5, 2, 9):
        chore.wake(seconds)
    assert [stepped.at(now) for now in (1, 2, 10)] == [[], ["a"], []]


def test_requests_pile_up_during_a_pause_unless_they_are_urgent(stepped):
    chore = stepped.chore("a")
    stepped.again = Again(10, pause_seconds=1)
    chore.wake()
    stepped.at(0)
    chore.wake()
    assert [stepped.at(now) for now in (0.5, 1)] == [[], ["a"]]
    chore.wake(urgent=True)
    assert stepped.at(1) == ["a"]


def test_a_closed_pool_drops_its_calls(stepped):
    stepped.chore("a").wake()
    stepped.pool.close()
    stepped.chore("b").wake()
    assert stepped.at(0) == []


def test_a_pool_runs_no_more_at_once_than_its_limit_and_keeps_its_timers():
    pool, running, most, done = Background("test", 3), [], [], threading.Semaphore(0)

    def call():
        running.append(None)
        most.append(len(running))
        time.sleep(0.01)
        running.pop()
        done.release()

    pool.start()
    for delay in [0] * 20 + [0.8]:  # The last comes after the idle threads have left.
        pool.submit(call, delay)
    assert all(done.acquire(timeout=30) for _ in range(21))
    pool.close()
    assert max(most) <= 3


def test_shared_calls_may_wait_for_each_other():
    barrier = threading.Barrier(40)
    assert sorted(overlapped([partial(barrier.wait, 30)] * 40, width=40)) == list(range(40))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    in_background(int).result()
    if not (child := os.fork()):
        try:
            os._exit(in_background(lambda: 7).result(10))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_map_in_a_bucket_reuses_its_threads(started_threads):
    task = Task(command=["echo", "{{n}}"], inputs={"n": "int"})
    spec = ArraySpec(name="threads", task=task, items={"n": range(300)}, output_prefix="memory://threads")
    with LocalExecutor(processes=2) as executor, Host(executor) as host:
        run = host.submit(spec)
        run.wait()
        assert len(list(run.results())) == 300
    assert len(started_threads) < 100


def test_an_error_among_overlapped_calls_is_raised_once_the_others_have_ended():
    ended = []
    with pytest.raises(ZeroDivisionError):
        list(overlapped([lambda: 1 / 0, lambda: ended.append(time.sleep(0.1))]))
    assert ended
