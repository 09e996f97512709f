"""Two real hosts of one map on simulated pods, and the tables from which their faults are drawn."""

import math
from contextlib import ExitStack, contextmanager
from functools import cache
from random import Random
from types import SimpleNamespace
from unittest import mock

from greenlet import GreenletExit

from arraynode import ArraySpec, PodOptions, background
from arraynode.executors.backend import map_id
from arraynode.hosting.loop import ownership, rounds
from arraynode.hosting.stores.store import MemoryStore
from arraynode.storage.prefix import lease
from arraynode.storage.records import pieces, recent
from arraynode.testing.cluster import SimulatedCluster
from arraynode.testing.pod import EVICTED
from copilot.storage import remote
from tests.simulation import bucket
from tests.simulation.checker import require
from tests.simulation.hosts import threads
from tests.simulation.hosts.checker import ACTS, HostsChecker, is_lease, shown
from tests.simulation.hosts.host import BucketOfHosts, SimulatedHost
from tests.simulation.hosts.threads import Scheduler, YieldingLock, current_process

LEASE_SECONDS = 4
MISHAPS = ("pause", "pause", "pause", "stall", "stall", "crash", "refuse", "lose answer", "outage")
SETTINGS = {
    "size": [2, 1, 3],
    "parallelism": [1, 2],
    "retries": [1, 0],
    "system_retries": [0, 1],
    "keep_going": [False, True],
    "has_task": [False, False, True],
    "stores": ["shared", "separate"],
    "troubles": [(), ("fail",), ("fail", "evict")],
    "hangs": [False, False, True],
    "start_together": [False, True],
    "latency_seconds": [0, 0, 0.001, 0.05],
    "one_machine": [False, False, False, True],
    "mishaps": [MISHAPS, MISHAPS, ("pause",), ("stall",), ("refuse", "lose answer", "outage", "pause")],
    "mishap_count": [0, 1, 2, 3, 5],
    "strikes": ["anywhere", "anywhere", "acts", "leases", "clocks"],
    "seed": range(10**6),
}
"""With `hangs`, the first attempt runs until the faults have stopped, and then it is evicted.
On `one_machine`, a host can tell that the other has died.
A pause stops a whole host, and a stall only the thread that it strikes.
"""

RATES = [1, 1, 0.9, 1.1]
"""The slowest clock loses 18% on the fastest, which is within the lease's margin."""
LENGTHS = [0.05, 0.5, 0.75, 0.85, 1.1, 1.4, 1.8, 3, 5]
"""Of a pause or an outage, in leases."""
CHANCES = {
    "anywhere": {"act": 0.04, "lease": 0.02, "clock": 0.003, "other": 0.008},
    "acts": {"act": 0.12},
    "leases": {"lease": 0.12},
    "clocks": {"clock": 0.02},
}
"""That a mishap strikes at one request of each kind, or at one reading of the clock."""

HOSTS = [0, 1]
ACTIONS = {
    "wait": {"seconds": [0.1, 0.5, 1, 2]},
    "pause": {"host": HOSTS, "leases": LENGTHS},
    "cut_off": {"host": HOSTS, "leases": LENGTHS},
    "crash": {"host": HOSTS},
    "close": {"host": HOSTS},
    "start": {"host": HOSTS},
    "abort": {"host": HOSTS},
    "scale": {"host": HOSTS},
}
"""Each is a method of HostsWorld, with the choices for its arguments."""
WEIGHTS = {"wait": 20, "start": 8, "pause": 2, "abort": 0.6}

_SETTLING_SECONDS = 200
"""Covers the longest pause, the longest back-off and a takeover, with room to spare."""


