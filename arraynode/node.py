"""The round: the one place that orders a map's effects.

Save first, act later. A round makes the world agree with the status that it was given, which is saved. Then
it observes, and computes the next status. Nothing is done about the new status until the host has saved it
and hands it back, so a lost save loses nothing: the next round repeats harmless actions and decides again.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any

from attrs import field, frozen

from arraynode.core.generations import next_generation, without_successes
from arraynode.core.intake import Intake
from arraynode.core.jobs import Observation
from arraynode.core.phases import MapPhase
from arraynode.core.plan import assignment, plan
from arraynode.core.rate import per_second
from arraynode.core.sizes import NO_SIZES, ItemSizes
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.step import Facts, step
from arraynode.core.stopwatch import Stopwatch
from arraynode.executors import Executor, WorkerExecutor, traits_of
from arraynode.executors.traits import surroundings_of
from arraynode.sinks import Sink, SinkError
from arraynode.sinks.reporter import Reporter
from arraynode.storage.results.reading import Result, lost_among
from arraynode.storage.surroundings import Surroundings
from arraynode.storage.transfers import Transfers
from copilot.limits.rate import RateLimiter
from copilot.storage import note_login_has_worked

log = logging.getLogger(__name__)

IDLE_SECONDS = 10.0
"""The longest wait between rounds, in case a wake-up is lost."""
BUSY_SECONDS = 1.0
"""The wait while something has to be tried again, or may end without a wake-up."""
_PAST_DUE_SECONDS = 0.001
"""Added to a wait for the rate, so that no rounding of the clock leaves it short."""


@frozen
class Round:
    """What a call of an `ArrayNode` gives its host."""

    status: Status
    """The status to save, unless it equals the status that was read."""
    requeue_after: float | None
    """Seconds until the next round, if nothing wakes the host first: 0 if the status changed, and None when
    nothing is left to do."""
    sink_error: SinkError | None = None
    """Set while the sink is down. Reports wait, and work goes on. Its cause is the sink's exception."""
    idle_until: float | None = field(default=None, eq=False)
    """When time alone will next change the map, or infinity. None while work on storage goes on."""


