"""One map under the local executor: its slots, its lots, and the storing of what they report.

The backend's lock guards all of it. `_tend` does the work that blocks, and takes the lock only in between.
"""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from threading import Event, Lock
from typing import Protocol

from attrs import define, evolve

from arraynode.background import Again, Background, Chore
from arraynode.core.assignment import Assignment
from arraynode.core.jobs import COMMITTED, Attempt, Observation, Stage
from arraynode.core.rate import per_second
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import JobState
from arraynode.executors.local.lines import Change, JobLine, Portion, RangeLine
from arraynode.executors.local.workers import LocalWorker
from arraynode.executors.local.workplace import JournalWorkplace
from arraynode.storage.inputs.staging import task_and_prefix
from copilot.formats.records import ErrorRecord
from copilot.job import lots
from copilot.job.lots import Lot, LotNews, LotOrder, LotTask, SiteRules
from copilot.limits.backoff import Backoff
from copilot.limits.capacity import is_shortage
from copilot.limits.rate import RateLimiter
from copilot.storage import StorageUnavailable, fence

_GROUP_SECONDS = 0.1
"""News waits this long for more: a group shares one fsync and one round of the node."""
IDLE_SECONDS = 2.0
"""A map with nothing to run keeps its workplace this long. Its host may never release its jobs."""
_RESIDENTS_IDLE_SECONDS = 120.0
"""A function may be slow to set up, so its map rests this long, unless another map needs the turn."""
FAULT_PAUSE_SECONDS = 2.0
"""The first pause before a map that met a fault is tried again. It doubles, up to a minute."""


class MapOwner(Protocol):
    """What a map needs of the backend."""

    lock: Lock
    transfers: Background

    @property
    def is_turn_awaited(self) -> bool: ...

    def open_workplace(self, spec: ArraySpec, *, is_inherited: bool) -> JournalWorkplace: ...

    def note_tended(self, local: "LocalMap") -> None:
        """Hear, without the lock, that anything about the map may have changed."""


@define(eq=False)
class HeldLot:
    """A lot that a worker has."""

    number: int
    map: "LocalMap"
    line: JobLine | RangeLine
    job: str | None
    worker: LocalWorker
    slot: int
    left: deque[Attempt]
    """The attempts that have neither ended nor been given back."""
    cuts_at_start: int
    order: str = ""
    """The last order that was sent for the lot."""
    loss: ErrorRecord | None = None
    """Set if the worker has died: the failure of the attempt that it was running."""

    def tell(self, verb: str) -> None:
        if self.order not in (verb, lots.ABANDON) and (self.order, verb) != (lots.STOP, lots.GIVE_BACK):
            self.order = verb
            self.worker.wire.send(LotOrder(self.number, verb))


