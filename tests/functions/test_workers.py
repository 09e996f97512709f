import asyncio
import os
import re
import signal
import sys
import threading
import time

import psutil

import arraynode


def kinds(results):
    return [type(each) for each in results]


def test_a_task_that_exits_fails_only_its_own_call():
    async def leave():
        sys.exit(3)

    async def call(x):
        return x or await asyncio.gather(leave())

    assert kinds(arraynode.map(call, [1, 0, 2], concurrency=3, errors="return")) == [int, RuntimeError, int]


def test_a_broken_worker_ends_although_the_function_left_a_thread():
    def call(_):
        threading.Thread(target=time.sleep, args=(600,)).start()
        os.closerange(3, 100)

    assert kinds(arraynode.map(call, [0], errors="return")) == [ChildProcessError]


def test_a_slow_consumer_times_out_no_async_call():
    async def call(seconds):
        await asyncio.sleep(seconds)
        return bytes(2_000_000 if seconds else 0)

    results = arraynode.imap(call, [0, 0.2, 0.3, 600], concurrency=4, timeout=0.8, errors="return")
    next(results)
    time.sleep(1)
    assert kinds(results) == [bytes, bytes, TimeoutError]


def test_a_worker_that_dies_while_idle_fails_no_item():
    has_died = threading.Event()

    def source():
        yield 0
        has_died.wait()
        yield 1

    results = arraynode.imap(lambda _: os.getpid(), source(), parallelism=1)
    worker = psutil.Process(next(results))
    worker.kill()
    while worker.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    has_died.set()
    time.sleep(0.05)
    assert kinds(results) == [int]


def test_no_thread_is_blamed_for_a_neighbour_that_keeps_the_lock_or_crashes():
    def call(what):
        time.sleep(0.1 if what == "good" else 0.02)
        if what == "crash":
            os._exit(4)
        return bool(what == "spin" and re.match("(a*)*b", "a" * 99))

    options = {"concurrency": 2, "errors": "return"}
    assert kinds(arraynode.map(call, ["good", "spin"], timeout=0.5, **options)) == [bool, TimeoutError]
    assert kinds(arraynode.map(call, ["good", "crash"], **options)) == [bool, ChildProcessError]


def test_quick_results_outlive_the_call_that_kills_their_worker():
    def call(x):
        return os.kill(os.getpid(), signal.SIGKILL) if x == 2500 else x

    results = arraynode.map(call, range(5000), parallelism=1, errors="return")
    assert [index for index, each in enumerate(results) if each != index] == [2500]
