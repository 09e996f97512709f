"""The second half of a round: the next status, as a pure function of the saved one and of what was seen."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import compress, islice
from operator import or_

from attrs import Factory, evolve, frozen

from arraynode.core.columns import Overdue, rest_of_batch
from arraynode.core.draft import Draft
from arraynode.core.errors import intern_cause, storable
from arraynode.core.events import Delivery
from arraynode.core.follow import Follower
from arraynode.core.generations import Placed, place
from arraynode.core.intake import Intake
from arraynode.core.jobs import ABORTED_ALONE, Observation
from arraynode.core.packed import PackedArray
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.retries import MAX_BACKOFF_SECONDS
from arraynode.core.selection import Selection
from arraynode.core.sizes import NO_SIZES, ItemSizes
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status

MAX_ADMISSIONS = 10_000
"""The most jobs that one round admits. It bounds the round's work under any parallelism."""
MAX_ABANDONED = 100
SUSPENDED = "the map is suspended"


@frozen(kw_only=True)
class Transfer:
    """How the work on storage that a map's phase calls for is going.

    A PENDING map is staged and a GATHERING map is gathered. A RUNNING map does not wait for the work, and
    minds only an error. A map that has ended is not done until the work has finished.
    """

    finished: bool = False
    error: str = ""
    waiting: str = ""
    placed: Sequence[Placed] = ()
    hits: Sequence[int] = ()
    """Once staged: the due subtasks, ascending, whose next attempt got its commit record from the cache."""
    claim: str = ""
    """The digest under which the map took its prefix, once known, for the status to keep."""


@frozen(kw_only=True)
class Facts:
    now: float
    seen: Observation
    delivery: Delivery
    transfer: Transfer
    intake: Intake = Factory(Intake)
    sizes: ItemSizes = NO_SIZES
    slots: int | None = None
    allowance: int | None = None
    """How many batches the map's rate lets begin."""
    ahead: int = 0
    """How many jobs may be admitted beyond the parallelism, for an executor that queues them."""
    abort_reason: str | None = None


@frozen
class Step:
    status: Status
    admitted: frozenset[int]
    """The batches for which this step admitted a job."""
    next_deadline: float
    """When time alone will next change something. May be infinite."""


def step(spec: ArraySpec, status: Status, facts: Facts) -> Step:
    draft = Draft(status)
    if facts.transfer.claim and not status.done:
        draft.claim = facts.transfer.claim
    if taken := facts.delivery.taken:
        draft.fill(draft.select(subtask.index for subtask in taken.subtasks), unreported=False)
    if facts.abort_reason is not None and not draft.phase.final:
        draft.move_map(MapPhase.ABORTED, facts.abort_reason)
    if draft.phase is MapPhase.PENDING:
        _take_found(draft, facts.transfer.placed, facts.transfer.hits)
        _await_transfer(draft, facts.transfer, then=MapPhase.RUNNING)
    elif draft.phase is MapPhase.RUNNING and facts.transfer.error:
        draft.move_map(MapPhase.FAILED, facts.transfer.error)

    next_deadline = _follow_jobs(spec, draft, facts)
    admitted: frozenset[int] = frozenset()
    if draft.phase is MapPhase.RUNNING:
        next_deadline = min(next_deadline, _end_backoffs(draft, facts.now))
        _take_in(draft, facts.intake)
        _abort_items(spec, draft, facts.intake)
        _judge(spec, draft, facts.intake)
    if draft.phase is MapPhase.RUNNING:
        admitted = _admit(spec, draft, facts)
    # A map with no task has nothing to gather. Any other gathers once this phase is saved.
    if draft.phase is MapPhase.GATHERING and (status.phase is MapPhase.GATHERING or spec.task is None):
        _await_transfer(draft, facts.transfer, then=MapPhase.SUCCEEDED)
    if draft.phase.final:
        _abort_waiting(draft)
    _admit_workers(spec, draft, facts)
    return Step(_seal(draft, facts), admitted, next_deadline)


def _is_refused_from_the_start(status: Status, seen: Observation) -> bool:
    """Whether the executor is refused and the map has never had a job, so that none can be left running."""
    if not seen.refused:
        return False
    columns = status.columns
    untried = columns.phase.count(SubtaskPhase.PENDING.value) + columns.cached.count(1)
    return untried == status.size and next(columns.attempt.nonzero(), None) is None


def _await_transfer(draft: Draft, transfer: Transfer, then: MapPhase) -> None:
    draft.waiting = transfer.waiting
    if transfer.error:
        draft.move_map(MapPhase.FAILED, transfer.error)
    elif transfer.finished:
        draft.move_map(then)


def _follow_jobs(spec: ArraySpec, draft: Draft, facts: Facts) -> float:
    draft.waiting = draft.waiting or facts.seen.blocked or facts.seen.waiting
    if facts.seen.abandoned and not draft.base.done:
        names = dict.fromkeys((*draft.abandoned, *map(storable, facts.seen.abandoned)))
        draft.abandoned = tuple(islice(names, MAX_ABANDONED))
    follower = Follower(spec, draft, facts.now, facts.sizes)
    if facts.seen.ready and facts.seen.progress:
        follower.follow_items(facts.seen.progress)
    elif facts.seen.ready and facts.seen.jobs:
        follower.follow_all(facts.seen)
    return follower.next_deadline


