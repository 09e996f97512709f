"""`executor="slurm"`, on a real Slurm."""

import os
import queue
import subprocess
import sys

import pytest

import arraynode
from tests.waiting import until


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_map_gives_the_local_results_and_leaves_nothing(slurm, tmp_path):
    def scale(factor, x):
        return {"scaled": factor // x}

    def results(**options):
        each = arraynode.map(scale, range(-20, 20), setup=lambda: 60, errors="return", **options)
        return list(map(repr, each))

    assert results(executor="slurm", parallelism=2, batch=20) == results()
    assert (slurm.queue(), list(tmp_path.iterdir())) == ([], [])


def test_imap_takes_the_flags_as_keywords_and_dir_keeps_its_results(slurm, tmp_path):
    def where(x):
        names = "SLURM_JOB_PARTITION", "SLURMD_NODENAME", "SLURM_MEM_PER_NODE", "WORD"
        return x, os.getcwd(), *map(os.getenv, names), os.environ["SLURM_JOB_ID"]

    def results():
        options = {"partition": "main", "sbatch": ["--nodelist=n2"], "memory": "300Mi", "env": {"WORD": "w"}}
        return list(arraynode.imap(where, iter("ab"), executor="slurm", dir="kept", **options))

    first = results()
    assert [each[:-1] for each in first] == [(x, str(tmp_path), "main", "n2", "300", "w") for x in "ab"]
    assert results() == first


def test_a_bad_partition_raises_slurms_reason(slurm, tmp_path):
    with pytest.raises(Exception, match=r"(?i)invalid partition"):
        arraynode.map(abs, [1, 2], executor="slurm", partition="absent")
    assert not list(tmp_path.iterdir())


def test_a_machine_with_no_slurm_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match="sbatch is not on PATH"):
        arraynode.map(abs, [1], executor="slurm")
    assert not list(tmp_path.iterdir())
    with arraynode.SlurmExecutor() as executor, pytest.raises(RuntimeError, match="squeue is not on PATH"):
        arraynode.map(abs, [1], executor=executor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "slurm", "image": "i"}, "'image'"),
        ({"partition": "p"}, "'partition'"),
        ({"executor": "slurm", "sbatch": "--qos=low"}, "sbatch"),
        ({"executor": "slurm", "partition": 3}, "partition"),
    ],
)
def test_keywords_that_do_not_fit_are_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        arraynode.imap(abs, [1], **options)


def test_imap_streams_through_workers_that_last(slurm):
    """The source gives each item only once it has the result before."""
    feedback, results = queue.SimpleQueue(), []
    feedback.put(1)
    double = lambda token, x: (2 * x, token)  # noqa: E731
    options = {"executor": "slurm", "parallelism": 1, "setup": lambda: os.urandom(8)}
    for result in arraynode.imap(double, iter(feedback.get, None), **options):
        results.append(result)
        feedback.put(result[0] if len(results) < 3 else None)
    assert results == [(each, results[0][1]) for each in (2, 4, 8)]


KILLED = """
import arraynode, os, sys, time

def call(x):
    with open("ledger", "a") as file:
        print(x, file=file)
    while x >= 2 and not os.path.exists("go"):
        time.sleep(0.05)
    return -x

items = list(map(int, sys.argv[2:]))
print(list(getattr(arraynode, sys.argv[1])(call, items, executor="slurm", parallelism=2, dir="kept")))
"""


@pytest.mark.parametrize("how", ["map", "imap"])
def test_calls_that_went_on_without_their_caller_are_not_made_again(slurm, tmp_path, how):
    (ledger := tmp_path / "ledger").touch()
    with subprocess.Popen([sys.executable, "-c", KILLED, how, *"012345"]) as caller:
        try:
            until(lambda: len(ledger.read_text().split()) == 4, 90)
        finally:
            caller.kill()
    (tmp_path / "go").touch()
    again = subprocess.check_output([sys.executable, "-c", KILLED, how, *"6543210"], timeout=120)
    assert again == b"[-6, -5, -4, -3, -2, -1, 0]\n"
    assert sorted(ledger.read_text().split()) == list("0123456")
    assert slurm.queue() == []
    assert {each.suffix for each in (tmp_path / "kept/data").iterdir()} == {".calls"}