class LocalMap:
    """A map, which holds a workplace while it has a turn. It gives the turn up when idle or after a fault."""

    def __init__(self, owner: MapOwner, spec: ArraySpec) -> None:
        self._owner, self._lock = owner, owner.lock
        self.key = spec.uid, spec.output_prefix
        self.latest_spec: Callable[[], ArraySpec] = lambda: spec
        self.jobs = JobLine()
        self.ranges: RangeLine | None = None
        self.lots: dict[int, HeldLot] = {}
        self.fence, self.is_let_go, self.has_left = fence.current(), False, Event()
        self.has_turn = False
        self.place: JournalWorkplace | None = None
        self.start_requests: deque[HeldLot] = deque()
        self._fault: Exception | None = None
        """What stopped the map for now, such as a full disk. No attempt pays for it."""
        self._fault_ends_at, self._pauses = 0.0, Backoff(FAULT_PAUSE_SECONDS, longest=60)
        self._unstored: list[tuple[JobLine | RangeLine, Change]] = []
        self._last_removed: dict[str, JobState] = {}
        """The last jobs stay listed until the workplace is closed, so a map that is done holds nothing."""
        self._freed_slots: list[int] = []
        """A heap of free slots. The lowest is taken, so slots stay below a parallelism that was lowered."""
        self._homes: set[tuple[int, LocalWorker]] = set()
        """Each slot that may have a resident, with the worker that holds the resident."""
        self._is_dismissing = False
        self._limiter: RateLimiter | None = None
        self._busy_at = 0.0
        self.chore = Chore(owner.transfers, self._tend)

    @property
    def lines(self) -> list[JobLine | RangeLine]:
        return [self.jobs, self.ranges] if self.ranges else [self.jobs]

    @property
    def wants_turn(self) -> bool:
        return not (self.has_turn or self._fault or self.is_let_go) and any(
            line.has_work for line in self.lines
        )

    @property
    def is_wanted(self) -> bool:
        """Whether the node has any use left for the map."""
        assignment = self.ranges.ledger.assignment if self.ranges else Assignment(is_over=True)
        return bool(self.jobs.states or assignment.attempts or not assignment.is_over)

    def raise_fault(self) -> None:
        if (fault := self._fault) and not (is_shortage(fault) or isinstance(fault, StorageUnavailable)):
            raise fault

    def job_states(self) -> dict[str, JobState]:
        states = self._last_removed | self.jobs.states
        if self._fault:
            # A change of state wakes the host, whose next `observe` raises the fault.
            blocked = JobState(Stage.QUEUED, waiting=self._trouble(), blocks_map=True)
            states |= {name: blocked for name, state in states.items() if state.stage is not Stage.ENDED}
        return states

    def let_go(self) -> None:
        """End the tasks, and give up the workplace. What has finished is stored while the fence is open."""
        self.is_let_go = True
        for lot in self.lots.values():
            lot.tell(lots.ABANDON)
        self.chore.wake(urgent=True)

    def remove_job(self, name: str) -> None:
        if (state := self.jobs.remove(name)) and self.has_turn and not self.jobs.states:
            self._last_removed[name] = state

    def stop_job(self, name: str) -> None:
        self.jobs.stop(name)
        for lot in self.lots.values():
            if lot.job == name:
                lot.tell(lots.STOP)

    def assign(self, spec: ArraySpec, assignment: Assignment) -> Observation:
        self.latest_spec = lambda: spec
        ranges = self.ranges = self.ranges or RangeLine(assignment)
        ranges.follow(assignment)
        for lot in self.lots.values():
            if lot.line is ranges and lot.left and not assignment.wants(lot.left[0]):
                lot.tell(lots.STOP)
        progress = ranges.progress()
        return Observation(
            progress=evolve(progress, is_clear=progress.is_clear and not self.has_turn),
            blocked=self._trouble() or min(ranges.waiting_for.values(), default=""),
        )

    def next_in_line(self) -> tuple[int, JobLine | RangeLine] | None:
        spec = self.latest_spec()
        if self.place and not (self._fault or self.is_let_go) and len(self.lots) < spec.parallelism:
            for line in self.lines:
                if (place := line.place_in_line(spec)) is not None:
                    return place, line
        return None

    def start(
        self,
        line: JobLine | RangeLine,
        number: int,
        worker: LocalWorker,
        *,
        slots: int,
        cuts: int,
        is_alone: bool,
    ) -> HeldLot:
        """Give the worker the line's next lot. `slots` is how many the executor has."""
        portion = line.take(min(slots, self.latest_spec().parallelism))
        slot = heapq.heappop(self._freed_slots) if self._freed_slots else len(self.lots)
        if task_and_prefix(self.latest_spec())[0].function:
            self._homes.add((slot, worker))
        return self._send(
            HeldLot(number, self, line, portion.job, worker, slot, deque(portion.attempts), cuts),
            portion,
            is_alone,
        )

    def home_of_next_slot(self) -> LocalWorker | None:
        """Return the worker that has the next free slot's resident, if that worker can take a lot."""
        homes = (worker for slot, worker in self._homes if [slot] == self._freed_slots[:1])
        return next((worker for worker in homes if len(worker.lots) < worker.most_slots), None)

    def forget(self, worker: LocalWorker) -> None:
        """Forget the residents of a worker that has died."""
        self._homes = {home for home in self._homes if home[1] is not worker}

    def dismissals(self, numbers: Iterator[int]) -> list[HeldLot]:
        """If the map waits to give up its turn, send each of its residents a lot with no attempts."""
        sent = []
        for slot, worker in list(self._homes) if self._is_dismissing else ():
            if slot in self._freed_slots:
                self._homes.remove((slot, worker))
                self._freed_slots = sorted(set(self._freed_slots) - {slot})
                lot = HeldLot(next(numbers), self, self.jobs, None, worker, slot, deque(), 0)
                sent.append(self._send(lot, Portion((), False, False), False))
        self._is_dismissing = False
        return sent

    def _send(self, lot: HeldLot, portion: Portion, is_alone: bool) -> HeldLot:
        assert self.place is not None
        (task, _), site, worker = task_and_prefix(self.latest_spec()), self.place.site, lot.worker
        self.lots[lot.number] = lot
        worker.lots.add(lot.number)
        if site.key not in worker.sites:
            worker.wire.send(site)
        self._send_rules(worker)
        has_files = any(type.has_files for type in task.signature.inputs.values())
        what = (
            LotTask(task.command, dict(task.outputs), has_files, task.digest),
            [(index, attempt) for index, attempt in portion.attempts],
        )
        how = portion.may_have_begun, portion.follows_success, not portion.job, is_alone
        worker.wire.send(Lot(lot.number, site.key, lot.slot, *what, *how))
        return lot

    def steer(self, *, is_crowded: bool) -> float:
        """Bring the lots in line with the map's policy. Return the seconds until the rate allows a start."""
        spec = self.latest_spec()
        for worker in {lot.worker for lot in self.lots.values()}:
            self._send_rules(worker)
        if self.ranges and (
            is_crowded or self._fault or self.ranges.is_held or len(self.lots) > spec.parallelism
        ):
            for lot in self.lots.values():
                if lot.line is self.ranges and len(lot.left) > 1:
                    lot.tell(lots.GIVE_BACK)
        limit = per_second(spec.rate) if spec.rate else None
        if limit != (self._limiter and self._limiter.per_second):
            self._limiter = RateLimiter(limit) if limit else None
        # The node admits attempts at the map's rate, but a batch or a queue would still start in a burst.
        while self.start_requests:
            if (lot := self.start_requests[0]).number in self.lots:
                if self._limiter and not self._limiter.take():
                    return self._limiter.seconds_to_next()
                lot.worker.wire.send(LotOrder(lot.number, lots.START))
            self.start_requests.popleft()
        # The workers must hear of a renewed lease before the old lease ends.
        return max((self.fence.until - time.monotonic()) / 8, _GROUP_SECONDS) if self.lots else math.inf

    def hear(self, lot: HeldLot, news: LotNews) -> None:
        ended = [lot.left.popleft() for _ in range(news.ended)]
        given_back = [lot.left.pop() for _ in range(news.given_back)][::-1]
        running = lot.left[0] if lot.left and news.running_since else None
        change = Change(news, lot.job, ended, given_back, running)
        self._unstored.append((lot.line, change))
        lot.line.hear(self.latest_spec(), change)
        if news.error:
            self.fail(news.error)
        if news.is_last:
            del self.lots[lot.number]
            heapq.heappush(self._freed_slots, lot.slot)
        # If the slot stays idle, the news is worth more than a shared fsync.
        self.chore.wake(urgent=news.is_last and not self.next_in_line())

    def fail(self, error: Exception) -> None:
        if not self._fault:
            self._fault, self._fault_ends_at = error, time.monotonic() + self._pauses.next()
            self.chore.wake(urgent=True)

    def close(self) -> None:
        """Save what had finished. No worker is left, and nothing else works on the map any more."""
        if place := self.place:
            try:
                with self.fence.applied():
                    fence.check()
                    self._store(place)
            except (OSError, ValueError):
                place.close(keeps_logs=True)
            else:
                place.close(keeps_logs=bool(self.lots))

    def _trouble(self) -> str:
        if isinstance(self._fault, StorageUnavailable):
            return self._fault.reason
        return f"the executor cannot go on: {self._fault}" if self._fault else ""

    def _send_rules(self, worker: LocalWorker) -> None:
        assert self.place is not None
        spec, key = self.latest_spec(), self.place.site.key
        is_by_ranges = self.ranges and not self.jobs.states
        may_start = (
            self.ranges.ledger.assignment.may_start if self.ranges and is_by_ranges else not spec.suspend
        )
        rules = SiteRules(key, spec.timeout_seconds, bool(spec.rate), may_start, self.fence.until)
        if worker.sites.get(key) != rules:
            worker.sites[key] = rules
            worker.wire.send(rules)

    def _tend(self) -> Again:
        with self._lock:
            if time.monotonic() >= self._fault_ends_at:
                self._fault = None
        for work in (self._use_workplace, self._leave_if_idle):
            try:
                if self.has_turn:
                    with self.fence.applied():
                        work()
            except Exception as error:
                with self._lock:
                    self.fail(error)
        self._owner.note_tended(self)
        if self._fault:
            return Again(self._fault_ends_at - time.monotonic())
        return Again(IDLE_SECONDS if self.has_turn else math.inf, _GROUP_SECONDS)

    def _use_workplace(self) -> None:
        if not self.fence.is_open:
            return
        if self.is_let_go:
            if self.place:
                self._store(self.place)
            return
        with self._lock:
            unread = [(line, attempts) for line in self.lines if (attempts := line.unread())]
            lost = [lot for lot in self.lots.values() if lot.loss]
        if not (self.place or self._fault):
            self.place = self._owner.open_workplace(self.latest_spec(), is_inherited=bool(unread))
            self._busy_at = time.monotonic()
        if (place := self.place) is None:
            return
        self._store(place)
        for lot in lost:
            self._settle_lost(place, lot)
        for line, attempts in () if self._fault else unread:
            outcomes = place.look_up(attempts)
            with self._lock:
                line.note_read(set(attempts), outcomes)

    def _store(self, place: JournalWorkplace) -> None:
        """Put the lots' entries in the journal, sync it, and only then let the node know."""
        if not (changes := self._unstored[:]):
            return
        place.save([entry for _, change in changes for entry in change.news.entries])
        if any(change.ended for _, change in changes):
            place.sync()
        for _, change in changes:
            if change.news.is_last:
                place.remove_log(change.news.lot)
        with self._lock:
            del self._unstored[: len(changes)]
            self._busy_at = time.monotonic()
            for line, change in changes:
                line.report(change)

    def _settle_lost(self, place: JournalWorkplace, lot: HeldLot) -> None:
        """Settle a dead worker's lot. The first attempt with no record pays, and later ones never began."""
        assert lot.loss is not None
        place.salvage(lot.number, lot.worker.mark)
        outcomes, failed, ended = place.look_up(list(lot.left)), {}, 0
        for attempt in lot.left:
            ended += 1
            if (outcome := outcomes.get(attempt)) is None:
                place.save_failure(attempt, lot.loss)
                failed[attempt.index] = str(lot.loss.verdict), lot.loss.cause
                break
            if outcome != COMMITTED:
                failed[attempt.index] = outcome.verdict.value, outcome.cause
        with self._lock:
            self.hear(lot, LotNews(lot.number, ended, failed, given_back=len(lot.left) - ended, is_last=True))

    def _leave_if_idle(self) -> None:
        with self._lock:
            is_patient = self._homes and not self._owner.is_turn_awaited
            rest_seconds = _RESIDENTS_IDLE_SECONDS if is_patient else IDLE_SECONDS
            is_resting = time.monotonic() < self._busy_at + rest_seconds
            has_use = any(line.has_work for line in self.lines) or (self.is_wanted and is_resting)
            if self.is_let_go:
                if any(not lot.loss for lot in self.lots.values()):
                    return
            elif self.lots or self._unstored or (has_use and not self._fault):
                return
            if self._homes:
                self._is_dismissing = True
                return
            place, self.place = self.place, None
        try:
            if place:
                place.close(keeps_logs=bool(self._unstored or self.lots))
        finally:
            with self._lock:
                self.has_turn = False
                self._last_removed.clear()
                if self.is_let_go:
                    self.has_left.set()
