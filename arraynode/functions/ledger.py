"""Keeps the engine's account of a function's calls, in rounds on the caller's own thread."""

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from attrs import evolve

from arraynode.core.assignment import Assignment
from arraynode.core.intake import Intake
from arraynode.core.jobs import Attempt, Observation, Progress
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.functions.calls import RETURNED, STARTED, UNSTARTED, Calls
from arraynode.functions.remote.jobs import end_jobs
from arraynode.functions.worker.call_queue import CallQueue
from arraynode.functions.worker.failures import aborted, failure
from arraynode.hosting.places.folder import RunFolder
from arraynode.hosting.stores.store import Conflict, Store, read_existing
from arraynode.node import ArrayNode
from arraynode.report.progress import ProgressLine
from copilot.formats.attempts import NO_ATTEMPTS, Attempts
from copilot.formats.calls import Kind, Message


class Venue(Protocol):
    """Where calls are made: in local workers, on an executor, or inline. Only `wake` is thread-safe."""

    queue: CallQueue
    waiting: str

    @property
    def wake(self) -> Callable[[], None]: ...

    def running(self) -> list[int]: ...

    def interrupt(self, index: int) -> None: ...

    def turn(self, seconds: float) -> list[Message]: ...

    def close(self) -> list[Message]: ...


class CallLedger:
    """Serves its node as an executor that takes ranges, and closes the venue when the map is over."""

    def __init__(
        self,
        store: Store,
        uid: str,
        calls: Calls,
        venue: Venue | None,
        intake: Callable[[], Intake] | None = None,
    ) -> None:
        self._store, self._calls, self.venue = store, calls, venue
        saved = read_existing(store, uid)
        self.status, self._reported = saved.status, NO_ATTEMPTS
        self._node = ArrayNode(saved.spec, executor=self, _intake=intake)  # type: ignore[arg-type]

    def make_round(self, abort_reason: str | None = None) -> bool:
        """Make a round and save it. Return whether the status has changed."""
        saved, node = read_existing(self._store, self.status.uid), self._node
        node.spec, reason = saved.spec, saved.abort_reason or abort_reason
        status = (node.abort(saved.status, reason) if reason else node.reconcile(saved.status)).status
        if has_changed := status.revision != saved.status.revision:
            with suppress(Conflict):
                self._store.write(evolve(saved, status=status), replacing=saved)
                self.status = status
                self._calls.note_failed(status)
        return has_changed

    def end(self, reason: str) -> None:
        """Abort the map, unless it has ended."""
        try:
            self._close_venue()
        finally:
            while not self.status.done and self.make_round(reason):
                pass

    def _close_venue(self) -> None:
        if venue := self.venue:
            self.venue = None
            self._calls.take(venue.close())

    def start(self, indexes: range, attempt: int) -> None:
        """Queue the items that have no result and no call yet, unless an exception has asked for a pause."""
        for run in self._calls.runs(UNSTARTED, indexes):
            for part in (range(index, index + 1) for index in run) if attempt else [run]:
                if self.venue and not self._calls.is_paused(part.start):
                    self._calls.mark(part, STARTED)
                    self.venue.queue.add(part, attempt, goes_first=attempt > 0)

    def _stop(self, attempt: Attempt) -> None:
        calls, index = self._calls, attempt.index
        if self.venue and (calls.states[index] == UNSTARTED or index in self.venue.queue):
            self.venue.queue.remove(index)
            calls.states[index] = STARTED
            calls.take([failure(Kind.DIED, *attempt, aborted())])
        elif self.venue:
            self.venue.interrupt(index)

    def takes_ranges(self, spec: ArraySpec) -> bool:
        return True

    def assign(self, spec: ArraySpec, assignment: Assignment) -> Observation:
        calls, attempts = self._calls, assignment.attempts
        for saved in self._reported - attempts:
            del calls.failures[saved]
            calls.states[saved.index] = UNSTARTED
        if assignment.is_over:
            self._close_venue()
        for attempt in assignment.to_stop:
            self._stop(attempt)
        runs: list[tuple[int, int, int]] = []
        for start, stop, number in attempts.runs():
            if assignment.may_start:
                self.start(range(start, stop), number)
            runs += ((run.start, run.stop, number) for run in calls.runs(RETURNED, range(start, stop)))
        failed = {each: outcome for each, outcome in calls.failures.items() if each in attempts}
        committed, self._reported = Attempts.of_runs(runs), Attempts.of(failed)
        running, numbers = self.venue.running() if self.venue else (), {run[2] for run in attempts.runs()}
        progress = Progress(
            committed=committed,
            failed=failed,
            running=Attempts.of((index, number) for index in running for number in numbers) & attempts,
            unstarted=attempts - committed - self._reported if assignment.is_over else NO_ATTEMPTS,
            is_clear=not attempts,
            window=MAX_ITEMS,
        )
        return Observation(progress=progress, waiting=self.venue.waiting if self.venue else "")


def abort_without_caller(folder: RunFolder) -> None:
    """End the jobs that a killed caller has left, and record its map as aborted."""
    with folder.taken():
        if not end_jobs(folder.home):
            raise ValueError(f"the jobs of {folder.path} are out of reach: try again")
        CallLedger(folder.store, folder.uid, Calls(bool, ProgressLine(bar=False)), None).end(
            "aborted by the user"
        )
