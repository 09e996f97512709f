"""A real node in a simulated world, and the tables from which its spec and its faults are drawn.

The status passes through `to_dict` and `from_dict`. The job table, staging, the cache and gathering are the
real ones, stepped with no threads. Work on storage runs in a round that the seed chooses, and a restart
loses that work.
"""

import json
from contextlib import suppress
from random import Random

from attrs import evolve

from arraynode import ArrayNode, ArraySpec, MapPhase, PodOptions, Status
from arraynode.sinks import AlreadyTerminal, Event
from arraynode.testing import (
    Crash,
    Fault,
    Faults,
    FaultyExecutor,
    FaultySink,
    FaultyStore,
    MemorySink,
)
from tests.simulation import bucket
from tests.simulation.backend import FaultyPods
from tests.simulation.checker import Checker, Snapshot, require
from tests.simulation.sources import Chained, Listed, Streamed
from tests.simulation.storage_checker import StorageChecker

SETTINGS = {
    "size": [3, 0, 1, 2, 4, 5, 8],
    "parallelism": [2, 1, 3, 8],
    "batch": [1, 1, 2, 3],
    "retries": [1, 0, 2],
    "system_retries": [3, 0, 1],
    "threshold": ["all", "none", "one", 0.5, 0.34],
    "keep_going": [False, True],
    "interruptible": [False, True],
    "max_memory": [None, "3Mi"],
    "source": [*["list"] * 9, *["stream"] * 4, "chained", "chained to a stream"],
    "ending": ["end", "end", "end", "raise", "wrong row"],
    "replays": [
        ("same", "kept"),
        ("same", "later", "absent"),
        ("same", "different", "shorter", "longer", "mended"),
    ],
    "cached": [(), (), (0, 2, 5)],
    "prefix": [
        *["new"] * 6,
        *["no task"] * 4,
        *["same map"] * 2,
        "other uid",
        "other task",
        "other items",
        "no owner",
    ],
    "timeout_seconds": [None, 0.5, 4],
    "system_timeout_seconds": [3, None],
    "troubles": [
        ("fail",),
        (),
        ("fail", "evict", "oom"),
        ("hang", "evict"),
        ("oom",),
        ("unschedulable", "stuck", "fail"),
        ("fail", "oom", "evict", "hang", "unschedulable", "stuck", "permanent", "fatal"),
    ],
    "polls_tell": ["outcomes", "stages"],
    "fault_rate": [0, 0.02, 0.1],
    "seed": range(10**6),
}

INDEXES = range(max(SETTINGS["size"]))
ACTIONS = {
    "wait": {"seconds": [1, 0.5, 2, 5, 30]},
    "inject": {"fault": list(Fault), "times": [1, 2, 5], "after": [0, 1, 2, 3, 5]},
    "restart": {},
    "evict": {"index": INDEXES},
    "delete": {"index": INDEXES},
    "lose_node": {"index": INDEXES},
    "set_quota": {"pods": [None, 0, 1, 2]},
    "set_time_to_die": {"seconds": [1, 0, 10]},
    "put_sink_ahead": {"versions": [1, 7, 1000, 50_000]},
    "skew_clock": {"seconds": [0, -3600, -5, 5, 3600]},
    "limit_slots": {"slots": [None, 0, 1]},
    "scale": {"parallelism": [1, 2, 8]},
    "land_late_create": {},
    "abort": {},
    "retry": {"some": [False, True], "word": [None, "second", bucket.FIRST_WORD]},
    "take_over_prefix": {},
    "give_source": {"how": ["same", "mended", "different", "shorter", "longer", "absent"]},
}
"""Each is a method of World, with the choices for its arguments. A round follows each."""


