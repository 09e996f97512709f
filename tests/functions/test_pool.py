"""`arraynode.Pool`. CPython's own tests of executors are run by `nox -s conformance`."""

import asyncio
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy
import pytest

from arraynode import Busy, Pool
from tests.waiting import is_gone, until

here = pytest.mark.parametrize("executor", ["local", "inline"])


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Box:
    pass


def noted(word):
    with open("ledger", "a") as ledger:
        print(word, file=ledger)
    return word


def ledger():
    return Path("ledger").read_text().split() if Path("ledger").exists() else []


def held(word="held"):
    noted(word)
    while not os.path.exists("release"):
        time.sleep(0.01)
    return word


def release():
    Path("release").touch()


def fails_at_first(word):
    noted(word)
    if ledger().count(word) == 1:
        raise ConnectionError(word)
    return word


def start(script, **options):
    prelude = "import arraynode, os, signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def check_the_interface(pool):
    async def from_a_loop():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, pow, n, 2) for n in range(3)))

    def count_down(future):
        if future.result():
            pool.submit(int, future.result() - 1).add_done_callback(count_down)
        else:
            last.set_result("reached")

    last = Future()
    pool.submit(int, 2).add_done_callback(count_down)
    futures = [pool.submit(divmod, 6, n) for n in range(3)]
    assert pool.submit(lambda *args, **kwargs: (args, kwargs), 1, fn=2).result() == ((1,), {"fn": 2})
    assert wait(futures).done == set(as_completed(futures)) == set(futures)
    assert isinstance(futures[0].exception(), ZeroDivisionError)
    assert [each.result() for each in futures[1:]] == [(6, 0), (3, 0)]
    assert list(pool.map(pow, range(40), [2] * 50, chunksize=8)) == [n**2 for n in range(40)]
    assert asyncio.run(from_a_loop()) == [0, 1, 4]
    assert last.result() == "reached"


@here
def test_it_is_an_executor(executor):
    with Pool(2, executor=executor) as pool:
        check_the_interface(pool)
    pool.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)
    assert os.listdir() == []


@here
@pytest.mark.parametrize("folder", [None, "kept"])
def test_many_threads_submit(executor, folder):
    with Pool(2, executor=executor, dir=folder) as pool, ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda n: pool.submit(sum, [n, 1]).result(), range(200))
        assert list(results) == list(range(1, 201))


def test_workers_are_set_up_once_and_kept():
    with Pool(1, setup=lambda: noted(str(os.getpid()))) as pool:
        seen = {pool.submit(lambda made, _: made, n).result() for n in range(3)}
        seen |= set(pool.map(lambda made, _: made, range(3)))
    assert list(seen) == ledger()
    assert is_gone(int(*seen))


@here
def test_an_initializer_gives_calls_no_argument(executor):
    with Pool(1, initializer=noted, initargs=("begun",), executor=executor) as pool:
        assert pool.submit(ledger).result() == ["begun"]


