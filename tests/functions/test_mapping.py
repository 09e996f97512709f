import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import arraynode


def test_closures_map_any_iterable_in_order_from_a_thread():
    offset = 7
    with ThreadPoolExecutor() as pool:
        results = pool.submit(arraynode.map, lambda x: x + offset, iter(range(5000))).result()
    assert results == list(range(7, 5007))
    assert arraynode.map(abs, iter([])) == []


@pytest.mark.parametrize("batch", ["auto", 16])
def test_bad_items_cost_their_neighbours_nothing(tmp_path, batch):
    log = str(tmp_path / "log")

    class Unloadable:
        def __reduce__(self):
            return int, ("no",)

    def risky(x):
        with open(log, "a") as file:
            print(x, file=file)
        fates = {
            10: lambda: os._exit(0),
            11: lambda: os.kill(os.getpid(), signal.SIGKILL),
            20: lambda: time.sleep(600),
            30: threading.Lock,
            40: Unloadable,
            50: lambda: exit(3),
        }
        return fates.get(x, lambda: -x)()

    items = [*range(200), threading.Lock(), Unloadable()]
    results = arraynode.map(risky, items, parallelism=2, timeout=2, errors="return", batch=batch)
    failed = {index: type(each) for index, each in enumerate(results) if each != -index}
    assert failed == {
        10: ChildProcessError,
        11: ChildProcessError,
        20: TimeoutError,
        30: pickle.PicklingError,
        40: pickle.UnpicklingError,
        50: RuntimeError,
        200: pickle.PicklingError,
        201: pickle.UnpicklingError,
    }
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(200))


def test_the_items_own_exception_is_raised_with_its_index_and_traceback():
    class Refused(Exception):
        def __init__(self, code, *, why):
            super().__init__(f"{code}: {why}")
            self.code = code

    def refuse(x):
        if x == "b":
            raise Refused(403, why="no")
        time.sleep(600 * (x == "c"))

    with pytest.raises(Refused) as caught:
        arraynode.map(refuse, "abc")
    assert (str(caught.value), caught.value.code) == ("403: no", 403)
    assert "item 1 failed" in caught.value.__notes__[0]
    assert 'raise Refused(403, why="no")' in caught.value.__notes__[0]


def test_an_exception_that_cannot_be_pickled_keeps_its_type():
    def refuse(_):
        raise KeyError(threading.Lock())

    with pytest.raises(KeyError, match="lock object"):
        arraynode.map(refuse, [0])


def test_a_crash_is_retried(tmp_path):
    def crash_once(path):
        if not path.exists():
            path.touch()
            os._exit(1)
        return path.name

    assert arraynode.map(crash_once, [tmp_path / "a"], retries=1) == ["a"]


def test_slow_items_after_many_quick_ones_run_side_by_side(tmp_path):
    def meet(x):
        if x >= 2000:
            (tmp_path / str(os.getpid())).touch()
            if len(os.listdir(tmp_path)) < 3:
                time.sleep(0.5)
        return os.getpid()

    pids = arraynode.map(meet, range(2060), parallelism=3)
    assert len(set(pids[2000:])) == len(set(pids)) == 3


def test_large_values_and_prints_arrive_whole(capsys):
    items = [b"a" * 3_000_000, b"b" * 3_000_000]
    assert arraynode.map(lambda x: print("é" * 100_000) or x, items, progress=True) == items
    out, err = capsys.readouterr()
    assert out == ("é" * 100_000 + "\n") * 2
    assert "2/2" in err


def test_a_function_that_cannot_travel_is_refused():
    class Unloadable:
        __call__ = abs

        def __reduce__(self):
            return int, ("no",)

    with pytest.raises(pickle.PicklingError, match="the function cannot be pickled"):
        arraynode.map(threading.Lock().acquire, [0], errors="return")
    with pytest.raises(pickle.UnpicklingError, match="the function cannot be unpickled"):
        arraynode.map(Unloadable(), [0], errors="return")


@pytest.mark.parametrize(
    ("name", "value"),
    [("parallelism", 0), ("retries", -1), ("timeout", 0), ("batch", "big"), ("batch", 0), ("errors", "skip")],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        arraynode.map(abs, [], **{name: value})


def test_too_many_items_are_refused():
    with pytest.raises(ValueError, match="at most 10,000,000"):
        arraynode.map(abs, range(10**12))


def test_items_are_pickled_on_the_callers_thread():
    class ThreadId:
        def __reduce__(self):
            return int, (threading.get_ident(),)

    assert arraynode.map(abs, [ThreadId()]) == [threading.get_ident()]


def test_a_call_leaves_no_thread_process_or_descriptor_however_it_ends():
    def held():
        process = psutil.Process()
        return {*threading.enumerate(), *process.children()}, process.num_fds()

    before, descriptors = held()
    assert arraynode.map(abs, [-1]) == [1]
    with pytest.raises(TypeError):
        arraynode.map(time.sleep, [600, "no"], parallelism=2)
    assert held()[0] <= before
    assert held()[1] <= descriptors


def test_an_error_in_the_hosts_round_is_raised_in_the_caller(monkeypatch):
    monkeypatch.setattr(arraynode.ArrayNode, "reconcile", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        arraynode.map(abs, [0])
