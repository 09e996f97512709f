"""A pod that has its attempts in its plan: one item, or a numbered batch. Each has files of its own."""

import time
from contextlib import suppress
from functools import partial

from attrs import evolve

from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Commit, ErrorRecord, Record
from copilot.job import failures
from copilot.job.attempt import STOPPED, AttemptRun
from copilot.job.control import JobControl, Stopped
from copilot.job.failures import blame
from copilot.job.steps import Steps, earlier_record
from copilot.job.workplace import SmallLogs
from copilot.pod.plan import SHARED_CAUSE, TIMED_OUT, TRANSFER_FAILED
from copilot.pod.pod import GiveUp, PodLife
from copilot.pod.workplace import PodWorkplace

_EXIT_CODES = {"timed out": TIMED_OUT, "download failed": TRANSFER_FAILED, "upload failed": TRANSFER_FAILED}


def run_batch(pod: PodLife, steps: Steps) -> None:
    """Return once every attempt has a record. Raise GiveUp, Stopped, Failure or OSError otherwise."""
    place, control, attempts = _BatchWorkplace(pod), BatchControl(pod), pod.plan.attempts
    pod.attach(control)
    for index, number in attempts:
        has_past = control.retry(partial(place.look_for_past, index, number))
        run = AttemptRun(control, place, steps, index, number)
        record = run.run(may_have_begun=has_past, read_up_to=attempts[-1][0])
        if record is None or record is STOPPED:
            raise Stopped
        # If the pod dies, the first attempt with no record pays. So no later attempt may begin.
        if isinstance(record, ErrorRecord) and place.last_recorded != index:
            raise reason_for(record) if _exit_code(record) else GiveUp(TRANSFER_FAILED, "upload failed")
    place.dismiss_residents(control)


def _exit_code(record: ErrorRecord) -> int | None:
    """Return the copilot's exit code for a failure that ends the pod in place of being recorded."""
    return SHARED_CAUSE if record.verdict == "fatal" else _EXIT_CODES.get(record.cause)


def reason_for(record: ErrorRecord) -> GiveUp:
    return GiveUp(_exit_code(record) or TRANSFER_FAILED, record.cause, record.message)


class BatchControl(JobControl):
    def __init__(self, pod: PodLife) -> None:
        super().__init__()
        self._pod, self._kills_at_start = pod, 0
        self._outage_began, self._furthest = 0.0, 0

    def timeout(self) -> float | str | None:
        return self._pod.plan.timeout_seconds

    def await_start(self) -> None:
        self._pod.await_wrappers(self)
        self._kills_at_start = self._pod.memory_kills

    def was_killed_for_memory(self) -> bool:
        return self._pod.memory_kills > self._kills_at_start

    def wait_out(self, error: OSError, tries: int, *, stoppable: bool = True) -> None:
        """Give up on storage that has been out of reach for too long, with no progress."""
        if isinstance(error, storage.StorageUnavailable):
            if tries == 1 or error.bytes_moved > self._furthest:
                self._outage_began, self._furthest = time.monotonic(), error.bytes_moved
            if time.monotonic() - self._outage_began >= self._pod.plan.storage_seconds:
                self.stop(abandon=True)
                self._pod.give_up(GiveUp(TRANSFER_FAILED, error.reason, error))
            else:
                print(f"waiting for storage: {error}", flush=True)
        super().wait_out(error, tries, stoppable=stoppable)


class _BatchWorkplace(PodWorkplace):
    """The workplace of a batch, which spares every request to storage that it can."""

    def __init__(self, pod: PodLife) -> None:
        super().__init__(pod)
        self.last_recorded: int | None = None
        self._is_past_the_started = False

    def look_for_past(self, index: int, attempt: int) -> bool:
        """Whether an item has left anything, which one request tells for both records and a checkpoint."""
        # Items run in order, so once an item has had no first attempt, no later item has had one.
        if self._is_past_the_started and attempt == 0:
            return False
        with blame(failures.of_download):
            found = storage.has_folder(layout.item_prefix(self.prefix, index))
        self._is_past_the_started |= attempt == 0 and not found
        return found

    def wipe(self, index: int, attempt: int) -> None:
        """Do nothing, since an upload replaces what it finds."""

    def record(self, index: int, attempt: int) -> Record | None:
        # A record that is damaged counts too, since it may have been a commit.
        if record := earlier_record(partial(super().record, index, attempt)):
            self.last_recorded = index
        return record

    def save(
        self, index: int, attempt: int, logs: SmallLogs, record: Record | None, has_outputs: bool
    ) -> None:
        """Store the logs and the record. In a batch, a short stdout goes in the commit and not in a file."""
        stdout, stderr = logs
        if isinstance(record, Commit) and stdout is not None and len(self.pod.plan.attempts) > 1:
            with suppress(UnicodeDecodeError):
                files = {name: each for name, each in record.files.items() if name != layout.STDOUT_FILE}
                record, stdout = evolve(record, stdout=stdout.decode(), files=files), None
        if stdout:
            storage.write_bytes(layout.log_url(self.prefix, index, attempt, "stdout"), stdout)
        if stderr:
            storage.write_bytes(layout.log_url(self.prefix, index, attempt, "stderr"), stderr)
        if record and not (isinstance(record, ErrorRecord) and _exit_code(record)):
            super().save(index, attempt, logs, record, has_outputs)
            self.last_recorded = index