def _end_backoffs(draft: Draft, now: float) -> float:
    """Forget the back-offs that are over. Returns when the next one ends."""
    # A wait that is longer than any back-off was set before the clock jumped back.
    running = range(int(now * 1000) + 1, int((now + MAX_BACKOFF_SECONDS + 1) * 1000))
    draft.backoffs = {batch: until_ms for batch, until_ms in draft.backoffs.items() if until_ms in running}
    return min(draft.backoffs.values(), default=math.inf) / 1000


def _take_in(draft: Draft, intake: Intake) -> None:
    """Grow by the rows that are stored, and settle the items that need no job."""
    if draft.source == "open":
        if intake.size > draft.size:
            draft.grow(intake.size)
        if intake.ended:
            draft.source = "sealed"
    draft.waiting = draft.waiting or intake.waiting
    _take_found(draft, intake.placed, intake.hits)
    if not (causes := dict(intake.failed)):
        return
    failed = draft.columns.due.where_nonzero(draft.select(causes))
    _begin_attempts(draft, failed)
    for row in draft.columns.rows(list(failed)):
        row.cause = intern_cause(draft.causes, causes[row.index])
        draft.move(row, SubtaskPhase.FAILED)
    draft.flush()


def _startable(draft: Draft, intake: Intake) -> PackedArray:
    """Flags for the due subtasks, without those that the intake still awaits."""
    due = draft.columns.due
    return due.fill(intake.awaited.resized(draft.size), False) if intake.awaited else due


def _abort_items(spec: ArraySpec, draft: Draft, intake: Intake) -> None:
    """Fail the aborted items that wait for a job, and mark for stopping those that have one."""
    if not (aborted := draft.select_runs(spec.items_to_abort)):
        return
    in_flight = draft.in_phase(draft.columns.held.selected(), SubtaskPhase.QUEUED, SubtaskPhase.RUNNING)
    to_stop = draft.columns.overdue.where(aborted & in_flight, Overdue.NO)
    if spec.batch_size > 1:
        # A batch's job is stopped only at the item's turn, so that no other item loses its work.
        firsts = PackedArray.flags(draft.size).fill(in_flight, True).firsts(spec.batch_size)
        to_stop &= draft.select(firsts)
    draft.fill(to_stop, overdue=Overdue.ABORTED)

    ready = draft.select_runs([range(draft.size if intake.ready is None else intake.ready)])
    if waiting := _startable(draft, intake).where_nonzero(aborted & ready):
        draft.move_all(waiting, SubtaskPhase.QUEUED, due=False, memory_doublings=0, off_spot=False)
        cause = intern_cause(draft.causes, ABORTED_ALONE.cause)
        draft.move_all(waiting, SubtaskPhase.FAILED, cause=cause, user_failures=0, system_failures=0)


def _judge(spec: ArraySpec, draft: Draft, intake: Intake) -> None:
    """End the RUNNING phase if no work is left, or if the rest can make no difference."""
    columns, failed = draft.columns, draft.count(SubtaskPhase.FAILED)
    is_open, threshold = draft.source == "open", spec.threshold_for(draft.size)
    first_startable = next(_startable(draft, intake).nonzero(stop=intake.ready), None)
    is_busy = columns.held.count(1) or first_startable is not None
    expects_more = is_open or (not is_busy and columns.due.count(1))
    if intake.error and expects_more and not is_busy:
        draft.move_map(MapPhase.FAILED, intake.error)
        return
    if is_busy or expects_more:
        is_tolerant = spec.keep_going or draft.base.partial or (is_open and spec.has_threshold)
        # An item that a user has aborted is no reason to stop the others.
        aborted = draft.in_phase(draft.select_runs(spec.items_to_abort), SubtaskPhase.FAILED).count()
        if is_tolerant or draft.size - (failed - aborted) >= threshold:
            return
    elif draft.count(SubtaskPhase.SUCCEEDED) >= threshold:
        draft.move_map(MapPhase.GATHERING)
        return
    items, needed = (f"the first {draft.size:,}", "all") if is_open else (f"{draft.size:,}", f"{threshold:,}")
    draft.move_map(MapPhase.FAILED, f"{failed:,} of {items} items failed, and {needed} had to succeed")