@pytest.mark.parametrize("keyword", ["setup", "initializer"])
def test_a_worker_that_cannot_be_set_up_breaks_the_pool(keyword):
    with Pool(1, **{keyword: lambda: 1 / 0}) as pool:
        error = pool.submit(int).exception()
        assert (type(error), type(error.__cause__)) == (BrokenProcessPool, ZeroDivisionError)
        with pytest.raises(BrokenProcessPool, match="ZeroDivisionError"):
            pool.submit(int)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_workers": 0}, "greater than 0"),
        ({"max_workers": 2, "parallelism": 3}, "not both"),
        ({"initializer": int, "setup": int}, "initializer"),
        ({"errors": "return"}, "'errors'"),
        ({"partition": "main"}, "'partition'"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Pool(**options)


def test_local_workers_start_with_env():
    with Pool(1, env={"WORD": "given"}) as pool:
        assert pool.submit(os.getenv, "WORD").result() == "given"


def test_a_call_sees_its_function_and_arguments_as_they_were_at_submit():
    array, offsets = numpy.zeros(1 << 18), [0]
    with Pool(1) as pool:
        pool.submit(held)
        futures = []
        for step in range(3):
            array[7], offsets[0] = step, 10 * step
            futures.append(pool.submit(lambda given: given.sum() + offsets[0], array))
        release()
    assert [each.result() for each in futures] == [0, 11, 22]


def test_what_cannot_be_pickled_fails_only_its_own_call():
    lock = threading.Lock()
    with Pool(1, retries=3) as pool:
        futures = pool.submit(id, lock), pool.submit(lambda: lock), pool.submit(threading.Lock)
        assert [type(each.exception()) for each in futures] == [pickle.PicklingError] * 3
        assert pool.submit(abs, -1).result() == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_managers_proxies_work_in_workers():
    with multiprocessing.get_context("fork").Manager() as manager:
        shared = manager.list()
        with Pool(1, initializer=shared.append, initargs=["begun"]) as pool:
            pool.submit(shared.append, "called")
        assert list(shared) == ["begun", "called"]


def test_a_worker_that_dies_or_hangs_fails_only_its_own_call():
    with Pool(2, timeout=60) as pool:
        beside, dies, later = pool.submit(held), pool.submit(os._exit, 3), pool.submit(abs, -1)
        assert (repr(dies.exception()), later.result()) == (
            "ChildProcessError('the worker ended with exit code 3')",
            1,
        )
        release()
        assert beside.result() == "held"
    with Pool(1, timeout=0.5) as pool:
        hangs, later = pool.submit(time.sleep, 600), pool.submit(abs, -1)
    assert (type(hangs.exception()), later.result()) == (TimeoutError, 1)


@here
def test_retries(executor):
    with Pool(1, retries=1, retry_on=ConnectionError, executor=executor) as pool:
        futures = pool.submit(fails_at_first, "a"), pool.submit(lambda: int(noted("b")))
    assert (futures[0].result(), type(futures[1].exception())) == ("a", ValueError)
    assert sorted(ledger()) == ["a", "a", "b"]


def test_a_cancelled_call_is_not_made_and_its_waiters_hear_at_once():
    with Pool(1) as pool:
        running, cancelled, last = pool.submit(held), pool.submit(noted, "no"), pool.submit(noted, "last")
        until(ledger)
        assert (running.running(), running.cancel(), cancelled.cancel()) == (True, False, True)
        assert wait([cancelled], timeout=0).done == {cancelled}
        release()
    assert (last.result(), ledger()) == ("last", ["held", "last"])


def test_calls_can_be_cancelled_however_quick_the_earlier_ones_were():
    with Pool(1) as pool:
        list(pool.map(abs, range(500), chunksize=500))
        futures = [pool.submit(held) for _ in range(50)]
        until(ledger)
        pool.shutdown(wait=False, cancel_futures=True)
        release()
    assert [each.cancelled() for each in futures] == [False] + [True] * 49


def test_cancelled_calls_do_not_wait_for_the_rate():
    pool = Pool(1, rate="1/h")
    first, second = pool.submit(abs, -1), pool.submit(abs, -2)
    assert first.result() == 1
    pool.shutdown(cancel_futures=True)
    assert second.cancelled()


def test_terminate_workers_ends_every_call():
    pool = Pool(1)
    worker = pool.submit(os.getpid).result()
    running, waiting = pool.submit(held), pool.submit(held)
    until(ledger)
    pool.terminate_workers()
    assert (type(running.exception()), waiting.cancelled()) == (BrokenProcessPool, True)
    assert is_gone(worker)


def test_a_callback_can_shut_its_pool_down():
    pool, returned = Pool(1), threading.Event()
    pool.submit(held).add_done_callback(lambda _: (pool.shutdown(), returned.set()))
    release()
    assert returned.wait(60)
    pool.shutdown()


@here
def test_dir_finds_calls_again_by_function_and_arguments(executor):
    def other(word):
        return noted(word.upper())

    with Pool(1, dir="kept", executor=executor) as pool:
        wait([pool.submit(noted, "a"), pool.submit(noted, word="b"), pool.submit(fails_at_first, "c")])
        with pytest.raises(Busy):
            Pool(dir="kept")
    with Pool(1, dir="kept", executor=executor) as pool:
        futures = [pool.submit(fails_at_first, "c"), pool.submit(noted, word="b"), pool.submit(other, "a")]
        assert list(pool.map(noted, "aad")) == ["a", "a", "d"]
    assert [each.result() for each in futures] == ["c", "b", "A"]
    assert ledger() == ["a", "b", "c", "c", "A", "a", "d"]


@here
@pytest.mark.parametrize("folder", [None, "kept"])
def test_it_holds_nothing_of_a_finished_call(executor, folder):
    def fail(_):
        raise ValueError(Box())

    with Pool(1, executor=executor, dir=folder) as pool:
        function, argument = lambda _: Box(), Box()
        returned, raised = pool.submit(function, argument), pool.submit(fail, argument)
        parts = function, argument, returned, returned.result(), raised, raised.exception().args[0]
        references = list(map(weakref.ref, parts))
        del function, argument, returned, raised, parts
        assert until(lambda: gc.collect() >= 0 and not any(each() for each in references), 20)


def test_a_dropped_pool_makes_its_calls_and_lets_go_of_its_workers_and_folder():
    worker = Pool(1, dir="kept").submit(os.getpid)
    with Pool(1, dir="kept") as second:
        assert is_gone(worker.result(timeout=0))
        assert second.submit(os.getpid).result() == worker.result()


def test_an_inline_call_runs_in_the_callers_thread_on_its_objects():
    def interrupted():
        raise KeyboardInterrupt

    with Pool(executor="inline") as pool:
        seen = []
        pool.submit(lambda: pool.submit(seen.append, threading.current_thread()))
        assert seen == [threading.current_thread()]
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupted)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_uses_the_pool_nor_holds_up_its_end():
    def child():
        with pytest.raises(RuntimeError, match="the process that made it"):
            pool.submit(int)
        pool.shutdown()
        held()

    with Pool(1) as pool:
        worker = pool.submit(os.getpid).result()
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        until(ledger)
        assert pool.submit(os.getpid).result() == worker
    release()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    "ending",
    ["with pool: futures[0].result()", "pool.shutdown()", "futures[0].result()", "pass"],
    ids=["in a with block", "in shutdown", "with the pool left open", "at exit"],
)
def test_ctrl_c_ends_the_calls_and_the_workers(ending):
    script = f"""
        def nap():
            try:
                print(os.getpid())
                time.sleep(600)
            finally:
                print("interrupted")

        pool = arraynode.Pool(1)
        futures = [pool.submit(nap) for _ in range(3)]
        {ending}
    """
    with start(script, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as caller:
        worker = int(caller.stdout.readline())
        caller.send_signal(signal.SIGINT)
        assert caller.stdout.read().count("interrupted") == 1
        assert "KeyboardInterrupt" in caller.stderr.read()
    assert is_gone(worker)


AT_EXIT = """
    pool = arraynode.Pool(1, executor={executor!r})
    for word in "ab":
        pool.submit(str.upper, word).add_done_callback(lambda future: print(future.result()))
"""


@here
def test_a_program_ends_only_when_its_calls_have(executor):
    assert start(AT_EXIT.format(executor=executor)).communicate() == ("A\nB\n", "")


def test_on_slurm(slurm):
    with Pool(2, executor="slurm", dir="kept") as pool:
        cancelled = pool.submit(noted, "cancelled")
        was_cancelled = cancelled.cancel()
        dies, job = pool.submit(os._exit, 3), pool.submit(os.getenv, "SLURM_JOB_ID")
        check_the_interface(pool)
    assert isinstance(dies.exception(), ChildProcessError)
    assert (ledger() == [], slurm.queue()) == (was_cancelled, [])
    with Pool(2, executor="slurm", dir="kept") as pool:
        assert int(pool.submit(os.getenv, "SLURM_JOB_ID").result()) == int(job.result())


def test_on_slurm_a_program_that_ends_leaves_nothing(slurm):
    output, errors = start(AT_EXIT.format(executor="slurm")).communicate()
    assert (sorted(output.split()), errors) == (["A", "B"], "")
    assert (slurm.queue(), os.listdir()) == ([], [])


def test_on_slurm_ctrl_c_ends_the_jobs(slurm):
    with pytest.raises(KeyboardInterrupt), Pool(1, executor="slurm") as pool:  # noqa: PT012
        future = pool.submit(held)
        until(ledger)
        raise KeyboardInterrupt
    assert isinstance(future.exception(), BrokenProcessPool)
    assert (slurm.queue(), os.listdir()) == ([], ["ledger"])
