import asyncio
import gc
import logging
import os
import threading
import time
import warnings
import weakref
from email.utils import formatdate
from functools import partial
from types import SimpleNamespace

import pytest

import arraynode
from arraynode.functions.retrying import retry_after_seconds
from tests.functions.servers import ask, most_in_a_second, slow_server


def test_several_iterables_give_an_argument_each():
    assert arraynode.map(lambda a, b: (a, b), [1, [2]], "xy") == [(1, "x"), ([2], "y")]
    with pytest.raises(ValueError, match=r"equally long.*\[2, 3\]"):
        arraynode.map(max, [1, 2], "xyz")
    with pytest.raises(ValueError, match="longer"):
        list(arraynode.imap(max, [1, 2], [1, 2, 3]))


def test_setup_runs_once_a_worker_with_its_gpu_and_is_not_timed():
    def load():
        time.sleep(1.2)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.urandom(8)

    models = arraynode.map(
        lambda model, _: time.sleep(0.05) or model, range(30), setup=load, gpus=[3, "b"], timeout=1
    )
    assert sorted(gpu for gpu, _ in set(models)) == ["3", "b"]


def test_a_setup_that_raises_ends_the_call():
    with pytest.raises(ZeroDivisionError) as caught:
        arraynode.map(max, [1], setup=lambda: 1 / 0, errors="return", retries=5)
    assert "1 / 0" in caught.value.__notes__[0]


def test_async_calls_share_one_worker_and_the_loop_of_their_setup():
    async def connect():
        return asyncio.get_running_loop(), asyncio.Barrier(50)

    async def meet(made, x):
        await made[1].wait()
        return x, os.getpid(), made[0] is asyncio.get_running_loop()

    results = arraynode.map(meet, range(200), setup=connect, concurrency=50)
    assert results == [(x, results[0][1], True) for x in range(200)]


def test_an_async_call_that_nothing_else_holds_is_not_collected():
    async def wait(x):
        waiting = asyncio.get_running_loop().create_future()
        held = weakref.ref(waiting)
        asyncio.get_running_loop().call_soon(lambda: (gc.collect(), held().set_result(x)))
        return await waiting

    assert arraynode.map(wait, range(3), concurrency=3) == [0, 1, 2]


def test_other_calls_run_on_threads_and_may_return_a_coroutine():
    meet = lambda barrier, x: barrier.wait() * 0 or asyncio.sleep(0, x)  # noqa: E731
    assert arraynode.map(meet, range(40), setup=partial(threading.Barrier, 20), concurrency=20) == [
        *range(40)
    ]


def test_a_late_async_call_is_cancelled_and_keeps_its_worker():
    async def nap(seconds):
        await asyncio.sleep(seconds)
        return os.getpid()

    first, late, *rest = arraynode.map(nap, [0, 600, *[0.2] * 8], concurrency=2, timeout=1, errors="return")
    assert (type(late), set(rest)) == (TimeoutError, {first})


def test_the_rate_holds_with_retries():
    with slow_server(0.01, refuses=lambda item, tries: item % 2 and tries == 1) as (port, arrivals):
        results = arraynode.map(partial(ask, port), range(160), concurrency=200, rate="100/s", retries=1)
    assert (results, len(arrivals)) == ([-item for item in range(160)], 240)
    assert most_in_a_second(arrivals) <= 110


def test_only_what_retry_on_names_is_retried_and_not_before_it_asks(tmp_path):
    def fail_once(name):
        if (path := tmp_path / name).exists():
            return time.time() - float(path.read_text())
        path.write_text(str(time.time()))
        error = (ValueError if name == "other" else OSError)()
        error.response = SimpleNamespace(headers={"retry-after": "2.5"})
        raise error

    for retry_on in (OSError, lambda error: isinstance(error, OSError)):
        names = ["other", "busy"] if retry_on is OSError else ["other"]
        results = arraynode.map(fail_once, names, retries=2, retry_on=retry_on, errors="return")
        assert isinstance(results[0], ValueError)
        assert all(waited >= 2.5 for waited in results[1:])
        (tmp_path / "other").unlink()


@pytest.mark.parametrize(
    ("attributes", "seconds"),
    [
        ({"retry_after": 7}, 7),
        ({"headers": {"Retry-After": b"8"}}, 8),
        ({"headers": {"Retry-After": "soon"}}, 0),
        ({"headers": None, "response": 5}, 0),
    ],
)
def test_forms_of_retry_after(attributes, seconds):
    assert retry_after_seconds(SimpleNamespace(**attributes)) == seconds


def test_retry_after_may_be_a_date():
    headers = {"Retry-After": formatdate(time.time() + 1000, usegmt=True)}
    assert 900 < retry_after_seconds(SimpleNamespace(headers=headers)) <= 1000


def test_log_records_and_warnings_reach_the_callers_handlers(caplog):
    def work(x):
        log = logging.getLogger("job.part")
        log.debug("hidden")
        log.info("item %s", x, extra={"lock": threading.Lock(), "size": 3})
        warnings.warn("old", FutureWarning, stacklevel=1)

    with caplog.at_level(logging.INFO, "job"), pytest.warns(FutureWarning, match="old"):
        arraynode.map(work, [1])
    assert [(each.name, each.getMessage(), each.size) for each in caplog.records] == [
        ("job.part", "item 1", 3)
    ]
    with warnings.catch_warnings(action="error", category=FutureWarning), pytest.raises(FutureWarning):
        arraynode.map(work, [1])


@pytest.mark.parametrize(("given", "seen"), [({}, ["1", "1"]), ({"OMP_NUM_THREADS": "3"}, ["3", None])])
def test_library_threads_are_shared_out_unless_they_are_set(monkeypatch, given, seen):
    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    read = lambda _: [os.environ.get(f"{name}_NUM_THREADS") for name in ("OMP", "OPENBLAS")]  # noqa: E731
    assert arraynode.map(read, range(os.cpu_count()))[0] == seen


def test_a_dataframe_as_items_gets_a_warning():
    pandas = pytest.importorskip("pandas")
    with pytest.warns(UserWarning, match="column names") as caught:
        assert arraynode.map(str.upper, pandas.DataFrame({"a": [1]})) == ["A"]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("concurrency", 0),
        ("rate", 50),
        ("rate", "0/s"),
        ("gpus", 2),
        ("gpus", []),
        ("reuse", True),
        ("retry_on", int),
        ("setup", 1),
        ("executor", "ray"),
        ("image", "for/pods"),
        ("paralelism", 2),
    ],
)
@pytest.mark.parametrize("call", ["map", "imap"])
def test_a_bad_option_is_named_at_once(call, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        getattr(arraynode, call)(abs, [1], **{name: value})
