"""A slot of a local worker: the thread that runs a lot, and the log that keeps its records safe."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

from copilot.formats import records
from copilot.formats.entries import COMMITTED, SMALL_LOG_BYTES, Entry
from copilot.formats.records import ErrorRecord, Record
from copilot.formats.types import Signature
from copilot.job import lots
from copilot.job.attempt import AttemptRun
from copilot.job.checkpoints import CheckpointFolders
from copilot.job.control import GaveWay, JobControl
from copilot.job.lots import Lot, LotNews, LotTask, SiteOpened, SiteRules, StartRequest
from copilot.job.machine import MachineWorkplace
from copilot.job.scratch import write_all
from copilot.job.steps import Steps
from copilot.job.workplace import SmallLogs

LONG_LOT_SECONDS = 0.1
"""After this long a lot gives back what has not begun, and tells its host of its progress."""
_ROWS_AT_ONCE = 64

_this_thread = threading.local()
"""In a slot's thread, the attribute `run` is that thread's LotRun."""


class LotWorkplace(MachineWorkplace):
    """On a disk, small logs and records become entries for the host's journal. In a bucket they are files."""

    rules: SiteRules

    def __init__(self, site: SiteOpened, worker_mark: str) -> None:
        super().__init__(
            site.prefix,
            site.uid,
            folder=f"{site.scratch_root}/{worker_mark}",
            checkpoints=CheckpointFolders(*site.checkpoints),
            cwd=site.cwd,
            env=site.env,
            mark=f"{site.mark}-{worker_mark}",
        )
        self.logs_folder = site.logs_folder
        self.small_log_bytes = SMALL_LOG_BYTES if site.logs_folder else 0
        self._steps: tuple[LotTask, Steps] | None = None

    def steps_for(self, task: LotTask) -> Steps:
        """Return the steps for a task, which are made anew if a retry has changed the task."""
        if (known := self._steps) is None or known[0] != task:
            steps = Steps(
                self.prefix, self.uid, task.command, Signature.parse({}, task.outputs).outputs, task.function
            )
            steps.may_fetch_files = task.has_file_inputs
            known = self._steps = task, steps
        return known[1]

    def wipe(self, index: int, attempt: int) -> None:
        super().wipe(index, attempt)
        self.show(index, attempt, (None, None))

    def show(self, index: int, attempt: int, logs: SmallLogs) -> None:
        if self.logs_folder:
            _this_thread.run.show(Entry(index, attempt, "", "", None, *logs))

    def save(
        self, index: int, attempt: int, logs: SmallLogs, record: Record | None, has_outputs: bool
    ) -> None:
        is_file = has_outputs or not self.logs_folder
        if self.logs_folder:
            verdict, encoded = "", None
            if record and not is_file:
                verdict = record.verdict if isinstance(record, ErrorRecord) else COMMITTED
                encoded = records.encode(record, records.origin_of(self.uid, index, attempt))
            _this_thread.run.log(self.logs_folder, Entry(index, attempt, verdict, "", encoded, *logs))
        if is_file:
            super().save(index, attempt, logs, record, has_outputs)


