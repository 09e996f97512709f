from attrs import evolve

from arraynode import ArraySpec, Status, SubtaskPhase
from arraynode.storage.results.following import Cursor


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
