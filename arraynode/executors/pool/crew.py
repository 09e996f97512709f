"""What the host knows of each worker, and how many attempts each should hold. There is no I/O here."""

import enum
import math
from collections.abc import Sequence

from attrs import define

from arraynode.core.jobs import Attempt, Job, Outcome
from copilot.formats.attempts import NO_ATTEMPTS, Attempts
from copilot.formats.orders import Orders, WorkerReport

_DISK_INTERVAL_SECONDS, _BUCKET_INTERVAL_SECONDS = 0.2, 0.5
"""The shortest time between a worker's looks. A request to a bucket takes more CPU than a short item does."""
_LOOKS_PER_SECOND = 50
"""All of a map's workers together look at their orders this often at most. That bounds the store's load."""
_HORIZON_INTERVALS = 10
"""A worker holds work for this many intervals. New orders take about three to arrive."""
_MOST_HELD = 2000


class Tenure(enum.Enum):
    HIRED = enum.auto()
    """The worker's job is asked for, or runs."""
    STOPPING = enum.auto()
    """The worker's job is told to stop."""
    CHARGED = enum.auto()
    """The worker has ended. Its attempts are handed on once the cost of that end is saved."""


@define(eq=False)
class HiredWorker:
    job: Job
    orders: Orders
    is_inherited: bool = False
    sole: Attempt | None = None
    """The one attempt that the worker was hired for, if that needs a job of its own."""
    tenure: Tenure = Tenure.HIRED
    orders_due: float = 0.0
    """When to store the orders, or store them again if they are not confirmed by then."""
    report: WorkerReport | None = None
    next_report: int = 0
    holds: Attempts = NO_ATTEMPTS
    """All that the worker may run, which no other worker may be given."""
    alone: Attempts = NO_ATTEMPTS
    """Those of `holds` that must each have the worker to themselves."""
    charged: Attempts = NO_ATTEMPTS
    fault: Outcome | None = None
    """Why the host stops the worker, if that is the worker's own failure."""

    @property
    def number(self) -> int:
        return self.job.key.index

    @property
    def is_open(self) -> bool:
        """Whether the worker takes any attempt, or will once it has started."""
        is_leaving = self.orders.is_last or (self.report and self.report.state != "open")
        return self.tenure is Tenure.HIRED and not (is_leaving or self.sole)

    @property
    def has_confirmed(self) -> bool:
        """Whether the worker has followed its orders, so that those can be replaced."""
        return bool(
            self.tenure is Tenure.HIRED and self.report and self.report.confirms == self.orders.number
        )

    @property
    def is_listening(self) -> bool:
        """Whether the worker can be given more attempts now."""
        return bool(self.has_confirmed and self.report and self.report.state == "open")

    @property
    def has_worked(self) -> bool:
        return bool(self.report and self.report.seconds_each)

    @property
    def running(self) -> Attempts:
        return self.report.running if self.report else NO_ATTEMPTS

    @property
    def slots(self) -> int:
        """How many attempts the worker can run at once, with what it holds now."""
        return 1 if self.alone else self.report.slots if self.report else 0

    @property
    def appetite(self) -> int:
        """How many attempts to hold. Even a slow slot holds two, so that it never waits for orders."""
        seconds_each = (self.report and self.report.seconds_each) or math.inf
        quick_ones = int(self.slots * _HORIZON_INTERVALS * self.orders.interval_seconds / seconds_each)
        return 2 * self.slots + min(quick_ones, _MOST_HELD)

    def hear(self, report: WorkerReport, number: int) -> Attempts:
        """Take in a report, and return the attempts that the worker no longer holds."""
        unconfirmed = self.orders.add if report.confirms < self.orders.number else NO_ATTEMPTS
        before, self.holds = self.holds, report.running | report.queued | unconfirmed
        self.report, self.next_report, self.alone = report, number + 1, self.alone & self.holds
        return before - self.holds


def interval_seconds(workers: int, *, is_on_disk: bool) -> float:
    return max(
        _DISK_INTERVAL_SECONDS if is_on_disk else _BUCKET_INTERVAL_SECONDS, workers / _LOOKS_PER_SECOND
    )


def shares(workers: Sequence[HiredWorker], waiting: int) -> dict[HiredWorker, int]:
    """Return how many attempts each listening worker should hold. `workers` are open and have reported."""
    held = {worker: len(worker.holds) for worker in workers}
    level = (waiting + sum(held.values())) // max(1, sum(worker.slots for worker in workers))

    def share_at(worker: HiredWorker, per_slot: int) -> int:
        return min(worker.appetite, max(per_slot, 1) * worker.slots)

    wanted = {worker: held[worker] for worker in workers if worker.is_listening}
    is_short = not waiting and any(
        held[worker] < max(worker.slots, share_at(worker, level) // 2) for worker in workers
    )
    for worker in wanted:
        if is_short or held[worker] > 2 * worker.appetite:
            wanted[worker] = min(held[worker], share_at(worker, level))
    # Idle slots are served first, and then all are filled evenly.
    for per_slot in (1, level, level + 1):
        for worker in wanted:
            more = min(max(share_at(worker, per_slot) - wanted[worker], 0), waiting)
            if wanted[worker] >= held[worker]:
                wanted[worker], waiting = wanted[worker] + more, waiting - more
    return wanted