class ArrayNode:
    """Runs one map. The host calls it from one thread at a time, and keeps its status.

    `on_change(uid)` is called from other threads when the node's own work on storage makes a round due.
    """

    def __init__(
        self,
        spec: ArraySpec,
        *,
        executor: Executor,
        sink: Sink | None = None,
        clock: Callable[[], float] = time.time,
        on_change: Callable[[str], None] | None = None,
        _intake: Callable[[], Intake] | None = None,
        _surroundings: Surroundings | None = None,
    ) -> None:
        self.spec = spec
        """May be replaced between rounds by one with another command or policy."""
        self._executor = executor
        self._workers = (
            executor if isinstance(executor, WorkerExecutor) and executor.takes_ranges(spec) else None
        )
        self._traits = traits = traits_of(executor)
        self._clock = clock
        self._reporter = Reporter(sink)
        self._transfers = Transfers(on_change, _surroundings or surroundings_of(traits))
        self._intake = _intake
        """Says how many items have come, for a function's open map, whose caller holds the items itself."""
        self._stopwatch = Stopwatch(jobs_outlive_host=traits.outlives_host)
        self._limiter: RateLimiter | None = None
        self._newest: Status | None = None
        self._just_admitted: tuple[int, frozenset[int]] = (0, frozenset())
        """The revision that the last round made, and the batches that it admitted."""

    def reconcile(self, status: Status, slots: int | None = None, *, ahead: int = 0) -> Round:
        """Run one round on a saved status. With `slots`, admit at most that many more jobs.

        Jobs start once the status that admits them is saved. An executor that queues is given up to `ahead`
        jobs beyond the parallelism. With `slots` below 0, that many workers finish what they run, and end.
        """
        if slots is not None and (type(slots) is not int or (slots < 0 and self.spec.batch != "auto")):
            raise ValueError(f"slots must be a whole number from 0, not {slots!r}")
        return self._round(status, slots=slots, ahead=ahead if self._traits.queues else 0)

    def abort(self, status: Status, reason: str = "aborted") -> Round:
        """Run a round that launches nothing and ends the map as ABORTED, unless it has ended already.

        Once this round's status is saved, `reconcile` finishes the job too. The first final phase to be saved
        wins.
        """
        return self._round(status, abort_reason=str(reason) or "aborted")

    def retry(self, status: Status, only: Iterable[int] | None = None, *, force: bool = False) -> Round:
        """Start the next generation of a map that is done, for all unsuccessful items or only some.

        With `force`, the successes among `only` run again too.
        """
        status, indexes = self._newest_of(status), None if only is None else list(only)
        status = without_successes(status, () if force else lost_among(self.spec, status, indexes or ()))
        return Round(next_generation(status, indexes, force=force), requeue_after=0)

    def results(self, status: Status) -> Iterator[Result]:
        """Stream one result for each item, in order. A lost result, or another map's, raises ValueError."""
        return self._transfers.results(self.spec, status)

    @property
    def _writes(self) -> "list[Future[Any]]":
        """The work on storage that may be under way."""
        return self._transfers.writes

    def _round(
        self, given: Status, slots: int | None = None, ahead: int = 0, abort_reason: str | None = None
    ) -> Round:
        spec, status = self.spec, self._newest_of(given)
        if spec.output_prefix and (status.claim or status.phase is MapPhase.RUNNING):
            note_login_has_worked(spec.output_prefix)

        launching, new = abort_reason is None, self._take_new_batches(status)
        seen, put_off, sizes = None, frozenset[int](), NO_SIZES
        if launching and spec.size_placeholders:
            read = self._transfers.sizes(spec, status, self._clock(), self._traits.worker_seconds)
            if isinstance(read, ItemSizes):
                sizes = read
            else:  # No job can be launched or judged until its items' sizes have been read.
                seen, put_off = Observation(ready=False, blocked=read), new
        if self._workers and not seen:
            fewer = -min(slots or 0, 0)
            admitted = assignment(spec, status, launching=launching, fewer_workers=fewer, sizes=sizes)
            seen = self._workers.assign(spec, admitted)
            if self._limiter:
                self._limiter.spend(len(new))
        acted = bool(seen) or self._act(status, ahead, new, sizes, launching=launching)
        delivery = self._reporter.deliver(status, self._clock())
        transfer = self._transfers.advance(spec, status, self._clock(), aborting=abort_reason is not None)
        if self._intake:
            intake = self._intake()
        else:
            intake = self._transfers.intake(spec, status, self._clock(), aborting=abort_reason is not None)

        seen = seen or self._executor.observe(spec)
        allowance, paced_seconds = self._within_rate()
        now = self._clock()
        facts = Facts(
            now=now,
            seen=seen,
            delivery=delivery,
            transfer=transfer,
            intake=intake,
            sizes=sizes,
            slots=slots,
            allowance=allowance,
            ahead=ahead,
            abort_reason=abort_reason,
        )
        result = step(spec, status, facts)
        following = self._stopwatch.stamped(status, result.status, seen, now)
        self._just_admitted = following.revision, result.admitted | put_off
        deadline = min(result.next_deadline, now + paced_seconds)

        if following.revision != given.revision:
            wait: float | None = 0
        elif status.done and seen.is_clear:
            wait = None
        else:
            calm = acted and seen.ready and status.phase is MapPhase.RUNNING and not self._reporter.error
            # An upstream map in another process wakes nobody here.
            calm = calm and not (intake.waiting or spec.upstreams)
            wait = max(0, min(IDLE_SECONDS if calm else BUSY_SECONDS, deadline - now))
        idle_until = None if self._transfers.is_busy else deadline
        return Round(following, wait, self._reporter.error, idle_until)

    def _within_rate(self) -> tuple[int | None, float]:
        """How many batches the rate lets this round admit, and if none, the seconds until it allows one."""
        if self.spec.rate is None:
            return None, math.inf
        limit = per_second(self.spec.rate)
        if self._limiter is None or self._limiter.per_second != limit:
            self._limiter = RateLimiter(limit, self._clock)
        if batches := math.ceil(self._limiter.allowance() / self.spec.batch_size):
            return batches, math.inf
        return 0, self._limiter.seconds_to_next() + _PAST_DUE_SECONDS

    def _newest_of(self, status: Status) -> Status:
        """Return the newest status seen so far. A stale read would launch again jobs that have ended."""
        spec = self.spec
        ours = spec.uid, "open" if spec.open else spec.size, spec.batch
        theirs = status.uid, "open" if status.source else status.size, status.batch
        if ours != theirs:
            raise ValueError(
                f"the status is of another map: its uid, size and batch are {theirs}, not {ours}"
            )
        if self._newest is None or status.revision >= self._newest.revision:
            self._newest = status
        return self._newest

    def _take_new_batches(self, status: Status) -> frozenset[int]:
        """Return the batches just admitted, but only once, since a launch may happen and still raise."""
        (revision, admitted), self._just_admitted = self._just_admitted, (0, frozenset())
        return admitted if revision == status.revision else frozenset()

    def _act(
        self, status: Status, ahead: int, new: frozenset[int], sizes: ItemSizes = NO_SIZES, *, launching: bool
    ) -> bool:
        """Stop, release and launch jobs. Return False if any call failed, having still made the rest."""
        spec, executor = self.spec, self._executor
        actions = plan(spec, status, executor.observe(spec), ahead, sizes)
        launches = actions.launch if launching else []
        calls = chain(
            (partial(executor.stop, spec, job) for job in actions.stop),
            (partial(executor.release, spec, key) for key in actions.release),
            (
                partial(executor.launch, spec, job, inherited=job.key.index // spec.batch_size not in new)
                for job in launches
            ),
        )
        if self._limiter:
            fresh = [job for job in actions.launch if job.key.index // spec.batch_size in new]
            self._limiter.spend(sum(len(job.indexes) for job in fresh))
        errors = []
        for call in calls:
            try:
                call()
            except Exception as error:
                errors.append(error)
        if errors:
            log.warning(
                "%d calls to the executor of map %s failed", len(errors), spec.uid, exc_info=errors[0]
            )
        return not errors