class World:
    def __init__(
        self,
        *,
        size,
        source,
        ending,
        replays,
        upstream=None,
        place=bucket.PREFIX,
        threshold,
        max_memory,
        cached,
        prefix,
        system_timeout_seconds,
        troubles,
        polls_tell,
        fault_rate,
        seed,
        **policy,
    ):
        if isinstance(threshold, float):
            policy["min_success_ratio"] = threshold
        elif threshold != "all":
            policy["min_successes"] = min(size, ["none", "one"].index(threshold))
        self.spec = ArraySpec(
            name=place.removeprefix("simulated://"),
            size=size,
            pod=PodOptions(resources={"memory": "1Mi"}, max_memory=max_memory),
            unschedulable_timeout_seconds=system_timeout_seconds,
            start_timeout_seconds=system_timeout_seconds,
            **policy,
        )
        self.random, self.troubles, self.fates = Random(seed), troubles, {}
        self.storage = self.next_task = None
        self.spec_for_pods = self.spec
        """Simulated pods run no command, so it has no task. `pod_event` leaves the records for them."""
        self.upstream, self.replays = upstream, replays
        self.stream = Streamed(size, ending, place) if source == "stream" else None
        self.source = Chained(upstream) if upstream else self.stream or Listed(size)
        self.is_mended_at_end = source != "list" and self.random.random() < 0.3
        if source != "list" and prefix not in ("other uid", "no owner"):
            prefix = "new"
        if prefix != "no task":
            self.add_task(place, prefix, cached)
        self.checker = Checker(self.spec, self.fates.get, self.source, self.storage)
        self.faults = Faults(fault_rate, seed)
        self.pods = FaultyPods(self, polls_tell)
        self.sink = MemorySink()
        self.store, self.token = Store(Status.initial(self.spec), self.faults), 0
        self.status = self.store.read(fresh=True)[1].status
        self.skew, self.slots, self.request, self.late_creates = 0, None, None, []
        self.is_hurried = False
        """An abort or a jump of the clock may have cut short the storing in the cache."""
        self.restart()

    def add_task(self, place, prefix, cached):
        is_open = bool(self.stream or (self.upstream and self.upstream.spec.open))
        self.spec = spec = evolve(
            self.spec,
            task=self.task_that_says(bucket.FIRST_WORD),
            items=self.source.items,
            open=is_open,
            size=0 if is_open else self.spec.size,
            output_prefix=place,
            cache=bucket.CACHE if cached else None,
        )
        if cached:
            bucket.files(bucket.CACHE).update(bucket.cache_files(cached))
        size = self.spec_for_pods.size
        changes = {
            "same map": {},
            "other uid": {"uid": "other"},
            "other task": {"task": bucket.task_that_says("other")},
            "other items": {"size": size or 1, "items": {"x": range(size or 1)}},
            "no owner": {},
        }.get(prefix)
        if changes is not None:
            bucket.leave_finished_map(self.over_a_list(**changes), "earlier", has_owner=prefix != "no owner")
        self.storage = StorageChecker(spec, self.source, cached, is_refused=prefix not in ("new", "same map"))
        self.is_prefix_new = prefix == "new"
        if self.stream:
            self.stream.is_checked = lambda: not self.storage.is_anothers

    def task_that_says(self, word):
        return bucket.task_that_says(word, "str" if self.upstream else "int")

    def over_a_list(self, **changes):
        size, task = self.spec_for_pods.size, bucket.task_that_says(self.spec.task.command[0])
        listed = {"task": task, "items": {"x": bucket.first_values(size)}, "size": size, "open": False}
        return evolve(self.spec, **listed | changes)

    def pod_event(self, what, attempt):
        if what == "committed late":
            # The checkers are not told, so they fail a map that takes this commit.
            if self.storage and not self.storage.is_anothers:
                bucket.run_attempt(self.spec.output_prefix, attempt)
            return
        if what == "committed" and self.storage:
            self.storage.committed(attempt, *bucket.run_attempt(self.spec.output_prefix, attempt))
        self.checker.pod_event(what, attempt)

    def late_pod_event(self, what, attempt):
        """No status names a pod that was created late, so its batch may still use the numbers that it has."""
        if self.storage and (
            what == "committed" or (what == "committed late" and not self.storage.is_anothers)
        ):
            self.storage.committed(attempt, *bucket.run_attempt(self.spec.output_prefix, attempt))
        self.checker.late_pod_event(what.removesuffix(" late"), attempt)

    def draw_fate(self, index, attempt):
        troubled = self.troubles and self.random.random() < 0.45
        return self.fates.setdefault(
            (index, attempt), self.random.choice(self.troubles) if troubled else "succeed"
        )

    # The host.

    def round(self):
        self.background.run()
        self.source.before_round(self.spec)
        may_have_saved = False
        try:
            token, snapshot = self.store.read(fresh=self.first_round)
            self.first_round = False
            self.checker.status_read(token)
            given = snapshot.status
            result = self.checker.around_round(snapshot, self.request or self.reconcile)
            if token == self.token and result.status.generation == given.generation:
                self.checker.check_decision(snapshot, result.status, self.slots)
                is_ending = result.status.done and not given.done
                require(not (is_ending and self.pods.backend.may_land()), "nothing is left")
            if may_have_saved := result.status != given:
                with suppress(ConnectionError):
                    self.store.save(token, result.status)
        except Crash:
            self.restart()
            result = None
        token, snapshot = self.store.read(fresh=True) if may_have_saved else (self.token, None)
        if token != self.token:
            self.token, self.status = token, snapshot.status
            self.checker.status_saved(self.status, snapshot.subtasks)
            if self.next_task and not self.status.done:
                self.spec = self.node.spec = self.storage.spec = evolve(self.spec, task=self.next_task)
        self.request = self.next_task = None
        return result

    def live(self):
        return sorted(map(tuple, self.pods.live))

    def reconcile(self, status):
        return self.node.reconcile(status, slots=self.slots)

    def step(self, action, **arguments):
        """In a chain, time passes for both maps, and any other action strikes one of them."""
        is_upstreams = self.upstream and (action == "wait" or self.random.random() < 0.5)
        if is_upstreams:
            self.upstream.step(action, **arguments)
        if action == "wait" or not is_upstreams:
            getattr(self, action)(**arguments)
            self.round()

    def finish(self):
        """Stop the faults. The map must then reach its end, and so must a retry once its source is mended."""
        self.run_to_end()
        if self.status.phase is not MapPhase.SUCCEEDED and self.is_mended_at_end:
            self.mend_and_retry()
            self.run_to_end()

    def mend_and_retry(self):
        if self.upstream and self.upstream.status.phase is not MapPhase.SUCCEEDED:
            self.upstream.mend_and_retry()
        self.give_source("mended")
        self.retry(some=False, word=None)
        self.round()

    def run_to_end(self):
        self.faults.stop()
        if self.upstream:
            if self.random.random() < 0.7:
                self.catch_up()
            self.upstream.run_to_end()
        if self.stream and not (self.stream.current or self.stream.items.is_given_up):
            self.give_source(self.random.choice(["same", "absent"]))
        self.troubles, self.skew, self.slots, self.pods.quota = (), 0, None, None
        if self.checker.late_pods:
            self.pods.tick(
                10
            )  # A map that is done hears of such a pod only from a poll, which may be backing off.
        for _ in range(400):
            if self.stream:
                self.stream.arrive(3)
            wait = self.round().requeue_after
            if wait is None:
                break
            if wait:
                self.pods.tick(max(3, wait))
                self.evict_what_no_timeout_ends()
        self.checker.finished(self.status, self.node.results(self.status))
        require(self.round().status == self.status, "an idle round changes nothing")
        if self.spec.cache and not (self.stream and self.storage.is_anothers):
            self.storage.check_cache(self.results_from_the_cache(), is_complete=not self.is_hurried)

    def catch_up(self):
        """While the upstream stands still, every item whose own upstream item has succeeded must begin."""
        self.troubles, self.skew, self.slots, self.pods.quota = (), 0, None, None
        for _ in range(400):
            if not (waiting := self.source.left_waiting(self.status)):
                break
            if wait := self.round().requeue_after:
                self.pods.tick(max(3, wait))
                self.evict_what_no_timeout_ends()
        require(not waiting, "a chained item waits for no other item", waiting, self.status)

    def results_from_the_cache(self):
        """What a later map over the same task and items has before it runs anything."""
        values = [self.source.value(index) or "none" for index in range(self.status.size)]
        listed = {"items": {"x": values}, "size": len(values), "open": False, "min_successes": None}
        bucket.files("simulated://later").clear()
        spec = evolve(self.spec, uid="later", output_prefix="simulated://later", **listed)
        node = self.new_node(spec, executor=WatchedExecutor(self))
        return node.results(node.reconcile(Status.initial(spec)).status)

    def new_node(self, spec, **options):
        node = ArrayNode(spec, **options)
        self.background = bucket.Background(
            is_slow=lambda: self.troubles and self.random.random() < 0.25,
            draw_outage=lambda: (
                self.random.randrange(9) if self.troubles and self.random.random() < 0.2 else None
            ),
            start_reader=self.stream and self.stream.start_reader,
        )
        node._transfers = evolve(node._transfers, background=self.background)
        return node

    def evict_what_no_timeout_ends(self):
        for attempt in self.pods.live:
            limit = {
                "hang": self.spec.timeout_seconds,
                "stuck": self.spec.start_timeout_seconds,
                "unschedulable": attempt in self.pods.on_spot and self.spec.unschedulable_timeout_seconds,
            }.get(self.fates[attempt], True)
            if not limit:
                self.pods.delete(attempt.index)

    # The actions.

    def wait(self, seconds):
        self.pods.tick(seconds)
        if self.stream:
            self.stream.arrive(self.random.choice([0, 1, 1, 2, 9]))

    def inject(self, fault, times, after):
        self.faults.arm(fault, times, after)

    def restart(self):
        self.pods.restart()
        self.checker.node_restarted()
        self.first_round = True
        if self.stream:
            how = self.random.choice(self.replays) if self.stream.passes else "same"
            if how != "kept":
                self.stream.replay(how, is_new_host=True)
                self.spec = evolve(self.spec, items=None if how == "absent" else self.stream.items)
        self.node = self.new_node(
            self.spec,
            executor=WatchedExecutor(self),
            sink=FaultySink(WatchedSink(self), self.faults),
            clock=lambda: self.pods.clock() + self.skew,
        )

    def evict(self, index):
        self.pods.evict(index)

    def delete(self, index):
        self.pods.delete(index)

    def lose_node(self, index):
        self.pods.lose_node(index)

    def set_quota(self, pods):
        self.pods.quota = pods

    def set_time_to_die(self, seconds):
        self.pods.stop_seconds = seconds

    def put_sink_ahead(self, versions):
        uid, generation = self.spec.uid, self.status.generation
        version = max(0, self.sink.of(uid, generation).version) + versions
        with suppress(AlreadyTerminal):
            self.sink.send(Event(uid=uid, generation=generation, phase=MapPhase.RUNNING, version=version))

    def skew_clock(self, seconds):
        self.skew = seconds
        self.is_hurried = True

    def limit_slots(self, slots):
        self.slots = slots

    def scale(self, parallelism):
        self.spec = self.node.spec = evolve(self.spec, parallelism=parallelism)
        self.checker.scaled(self.spec)

    def land_late_create(self):
        if self.late_creates and self.pods.quota is None:
            self.pods.create_late(self.spec_for_pods, self.late_creates.pop(), self.late_pod_event)

    def abort(self):
        self.checker.abort_asked = self.is_hurried = True
        self.request = lambda status: self.node.abort(status, "asked to")

    def give_source(self, how):
        if self.stream:
            self.stream.replay(how, is_new_host=False)
            self.spec = self.node.spec = evolve(self.spec, items=self.stream.items)

    def take_over_prefix(self):
        if self.storage:
            self.storage.stored.clear()
            size = self.spec_for_pods.size + self.spec.open
            usurper = self.over_a_list(uid="usurper", size=size, items={"x": bucket.first_values(size)})
            bucket.leave_finished_map(usurper, "usurper")
            self.storage.taken_over()

    def retry(self, some, word):
        if self.status.done:
            # Until an attempt counts, another task on a used prefix is another map.
            if word and self.storage and (self.status.has_begun or (self.is_prefix_new and self.spec.size)):
                self.next_task = self.task_that_says(word)
            unsuccessful = [each.index for each in self.status.subtasks() if each.phase.label != "succeeded"]
            self.first_round = True
            self.request = lambda status: self.node.retry(status, unsuccessful[::2] if some else None)


