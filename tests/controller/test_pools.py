import random
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arraynode import ArrayNode, ArraySpec, Status
from arraynode.controller.pools.grants import Pools
from arraynode.controller.pools.sharing import Demand, share_out
from arraynode.controller.pools.status import GONE, PoolReconciler, describe
from arraynode.core.jobs import Observation, Progress
from arraynode.document.fields import Holder
from arraynode.executors.backend import map_id
from arraynode.hosting.stores.store import SavedMap
from arraynode.testing import SimulatedPods

POOL = "team/gpus"


class Map:
    def __init__(self, name, fate, **policy):
        self.spec = ArraySpec(name=name, **policy)
        self.pods = SimulatedPods(fate)
        self.saved = Status.initial(self.spec)
        self.history = [self.saved]
        self.in_transit = []
        """Each save that was sent and may still land, with the status that it was made from."""
        self.waiting = ""
        self.restart()

    def restart(self):
        self.pods.restart()
        self.in_transit.clear()
        self.history = self.history[-1:]
        self.node = ArrayNode(self.spec, executor=self.pods, clock=self.pods.clock)

    def alive(self):
        """As a leader does, this asks the cluster and not the executor."""
        return frozenset(pod.job.key for pod in self.pods._alive(None))

    def save(self, base, status):
        if base is self.saved and status != base:
            self.saved = status
            self.history.append(status)
            self.in_transit.clear()

    def resource(self):
        metadata = {"namespace": "team", "name": self.spec.name, "uid": self.spec.uid}
        return {"metadata": metadata, "spec": {"pool": "gpus"}, "status": {"state": self.saved.to_dict()}}


class World:
    """A host of maps on one pool. A map runs a round only when it is woken."""

    def __init__(self, capacity):
        self.capacity, self.maps, self.deleted, self.woken = capacity, {}, [], set()
        self.elect()
        self.count()

    def elect(self):
        self.pools = Pools(wake=lambda key: key == POOL or self.woken.add(key))
        self.resize(self.capacity)
        for name, each in self.maps.items():
            each.restart()
            self.pools.map_changed(each.resource())
            self.woken.add(name)
        self.pools.maps_listed()

    def resize(self, capacity):
        self.capacity = capacity
        metadata = {"namespace": "team", "name": "gpus", "generation": 1, "resourceVersion": "7"}
        self.resource = {"metadata": metadata, "spec": {"capacity": capacity}}
        self.pools.pool_changed(self.resource, deleted=capacity is None)

    def add(self, name, fate=lambda index, attempt: "succeed", **policy):
        self.maps[name] = Map(name, fate, **{"size": 20, "parallelism": 10} | policy)
        self.woken.add(name)
        return self.maps[name]

    def tear_off(self, name):
        self.deleted.append(self.maps.pop(name))
        self.pools.forget(POOL, name)

    def live_pods(self):
        return {map_id(each.spec.uid): each.alive() for each in self.everyone() if each.alive()}

    def count(self):
        self.pools.recount(POOL, self.live_pods)

    def grant(self, each, status):
        return self.pools.grant(POOL, SavedMap(spec=each.spec, status=status), each.pods.observe(each.spec))

    def propose(self, each, status):
        with self.grant(each, status) as grant:
            grant.proposed = each.node.reconcile(status, slots=grant.slots).status
        each.waiting = grant.waiting
        return grant.proposed

    def settle(self):
        for _ in range(1000):
            self.woken &= self.maps.keys()
            if not self.woken:
                return
            each = self.maps[name := min(self.woken)]
            self.woken.remove(name)
            base = each.saved
            each.save(base, self.propose(each, base))
            if each.saved is not base:
                self.woken.add(name)
        pytest.fail("the maps wake each other for ever")

    def tick(self):
        for each in self.everyone():
            if each.pods.live or each.saved.backoffs:
                self.woken.add(each.spec.name)
            each.pods.tick()

    def run(self, seconds):
        self.settle()
        for _ in range(seconds):
            self.tick()
            self.settle()

    def everyone(self):
        return [*self.maps.values(), *self.deleted]

    def live(self):
        return {each.spec.name: len(each.pods.live) for each in self.everyone() if each.pods.live}

    def status(self):
        with self.pools.reading(POOL) as pool:
            return describe(pool, generation=1)


