"""A worker's main thread: it reads the orders, stores the reports, and ends the slots."""

import math
import sys
import threading
import time

from copilot import storage
from copilot.formats import layout
from copilot.formats.orders import Orders, listed_reports, read_orders
from copilot.job.control import JobControl, Stopped
from copilot.job.memory_kills import NO_COUNTER, KillCounter
from copilot.job.steps import Steps
from copilot.limits.backoff import Backoff
from copilot.limits.capacity import start_thread
from copilot.limits.rate import RateLimiter
from copilot.worker.shift import Shift
from copilot.worker.slots import Floor, KeepsEntries, Slot

_STORAGE_SECONDS = 600.0
"""How long storage may stay out of reach."""
_STOP_SECONDS = 22.0
"""After a stop, how long the tasks' ends and the last report may take."""


class Worker(JobControl):
    """Runs in any job, on any `Workplace`. A signal handler calls `stop`.

    `kills` counts the job's kills for memory. An attempt that shared the job when it rose gets no record, and
    runs again alone at no cost. `ends_at` is when the job will be ended, in seconds since 1970.
    """

    def __init__(
        self,
        place: KeepsEntries,
        steps: Steps,
        *,
        number: int,
        slots: int,
        ends_at: float = math.inf,
        kills: KillCounter = NO_COUNTER,
        stop_seconds: float = _STOP_SECONDS,
    ) -> None:
        super().__init__()
        self._place, self._steps, self._kills = place, steps, kills
        self._number, self._slot_count = number, slots
        self._ends_at = ends_at - time.time() + time.monotonic()
        self._slots: list[Slot] = []
        self._deadline, self._stop_seconds = math.inf, stop_seconds
        self.may_be_out_of_memory = False
        """Whether the worker stopped because only its scheduler can tell whose program was killed."""

    def stop(self, *, abandon: bool = False) -> None:
        # A task may have got the same signal, so the slots' flags cannot wait for the main thread.
        for slot in self._slots:
            slot.stop(abandon=abandon)
        self._deadline = min(self._deadline, time.monotonic() + self._stop_seconds)
        super().stop(abandon=abandon)

    def serve(self) -> None:
        """Return when the worker is over. Raises OSError or ValueError for what it could not report."""
        try:
            orders = self.retry(self._first_orders)
        except Stopped:
            return
        if orders is None:
            return
        shift = Shift(orders, self._slot_count, time.monotonic(), self._ends_at)
        shift.has_residents = bool(self._steps.function)
        floor = Floor(shift, self._place, self._steps, self._kills, self.wake)
        self._slots = [Slot(floor, number) for number in range(self._slot_count)]
        threads = [
            threading.Thread(target=slot.serve, name="arraynode-slot", daemon=True) for slot in self._slots
        ]
        try:
            for thread in threads:
                start_thread(thread)
            self._talk(floor)
        finally:
            with floor.changed:
                for slot in self._slots:
                    slot.stop(abandon=True)
                floor.changed.notify_all()
            deadline = min(self._deadline, time.monotonic() + self._stop_seconds)
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(max(deadline - time.monotonic(), 0))
            self._place.dismiss_residents(self)
        self.may_be_out_of_memory = floor.may_be_out_of_memory
        if floor.error:
            raise floor.error

    def _first_orders(self) -> Orders | None:
        """Return the first orders, or None if an earlier job with this number has already reported.

        A job that was created twice, or too late, must take nothing that the earlier job was given.
        """
        if any(worker == self._number for worker, _ in listed_reports(self._place.prefix)):
            return None
        return self._orders()

    def _orders(self) -> Orders | None:
        try:
            orders = read_orders(self._place.prefix, self._number)
        except FileNotFoundError:
            return None
        return orders if orders.uid == self._place.uid else None

    def _talk(self, floor: Floor) -> None:
        shift, backoff, next_look, reached_at = floor.shift, Backoff(), 0.0, time.monotonic()
        while (now := time.monotonic()) < self._deadline:
            self._heed_stops(floor, now)
            try:
                if now >= next_look and not shift.is_stopped:
                    if (orders := self._orders()) is None:
                        return  # The host has given this worker up, and handed on what it held.
                    self._follow(floor, orders)
                    next_look = now + shift.orders.interval_seconds
                self._report(floor)
            except storage.StorageUnavailable as error:
                if now >= reached_at + _STORAGE_SECONDS:
                    raise
                print(f"waiting: {error.reason}", file=sys.stderr, flush=True)
                self.pause(backoff.next())
                continue
            if shift.has_only_residents:
                self._place.dismiss_residents(self)
                shift.has_residents = False
                continue
            if shift.is_over:
                return
            backoff.reset()
            reached_at = time.monotonic()
            until = self._deadline if shift.is_stopped else min(next_look, max(shift.cuts_at, now + 0.1))
            self.pause(max(until - reached_at, 0))

    def _heed_stops(self, floor: Floor, now: float) -> None:
        with floor.changed:
            if self.is_stopped or floor.shift.is_stopped:
                floor.shift.stop()
                if not all(slot.is_stopped for slot in self._slots) or not self.is_stopped:
                    self.stop()
            elif floor.shift.must_cut(now):
                floor.shift.leave()
                for slot in self._slots:
                    slot.is_out_of_time = True
                    slot.stop()
            else:
                return
            floor.changed.notify_all()

    def _follow(self, floor: Floor, orders: Orders) -> None:
        if orders.number <= floor.shift.orders.number:
            return
        if orders.starts_per_second != (floor.limiter and floor.limiter.per_second):
            floor.limiter = RateLimiter(orders.starts_per_second) if orders.starts_per_second else None
        with floor.changed:
            if orders.timeout_seconds != floor.shift.orders.timeout_seconds:
                for slot in self._slots:
                    slot.wake()
            floor.shift.follow(orders)
            for slot in self._slots:
                slot.drop_if_among(orders.stop)
            floor.changed.notify_all()

    def _report(self, floor: Floor) -> None:
        shift = floor.shift
        with floor.changed:
            report = shift.next_report(time.monotonic())
        if report:
            url = layout.report_url(self._place.prefix, self._number, shift.report_number)
            storage.write_bytes(url, report.encode())
            with floor.changed:
                shift.note_stored()
                floor.changed.notify_all()
