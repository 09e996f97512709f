"""The engine alone, on simulated pods: what a round and a subtask cost, and how large a status is.

python -m tests.benchmarks.engine SIZE retried|random    runs one map, and prints its figures as JSON
"""

import json
import resource
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from random import Random

from attrs import evolve
from bitarray import bitarray

from arraynode import ArrayNode, ArraySpec, Status, SubtaskPhase
from arraynode.core.packed import PackedArray
from arraynode.testing import MemorySink, SimulatedPods
from tests.benchmarks.harness import Pair

CHANGES = 100
MAX_MEGABYTES = 500


def one_percent_retried(size):
    retried = bitarray(size)
    retried[Random(1).sample(range(size), size // 100)] = 1
    return {"retries": 1}, lambda index, attempt: "fail" if retried[index] and not attempt else "succeed"


def all_random(size):
    """Each subtask takes from 1 to 4 attempts, and the last succeeds or fails, all with equal odds."""
    fates = Random(1).randbytes(size)

    def outcome(index, attempt):
        if attempt < fates[index] & 3:
            return "fail"
        return "succeed" if fates[index] & 4 else "permanent"

    return {"retries": 3, "keep_going": True}, outcome


CASES = {"retried": one_percent_retried, "random": all_random}


def run_to_end(size, case):
    policy, outcome = CASES[case](size)
    spec = ArraySpec(name="bench", size=size, parallelism=10_000, **policy)
    pods = SimulatedPods(outcome)
    node = ArrayNode(spec, executor=pods, sink=MemorySink(), clock=pods.clock)
    started, saved = time.process_time(), json.dumps(Status.initial(spec).to_dict())
    while not (status := Status.from_dict(json.loads(saved))).done:
        saved = json.dumps(node.reconcile(status).status.to_dict())
        pods.tick()
    counts = status.counts()
    assert counts[SubtaskPhase.SUCCEEDED] + counts[SubtaskPhase.FAILED] == size
    return {
        "seconds": time.process_time() - started,
        "status_bytes": len(saved),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6,
    }


def half_done(spec):
    """The status of a map whose first half has succeeded, a random 1% of it after a retry."""
    status, half = Status.initial(spec), range(spec.size // 2)
    blank = PackedArray.flags(spec.size)
    columns = evolve(
        status.columns,
        phase=blank.put(dict.fromkeys(half, SubtaskPhase.SUCCEEDED.value)),
        attempt=blank.put(dict.fromkeys(Random(1).sample(half, len(half) // 100), 1)),
        due=status.columns.due.put(dict.fromkeys(half, 0)),
    )
    return evolve(status, columns=columns)


def round_seconds(size):
    """The median time to load, reconcile and store, over the rounds in which 100 pods have ended."""
    spec = ArraySpec(name="bench", size=size, parallelism=CHANGES)
    pods = SimulatedPods()
    node = ArrayNode(spec, executor=pods, sink=MemorySink(), clock=pods.clock)
    saved, times = json.dumps(half_done(spec).to_dict()), []
    while len(times) < 40:
        started = time.perf_counter()
        before = Status.from_dict(json.loads(saved))
        after = node.reconcile(before).status
        saved = json.dumps(after.to_dict())
        seconds = time.perf_counter() - started
        if after.counts()[SubtaskPhase.SUCCEEDED] - before.counts()[SubtaskPhase.SUCCEEDED] == CHANGES:
            times.append(seconds)
        pods.tick(3)
    return statistics.median(times)


@contextmanager
def round_cost():
    yield Pair(
        work="1,000 rounds with 100 changes, at 1,000,000 subtasks",
        peer_name="at 10,000",
        ours=lambda: round_seconds(1_000_000) * 1000,
        peer=lambda: round_seconds(10_000) * 1000,
        target_ratio=10,
    )


def figures_of(size, case="retried"):
    """In a process of its own, so that the peak memory is this map's."""
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__, str(size), case]))


@contextmanager
def subtask_cost():
    def seconds_a_million(size):
        figures = figures_of(size)
        print(f"{size:,} subtasks: {figures}")
        assert figures["peak_megabytes"] < MAX_MEGABYTES
        return figures["seconds"] * 1_000_000 / size

    yield Pair(
        work="CPU time for each million of 10,000,000 simulated subtasks",
        peer_name="at 100,000",
        ours=lambda: seconds_a_million(10_000_000),
        peer=lambda: seconds_a_million(100_000),
        target_ratio=1.5,
    )


if __name__ == "__main__":
    print(json.dumps(run_to_end(int(sys.argv[1]), sys.argv[2])))