def hang(index, attempt):
    return "hang"


@given(st.integers(-3, 40), st.lists(st.builds(Demand, st.integers(0, 9), st.integers(0, 12)), max_size=8))
def test_sharing_equals_handing_each_slot_to_the_first_of_the_poorest(free, demands):
    holds = [demand.held for demand in demands]
    for _ in range(free):
        if hungry := [place for place, demand in enumerate(demands) if holds[place] < demand.wants]:
            holds[min(hungry, key=holds.__getitem__)] += 1
    assert share_out(free, demands) == [now - each.held for now, each in zip(holds, demands, strict=True)]


def test_what_a_small_map_leaves_goes_to_the_others():
    assert share_out(10, [Demand(0, 100), Demand(0, 2), Demand(0, 100)]) == [4, 2, 4]


def test_more_maps_than_slots_take_turns():
    world = World(2)
    maps = [world.add(name) for name in "abcde"]
    world.run(seconds=30)
    launched = [len(each.pods.launched) for each in maps]
    assert min(launched) >= 5
    assert max(launched) - min(launched) <= 2


def test_a_newcomer_gets_its_share_as_pods_end():
    world = World(4)
    world.add("first", size=100)
    world.settle()
    assert world.live() == {"first": 4}
    world.add("second", size=100)
    world.run(seconds=3)
    assert world.live() == {"first": 2, "second": 2}
    assert world.status().holders == (
        Holder(name="first", slots=2, wants=10),
        Holder(name="second", slots=2, wants=10),
    )


class BusyWorkers(SimulatedPods):
    """Starts every worker that is admitted. Together they want 15 items, and finish none."""

    def takes_ranges(self, spec):
        return True

    def assign(self, spec, assignment):
        return Observation(progress=Progress(window=15, workers=assignment.workers, is_clear=False))


def test_a_pool_counts_a_maps_workers_and_not_their_items():
    world = World(2)
    for name, parallelism in (("first", 1), ("second", 5)):
        each = world.add(name, batch="auto", size=15, parallelism=parallelism)
        each.node = ArrayNode(each.spec, executor=BusyWorkers())
    world.settle()
    assert [(each.saved.workers, len(each.saved.in_flight)) for each in world.everyone()] == [(1, 15)] * 2
    world.resize(4)
    world.settle()
    assert world.status().holders == (
        Holder(name="second", slots=3, wants=5),
        Holder(name="first", slots=1, wants=1),
    )


def test_workers_make_room_for_a_map_that_comes_late():
    world = World(4)
    for name in ("early", "late"):
        each = world.add(name, batch="auto", size=15)
        each.node = ArrayNode(each.spec, executor=BusyWorkers())
        world.settle()
        world.woken.add("early")
    world.settle()
    assert [each.saved.workers for each in world.everyone()] == [2, 2]


def test_a_map_that_backs_off_leaves_its_slots_to_others():
    world = World(2)
    failing = world.add("failing", lambda index, attempt: "fail", size=2, retries=1)
    world.run(seconds=2)
    assert failing.saved.backoffs
    world.add("other", hang)
    world.settle()
    assert world.live() == {"other": 2}


def test_a_map_whose_round_raises_leaves_free_slots_to_others():
    world = World(0)
    broken, _ = world.add("broken"), world.add("other", hang)
    world.settle()
    with pytest.raises(OSError, match="disk"), world.grant(broken, broken.saved):
        raise OSError("disk")
    world.resize(4)
    world.settle()
    assert world.live() == {"other": 4}


