"""The quick run of the simulation, and proof that it can fail."""

import contextlib
import logging
from itertools import takewhile

import pytest
from attrs import evolve
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from arraynode import ArrayNode, SubtaskPhase
from arraynode.core import follow, retries, step
from arraynode.core.jobs import Observation, Stage
from arraynode.core.packed import PackedArray
from arraynode.core.selection import Selection
from arraynode.executors.table import actions, jobs
from arraynode.executors.table.states import Presence
from arraynode.sinks import AlreadyExists
from arraynode.sinks.reporter import Reporter
from arraynode.storage import keeping, lookup, transfers
from arraynode.storage.arrivals import chain, intake, stream
from arraynode.storage.cache import keys
from arraynode.storage.prefix import owner
from arraynode.storage.records.archive import Archive
from arraynode.storage.results import reading
from arraynode.testing import Fault
from copilot import storage
from tests.simulation import bucket
from tests.simulation.checker import Violation
from tests.simulation.schedules import checks_that_fail, run_schedule
from tests.simulation.world import ACTIONS, SETTINGS, World, new_world

QUICK_SEEDS = range(200)


def strategies(table):
    return {name: st.sampled_from(choices) for name, choices in table.items()}


class FaultyMap(RuleBasedStateMachine):
    """Hypothesis draws the spec and the faults, and shrinks a schedule that breaks a promise."""

    world = None

    @initialize(**strategies(SETTINGS))
    def start(self, **drawn):
        self.world = new_world(**drawn)

    def do(self, action):
        world, self.world = self.world, None
        try:
            action(world)
        except Violation as violation:
            raise AssertionError(violation) from violation
        self.world = world

    def teardown(self):
        if self.world:
            self.do(World.finish)


def add_rule(action):
    def act(self, then_wait, **arguments):
        self.do(lambda world: (world.step(action, **arguments), world.wait(then_wait)))

    act.__name__ = action
    setattr(FaultyMap, action, rule(then_wait=st.sampled_from([1, 0]), **strategies(ACTIONS[action]))(act))


for name in ACTIONS:
    add_rule(name)


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    with bucket.in_miniature():
        yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("examples", [60, pytest.param(250, marks=pytest.mark.slow)])
def test_the_promises_hold_under_hypothesis(examples):
    run_state_machine_as_test(FaultyMap, settings=settings(max_examples=examples, stateful_step_count=30))


@pytest.mark.parametrize(
    "seeds",
    [QUICK_SEEDS, *(pytest.param(range(n, n + 325), marks=pytest.mark.slow) for n in range(200, 1500, 325))],
    ids=str,
)
def test_the_promises_hold_under_seeded_schedules(seeds):
    assert set(map(run_schedule, seeds)) == {"succeeded", "failed", "aborted"}


@pytest.mark.parametrize("seed", [8797, 11583, 18890, 28609, 51291, 55510, 64181])
def test_the_promises_hold_under_schedules_that_only_a_long_run_finds(seed):
    assert run_schedule(seed) in {"succeeded", "failed", "aborted"}


def act_before_the_save(real):
    def reconcile(node, status, slots=None):
        result = real(node, status, slots)
        node._act(result.status, 0, frozenset(), launching=True)
        return result

    return reconcile


def swallow_already_exists(real):
    class Forgiving:
        def __init__(self, sink):
            self.sink = sink

        def send(self, event):
            with contextlib.suppress(AlreadyExists):
                self.sink.send(event)

    return lambda reporter, sink: real(reporter, Forgiving(sink))


def copy_shallowly(real):
    def put(array, changes):
        object.__setattr__(array, "_pages", real(array, changes)._pages)
        return array

    return put


def retry_past_the_parallelism(real):
    def admit(spec, draft, facts):
        extra = draft.count(SubtaskPhase.RETRYING)
        return real(evolve(spec, parallelism=spec.parallelism + extra), draft, facts)

    return admit


def release_before_the_save(real):
    def reconcile(node, status, slots=None):
        result = real(node, status, slots)
        for key, report in node._executor.observe(node.spec).jobs.items():
            if report.stage is Stage.ENDED:
                with contextlib.suppress(ConnectionError):
                    node._executor.release(node.spec, key)
        return result

    return reconcile


def trust_a_stale_read(real):
    return lambda node, status: status


def ignore_slots(real):
    return lambda node, status, slots=None: real(node, status)


def skip_the_back_off(real):
    return lambda *_: 0


