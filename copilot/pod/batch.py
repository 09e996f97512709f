"""A pod that has its attempts in its plan: one item, or a numbered batch. Each has files of its own."""

from contextlib import suppress
from functools import partial

from attrs import evolve

from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Commit, ErrorRecord, Record
from copilot.job import failures
from copilot.job.attempt import STOPPED, AttemptRun
from copilot.job.control import Stopped
from copilot.job.failures import Failure, blame
from copilot.job.steps import Steps, earlier_record
from copilot.job.workplace import SmallLogs
from copilot.pod.plan import SHARED_CAUSE, TIMED_OUT, TRANSFER_FAILED
from copilot.pod.pod import GiveUp, PodLife
from copilot.pod.workplace import PodWorkplace

_EXIT_CODES = {"timed out": TIMED_OUT, "download failed": TRANSFER_FAILED, "upload failed": TRANSFER_FAILED}


def run_batch(pod: PodLife, steps: Steps) -> None:
    """Return once every attempt has a record. Raise GiveUp or Stopped otherwise."""
    place, [control], attempts = _BatchWorkplace(pod), pod.controls, pod.plan.attempts
    for index, number in attempts:
        try:
            has_past = control.retry(partial(place.look_for_past, index, number))
        except Failure as failure:
            raise _reason_for(failure.record) from None
        run = AttemptRun(control, place, steps, index, number)
        record = run.run(may_have_begun=has_past, read_up_to=attempts[-1][0])
        if record is None or record is STOPPED:
            raise Stopped
        # If the pod dies, the first attempt with no record pays. So no other may begin.
        if isinstance(record, ErrorRecord) and place.last_recorded != index:
            raise _reason_for(record) if _exit_code(record) else GiveUp(TRANSFER_FAILED, "upload failed")


def _exit_code(record: ErrorRecord) -> int | None:
    """Return the copilot's exit code for a failure that ends the pod in place of being recorded."""
    return SHARED_CAUSE if record.verdict == "fatal" else _EXIT_CODES.get(record.cause)


def _reason_for(record: ErrorRecord) -> GiveUp:
    return GiveUp(_exit_code(record) or TRANSFER_FAILED, record.cause, record.message)


class _BatchWorkplace(PodWorkplace):
    """Makes few requests to storage."""

    def __init__(self, pod: PodLife) -> None:
        super().__init__(pod)
        self.last_recorded: int | None = None
        self._has_past = self._is_past_the_started = False

    def look_for_past(self, index: int, attempt: int) -> bool:
        """Most items have left nothing yet, so this one request rules out both records and a checkpoint."""
        # Items take their turns in order: once one has not had its first, no later one has.
        self._has_past = False
        if attempt or not self._is_past_the_started:
            with blame(failures.of_download):
                self._has_past = storage.has_folder(layout.item_prefix(self.prefix, index))
            self._is_past_the_started |= attempt == 0 and not self._has_past
        return self._has_past

    def may_have_checkpoint(self, index: int, attempt: int) -> bool:
        return self._has_past

    def record(self, index: int, attempt: int) -> Record | None:
        # A record that is damaged counts too, since it may have been a commit.
        if record := earlier_record(partial(super().record, index, attempt)):
            self.last_recorded = index
        return record

    def save(
        self, index: int, attempt: int, logs: SmallLogs, record: Record | None, has_outputs: bool
    ) -> None:
        """In a batch, a commit takes a short text on stdout with it, in place of a file."""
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
