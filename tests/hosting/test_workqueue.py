import pytest

from arraynode.hosting.workqueue import WorkQueue


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def queue(clock):
    return WorkQueue(clock)


def drain(queue):
    return list(iter(lambda: queue.take(block=False), None))


def test_a_key_is_held_once(queue):
    for key in "abab":
        queue.add(key)
    assert drain(queue) == ["a", "b"]


def test_a_key_that_is_woken_in_its_turn_comes_again_after_it(queue):
    queue.add("a")
    assert drain(queue) == ["a"]
    queue.add("a")
    assert drain(queue) == []
    queue.done("a", requeue_after=10)
    assert drain(queue) == ["a"]


def test_the_earliest_request_wins_and_serves_for_the_others(queue, clock):
    for seconds in (5, 2, 9):
        queue.add("a", seconds)
    clock.now = 1
    assert drain(queue) == []
    clock.now = 2
    assert drain(queue) == ["a"]
    queue.done("a")
    clock.now = 10
    assert drain(queue) == []


def test_errors_back_off_up_to_64_seconds_until_a_success(queue, clock):
    queue.add("a")
    for seconds in (0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 64):
        assert drain(queue) == ["a"]
        assert queue.failed("a", 0.125) == seconds
        queue.add("a")
        clock.now += seconds / 2
        assert drain(queue) == []
        clock.now += seconds / 2
    drain(queue)
    queue.done("a", requeue_after=0)
    drain(queue)
    assert queue.failed("a", 0.125) == 0.125


def test_a_back_off_holds_up_no_other_key_and_no_urgent_request(queue):
    queue.add("a")
    queue.failed(queue.take(), 1)
    queue.add("b")
    assert drain(queue) == ["b"]
    queue.add("a", urgent=True)
    assert drain(queue) == ["a"]


def test_a_closed_queue_gives_nothing(queue):
    queue.add("a")
    queue.close()
    assert queue.take() is None


def test_wake_ups_pile_up_during_a_pause(queue, clock):
    queue.add("a")
    queue.done(queue.take(), requeue_after=10, pause_seconds=1)
    queue.add("a")
    assert drain(queue) == []
    clock.now = 1
    assert drain(queue) == ["a"]
