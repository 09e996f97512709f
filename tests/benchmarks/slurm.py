"""Short items on the test Slurm, beside peers that pay for a job an item. Each side may fill both nodes."""

import logging
import operator
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest

import arraynode
from tests.benchmarks.harness import Pair, timed
from tests.benchmarks.python_map import side
from tests.cluster.slurm import Slurm
from tests.waiting import until

SIZE, PEER_SIZE, CPUS = 2000, 48, 8
DEFAULT = ("SchedulerParameters=batch_sched_delay=3,sched_min_interval=2,sched_interval=60",)
"""Slurm's own scheduling, which may hold a job for three seconds before it starts."""
EAGER = ()
"""The tests' scheduling, which starts a job as soon as a CPU is free."""


@contextmanager
def on_path(settings):
    with Slurm(*settings) as slurm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(slurm.programs), prepend=":")
        yield slurm


def pair(work, peer_name, ours, peer, slurm):
    def alone(run):
        until(lambda: not slurm.queue(), 60, 0.2)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            return run()

    return Pair(
        work=f"{SIZE:,} {work} ({peer_name} is timed on {PEER_SIZE} items, and scaled)",
        peer_name=peer_name,
        ours=lambda: alone(ours),
        peer=lambda: alone(peer) * SIZE / PEER_SIZE,
        target_ratio=1 / 10,
        size=SIZE,
    )


def run_commands():
    flags = f"--executor=slurm --range={SIZE} --batch={SIZE // CPUS} -j{CPUS}".split()
    command = [sys.executable, "-m", "arraynode", "run", *flags, "--", "echo", "{{item}}"]
    with open("printed", "w") as printed:
        seconds = timed(
            lambda: subprocess.run(command, stdout=printed, stderr=subprocess.DEVNULL, check=True)
        )
    assert Path("printed").read_text().split() == list(map(str, range(SIZE)))
    return seconds


def run_array():
    """Timed until the last output is there, since `sbatch --wait` would add its own slow polling."""
    outputs = [Path(f"{index}.out") for index in range(PEER_SIZE)]

    def run():
        flags = f"--array=0-{PEER_SIZE - 1}", "--output=%a.out", "--wrap=echo $SLURM_ARRAY_TASK_ID"
        subprocess.run(["sbatch", "--quiet", *flags], check=True)
        until(lambda: all(path.exists() and path.stat().st_size for path in outputs), 600, 0.05)

    seconds = timed(run)
    assert [int(path.read_text()) for path in outputs] == list(range(PEER_SIZE))
    return seconds


def call_ours():
    items = range(SIZE)
    return side(
        lambda: arraynode.map(operator.neg, items, executor="slurm", parallelism=CPUS, progress=False), items
    )


def call_submitit():
    import submitit

    logging.getLogger("submitit").setLevel(logging.ERROR)  # It warns that there is no sacct, and goes on.
    executor, items = submitit.SlurmExecutor("logs"), range(PEER_SIZE)
    return side(lambda: [job.result() for job in executor.map_array(operator.neg, items)], items)


@contextmanager
def sbatch_array(settings=DEFAULT):
    with on_path(settings) as slurm:
        yield pair("items that echo their index", "sbatch", run_commands, run_array, slurm)


@contextmanager
def submitit_array(settings=DEFAULT):
    with on_path(settings) as slurm:
        yield pair("trivial calls", "submitit", call_ours, call_submitit, slurm)
