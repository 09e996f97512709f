"""What 1,000 simulated workers cost their host, against the time that they work. The prefix is on a disk."""

import math
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import attrs

from arraynode import MapPhase, SubtaskPhase
from copilot import storage
from tests.benchmarks.harness import Pair
from tests.simulation.workers.world import WorkerWorld

WORKERS = 1000
WARM_UP_SECONDS, SECONDS = 140, 60


class Unchecked:
    """The simulation's checks compare each worker with every other, which would take most of the time."""

    def __getattr__(self, name):
        return lambda *_, **__: None


class BusyWorld(WorkerWorld):
    def draw_seconds(self, attempt):
        return self.lengths[0]

    def draw_fate(self, attempt, job):
        return "succeed"

    def draw_delay(self):
        return self.random.uniform(0, 20)


def host_load(seconds_each):
    """Return the host's CPU seconds, the store's requests and the items, each for one simulated second."""
    calm = {"troubles": (), "starts": ("run",), "fault_rate": 0, "seed": 0, "time_limit": math.inf}
    requests, cpu_seconds = Counter(), 0
    with tempfile.TemporaryDirectory() as prefix, ExitStack() as stack:
        size = int(WORKERS * 4 * (WARM_UP_SECONDS + SECONDS) / seconds_each)
        settings = {"has_outputs": False, "max_memory": None, "lengths": (seconds_each,)}
        world = BusyWorld(size=size, parallelism=WORKERS, output_prefix=prefix, **settings, **calm)
        world.checker, world.is_calm = Unchecked(), True
        world.spec = world.node.spec = attrs.evolve(world.spec, start_timeout_seconds=None)
        for name in ("read_bytes", "write_bytes", "names_in", "remove_file"):
            stack.enter_context(mock.patch.object(storage, name, counted(getattr(storage, name), requests)))
        for tick in range(5 * (WARM_UP_SECONDS + SECONDS)):
            if tick == 5 * WARM_UP_SECONDS:
                requests.clear()
                cpu_seconds, done_before = 0, world.status.counts()[SubtaskPhase.SUCCEEDED]
            world.tick(0.2)
            began = time.process_time()
            world.round()
            cpu_seconds += time.process_time() - began
        assert (world.status.phase, world.status.live) == (MapPhase.RUNNING, WORKERS)
        items = world.status.counts()[SubtaskPhase.SUCCEEDED] - done_before
    return cpu_seconds / SECONDS, requests.total() / SECONDS, items / SECONDS


def counted(call, requests):
    def count(*arguments):
        requests[call.__name__] += 1
        return call(*arguments)

    return count


@contextmanager
def many_workers(seconds_each):
    def ours():
        cores, requests, items = host_load(seconds_each)
        print(f"{items:,.0f} items and {requests:,.0f} requests a second")
        return cores

    yield Pair(f"{WORKERS:,} workers, items of {seconds_each} s", "one core", ours, lambda: 1, 1, "cores")