def retry_system_failures_for_ever(real):
    return lambda spec, *rest: real(evolve(spec, system_retries=99), *rest)


def stay_on_spot(real):
    return lambda spec, *rest: real(evolve(spec, interruptible=False), *rest)


def never_fail_fast(real):
    return lambda spec, *rest: real(evolve(spec, keep_going=True), *rest)


def be_done_while_pods_remain(real):
    return lambda draft, facts: real(draft, evolve(facts, seen=Observation()))


def know_the_owner_by_uid_alone(real):
    return lambda holder, claimant, status: holder.uid == claimant.uid


def adopt_any_prefix(real):
    return lambda spec: False


def keep_leftovers(real):
    return lambda *_: True


def keep_earlier_records(real):
    return lambda *_: None


def read_without_asking_the_owner(real):
    return lambda spec, *_: owner.given_table(spec.output_prefix, spec.task)


def gather_in_reverse(real):
    def gather(spec, status, **options):
        real(spec, status, **options)
        lines = bucket.files(bucket.PREFIX)["results.jsonl"].splitlines(keepends=True)
        storage.write_bytes(f"{bucket.PREFIX}/results.jsonl", b"".join(reversed(lines)))

    return gather


def read_the_first_attempt(real):
    return lambda reader, subtask, _: real(reader, subtask, reader.archive.commit(subtask.index, 0))


def overlook_hits(real):
    return lambda *arguments, **options: real(*arguments, **options)._replace(hits=())


def key_without_the_command(real):
    return lambda spec, task, surroundings: real(spec, bucket.task_that_says(bucket.FIRST_WORD), surroundings)


def store_all_but_the_last(real):
    return lambda writer, status: (page[:-1] for page in real(writer, status) if page[:-1])


def seal_a_broken_source(real):
    def advance(*arguments):
        intake = real(*arguments)
        return evolve(intake, ended=intake.ended or bool(intake.error), error="")

    return advance


def grow_before_the_rows_are_stored(real):
    def advance(self, spec, *rest):
        intake = real(self, spec, *rest)
        return evolve(intake, size=spec.items.reading.taken) if spec.items.reading else intake

    return advance


def read_without_a_bound(real):
    return lambda spec: 99


def overwrite_with_a_replay(real):
    def store(reading, *rest):
        if not reading.stored:
            storage.remove(f"{bucket.PREFIX}/items")
        return real(reading, *rest)

    return store


def give_the_neighbours_value(real):
    return lambda upstream, indexes: reversed(list(real(upstream, indexes)))


def ignore_the_upstream(real):
    return lambda *arguments: evolve(real(*arguments), ready=None, awaited=Selection())


def fail_what_only_waits(real):
    class Impatient(real):
        def in_phase(self, items, size, phase):
            return items if phase.label == "failed" else super().in_phase(items, size, phase)

        def failure(self, subtask):
            return "" if subtask.phase.label == "succeeded" else "failed"

    return Impatient


def keep_to_index_order(real):
    def decided(upstreams, items):
        known = set(real(upstreams, items))
        return takewhile(known.__contains__, items)

    return decided


def never_look_up(real):
    return lambda job, looks_up: real(job, looks_up=False)


def judge_without_records(real):
    return lambda job: job.job.key


def forget_a_job_that_is_still_listed(real):
    return {}


STREAM = {"source": "stream", "prefix": "new", "size": 8, "parallelism": 1}
CHAIN = {"source": "chained", "prefix": "new", "size": 5}
NARROWED = {
    seal_a_broken_source: STREAM | {"ending": "raise", "size": 2},
    grow_before_the_rows_are_stored: STREAM,
    read_without_a_bound: STREAM,
    overwrite_with_a_replay: STREAM | {"replays": ("different",), "size": 2, "fault_rate": 0.1},
    give_the_neighbours_value: CHAIN,
    ignore_the_upstream: CHAIN,
    fail_what_only_waits: CHAIN,
    keep_to_index_order: CHAIN | {"size": 8},
    retry_system_failures_for_ever: {
        "prefix": "no task",
        "troubles": ("evict",),
        "system_retries": 0,
        "retries": 0,
        "max_memory": None,
    },
    never_fail_fast: {"prefix": "no task", "keep_going": False, "threshold": "all", "retries": 0, "size": 8},
    be_done_while_pods_remain: {"prefix": "no task"},
    stay_on_spot: {"prefix": "no task", "interruptible": True, "system_retries": 1},
    never_look_up: {"prefix": "no task", "fault_rate": 0.1},
    trust_a_stale_read: {"prefix": "no task", "fault_rate": 0.1},
    store_all_but_the_last: {"prefix": "new", "cached": (0, 2, 5)},
}
"""Settings under which a fault shows within a few schedules."""


