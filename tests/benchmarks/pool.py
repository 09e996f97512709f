"""`Pool` and the joblib backend, beside joblib's own. Each search is a program of its own."""

import operator
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

import arraynode
from tests.benchmarks.harness import Pair, timed

MAPS, ITEMS, WORKERS = 200, range(8), 4
SEARCH_WORK = f"A search of 12 fits on one 400 MB array, {WORKERS} workers"
SEARCH = f"""
import sys, joblib, numpy
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

if sys.argv[1] == "arraynode":
    import arraynode.joblib
X = numpy.random.default_rng(0).random((500_000, 100))
# Small folds keep each fit's own copy from hiding what the backend does with the array.
folds = [(numpy.arange(n, len(X), 10), numpy.arange(n + 5, len(X), 50)) for n in range(3)]
search = GridSearchCV(Ridge(), {{"alpha": [1, 1e2, 1e4, 1e6]}}, cv=folds, n_jobs={WORKERS}, refit=False)
with joblib.parallel_config(backend=sys.argv[1]):
    assert search.fit(X, X[:, 0] + X[:, 1]).best_params_ == {{"alpha": 1}}
"""


def search_command(backend):
    return [sys.executable, "-c", SEARCH, backend]


def shared_files_of(process):
    """The bytes of each file in memory that it has open or mapped, by inode."""
    folder = Path(f"/proc/{process.pid}")
    paths = [each for each in (folder / "fd").iterdir() if os.readlink(each).startswith("/memfd:")]
    paths += Path("/dev/shm").glob(f"joblib_*_{process.pid}_*/*")
    return {(stat := path.stat()).st_ino: stat.st_blocks * 512 for path in paths}


def memory_of_tree(root):
    """PSS misses the pages of a shared file that nobody has touched, so such files count whole, and once."""
    private, files = 0, {}
    for process in [root, *root.children(recursive=True)]:
        with suppress(OSError, psutil.Error, KeyError):
            rows = map(str.split, Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines())
            sizes = {row[0]: row[1] for row in rows}
            private += (int(sizes["Pss:"]) - int(sizes["Pss_Shmem:"])) * 1024
            files |= shared_files_of(process)
    return private + sum(files.values())


def peak_megabytes(backend):
    peak, env = 0, os.environ | {"JOBLIB_TEMP_FOLDER": "/dev/shm"}
    with psutil.Popen(search_command(backend), env=env) as search:
        while search.poll() is None:
            peak = max(peak, memory_of_tree(search))
            time.sleep(0.02)
    assert search.returncode == 0
    return peak / 1e6


def search_seconds(backend):
    return timed(partial(subprocess.check_call, search_command(backend)))


def many_maps(one_map):
    for _ in range(MAPS):
        assert list(one_map()) == [-item for item in ITEMS]


def in_a_pool():
    with arraynode.Pool(WORKERS) as pool:
        many_maps(lambda: pool.map(operator.neg, ITEMS))


def with_joblib():
    from joblib import Parallel, delayed
    from joblib.externals.loky import get_reusable_executor

    with Parallel(WORKERS) as parallel:
        many_maps(lambda: parallel(map(delayed(operator.neg), ITEMS)))
    get_reusable_executor(reuse=True).shutdown()


@contextmanager
def search_memory():
    ours, theirs = partial(peak_megabytes, "arraynode"), partial(peak_megabytes, "loky")
    yield Pair(f"{SEARCH_WORK}: peak memory", "joblib", ours, theirs, 1.0, unit="MB")


@contextmanager
def search_time():
    ours, theirs = partial(search_seconds, "arraynode"), partial(search_seconds, "loky")
    yield Pair(SEARCH_WORK, "joblib", ours, theirs, 1.0)


@contextmanager
def small_maps():
    work = f"{MAPS} maps of {len(ITEMS)} small items, on the same {WORKERS} workers"
    yield Pair(work, "joblib", partial(timed, in_a_pool), partial(timed, with_joblib), 1.0)
