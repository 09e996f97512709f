"""The command line beside GNU parallel, xargs, HyperQueue and a bare Python."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks.harness import Pair, timed

RUNS = 5000
XARGS_RUNS = 20_000
STARTS = 20
FILES = 100_000
ARRAYNODE = str(Path(sys.executable).with_name("arraynode"))
WORK = "{:,} runs of true, 2 at a time"


def seconds_of(*command, times=1, runs=RUNS):
    numbers = "".join(f"{number}\n" for number in range(runs))
    with tempfile.TemporaryDirectory() as scratch:

        def run():
            for _ in range(times):
                subprocess.run(
                    command, cwd=scratch, input=numbers, text=True, check=True, capture_output=True
                )

        return timed(run)


def ours(runs=RUNS):
    # By its path, so that no side can use a shell's built-in.
    return seconds_of(
        ARRAYNODE, "run", "--dir=run", "--items=-", "-j2", "--", shutil.which("true"), "{{item}}", runs=runs
    )


@contextmanager
def gnu_parallel():
    peer = ["parallel", "--joblog", "log", "-j2", shutil.which("true")]
    yield Pair(WORK.format(RUNS), "parallel", ours, lambda: seconds_of(*peer), target_ratio=1 / 4)


@contextmanager
def xargs():
    peer = ["xargs", "-P2", "-n1", shutil.which("true")]
    yield Pair(
        WORK.format(XARGS_RUNS),
        "xargs",
        lambda: ours(XARGS_RUNS),
        lambda: seconds_of(*peer, runs=XARGS_RUNS),
        target_ratio=1 / 0.8,
    )


@contextmanager
def hyperqueue():
    """It keeps each task's stdout and stderr, as it does by default, but no journal."""
    peer = [sys.executable, "-P", Path(__file__).with_name("on_hyperqueue.py"), shutil.which("true"), "2"]
    yield Pair(WORK.format(RUNS), "HyperQueue", ours, lambda: seconds_of(*peer), target_ratio=1)


@contextmanager
def unchanged_run():
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "in").mkdir()
        for number in range(FILES):
            Path(scratch, "in", f"{number}.txt").write_text(f"{number}\n" * 100)

        def seconds_in(folder):
            command = ARRAYNODE, "run", f"--dir={folder}", "--glob=in/*", "-j2", "--", "wc", "-l", "{{item}}"
            return timed(lambda: subprocess.run(command, cwd=scratch, check=True, capture_output=True))

        def first():
            shutil.rmtree(Path(scratch, "first"), ignore_errors=True)
            return seconds_in("first")

        seconds_in("again")
        work = f"A repeated run of {FILES:,} files that have not changed"
        yield Pair(work, "the first run", lambda: seconds_in("again"), first, target_ratio=0.1)


@contextmanager
def start_up():
    yield Pair(
        work=f"{STARTS} runs of arraynode --help",
        peer_name="bare Python",
        ours=lambda: seconds_of(ARRAYNODE, "--help", times=STARTS),
        peer=lambda: seconds_of(sys.executable, "-c", "pass", times=STARTS),
        target_ratio=10,
    )
