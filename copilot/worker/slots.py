"""A worker's slot: the thread that runs one attempt after another, and makes an entry of each."""

import sys
import threading
import time
from collections.abc import Callable

from copilot import storage
from copilot.formats import layout, records
from copilot.formats.attempts import Attempts
from copilot.formats.entries import COMMITTED, Entry
from copilot.formats.orders import OUT_OF_TIME, SHARED_A_KILL
from copilot.formats.records import ErrorRecord, Record, origin_of
from copilot.job.attempt import STOPPED, AttemptRun
from copilot.job.control import JobControl
from copilot.job.memory_kills import KillCounter
from copilot.job.steps import Steps
from copilot.job.workplace import SmallLogs, Workplace
from copilot.limits.rate import RateLimiter
from copilot.worker.shift import Shift, Turn

TOO_LONG = "it is too long for a job's time limit"
_TOO_LONG_ADVICE = "It had a job to the end of its time limit, and did not finish. Ask for a longer limit."


class KeepsEntries(Workplace):
    """Mixed into a worker's workplace. It keeps small logs for the next report, in place of storing them."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)  # type: ignore[arg-type]
        self.kept_logs: dict[tuple[int, int], SmallLogs] = {}

    def save(
        self, index: int, attempt: int, logs: SmallLogs, record: Record | None, has_outputs: bool
    ) -> None:
        if record and has_outputs:
            records.write_record(self.prefix, index, attempt, record, self.uid)
        self.kept_logs[index, attempt] = logs


class Floor:
    """What a worker's slots share. `changed` guards the shift, and tells the slots when it has changed."""

    def __init__(
        self, shift: Shift, place: KeepsEntries, steps: Steps, kills: KillCounter, wake: Callable[[], None]
    ) -> None:
        self.shift, self.place, self.steps, self.kills = shift, place, steps, kills
        self.changed, self.ask_for_report = threading.Condition(), wake
        self.limiter: RateLimiter | None = None
        self.error: Exception | None = None
        """What ended the worker, such as a full disk."""
        self.may_be_out_of_memory = False
        """A program was killed for memory, and only the scheduler can tell whether it was of this job."""


class Slot(JobControl):
    def __init__(self, floor: Floor, number: int) -> None:
        super().__init__()
        self._floor, self.slot = floor, number
        self._turn: Turn | None = None
        self._is_dropping = self._is_stopped_for_good = False
        self._kills_at_start, self._is_suspect = 0, False
        self.is_out_of_time = False

    def stop(self, *, abandon: bool = False) -> None:
        self._is_stopped_for_good = True
        super().stop(abandon=abandon)

    def drop_if_among(self, attempts: Attempts) -> None:
        """Stop the slot's present attempt, and then go on with the next. The caller holds `changed`."""
        if self._turn and self._turn.attempt in attempts:
            self._is_dropping = True
            super().stop()

    def serve(self) -> None:
        floor = self._floor
        while turn := self._next_turn():
            try:
                entry = None if self.is_stopped else self._run(turn)
            except Exception as error:
                entry, floor.error = Entry(*turn.attempt, ""), error
            with floor.changed:
                floor.shift.finish(turn, entry, time.monotonic())
                self._end_turn()
                if floor.error or floor.may_be_out_of_memory:
                    floor.shift.stop()
                elif entry and entry.verdict == "fatal":
                    floor.shift.leave()
                if turn.is_alone or floor.shift.has_alone_queued:
                    floor.changed.notify_all()
                if floor.shift.is_stopped:
                    floor.ask_for_report()

    def timeout(self) -> float | str | None:
        return self._floor.shift.orders.timeout_seconds

    def await_start(self) -> None:
        while not self.is_stopped and (limiter := self._floor.limiter) and not limiter.take():
            self.pause(limiter.seconds_to_next())
        self._kills_at_start = self._floor.kills.read()

    def was_killed_for_memory(self) -> bool:
        floor = self._floor
        if floor.kills.read() <= self._kills_at_start:
            return False
        has_shared = bool(self._turn and self._turn.has_shared)
        with floor.changed:
            # A scheduler remembers the kill, and would give it as the cause of whatever later ends this job.
            floor.shift.leave()
            if not self.is_stopped and (has_shared or floor.kills.is_shared):
                # The program may have been another attempt's or job's, so neither a commit nor a failure
                # would be true.
                self.is_stopped, self._is_suspect = True, has_shared
                floor.may_be_out_of_memory |= not self._is_suspect
        return True

    def note_not_running(self, waiting: str = "") -> None:
        if waiting:
            print(f"waiting: {waiting}", file=sys.stderr, flush=True)

    def _next_turn(self) -> Turn | None:
        floor, shift = self._floor, self._floor.shift
        with floor.changed:
            while not self.is_stopped and not (turn := shift.take(time.monotonic())):
                floor.changed.wait()
            if self.is_stopped:
                return None
            assert turn is not None
            self._turn = turn
            if not shift.may_begin(turn):
                floor.ask_for_report()
                floor.changed.wait_for(lambda: self.is_stopped or shift.may_begin(turn))
            return turn

    def _end_turn(self) -> None:
        self._turn = None
        if self._is_dropping:
            self._is_dropping = self.is_stopped = False
            # A signal handler may stop the slot at any moment, so `_is_stopped_for_good` is read last.
            if self._is_stopped_for_good:
                self.is_stopped = True

    def _run(self, turn: Turn) -> Entry | None:
        place, steps, (index, number) = self._floor.place, self._floor.steps, turn.attempt
        record = AttemptRun(self, place, steps, index, number).run(
            may_have_begun=turn.may_have_begun, read_up_to=turn.read_up_to
        )
        logs = place.kept_logs.pop(turn.attempt, (None, None))
        if record is STOPPED and self.is_out_of_time and turn.has_whole_job:
            # An item that keeps a checkpoint gets further with each retry.
            record = ErrorRecord(
                "user" if self._has_checkpoint(index) else "permanent", TOO_LONG, _TOO_LONG_ADVICE
            )
            place.save(index, number, logs, record, bool(steps.outputs))
        if record is None:
            return None
        if record is STOPPED:
            cause = SHARED_A_KILL if self._is_suspect else OUT_OF_TIME if self.is_out_of_time else ""
            cause = STOPPED.cause if self._is_dropping else cause
            return Entry(index, number, "stopped" if cause else "", cause, None, *logs)
        verdict, cause = (
            (record.verdict, record.cause) if isinstance(record, ErrorRecord) else (COMMITTED, "")
        )
        encoded = None if steps.outputs else records.encode(record, origin_of(place.uid, index, number))
        return Entry(index, number, verdict, cause, encoded, *logs)

    def _has_checkpoint(self, index: int) -> bool:
        prefix = self._floor.place.prefix
        folder = storage.join(layout.checkpoint_folders(prefix), str(index))
        return storage.exists(folder if storage.is_local(prefix) else layout.checkpoint_url(prefix, index))
