"""A real node, pool and job table, with simulated workers, over a bucket that fails between any two calls."""

import heapq
import json
import math
from collections import defaultdict
from contextlib import contextmanager, suppress
from random import Random
from unittest import mock

from attrs import evolve

from arraynode import ArrayNode, ArraySpec, PodOptions, Status, Task
from arraynode.background import Background
from arraynode.executors.pool import crew
from arraynode.executors.pool.pools import WorkerPools
from arraynode.executors.table.table import JobTable, Lanes
from arraynode.storage.records import pieces
from arraynode.testing import Crash, Fault, Faults, FaultyStore
from copilot.worker import shift
from tests.simulation import bucket
from tests.simulation.checker import require
from tests.simulation.workers.checker import WorkerChecker
from tests.simulation.workers.cluster import CRASHED, EVICTED, WorkerCluster

SETTINGS = {
    "size": [6, 1, 3, 12, 30],
    "parallelism": [2, 1, 3],
    "slots": [None, None, 2, 3],
    "retries": [1, 0],
    "system_retries": [3, 0, 1],
    "keep_going": [True, True, False],
    "interruptible": [False, True],
    "has_outputs": [False, True],
    "max_memory": [None, "2Mi"],
    "time_limit": [math.inf, math.inf, 14],
    "lengths": [(0.05,), (0.05, 0.05, 0.05, 4), (0.5, 1.5), (0.05, 0.05, 0.3, 11)],
    "troubles": [(), ("fail",), ("poison",), ("oom",), ("fail", "poison", "oom", "oom kills all")],
    "starts": [("run",), ("run",), ("run", "run", "run", "crash", "stuck", "unschedulable")],
    "fault_rate": [0, 0.01, 0.04],
    "seed": range(10**6),
}

ACTIONS = {
    "wait": {"seconds": [1, 1, 2, 4]},
    "inject": {"fault": list(Fault), "times": [1, 2], "after": [0, 1, 2, 5, 9]},
    "restart": {"after_seconds": [0, 0, 3, 15]},
    "disrupt": {"how": ["evict", "kill", "delete", "lose"]},
    "set_quota": {"pods": [math.inf, 0, 1]},
    "limit_slots": {"slots": [None, 0, 1, -1]},
    "scale": {"parallelism": [1, 2, 3], "slots": [None, 2]},
    "suspend": {"suspend": [True, False, False]},
    "land_late_create": {},
    "abort": {},
    "retry": {},
}
WEIGHTS = {"wait": 30, "inject": 6, "restart": 5, "disrupt": 8, "abort": 0.5, "retry": 3}


@contextmanager
def in_miniature():
    """A second a look makes a schedule short, and the others are so low that a few items reach them."""
    with (
        bucket.in_miniature(),
        mock.patch.multiple(crew, _DISK_INTERVAL_SECONDS=1, _BUCKET_INTERVAL_SECONDS=1, _MOST_HELD=5),
        mock.patch.multiple(pieces, PAGE_LENGTH=8, _PROBE_SECONDS=1e9),
        mock.patch.object(shift, "IDLE_SECONDS", 12),
    ):
        yield


class SteppedExecutor:
    """As `BackendExecutor`, with no threads. The four methods are left out, as no node may call them."""

    def __init__(self, cluster):
        self.lane = Background("simulated", 1, cluster.traits.clock)
        table = JobTable(cluster, Lanes(self.lane, self.lane, self.lane))
        self.traits, self.assign = table.traits, WorkerPools(table, self.lane).assign

    def takes_ranges(self, spec):
        return True


