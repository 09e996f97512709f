import pytest
from attrs import evolve

from arraynode import ArraySpec, Status, SubtaskPhase
from arraynode.storage.records.archive import LostResult
from arraynode.storage.results import following
from arraynode.storage.results.following import Cursor, StatusFollower
from copilot.storage import StorageUnavailable


def status_of(size, ended, **fields):
    status = Status.initial(ArraySpec(name="m", size=size))
    phase = status.columns.phase.put(dict.fromkeys(ended, SubtaskPhase.SUCCEEDED.value))
    return evolve(status, columns=evolve(status.columns, phase=phase), **fields)


def taken(cursor, status):
    return [subtask.index for subtask in cursor.take(status)]


def test_each_item_of_a_growing_map_is_taken_once():
    statuses = [status_of(0, []), status_of(3, [0, 2]), status_of(900, [0, 2, 800])]
    statuses += [status_of(900, [0, 1, 2, 800]), status_of(900, [0, 1, 2, 800], done=True)]
    ordered, unordered = Cursor(), Cursor(ordered=False)
    assert [taken(ordered, each) for each in statuses] == [[], [0], [], [1, 2], [*range(3, 900)]]
    rest = [*range(3, 800), *range(801, 900)]
    assert [taken(unordered, each) for each in statuses] == [[], [0, 2], [800], [1], rest]


def test_an_item_that_was_only_peeked_at_comes_again():
    cursor, status = Cursor(), status_of(2, [0, 1])
    first, _ = cursor.peek(status)
    cursor.mark_passed(first.index)
    assert taken(cursor, status) == [1]


def test_a_slow_first_item_does_not_make_each_status_a_search_of_the_whole_map(monkeypatch):
    cursor, looked_at, subtasks_at = Cursor(ordered=False), [], Status.subtasks_at
    taken(cursor, status_of(100_000, range(1, 5000)))
    monkeypatch.setattr(Status, "subtasks_at", lambda s, at: looked_at.extend(at) or subtasks_at(s, at))
    assert taken(cursor, status_of(100_000, range(1, 5002))) == [5000, 5001]
    assert len(looked_at) < 1000


class Recorder(StatusFollower):
    def __init__(self, *troubles):
        super().__init__(status_of(2, []), ordered=True)
        self.troubles, self.seen = list(troubles), []
        self._held.callback(self.seen.append, "closed")

    def _catch_up(self, status):
        if self.troubles:
            raise self.troubles.pop()
        self.seen += taken(self._cursor, status)


def test_a_follower_waits_out_an_outage_and_closes_after_the_last_status(monkeypatch):
    monkeypatch.setattr(following, "_RETRY_SECONDS", 0.01)
    with Recorder(StorageUnavailable(), StorageUnavailable()) as follower:
        follower.show(status_of(2, [0, 1], done=True))
        follower.finish()
        assert follower.seen == [0, 1, "closed"]


def test_a_lost_result_is_raised_only_by_finish():
    with Recorder(LostResult("item 0")) as follower:
        with pytest.raises(LostResult):
            follower.finish()
        follower.show(status_of(2, [0]))


def test_the_wait_for_a_follower_can_be_cut_short_during_an_outage():
    def sleep(_seconds):
        raise InterruptedError

    with pytest.raises(InterruptedError), Recorder(*[StorageUnavailable()] * 100) as follower:
        follower.finish(sleep)
    assert follower.seen == ["closed"]