def new_world(**settings):
    """An upstream map gets settings of its own, and a head start."""
    bucket.Bucket.folders.clear()
    if not settings["source"].startswith("chained"):
        return World(**settings)
    random = Random(settings["seed"])
    own = {name: random.choice(choices) for name, choices in SETTINGS.items()}
    own |= {"size": settings["size"], "prefix": "new", "cached": ()}
    own["source"] = "list" if settings["source"] == "chained" else "stream"
    upstream = World(place=bucket.UPSTREAM_PREFIX, **own)
    for _ in range(random.choice([0, 3, 8])):
        upstream.step("wait", seconds=2)
    return World(upstream=upstream, **settings)


class Store:
    """Each status goes through JSON once. Its snapshot shows whether it is still as it was saved."""

    def __init__(self, status, faults):
        self._texts, self._snapshots = [], {}
        self._numbers = FaultyStore(self._keep(status), faults)

    def _keep(self, status):
        self._texts.append(json.dumps(status.to_dict()))
        return {"number": len(self._texts) - 1}

    def save(self, token, status):
        self._numbers.save(token, self._keep(status))

    def read(self, fresh):
        token, saved = self._numbers.read(fresh=fresh)
        if token not in self._snapshots:
            self._snapshots[token] = Snapshot(Status.from_dict(json.loads(self._texts[saved["number"]])))
        return token, self._snapshots[token]


class WatchedExecutor(FaultyExecutor):
    def __init__(self, world):
        super().__init__(world.pods, world.faults)
        self.world = world

    def observe(self, spec):
        seen = super().observe(self.world.spec_for_pods)
        require("unexpected" not in seen.blocked, "the job table raises nothing", seen.blocked)
        return seen

    def stop(self, spec, job):
        super().stop(self.world.spec_for_pods, job)

    def launch(self, spec, job, *, inherited):
        self.world.checker.launching(job, is_new=job.key not in self._history[self.world.spec_for_pods.uid])
        try:
            super().launch(self.world.spec_for_pods, job, inherited=inherited)
        except Crash:
            self.world.late_creates.append(job)
            raise

    def release(self, spec, key):
        self.world.checker.releasing(key)
        super().release(self.world.spec_for_pods, key)


class WatchedSink:
    def __init__(self, world):
        self.world = world

    def send(self, event):
        self.world.sink.send(event)
        self.world.checker.event_taken(event)