@contextmanager
def in_miniature():
    """Whatever would wait on a real thread or read a real clock uses those of the current process."""
    pool = SimpleNamespace(submit=lambda call: current_process().submit(call))
    locks = SimpleNamespace(Lock=YieldingLock)
    replacements = [
        (background, "shared", pool),
        (rounds, "wait", threads.wait_for_futures),
        (ownership, "threading", locks),
        (pieces, "threading", locks),
        (pieces, "time", SimpleNamespace(monotonic=lambda: 0)),
        (recent, "recall", lambda prefix, origin: None),
        (lease, "_machine", lambda: current_process().name),
        (lease, "_has_died", lambda process: current_process().world.is_seen_dead(process[0])),
        # A world that outlived its schedule would be sent to workers with other tests' functions.
        (HostsWorld, "latest", None),
    ]
    with ExitStack() as patches:
        patches.enter_context(bucket.in_miniature())
        patches.enter_context(mock.patch.dict(remote.BORROWED))
        for replacement in replacements:
            patches.enter_context(mock.patch.object(*replacement))
        patches.callback(lambda: HostsWorld.latest and HostsWorld.latest.scheduler.end_threads())
        yield


@cache
def spec_of(size, has_task, **policy):
    if has_task:
        task, items = bucket.task_that_says(bucket.FIRST_WORD), {"x": bucket.first_values(size)}
        policy |= {"task": task, "items": items, "pod": PodOptions()}
    return ArraySpec(name="map", size=size, output_prefix=bucket.PREFIX, **policy)


