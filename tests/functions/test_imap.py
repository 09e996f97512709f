import queue
import threading
import time
import tracemalloc
from contextlib import closing
from itertools import count, islice

import psutil
import pytest

import arraynode
from arraynode.functions import items


def test_an_endless_source_is_read_lazily_in_steady_memory_and_closing_leaves_nothing(monkeypatch):
    monkeypatch.setattr(items, "_MAX_AHEAD", 2000)  # A quick machine would read further ahead.
    children, source = set(psutil.Process().children()), count()
    results = arraynode.imap(lambda x: "x" * 200 + str(x), source, parallelism=2)
    assert next(results).endswith("x0")
    assert next(source) < 100
    tracemalloc.start()
    try:
        for _ in islice(results, 30_000):
            pass
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 30_000 * 200 * 0.7
    results.close()
    assert set(psutil.Process().children()) <= children


def test_a_source_that_waits_for_results_gets_them():
    feedback = queue.SimpleQueue()
    feedback.put(1)
    with closing(arraynode.imap(lambda x: x * 2, iter(feedback.get, None))) as results:
        for result in results:
            feedback.put(result if result < 32 else None)
    assert result == 32


def test_unordered_results_pass_a_slow_item():
    work = lambda x: threading.Event().wait() if x == 0 else -x  # noqa: E731
    with closing(arraynode.imap(work, count(), ordered=False, parallelism=2)) as results:
        assert sorted(islice(results, 300)) == [(x, -x) for x in range(1, 301)]


def test_an_exception_comes_in_its_items_turn():
    def work(x):
        time.sleep(0.5 * (x == 0))
        return 6 // (2 - x)

    results = arraynode.imap(work, count(), parallelism=2)
    assert [next(results), next(results)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)
    kinds = map(type, arraynode.imap(work, [1, 2, 3], errors="return"))
    assert list(kinds) == [int, ZeroDivisionError, int]


def test_a_source_that_breaks_off_raises_after_its_items():
    def source():
        buffer = []
        for x in range(3):
            buffer.append(x)
            yield buffer
        raise KeyError("gone")

    results = arraynode.imap(len, source())
    assert list(islice(results, 3)) == [1, 2, 3]
    with pytest.raises(KeyError, match="gone"):
        next(results)


def test_a_stream_has_the_limit_of_any_map(monkeypatch):
    monkeypatch.setattr(items, "MAX_ITEMS", 5)
    assert list(arraynode.imap(abs, iter(range(5)))) == [*range(5)]
    with pytest.raises(ValueError, match="at most 5 items"):
        list(arraynode.imap(abs, count()))


def test_no_item_pays_for_a_slow_consumer(capsys):
    results = arraynode.imap(lambda x: print("x" * 500_000) or x, range(3), timeout=1, parallelism=1)
    first = next(results)
    time.sleep(1.5)
    assert [first, *results] == [0, 1, 2]
    assert len(capsys.readouterr().out) == 3 * 500_001
