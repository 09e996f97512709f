"""What a worker holds, what it may start, and what it has to report. It has no I/O, clock or thread."""

import math
from collections import deque

from attrs import define, evolve

from copilot.formats.attempts import NO_ATTEMPTS, Attempt, Attempts
from copilot.formats.entries import Entry
from copilot.formats.orders import Orders, WorkerReport

IDLE_SECONDS = 120.0
"""A worker that has held nothing for this long ends. That also covers a host that has died."""
_IDLE_INTERVALS = 10
_CLOSING_SECONDS = 5.0
"""What a worker needs before its time limit, to end its tasks and to report."""
_EARLY_SHARE = 0.1
_SAFETY = 1.25
_RECENT = 32


@define
class Turn:
    """One attempt in a slot."""

    attempt: Attempt
    taken_at: float
    read_up_to: int
    """The last index of the run of attempts that starts here, so that their rows come in one read."""
    may_have_begun: bool
    is_alone: bool
    has_whole_job: bool
    """No new job would give the attempt more time."""
    has_shared: bool = False
    """Another attempt has been in the worker at the same time."""


class Shift:
    """A worker's attempts, for one thread at a time. The job ends at `ends_at`, on the clock of `now`."""

    def __init__(self, orders: Orders, slots: int, now: float, ends_at: float = math.inf) -> None:
        self.orders, self._slots = orders, slots
        self.cuts_at = ends_at - min(_CLOSING_SECONDS, (ends_at - now) / 2)
        self._early_until, self._busy_at = now + (ends_at - now) * _EARLY_SHARE, now
        self._queued = self._alone = self._may_have_begun = NO_ATTEMPTS
        self._turns: dict[Attempt, Turn] = {}
        self._cut_short: list[Attempt] = []
        self._entries: list[Entry] = []
        self._durations: deque[float] = deque(maxlen=_RECENT)
        self._starts = deque([-math.inf] * 2, maxlen=2)
        self._is_leaving = self.is_stopped = False
        self.has_residents = False
        """While this is set, the worker does not report "left", at which the host would remove its job."""
        self.report_number = 0
        self._unstored: WorkerReport | None = None
        self._stored: WorkerReport | None = None

    @property
    def is_over(self) -> bool:
        return self._stored is not None and self._stored.state in ("left", "stopped")

    @property
    def has_only_residents(self) -> bool:
        """Whether the worker is leaving, and has finished and reported everything but its residents."""
        return self.has_residents and self._is_leaving and not (self._turns or self._entries)

    @property
    def has_alone_queued(self) -> bool:
        return bool(self._alone and self._alone & self._queued)

    def must_cut(self, now: float) -> bool:
        """Whether the time limit is so near that what runs has to be stopped."""
        return now >= self.cuts_at and bool(self._turns)

    def follow(self, orders: Orders) -> None:
        if orders.number <= self.orders.number:
            return
        self.orders = orders
        if not self._is_leaving:
            self._queued |= orders.add
            self._alone = (self._alone | orders.alone) & self._queued
            self._may_have_begun = (self._may_have_begun | orders.may_have_begun) & self._queued
        self._queued -= orders.stop
        if orders.keep is not None:
            self._queued = self._queued.first(orders.keep - len(self._turns))

    def leave(self) -> None:
        """Give back what has not started, and take no more."""
        self._is_leaving, self._queued = True, NO_ATTEMPTS

    def stop(self) -> None:
        """As `leave`, for a worker whose job is being ended."""
        self.is_stopped = True
        self.leave()

    def take(self, now: float) -> Turn | None:
        """Give a free slot its next attempt, which then waits for `may_begin`."""
        self._mind_the_time(now)
        if not (first := self._queued.first(1)) or len(self._turns) >= self._slots:
            return None
        [attempt] = first
        is_alone = attempt in self._alone
        if self._turns and (is_alone or any(turn.is_alone for turn in self._turns.values())):
            return None
        is_fresh = not self._durations and (now <= self._early_until or self.orders.is_for_one)
        last = next(self._queued.ranges())[-1]
        turn = self._turns[attempt] = Turn(
            attempt, now, last, attempt in self._may_have_begun, is_alone, is_fresh
        )
        self._queued -= first
        self._starts.append(now)
        if len(self._turns) > 1:
            for each in self._turns.values():
                each.has_shared = True
        return turn

    def may_begin(self, turn: Turn) -> bool:
        """Whether the attempt may begin now. If not, a report that names the attempt must be stored first."""
        if self._stored and turn.attempt in self._stored.running:
            return True
        is_bound = any(report.is_binding for report in (self._stored, self._unstored) if report)
        return not (is_bound or turn.is_alone)

    def finish(self, turn: Turn, entry: Entry | None, now: float) -> None:
        """End a turn. An attempt with no entry is given back, and an entry with no verdict was cut short."""
        del self._turns[turn.attempt]
        self._busy_at = now
        if entry:
            self._entries.append(entry)
            self._durations.append(now - turn.taken_at)
            if not entry.verdict:
                self._cut_short.append(turn.attempt)

    def next_report(self, now: float) -> WorkerReport | None:
        """Return the report to store, if there is news. It stays the same until `note_stored`."""
        if self._unstored or self.is_over:
            return self._unstored
        self._mind_the_time(now)
        is_quiet = now - self._starts[0] >= 2 * self.orders.interval_seconds
        report = WorkerReport(
            uid=self.orders.uid,
            slots=self._slots,
            confirms=self.orders.number,
            running=Attempts.of([*self._turns, *self._cut_short]),
            queued=self._queued,
            is_binding=is_quiet or self._is_leaving or any(turn.is_alone for turn in self._turns.values()),
            seconds_each=self._seconds_each(now),
        )
        if self._is_leaving:
            is_busy = self._turns or self.has_residents
            report = evolve(report, state="leaving" if is_busy else "stopped" if self.is_stopped else "left")
        if self._entries or report != self._stored:
            self._unstored, self._entries = evolve(report, entries=tuple(self._entries)), []
        return self._unstored

    def note_stored(self) -> None:
        assert self._unstored is not None
        self._stored, self._unstored = evolve(self._unstored, entries=()), None
        self.report_number += 1

    def _mind_the_time(self, now: float) -> None:
        if self._turns or self._queued:
            self._busy_at = now
        elif self.orders.is_last or now >= self._busy_at + max(
            IDLE_SECONDS, _IDLE_INTERVALS * self.orders.interval_seconds
        ):
            self.leave()
        # A fresh worker takes one attempt in any case, or a short limit would stall the map.
        if self._starts[-1] > -math.inf and now + _SAFETY * max(self._durations, default=0) >= self.cuts_at:
            self.leave()

    def _seconds_each(self, now: float) -> float | None:
        """Estimate an attempt's time, as a power of two so that a slow attempt is not news at every look."""
        if not (self._durations or self._turns):
            return None
        seconds = sum(self._durations) / len(self._durations) if self._durations else math.inf
        if self._turns:
            # Until the newest attempt ends, nothing that is queued behind it may start.
            seconds = max(seconds, now - self._starts[-1])
        return 2.0 ** round(math.log2(min(max(seconds, 1e-4), 1e5)))
