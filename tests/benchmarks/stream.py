"""A host's peak memory over a long stream of items, and how far its reader runs ahead.

python -m tests.benchmarks.stream SIZE    runs one map, and prints its figures as JSON
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

from arraynode import ArraySpec, Host, MapPhase, SubtaskPhase, Task
from arraynode.hosting.stores.store import MemoryStore
from arraynode.storage.arrivals.stream import window_of
from arraynode.testing import SimulatedPods
from tests.benchmarks.harness import Pair

BATCH, PARALLELISM = 10, 200


class CountingStore(MemoryStore):
    admitted = 0

    def write(self, saved, *, replacing):
        super().write(saved, replacing=replacing)
        self.admitted = saved.status.size - saved.status.counts()[SubtaskPhase.PENDING]


def run_to_end(size):
    store, most_ahead = CountingStore(), 0

    def rows():
        nonlocal most_ahead
        for index in range(size):
            most_ahead = max(most_ahead, index + 1 - store.admitted)
            yield {"x": index}

    def run(spec, index, inputs):
        assert inputs == {"x": index}
        return {}

    task, started = Task(command=["nothing"], inputs={"x": "int"}), time.process_time()
    with tempfile.TemporaryDirectory() as prefix, Host(SimulatedPods(run=run), store) as host:
        policy = {"batch": BATCH, "parallelism": PARALLELISM}
        spec = ArraySpec(name="bench", task=task, items=rows(), output_prefix=prefix, **policy)
        status = host.submit(spec).wait()
        assert (status.phase, status.size) == (MapPhase.SUCCEEDED, size), status
        seconds = time.process_time() - started
    return {
        "cpu_seconds": round(seconds, 1),
        "peak_megabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 10**6, 1),
        "most_ahead": most_ahead,
        "window": window_of(spec),
    }


def peak_megabytes(size):
    figures = json.loads(subprocess.check_output([sys.executable, "-m", __name__, str(size)]))
    print(f"{size:,} items: {figures}")
    assert figures["most_ahead"] <= figures["window"]
    return figures["peak_megabytes"]


@contextmanager
def stream_memory():
    yield Pair(
        work="Peak memory of a host over 1,000,000 items from a generator",
        peer_name="at 100,000",
        ours=lambda: peak_megabytes(1_000_000),
        peer=lambda: peak_megabytes(100_000),
        target_ratio=1.5,
        unit="MB",
    )


if __name__ == "__main__":
    print(json.dumps(run_to_end(int(sys.argv[1]))))