class WorkerWorld:
    def __init__(
        self,
        *,
        size,
        has_outputs,
        max_memory,
        time_limit,
        lengths,
        troubles,
        starts,
        fault_rate,
        seed,
        **policy,
    ):
        bucket.Bucket.folders.clear()
        self.spec = ArraySpec(
            name="workers",
            task=Task(command=["work"], inputs={"x": "int"}, outputs={"y": "str"} if has_outputs else {}),
            items={"x": range(size)},
            pod=PodOptions(resources={"memory": "1Mi"}, max_memory=max_memory),
            batch="auto",
            start_timeout_seconds=4,
            unschedulable_timeout_seconds=4,
            **{"output_prefix": bucket.PREFIX} | policy,
        )
        self.random, self.faults = Random(seed), Faults(fault_rate, seed)
        self.time_limit, self.lengths, self.troubles, self.starts = time_limit, lengths, troubles, starts
        self.natures = defaultdict(
            lambda: self.random.choice([*troubles, *["succeed"] * (3 * len(troubles) + 1)])
        )
        self.seconds = defaultdict(lambda: self.random.choice(self.lengths))
        # In one world of four, some items never end, and a user aborts those and one more.
        self.user, self.aborted = Random(seed), set()
        self.to_abort = self.user.choices(range(size), k=3) if seed % 4 == 1 else []
        self.seconds.update(dict.fromkeys(self.to_abort[1:], 1e6))
        self.is_calm, self.was_aborted, self.slots, self.request = False, False, None, None
        self.cluster, self.lost_workers, self.late_creates = WorkerCluster(self), [], []
        self.checker = WorkerChecker(self)
        self.status, self.token = Status.initial(self.spec), 0
        self.store = FaultyStore(self.status.to_dict(), self.faults)
        self.restart()

    # What the workers ask.

    def draw_start(self, job):
        start = "run" if self.is_calm else self.random.choice(self.starts)
        return "run" if start == "unschedulable" and not job.spot else start

    def draw_delay(self):
        return self.random.choice([0, 0, 1, 3])

    def draw_seconds(self, attempt):
        return self.seconds[attempt.index]

    def draw_fate(self, attempt, job):
        """An item that kills its worker does so every time, unless more memory mends that."""
        nature = self.natures[attempt.index]
        is_mended = job.memory_doublings if nature.startswith("oom") else nature == "fail" and attempt.number
        return "succeed" if is_mended else nature

    def is_store_away(self):
        return self.faults.strikes(Fault.SAVE_LOST)

    def held_by_lost(self):
        return [each.ever_held for each in self.lost_workers]

    # The host.

    def meet_storage(self):
        """Between two of the pool's calls the workers go on, the bucket may fail, and the host may die."""
        bucket.Bucket.meet = None
        try:
            if self.random.random() < 0.03:
                self.tick(0.5)
            if self.faults.strikes(Fault.CRASH) and self.random.random() < 0.3:
                raise Crash
            if self.faults.strikes(Fault.SINK_DOWN):
                raise ConnectionError("injected fault")
        finally:
            bucket.Bucket.meet = self.meet_storage

    def run_threads(self):
        calls, later = self.executor.lane._calls, []
        bucket.Bucket.meet = None if self.is_calm else self.meet_storage
        try:
            for _ in range(200):
                if not calls or calls[0][0] > self.cluster.now + 0.1:
                    break
                call = heapq.heappop(calls)
                later.append(call) if not self.is_calm and self.random.random() < 0.05 else call[2]()
        finally:
            bucket.Bucket.meet = None
        for call in later:
            heapq.heappush(calls, call)

    def round(self):
        try:
            self.run_threads()
            token, saved = self.store.read(fresh=self.is_first_round)
            given = self.status if token == self.token else Status.from_dict(saved)
            self.is_first_round, request, self.request = False, self.request, None
            result = request(given) if request else self.node.reconcile(given, self.slots)
            require(
                "unexpected" not in result.status.waiting, "the pool raises nothing", result.status.waiting
            )
            if result.status != given:
                with suppress(ConnectionError):
                    self.store.save(token, result.status.to_dict())
        except Crash:
            self.restart()
            result = None
        if (token := len(self.store._history) - 1) != self.token:
            self.token, self.status = token, Status.from_dict(json.loads(self.store._history[token]))
            self.checker.status_saved(self.status)
        return result

    def live(self):
        return {worker.number: sorted(map(tuple, worker.held())) for worker in self.cluster.workers}

    def tick(self, seconds):
        self.cluster.tick(seconds)
        for worker in self.lost_workers:
            worker.ever_held |= worker.held()
        for name, (job, deadline) in list(self.cluster.unanswered.items()):
            del self.cluster.unanswered[name]
            if self.cluster.now < deadline and self.random.random() < 0.5:
                self.cluster.create(job, is_late=True)
            else:
                self.late_creates.append(job)

    def step(self, action, **arguments):
        getattr(self, action)(**arguments)
        if self.to_abort and self.user.random() < 0.15:
            self.abort_item()
        self.round()

    def finish(self):
        self.faults.stop()
        self.is_calm, self.slots, self.cluster.quota = True, None, math.inf
        self.suspend(False)
        while self.to_abort:
            self.abort_item()
        for _ in range(3000):
            if (wait := self.round().requeue_after) is None and not self.has_listed_workers():
                break
            if wait != 0:
                self.tick(1)
        self.checker.finished(self.status, self.node.results(self.status))

    def has_listed_workers(self):
        """A map that is done hears of a late job only from a poll, which may be backing off."""
        return any(not each.is_lost for each in self.cluster.listed.values())

    # The actions.

    def wait(self, seconds):
        for _ in range(seconds - 1):
            self.tick(1)
            self.round()
        self.tick(1)

    def inject(self, fault, times, after):
        self.faults.arm(fault, times, after)

    def restart(self, after_seconds=0):
        self.late_creates += [job for job, _ in self.cluster.unanswered.values()]
        self.cluster.unanswered.clear()
        for _ in range(after_seconds):
            self.tick(1)
        self.executor, self.is_first_round = SteppedExecutor(self.cluster), True
        self.node = ArrayNode(self.spec, executor=self.executor, clock=self.cluster.traits.clock)
        at_once = bucket.Background(is_slow=lambda: False, draw_outage=lambda: None, start_reader=None)
        self.node._transfers = evolve(self.node._transfers, background=at_once)

    def disrupt(self, how):
        alive = [pair for pair in self.cluster.listed.items() if pair[1].is_alive and not pair[1].is_lost]
        if not alive:
            return
        name, worker = self.random.choice(alive)
        if how == "evict":
            worker.terminate(EVICTED)
        elif how == "lose":
            worker.ever_held = worker.held() | set(worker.stored.running if worker.stored else ())
            self.lost_workers.append(worker)
            self.checker.lost()
            worker.lose(self.cluster.now)
        else:
            worker.end(CRASHED)
            if how == "delete":
                del self.cluster.listed[name]

    def set_quota(self, pods):
        self.cluster.quota = pods

    def limit_slots(self, slots):
        self.slots = slots

    def scale(self, parallelism, slots):
        self.spec = self.node.spec = evolve(self.spec, parallelism=parallelism, slots=slots)
        self.checker.most_workers = max(self.checker.most_workers, parallelism)

    def suspend(self, suspend):
        self.spec = self.node.spec = evolve(self.spec, suspend=suspend)

    def land_late_create(self):
        if self.late_creates:
            self.cluster.create(self.late_creates.pop(), is_late=True)

    def abort(self):
        self.was_aborted, self.request = True, self.node.abort

    def abort_item(self):
        self.aborted.add(self.to_abort.pop())
        self.spec = self.node.spec = evolve(self.spec, abort_items=",".join(map(str, self.aborted)))

    def retry(self):
        if self.status.done:
            self.is_first_round, self.request = True, self.node.retry
