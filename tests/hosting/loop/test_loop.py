"""What a host can add to the loop. `test_host.py` has the rest."""

import queue
import time
from contextlib import closing, contextmanager

from arraynode import ArraySpec, MemoryStore, Run, Status
from arraynode.hosting.loop.hooks import Hooks
from arraynode.hosting.loop.loop import Loop
from arraynode.hosting.places.place import Place
from arraynode.hosting.stores.store import NotYet, SavedMap
from arraynode.testing import SimulatedPods
from tests.waiting import until


@contextmanager
def looping(hooks, pods, store=None):
    store, spec = store or MemoryStore(), ArraySpec(name="m", size=4, parallelism=4)
    store.write(SavedMap(spec=spec, status=Status.initial(spec)), replacing=None)
    with closing(Loop(pods, store, hooks=hooks)) as loop:
        loop.start()
        yield loop, Run(Place(store, "m"), loop)


def hanging():
    return SimulatedPods(lambda index, attempt: "hang")


def test_a_store_that_says_not_yet_is_asked_again_and_has_not_failed(caplog):
    class SlowStore(MemoryStore):
        refusals = 3

        def unfinished(self):
            return list(self.uids())

        def read(self, uid):
            if self.refusals:
                self.refusals -= 1
                raise NotYet(0.01)
            return super().read(uid)

    pods = hanging()
    with looping(Hooks(), pods, SlowStore()):
        until(lambda: len(pods.launched) == 4)
    assert not caplog.records


def test_a_hook_grants_the_slots_and_chooses_the_executor():
    default, chosen, rounds = hanging(), hanging(), []

    class OneSlot(Hooks):
        def around_round(self, saved, make_round):
            rounds.append(saved.status.live)
            return make_round(1 - saved.status.live)

        def executor_for(self, spec, default):
            return chosen

    with looping(OneSlot(), default) as (loop, _):
        until(lambda: loop.wake("m") or rounds.count(1) > 3)
    assert (len(default.launched), len(chosen.launched)) == (0, 1)


def test_wake_ups_share_a_turn_and_a_hook_can_keep_it_from_the_map():
    turns, pods = queue.SimpleQueue(), hanging()

    class Closed(Hooks):
        gather_seconds = 0.1

        def around_turn(self, uid, turn):
            turns.put(time.monotonic())

    with looping(Closed(), pods) as (loop, run):
        turns.get(timeout=30)
        woken_at = time.monotonic()
        loop.wake_soon("m")
        loop.wake_soon("m")
        assert turns.get(timeout=30) >= woken_at + Closed.gather_seconds
        assert (run.status.revision, len(pods.launched)) == (0, 0)