def test_a_save_that_seems_lost_keeps_its_slots_until_it_lands():
    world = World(0)
    slow = world.add("slow", hang)
    world.settle()
    world.resize(3)
    base, late = slow.saved, world.propose(slow, slow.saved)
    world.woken.clear()
    other = world.add("other", hang)
    world.settle()
    assert (world.live(), other.waiting) == ({}, "the SlotPool gpus has no free slot")
    slow.save(base, late)
    world.woken.add("slow")
    world.settle()
    assert world.live() == {"slow": 3}


def test_capacity_changes_stop_no_pod():
    world = World(2)
    work = world.add("work", size=100)
    world.settle()
    world.resize(5)
    world.settle()
    assert world.live() == {"work": 5}
    world.resize(1)
    world.settle()
    assert world.live() == {"work": 5}
    world.run(seconds=3)
    assert world.live() == {"work": 1}
    assert {number for _, number in work.pods.launched} == {0}


def test_maps_of_a_missing_pool_say_so_and_start_when_it_comes():
    world = World(None)
    work = world.add("work", hang)
    world.settle()
    assert (world.live(), work.waiting) == ({}, "there is no SlotPool named gpus in this namespace")
    world.resize(2)
    world.count()
    world.settle()
    assert (world.live(), work.waiting) == ({"work": 2}, "")


@pytest.mark.parametrize("new_leader", [False, True])
def test_a_torn_off_map_holds_its_slots_just_as_long_as_its_pods_live(new_leader):
    world = World(3)
    gone = world.add("gone", hang)
    world.settle()
    world.tear_off("gone")
    if new_leader:
        world.elect()
    world.add("heir", hang)
    world.settle()
    world.count()
    world.settle()
    assert world.live() == {"gone": 3}
    assert world.status().holders == (Holder(name=GONE, slots=3), Holder(name="heir", wants=10))
    gone.pods.delete(0)
    world.count()
    world.settle()
    assert world.live() == {"gone": 2, "heir": 1}


def test_a_list_of_pods_that_began_before_a_map_left_frees_nothing():
    world = World(3)

    def slow_list():
        pods = world.live_pods()
        world.add("gone", hang)
        world.settle()
        world.tear_off("gone")
        return pods

    world.pools.recount(POOL, slow_list)
    assert world.status().used == 3


def test_a_map_with_a_damaged_status_is_counted_by_its_pods_and_holds_up_nobody():
    world = World(4)
    damaged = world.add("damaged", hang, parallelism=3)
    world.settle()
    world.tear_off("damaged")
    world.elect()
    world.pools.map_changed(damaged.resource() | {"status": {"state": {"version": "?"}}})
    world.count()
    world.add("other", hang)
    world.settle()
    assert world.live() == {"damaged": 3, "other": 1}


