"""`arraynode.map` on trivial items, and on calls that wait. Every side starts its workers afresh."""

import multiprocessing
import operator
import tempfile
from contextlib import contextmanager
from functools import partial

import arraynode
from tests.benchmarks.harness import Pair, timed
from tests.functions.servers import ask, slow_server

ITEMS = range(1_000_000)
WORKERS = 2
WORK = f"{len(ITEMS):,} trivial items"
CALLS, CALL_SECONDS = range(2000), 0.1


def side(run, items=ITEMS):
    results = []
    seconds = timed(lambda: results.extend(run()))
    assert results == [-item for item in items]
    return seconds


def ours(**options):
    return side(lambda: arraynode.map(operator.neg, ITEMS, parallelism=WORKERS, progress=False, **options))


def ours_with_a_folder():
    with tempfile.TemporaryDirectory() as folder:
        return ours(dir=folder)


def with_joblib():
    from joblib import Parallel, delayed
    from joblib.externals.loky import get_reusable_executor

    results = Parallel(WORKERS)(delayed(operator.neg)(item) for item in ITEMS)
    get_reusable_executor(reuse=True).shutdown()
    return results


def with_a_pool():
    with multiprocessing.Pool(WORKERS) as pool:
        return pool.map(operator.neg, ITEMS)


@contextmanager
def joblib_parallel():
    yield Pair(WORK, "joblib", ours, partial(side, with_joblib), 0.5)


@contextmanager
def joblib_with_a_folder():
    yield Pair(f"{WORK}, kept in a folder", "joblib", ours_with_a_folder, partial(side, with_joblib), 1.0)


@contextmanager
def process_pool():
    yield Pair(WORK, "Pool.map", ours, partial(side, with_a_pool), 3.0)


@contextmanager
def async_calls():
    with slow_server(CALL_SECONDS) as (port, _):
        call = partial(arraynode.map, partial(ask, port), CALLS, concurrency=200, progress=False)
        work = f"{len(CALLS):,} async calls of {CALL_SECONDS} s, 200 at once"
        yield Pair(work, "their sum", partial(side, call, CALLS), lambda: len(CALLS) * CALL_SECONDS, 0.05)