def _admit(spec: ArraySpec, draft: Draft, facts: Facts) -> frozenset[int]:
    """Give the free slots to the lowest batches that are due, so that retries come before new work."""
    if spec.suspend:
        draft.waiting = SUSPENDED
        return frozenset()
    if _is_refused_from_the_start(draft.base, facts.seen):
        draft.move_map(MapPhase.FAILED, facts.seen.blocked)
    if facts.seen.blocked or not facts.seen.ready:
        return frozenset()
    columns = draft.columns
    waiting, live = set(draft.backoffs), columns.held.count(1)
    if spec.batch_size > 1:
        keys = (
            draft.base.job_keys
            if columns.held is draft.base.columns.held
            else columns.job_keys(spec.batch_size)
        )
        waiting, live = waiting | {key.index // spec.batch_size for key in keys}, len(keys)
    limits = [MAX_ADMISSIONS, facts.allowance]
    if not (progress := facts.seen.progress) or progress.window is None:
        limits += [spec.parallelism + facts.ahead - live, facts.slots]
    else:
        limits.append(
            progress.window - live if draft.workers or facts.slots is None or facts.slots > 0 else 0
        )
    room = min(limit for limit in limits if limit is not None)
    stop = draft.size if facts.intake.ready is None else facts.intake.ready
    startable = _startable(draft, facts.intake)
    ready = (
        first for first in startable.firsts(spec.batch_size, stop) if first // spec.batch_size not in waiting
    )
    if firsts := list(islice(ready, max(0, room))):
        _begin_attempts(
            draft, startable.where_nonzero(_members(draft, firsts, spec.batch_size, stop)), held=True
        )
    return frozenset(first // spec.batch_size for first in firsts)


def _admit_workers(spec: ArraySpec, draft: Draft, facts: Facts) -> None:
    """Set how many workers hold a slot. A worker keeps its slot until it is seen to be gone."""
    if spec.batch != "auto" or not facts.seen.ready:
        return
    held, progress = draft.columns.held.count(1), facts.seen.progress
    if progress is None or progress.window is None:
        draft.workers = held
        return
    wanted = 0 if draft.phase.final or spec.suspend else min(spec.parallelism, held)
    if facts.slots is not None:
        wanted = min(wanted, draft.workers + facts.slots)
    draft.workers = max(wanted, progress.workers)


def _members(draft: Draft, firsts: list[int], batch: int, stop: int) -> Selection:
    """The subtasks that ask for the same pod as their batch's first. The rest wait for another job."""
    doublings, off_spot = draft.columns.memory_doublings, draft.columns.off_spot
    spans_by_pod = defaultdict(list)
    for first, pod in zip(
        firsts, zip(doublings.take(firsts), off_spot.take(firsts), strict=True), strict=True
    ):
        spans_by_pod[pod].append(rest_of_batch(first, batch)[: stop - first])
    members = Selection()
    for (doubled, is_off_spot), spans in spans_by_pod.items():
        members |= off_spot.where(doublings.where(draft.select_runs(spans), doubled), is_off_spot)
    return members


def _begin_attempts(draft: Draft, subtasks: Selection, *, held: bool = False) -> None:
    for row in draft.columns.rows(list(draft.in_phase(subtasks, SubtaskPhase.RETRYING))):
        row.attempt += 1
        draft.touch(row)
    draft.flush()
    draft.move_all(subtasks, SubtaskPhase.QUEUED, due=False, cause=0, held=held)
    if draft.base.generation:
        draft.fill(subtasks, generation=draft.base.generation, cached=False)


def _take_found(draft: Draft, placed: Sequence[Placed], hits: Sequence[int]) -> None:
    """Apply placed results and cache hits. A hit is an attempt that commits with no job."""
    if placed:
        place(draft, placed)
    for start in range(0, len(hits), MAX_ADMISSIONS):
        due = draft.columns.due.where_nonzero(draft.select(hits[start : start + MAX_ADMISSIONS]))
        _begin_attempts(draft, due)
        draft.move_all(due, SubtaskPhase.SUCCEEDED, cached=True)


def _abort_waiting(draft: Draft) -> None:
    """In a map that has ended, abort the subtasks that were tried and wait for another try."""
    columns = draft.columns
    waiting = set(columns.phase.find(SubtaskPhase.RETRYING.value))
    if columns.due.count(1):
        # A retry whose job ended before its turn is pending again, but its attempt number is above 0.
        retried = list(columns.attempt.nonzero())
        waiting.update(compress(retried, columns.due.take(retried)))
    for row in columns.rows(sorted(waiting)):
        draft.move(row, SubtaskPhase.ABORTED)
    draft.flush()
    draft.backoffs.clear()
    draft.clear("due")


def _seal(draft: Draft, facts: Facts) -> Status:
    base, delivery = draft.base, facts.delivery
    sink_phase = base.sink_phase or delivery.sink_phase
    version = max(base.phase_version, delivery.next_version)
    if sink_phase:
        draft.clear("unreported")
    elif draft.moved:
        draft.fill(reduce(or_, draft.moved), unreported=True)
        version += not delivery.taken
    status = draft.freeze()
    swept = facts.seen.ready and facts.seen.is_clear and not status.columns.held.count(1)
    swept = swept or _is_refused_from_the_start(status, facts.seen)
    done = base.done or (base.phase.final and bool(sink_phase) and swept and facts.transfer.finished)
    if status == base and (sink_phase, version, done) == (base.sink_phase, base.phase_version, base.done):
        return base
    return evolve(status, sink_phase=sink_phase, phase_version=version, done=done, revision=base.revision + 1)