@pytest.mark.parametrize(
    ("target", "name", "plant", "check"),
    [
        (ArrayNode, "reconcile", act_before_the_save, "launch only what is saved"),
        (Reporter, "__init__", swallow_already_exists, "the sink agrees"),
        (PackedArray, "put", copy_shallowly, "the given status is untouched"),
        (step, "_admit", retry_past_the_parallelism, "parallelism"),
        (ArrayNode, "reconcile", release_before_the_save, "release only what is saved"),
        (ArrayNode, "_newest_of", trust_a_stale_read, "launch only what is saved"),
        (ArrayNode, "reconcile", ignore_slots, "slots bound admissions"),
        (retries, "backoff_seconds", skip_the_back_off, "a retry backs off"),
        (follow, "charge", retry_system_failures_for_ever, "budgets bound retries"),
        (follow, "charge", stay_on_spot, "the last system retry is off spot"),
        (step, "_judge", never_fail_fast, "a hopeless map fails fast"),
        (step, "_seal", be_done_while_pods_remain, "nothing is left"),
        (jobs.TrackedJob, "next_action", never_look_up, "a commit is never run again"),
        (actions, "_read_records", judge_without_records, "no commit is lost"),
        (jobs, "_ON_RELEASE", forget_a_job_that_is_still_listed, "nothing is left"),
        (owner._Owner, "admits", know_the_owner_by_uid_alone, "another map's prefix is left alone"),
        (owner, "_was_used", adopt_any_prefix, "another map's prefix is left alone"),
        (transfers, "clear_leftovers", keep_leftovers, "no old results are left"),
        (Archive, "wipe", keep_earlier_records, "no earlier record waits for an attempt"),
        (reading, "own_table", read_without_asking_the_owner, "results are the map's own"),
        (transfers, "gather", gather_in_reverse, "the gathered results are right"),
        (reading._Reader, "_outputs", read_the_first_attempt, "the gathered results are right"),
        (lookup.LookUp, "find_all", overlook_hits, "a hit starts nothing"),
        (keys, "setting_of", key_without_the_command, "a hit is of the same task and item"),
        (keeping.Keeper, "_pages", store_all_but_the_last, "successes are cached"),
        (stream.RowStream, "advance", seal_a_broken_source, "only a source that ended seals"),
        (
            stream.RowStream,
            "advance",
            grow_before_the_rows_are_stored,
            "the size never exceeds the stored rows",
        ),
        (stream, "window_of", read_without_a_bound, "the reader stays within its window"),
        (stream, "_store", overwrite_with_a_replay, "a stored row never changes"),
        (chain._SavedUpstream, "outputs", give_the_neighbours_value, "an item runs on its own value"),
        (intake.Arrivals, "advance", ignore_the_upstream, "a chained item waits for its upstream's success"),
        (chain, "_SavedUpstream", fail_what_only_waits, "a failure has spent its budget"),
        (chain.Chain, "decided", keep_to_index_order, "a chained item waits for no other item"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_planted_fault_is_caught(monkeypatch, target, name, plant, check):
    monkeypatch.setattr(target, name, plant(getattr(target, name)))
    assert check in checks_that_fail(run_schedule, QUICK_SEEDS, {"source": "list"} | NARROWED.get(plant, {}))


def test_a_table_that_does_not_wait_for_an_unanswered_submit_is_caught(monkeypatch):
    def abort_while_a_submit_may_land():
        plain = {name: choices[0] for name, choices in SETTINGS.items()}
        world = new_world(**plain | {"prefix": "no task", "size": 1, "troubles": (), "seed": 3})
        world.round()
        world.step("inject", fault=Fault.CALL_LOST, times=1, after=1)
        world.step("abort")
        for _ in range(5):
            world.round()
        world.finish()

    abort_while_a_submit_may_land()
    monkeypatch.setitem(jobs.PRESENCES, Presence.UNANSWERED, jobs.PRESENCES[Presence.SOUGHT])
    with pytest.raises(Violation, match="nothing is left"):
        abort_while_a_submit_may_land()
