"""The joblib backend. joblib's own tests are run by `nox -s conformance`."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from joblib import Parallel, cpu_count, delayed, effective_n_jobs, parallel_config

import arraynode.joblib  # noqa: F401
from tests.waiting import is_gone, until

SEARCH = """
import json, os, sys, time
import arraynode.joblib, joblib
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV, cross_validate

class NotedForest(RandomForestClassifier):
    def fit(self, X, y):
        while self.max_depth == 4 and os.path.exists("hold"):
            time.sleep(0.05)
        with open("fits", "a") as fits:
            print(self.max_depth, os.environ.get("SLURM_JOB_ID", "here"), file=fits)
        return super().fit(X, y)

X, y = make_classification(200, random_state=0)
forest = NotedForest(5, max_depth=9, random_state=0)
with joblib.parallel_config(**json.loads(sys.argv[1])):
    search = GridSearchCV(forest, {"max_depth": [1, 2, 4]}, cv=3, n_jobs=2, refit=False).fit(X, y)
    scores = cross_validate(forest, X, y, cv=2, n_jobs=2)["test_score"]
print([search.cv_results_[f"split{n}_test_score"].tolist() for n in range(3)], scores.tolist())
"""
FITS = ["1"] * 3 + ["2"] * 3 + ["4"] * 3 + ["9"] * 2


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start_search(**config):
    Path("search.py").write_text(SEARCH)
    command = [sys.executable, "search.py", json.dumps(config)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def scores(**config):
    with start_search(**config) as search:
        printed = search.stdout.read()
    assert search.returncode == 0
    return printed


@pytest.fixture(scope="module")
def joblibs_scores(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("loky"))
        return scores()


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def noted(word):
    with open("ledger", "a") as ledger:
        print(word, file=ledger)
    return word


def workers_of(n_jobs=2):
    """The calls wait for each other, so each has a worker of its own."""

    def meet(folder):
        (folder / str(os.getpid())).touch()
        until(lambda: len(os.listdir(folder)) == n_jobs)
        return os.getpid()

    (folder := Path(f"meeting-{len(os.listdir())}")).mkdir()
    return set(Parallel(n_jobs, batch_size=1)(delayed(meet)(folder) for _ in range(n_jobs)))


def test_a_search_gives_joblibs_scores_and_a_new_process_fits_nothing_again(joblibs_scores):
    assert scores(backend="arraynode", dir="kept") == joblibs_scores
    assert scores(backend="arraynode", dir="kept") == joblibs_scores
    assert sorted(line.split()[0] for line in lines("fits")) == FITS


def test_on_slurm_a_killed_search_fits_only_what_was_left(slurm, joblibs_scores):
    config = {"backend": "arraynode", "executor": "slurm", "dir": "kept"}
    Path("hold").touch()
    with start_search(**config) as search:
        until(lambda: len(lines("fits")) == 6 or search.poll() is not None)
        search.kill()
    assert len(lines("fits")) == 6
    Path("hold").unlink()
    assert scores(**config) == joblibs_scores
    depths, jobs = zip(*map(str.split, lines("fits")), strict=True)
    assert (sorted(depths), "here" in jobs, slurm.queue()) == (FITS, False, [])


def test_workers_serve_each_call_of_a_config_and_go_with_it():
    with parallel_config(backend="arraynode"):
        first = workers_of(2)
        assert workers_of(2) == first
        more = workers_of(3)
    assert not first & more
    until(lambda: all(map(is_gone, first | more)))


@pytest.mark.parametrize("executor", ["local", "inline"])
def test_dir_finds_tasks_however_they_were_batched(executor):
    with parallel_config(backend="arraynode", dir="kept", executor=executor) as still_held:
        assert Parallel(2, batch_size=3)(map(delayed(noted), "abcdefg")) == list("abcdefg")
        assert Parallel(2)(map(delayed(noted), "a")) == ["a"]
    with parallel_config(backend="arraynode", dir="kept", executor=executor):
        assert Parallel(3, batch_size=2)(map(delayed(noted), "hgfedcbaa")) == list("hgfedcbaa")
    assert sorted(lines("ledger")) == list("aabcdefgh")
    del still_held


def test_a_generator_stays_open_while_another_call_uses_the_same_dir():
    with parallel_config(backend="arraynode", dir="kept"):
        results = Parallel(2, return_as="generator")(delayed(abs)(-n) for n in range(50))
        assert Parallel(3)(delayed(abs)(-n) for n in range(20)) == list(range(20))
        assert list(results) == list(range(50))


def test_a_seeded_generator_in_a_task_is_copied_as_it_is():
    generator = random.Random(0)
    tasks = [delayed(generator.random)(), delayed(random.Random.random)(generator)] * 2
    assert Parallel(2, backend="arraynode", batch_size=1)(tasks) == [random.Random(0).random()] * 4


def test_a_nested_call_stays_in_its_worker():
    def inner():
        pids = Parallel(2)(delayed(os.getpid)() for _ in range(3))
        with parallel_config(backend="arraynode", executor="slurm"):
            return {*pids, *Parallel(2)(delayed(os.getpid)() for _ in range(3))} == {os.getpid()}

    assert Parallel(2, backend="arraynode")([delayed(inner)()]) == [True]


@pytest.mark.parametrize(
    ("options", "n_jobs", "expected"),
    [
        ({}, -1, cpu_count()),
        ({"executor": "slurm", "parallelism": 50}, -1, 50),
        ({"executor": "slurm", "parallelism": 50}, 7, 7),
        ({"executor": "slurm", "parallelism": 1}, -1, 2),
        ({"gpus": [0, 1, 2, 3]}, -2, 3),
    ],
)
def test_a_negative_n_jobs_counts_from_the_parallelism(options, n_jobs, expected):
    with parallel_config(backend="arraynode", **options):
        assert effective_n_jobs(n_jobs) == expected


@pytest.mark.parametrize(
    ("config", "call", "task", "error"),
    [
        ({}, {}, delayed(divmod)(1, 0), ZeroDivisionError),
        ({}, {}, delayed(os._exit)(1), ChildProcessError),
        ({}, {"timeout": 0.1}, delayed(time.sleep)(600), multiprocessing.TimeoutError),
        ({"timeout": 0.5}, {}, delayed(time.sleep)(600), TimeoutError),
    ],
)
def test_an_error_ends_the_other_tasks_and_the_next_call_works(config, call, task, error):
    with parallel_config(backend="arraynode", dir="kept", **config):
        with pytest.raises(error):
            Parallel(2, **call)([task, delayed(time.sleep)(600)])
        assert Parallel(2)(delayed(abs)(n) for n in (-1, -2)) == [1, 2]


def test_inner_max_num_threads_holds_beside_an_initializer(monkeypatch):
    def threads():
        import numpy  # noqa: F401
        import threadpoolctl

        return os.environ["OMP_NUM_THREADS"], {
            each["num_threads"] for each in threadpoolctl.threadpool_info()
        }

    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    with parallel_config(backend="arraynode", inner_max_num_threads=1, initializer=noted, initargs=["begun"]):
        assert Parallel(2)([delayed(threads)()]) == [("1", {1})]
    assert set(lines("ledger")) == {"begun"}


def test_inline_tasks_run_in_this_thread_however_many_they_are():
    seen = []
    with parallel_config(backend="arraynode", executor="inline"):
        Parallel(2)(delayed(seen.append)(n) for n in range(1000))
        with pytest.raises(ZeroDivisionError):
            Parallel(2)([delayed(divmod)(1, 0), delayed(seen.clear)()])
    assert seen == list(range(1000))


@pytest.mark.parametrize("keyword", ["setup", "concurrency", "partition", "misspelt"])
def test_a_keyword_that_does_not_fit_is_refused_by_name(keyword):
    with parallel_config(backend="arraynode", **{keyword: None}), pytest.raises(TypeError, match=keyword):
        Parallel(2)([delayed(abs)(1)])


def test_a_generator_in_a_closure_gives_each_task_other_numbers_and_each_run_the_same():
    def draws():
        rng = random.Random(7)
        with parallel_config(backend="arraynode"):
            return Parallel(2)(delayed(lambda _: rng.random())(n) for n in range(100))

    first = draws()
    assert len(set(first)) == 100
    assert draws() == first