class HostsWorld:
    latest = None
    early_share = 0.6
    """Of the mishaps at a request, those that come before it has landed."""

    def __init__(
        self,
        *,
        stores,
        troubles,
        hangs,
        start_together,
        latency_seconds,
        one_machine,
        mishaps,
        mishap_count,
        strikes,
        seed,
        say=None,
        **shape,
    ):
        HostsWorld.latest = self
        bucket.Bucket.folders.clear()
        remote.BORROWED["simulated"] = BucketOfHosts(self)
        self.spec, self.random, self.say = spec_of(**shape), Random(seed), say
        self.troubles, self.fates = troubles, {(0, 0): "hang"} if hangs else {}
        self.mishaps, self.mishaps_left, self.chances = mishaps, mishap_count, CHANCES[strikes]
        self.latency_seconds = latency_seconds
        self.one_machine, self.shared_store = one_machine, MemoryStore() if stores == "shared" else None
        self.scheduler, self.checker = Scheduler(self.random), HostsChecker(self.spec, self.fate)
        self.cluster = SimulatedCluster(
            lambda spec, attempt: self.fate(*attempt),
            lambda spec, index, inputs: {"y": f"of {inputs['x']}"},
            self.pod_event,
        )
        self.cluster.specs[map_id(self.spec.uid, self.spec.output_prefix)] = self.spec
        self.cluster.wake = self.wake_tables
        self.hosts, self.lives, self.cut_off_until = [None, None], {}, {}
        self.aborted_at, self.scaled_at, self.hurried = [], [], set()
        self.start(0)
        if start_together:
            self.start(1)

    @property
    def status(self):
        return self.hosts[0].saved.status

    def live(self):
        return sorted(tuple(pod.attempt) for pod in self.cluster.pods.values() if pod.is_alive)

    def fate(self, index, number):
        if (index, number) not in self.fates:
            is_troubled = self.troubles and self.random.random() < 0.3
            self.fates[index, number] = self.random.choice(self.troubles) if is_troubled else "succeed"
        return self.fates[index, number]

    def pod_event(self, what, attempt):
        self.tell("pod", tuple(attempt), what)
        self.checker.pod_event(what, attempt)

    def tell(self, *words):
        if self.say:
            self.say(f"      {self.scheduler.now:7.3f}", *words)

    def wake_tables(self):
        for host in filter(None, self.hosts):
            host.submit(host.backend.wake)

    def is_seen_dead(self, name):
        return self.one_machine and self.lives[name].is_dead

    def is_hurried(self, host):
        return host in self.hurried

    # What a host meets.

    def request(self, verb, target, effect, *, may_fail=True):
        """A request has passed its host's fence. It may be held up before it lands, and so may its answer."""
        if (host := current_process()) is None:
            return effect()
        if host.is_dead:
            raise GreenletExit
        request = self.checker.sent(host, verb, target)
        kind = "lease" if is_lease(target) or target == ".host" else "act" if verb in ACTS else "other"
        mishap = self.draw_mishap(kind, host, verb, target)
        is_early = mishap and self.random.random() < self.early_share
        if is_early:
            self.hold_up(host, mishap)
        elif self.latency_seconds and self.random.random() < 0.3:
            self.scheduler.sleep(self.latency_seconds * self.random.random())
        if mishap == "outage":
            self.cut_off_until[host] = self.scheduler.now + self.draw_seconds()
        is_storage = verb in ("read", "create", "write", "remove")
        is_cut_off = is_storage and self.scheduler.now < self.cut_off_until.get(host, 0)
        host.is_cut_off |= is_storage and (is_cut_off or mishap in ("refuse", "lose answer"))
        if may_fail and (is_cut_off or mishap == "refuse"):
            raise ConnectionError("injected fault")
        if self.say and verb not in ("read", "load", "poll"):
            self.tell(host, verb, target)
        try:
            return self.checker.land(request, effect)
        finally:
            if mishap and not is_early:
                self.hold_up(host, mishap)
            if may_fail and mishap == "lose answer":
                raise ConnectionError("injected fault")

    def before_clock(self, host):
        if self.mishaps_left and not host.is_dead and self.draw_mishap("clock", host, among=["pause"]):
            self.hold_up(host, "pause")

    def draw_mishap(self, kind, *place, among=None):
        if not self.mishaps_left or self.random.random() >= self.chances.get(kind, 0):
            return None
        self.mishaps_left -= 1
        mishap = self.random.choice(among or self.mishaps)
        self.tell("MISHAP", mishap, "at", kind, *place)
        return mishap

    def hold_up(self, host, mishap):
        if mishap == "pause":
            host.pause(self.draw_seconds())
        elif mishap == "stall":
            self.scheduler.sleep(self.draw_seconds())
        elif mishap == "crash":
            host.die()

    def draw_seconds(self):
        return LEASE_SECONDS * self.random.choice(LENGTHS) * self.random.uniform(0.9, 1.1)

    # Time.

    def step(self, action, **arguments):
        getattr(self, action)(**arguments)

    def wait(self, seconds, until=lambda: False):
        scheduler, cluster, end = self.scheduler, self.cluster, self.scheduler.now + seconds
        calls_at_one_time = 0
        while scheduler.now < end:
            if scheduler.next_due <= scheduler.now:
                calls_at_one_time += 1
                require(calls_at_one_time < 2000, "no host spins")
                if calls_at_one_time % 100 == 0:
                    # A wait can be too short for a float to hold beside a clock's offset.
                    scheduler.now = cluster.now = scheduler.now + 1e-9
                scheduler.run_next()
                continue
            if until():
                return
            pods_due = min((pod.next_at for pod in cluster.pods.values()), default=math.inf)
            scheduler.now = cluster.now = max(min(scheduler.next_due, pods_due, end), scheduler.now)
            calls_at_one_time = 0
            if pods_due <= cluster.now:
                cluster.tick(0)

    def finish(self):
        """Stop the faults, and start each host that is down. Both must then see the map to its end."""
        self.mishaps_left = 0
        self.wait(_SETTLING_SECONDS, until=lambda: not any(map(_is_closing, self.hosts)))
        for host in HOSTS:
            self.start(host)
        self.wait(_SETTLING_SECONDS, until=lambda: all(host.has_submitted for host in self.hosts))
        if self.fates.get((0, 0)) == "hang":
            self.check_steering()
            self.wait(_SETTLING_SECONDS, until=self.is_in_step)
            require(self.is_in_step(), "the host that follows catches up")
        self.wait(_SETTLING_SECONDS, until=self.has_ended)
        self.checker.finished(self.hosts, self.cluster.pods)
        self.check_a_later_host()

    def has_ended(self):
        """Evicts what hangs. A thread that is still held up may yet do harm, so it is waited for."""
        for name, pod in self.cluster.pods.items():
            if self.fates[tuple(pod.attempt)] == "hang" and pod.is_alive and pod.next_at == math.inf:
                self.cluster.disrupt(name, EVICTED, 0)
        return self.is_done() and self.scheduler.is_calm

    def is_in_step(self):
        ours, theirs = (host.saved.status for host in self.hosts)
        return self.checker.aborted_alone or (shown(ours), ours.waiting) == (shown(theirs), theirs.waiting)

    def is_done(self):
        return all(host.saved.status.done for host in self.hosts)

    def check_steering(self):
        """The map cannot succeed while an item hangs, so what was asked of any host must come true."""
        if any(map(self.remembers, self.aborted_at)):

            def is_over():
                return self.is_done() or self.checker.aborted_alone

            self.wait(_SETTLING_SECONDS, until=is_over)
            require(is_over(), "an abort reaches the host that drives")
        elif any(map(self.remembers, self.scaled_at)):

            def has_room():
                statuses = [host.saved.status for host in self.hosts]
                is_waiting = any(each.phase.label == "pending" for each in self.status.subtasks())
                is_known = all(host.saved.spec.parallelism == 3 for host in self.hosts)
                return any(each.phase.final for each in statuses) or (is_known and not is_waiting)

            self.wait(_SETTLING_SECONDS, until=has_room)
            require(has_room(), "a scale reaches the host that drives")

    def remembers(self, host):
        return self.shared_store or not host.is_dead

    def check_a_later_host(self):
        """A host with an empty store finds the same end under the prefix, and runs nothing."""
        if not self.checker.aborted_alone:
            self.hosts.append(later := self.new_host("later", MemoryStore()))
            self.wait(_SETTLING_SECONDS, until=lambda: later.has_submitted and later.saved.status.done)
            self.checker.finished(self.hosts, self.cluster.pods)

    def new_host(self, letter, store):
        name, offset = f"{letter}{len(self.lives)}", self.random.choice([0, 3600, 1e6])
        rate, lease_seconds = self.random.choice(RATES), LEASE_SECONDS * self.random.choice([1, 1, 1, 1.5])
        self.lives[name] = SimulatedHost(self, name, store, offset, rate, lease_seconds)
        return self.lives[name]

    # The actions.

    def up(self, host):
        """The host in that place, in a list that is empty while it is down."""
        return [each for each in [self.hosts[host]] if each and not (each.is_dead or each.is_closing)]

    def start(self, host):
        if self.hosts[host] is None or self.hosts[host].is_dead:
            self.hosts[host] = self.new_host("AB"[host], self.shared_store or MemoryStore())

    def pause(self, host, leases):
        for each in self.up(host):
            each.pause(leases * LEASE_SECONDS)

    def cut_off(self, host, leases):
        for each in self.up(host):
            self.cut_off_until[each] = self.scheduler.now + leases * LEASE_SECONDS

    def crash(self, host):
        for each in self.up(host):
            each.die()

    def close(self, host):
        for each in self.up(host):
            each.close()

    def abort(self, host):
        self.checker.may_abort = True
        self.steer(host, lambda run: run.abort("asked to"), self.aborted_at)

    def scale(self, host):
        self.checker.most_at_once = 3
        self.steer(host, lambda run: run.scale(3), self.scaled_at)

    def steer(self, host, change, asked):
        def call(each):
            self.hurried.add(each)
            threads.wait_until(lambda: each.has_submitted)
            if not each.saved.status.done:
                self.tell(each, "is steered")
                change(each.run)
                asked.append(each)

        for each in self.up(host):
            each.submit(lambda each=each: call(each))


def _is_closing(host):
    return host and host.is_closing and not host.is_dead