def test_a_map_that_is_being_deleted_is_offered_nothing():
    world = World(0)
    leaving, _ = world.add("leaving"), world.add("other", hang)
    world.settle()
    resource = leaving.resource()
    resource["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    world.pools.map_changed(resource)
    world.resize(4)
    assert world.woken == {"other"}


def test_a_pools_status_is_written_only_when_it_changes_and_at_most_once_a_second():
    world, now, written = World(2), 0, []

    class Server:
        def request(self, method, path, body=None, **_):
            assert method == "GET"
            return {"items": [], "metadata": {}}

        def apply(self, path, body, manager):
            assert body["metadata"]["resourceVersion"] == "7"
            written.append(body["status"]["used"])
            world.pools.pool_changed(world.resource | {"status": body["status"]})
            return body

    reconciler = PoolReconciler(Server(), world.pools, clock=lambda: now)
    reconciler.reconcile(POOL)
    world.add("work", hang)
    world.settle()
    assert (reconciler.reconcile(POOL), written) == (1, [0])
    for now in (1, 2, 100, 200):  # noqa: B007 - the clock reads it
        reconciler.reconcile(POOL)
    assert written == [0, 2]


class Storm:
    """Random faults. The ceiling is the capacity, or after a cut what was promised before it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ceiling = self.random.randint(1, 5)
        self.world = World(self.ceiling)
        self.open_rounds = {}
        for _ in range(self.random.randint(2, 5)):
            self.add()

    def add(self):
        pick, fates = self.random.randint, self.random.choices(["succeed", "fail", "evict"], [6, 1, 1], k=12)
        self.world.add(
            f"map-{len(self.world.everyone())}",
            lambda index, attempt: "succeed" if attempt else fates[index],
            size=pick(1, 12),
            parallelism=pick(1, 5),
            batch=pick(1, 2),
            retries=pick(0, 1),
        )

    def blow(self):
        weights = {self.round: 60, self.world.tick: 10, self.world.count: 6, self.land: 6, self.notify: 6}
        weights |= {self.resize: 1, self.elect: 1, self.tear_off: 0.5, self.add: 0.5}
        self.random.choices(list(weights), list(weights.values()))[0]()
        if not self.open_rounds:
            self.ceiling = min(self.ceiling, self.promised())
        self.ceiling = max(self.ceiling, self.world.capacity)
        assert sum(self.world.live().values()) <= self.promised() <= self.ceiling

    def promised(self):
        def jobs(each, status):
            return len(each.alive() | set(status.columns.job_keys(status.batch)))

        def most(each):
            return max(jobs(each, status) for status in (each.saved, *(new for _, new in each.in_transit)))

        return sum(map(most, self.world.maps.values())) + sum(
            len(each.alive()) for each in self.world.deleted
        )

    def any_map(self):
        return self.random.choice(list(self.world.maps.values()))

    def round(self):
        """Begin or end one, so that the rounds of several maps overlap."""
        each = self.any_map()
        if each not in self.open_rounds:
            stack, base = ExitStack(), self.random.choice([each.saved] * 9 + each.history[-3:])
            self.open_rounds[each] = stack, base, stack.enter_context(self.world.grant(each, base))
            return
        stack, base, grant = self.open_rounds.pop(each)
        with stack:
            grant.proposed = each.node.reconcile(base, slots=grant.slots).status
        if self.random.random() < 0.7:
            each.save(base, grant.proposed)
        elif base is each.saved:
            each.in_transit.append((base, grant.proposed))

    def land(self):
        if (each := self.any_map()).in_transit:
            each.save(*self.random.choice(each.in_transit))

    def notify(self):
        self.world.pools.map_changed(self.any_map().resource())

    def resize(self):
        self.world.resize(self.random.randint(0, 6))

    def elect(self):
        self.end_rounds()
        self.world.elect()

    def tear_off(self):
        if len(self.world.maps) > 1 and (each := self.any_map()) not in self.open_rounds:
            self.world.tear_off(each.spec.name)

    def end_rounds(self):
        while self.open_rounds:
            self.open_rounds.popitem()[1][0].close()


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_no_fault_oversubscribes_a_pool_or_leaks_a_slot(seed):
    storm = Storm(seed)
    world = storm.world
    for _ in range(300):
        storm.blow()

    storm.end_rounds()
    world.resize(6)
    world.woken |= world.maps.keys()
    for _ in range(100):
        world.count()
        world.run(seconds=1)
        wanted = sum(max(holder.slots, holder.wants) for holder in world.status().holders)
        assert sum(world.live().values()) == min(6, wanted)
        if not world.live() and all(each.saved.done for each in world.maps.values()):
            break
    assert all(each.saved.done for each in world.maps.values())
    assert (world.status().used, world.status().holders) == (0, ())


def test_a_copy_of_a_running_map_holds_none_of_the_slots_in_its_copied_state():
    world = World(capacity=4)
    original = world.add("original", hang, parallelism=2)
    world.run(3)
    copy = original.resource()
    copy["metadata"] |= {"name": "copy", "uid": "copy"}
    world.pools.map_changed(copy)
    assert world.status().used == 2
