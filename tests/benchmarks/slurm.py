"""Maps on the test Slurm: beside peers that pay for a job an item, and on workers."""

import logging
import operator
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path

import pytest

import arraynode
from tests.benchmarks.harness import Pair, timed
from tests.benchmarks.python_map import side
from tests.cluster.slurm import Slurm
from tests.waiting import until

SIZE, PEER_SIZE, CPUS = 2000, 48, 8
SLOTS, MANY = 4, 10_000
DEFAULT = ("SchedulerParameters=batch_sched_delay=3,sched_min_interval=2,sched_interval=60",)
"""Slurm's own scheduling, which may hold a job for three seconds before it starts."""
EAGER = ()
"""The tests' scheduling, which starts a job as soon as a CPU is free."""


@contextmanager
def on_path(settings):
    with Slurm(*settings) as slurm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(slurm.programs), prepend=":")
        yield slurm


def alone(slurm, run):
    until(lambda: not slurm.queue(), 60, 0.2)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return run()


def pair(work, peer_name, ours, peer, slurm):
    return Pair(
        work=f"{SIZE:,} {work} ({peer_name} is timed on {PEER_SIZE} items, and scaled)",
        peer_name=peer_name,
        ours=lambda: alone(slurm, ours),
        peer=lambda: alone(slurm, peer) * SIZE / PEER_SIZE,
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


def printed_by(*arguments):
    command = [sys.executable, "-m", "arraynode", "run", "--executor=slurm", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def idle_percent(flags):
    """From the first item's start to the last one's end. A task's time is what it measures itself."""
    sleeps = ["0.2"] * 80 + ["4"] * 8 + ["0.2"] * 120
    Path("sleeps.txt").write_text("\n".join(sleeps))
    script = "echo $EPOCHREALTIME; sleep {{item}}; echo $EPOCHREALTIME"
    times = list(map(float, printed_by(*flags, "--items=sleeps.txt", "--", "bash", "-c", script).split()))
    assert len(times) == 2 * len(sleeps)
    return 100 - 100 * (sum(times[1::2]) - sum(times[::2])) / (SLOTS * (max(times) - min(times)))


@contextmanager
def slots_in_use(*flags):
    with on_path(DEFAULT) as slurm:
        yield Pair(
            work=f"Idle time of {SLOTS} slots, with 8 slow items in a row among 200, under {' '.join(flags)}",
            peer_name="all the time",
            ours=lambda: alone(slurm, partial(idle_percent, flags)),
            peer=lambda: 100,
            target_ratio=0.15,
            unit="%",
        )


def longest_delay():
    task = arraynode.Task(command=["bash", "-c", "sleep 1; echo $EPOCHREALTIME"], inputs={"n": "int"})
    spec = arraynode.ArraySpec(
        name="delay", task=task, items={"n": range(60)}, output_prefix="out", batch="auto", parallelism=SLOTS
    )
    with arraynode.SlurmExecutor() as executor, arraynode.Host(executor) as host:
        results = host.submit(spec).follow(ordered=False)
        return max(time.time() - float(result.outputs["stdout"]) for result in results)


@contextmanager
def result_delay():
    with on_path(DEFAULT) as slurm:
        yield Pair(
            work=f"The longest time from an item's end to its result, of 60 items on {SLOTS} workers",
            peer_name="Slurm's poll",
            ours=lambda: alone(slurm, longest_delay),
            peer=lambda: 10,
            target_ratio=2 / 10,
        )


def many_on_a_worker():
    flags = f"--range={MANY}", "-j1", f"--cpu={SLOTS}", f"--slots={SLOTS}"
    return timed(lambda: printed_by(*flags, "--", shutil.which("true"), "{{item}}"))


def many_on_hyperqueue():
    """Its Python package can start a worker only in the server's own process, so one job holds both."""
    Path("items").write_text("".join(f"{number}\n" for number in range(MANY)))
    program = [sys.executable, "-P", str(Path(__file__).with_name("on_hyperqueue.py")), shutil.which("true")]
    script = f"{shlex.join(program)} {SLOTS} <items; echo $? >code; mv code ended"

    def run():
        subprocess.run(["sbatch", "--quiet", f"--cpus-per-task={SLOTS}", f"--wrap={script}"], check=True)
        until(Path("ended").exists, 600, 0.05)

    seconds = timed(run)
    assert Path("ended").read_text() == "0\n"
    return seconds


@contextmanager
def hyperqueue_in_a_job():
    """Jobs start at once, since a wait of up to three seconds would blur either side."""
    with on_path(EAGER) as slurm:
        yield Pair(
            work=f"{MANY:,} runs of true in one job of {SLOTS} CPUs",
            peer_name="HyperQueue",
            ours=lambda: alone(slurm, many_on_a_worker),
            peer=lambda: alone(slurm, many_on_hyperqueue),
            target_ratio=1,
            size=MANY,
        )