class LotRun(JobControl):
    """A slot's thread calls `run`. The worker's main thread calls `obey` and `report_if_long`."""

    def __init__(self, lot: Lot, place: LotWorkplace, send: Callable[[object], None]) -> None:
        super().__init__()
        self.lot, self.place, self.slot, self._send = lot, place, lot.slot, send
        self._began = time.monotonic()
        self._log: int | None = None
        self._may_start = self._was_short = False
        self._lock = threading.Lock()
        """The lock that guards the attributes below, and keeps the news in order."""
        self._left = deque(lot.attempts)
        """The attempts that have not ended. The first may have begun."""
        self._ended = self._given_back = 0
        self._failed: dict[int, tuple[str, str]] = {}
        self._entries: list[Entry] = []
        self._doing: tuple[float | None, str] = None, ""
        self._reported_doing: tuple[float | None, str] = None, ""

    def run(self) -> Exception | None:
        """Return the error that held the lot up, if one did. The caller then calls `finish`."""
        _this_thread.run = self
        try:
            self._run_attempts()
        except GaveWay:
            pass
        except Exception as error:
            return error
        return None

    def finish(self, error: Exception | None) -> None:
        self.close()
        if self._log is not None:
            os.close(self._log)
        with self._lock:
            self._give_back(keeping=0)
            self._send(self._take_news()._replace(is_last=True, was_short=self._was_short, error=error))

    def obey(self, verb: str) -> None:
        if verb == lots.START:
            self._may_start = True
            self.wake()
        elif verb == lots.GIVE_BACK:
            with self._lock:
                self._give_back(keeping=1)
        else:
            self.stop(abandon=verb == lots.ABANDON)

    def stop_if_lapsed(self) -> bool:
        """Stop the lot if the lease is over, which a paused host cannot say. Return `is_stopped`."""
        if time.monotonic() >= self.place.rules.until and not self.is_abandoned:
            self.stop(abandon=True)
        return self.is_stopped

    def report_if_long(self, now: float) -> None:
        if now < self._began + LONG_LOT_SECONDS:
            return
        with self._lock:
            if self.lot.is_divisible:
                self._give_back(keeping=1)
            has_news = self._ended or self._given_back or self._entries or self._doing != self._reported_doing
            if has_news and self._left:
                self._send(self._take_news())

    def show(self, entry: Entry) -> None:
        with self._lock:
            self._entries.append(entry)

    def log(self, folder: str, entry: Entry) -> None:
        """Make the entry survive the death of this process and of the host."""
        if self._log is None:
            path = lots.lot_log(folder, self.lot.number)
            self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        write_all(self._log, entry.encode())
        self.show(entry)

    def timeout(self) -> float | str | None:
        return self.place.rules.timeout_seconds

    def await_start(self) -> None:
        if self.place.rules.is_paced:
            self._may_start = False
            self._send(StartRequest(self.lot.number))
            while self.place.rules.may_start and not (self._may_start or self.is_stopped):
                self.pause(1)
        if not (self.place.rules.may_start or self.is_stopped):
            raise GaveWay

    def note_shortage(self) -> None:
        if not (self.lot.is_alone or self.is_stopped):
            self._was_short = True
            raise GaveWay

    def note_running(self, index: int, started_at: float) -> None:
        self._doing = started_at, ""

    def note_not_running(self, waiting: str = "") -> None:
        self._doing = None, waiting
        self.stop_if_lapsed()

    def _run_attempts(self) -> None:
        lot, place = self.lot, self.place
        if not lot.attempts:
            place.dismiss_residents(self, [lot.slot])
        steps = place.steps_for(lot.task)
        if lot.follows_success:
            steps.note_success()
        while self._left and place.rules.may_start and not self.stop_if_lapsed():
            index, number = self._left[0]
            last = self._left[-1][0] if len(lot.attempts) > 1 else index + _ROWS_AT_ONCE
            record = AttemptRun(self, place, steps, index, number).run(
                may_have_begun=lot.may_have_begun, read_up_to=min(last, index + _ROWS_AT_ONCE)
            )
            if record is None:
                return
            with self._lock:
                self._left.popleft()
                self._ended += 1
                self.note_not_running()
                if isinstance(record, ErrorRecord):
                    self._failed[index] = record.verdict, record.cause
                    if lot.is_divisible or record.verdict == "fatal":
                        return

    def _give_back(self, *, keeping: int) -> None:
        while len(self._left) > keeping:
            self._left.pop()
            self._given_back += 1

    def _take_news(self) -> LotNews:
        doing = self._reported_doing = self._doing
        news = LotNews(self.lot.number, self._ended, self._failed, self._entries, self._given_back, *doing)
        self._ended, self._failed, self._entries, self._given_back = 0, {}, [], 0
        return news._replace(seconds=time.monotonic() - self._began)
