"""One attempt from start to record: inputs, process, outputs."""

import contextlib
import errno
import os
import time

from attrs import evolve

from arraynode.core.jobs import COMMITTED, STOPPED, Attempt, Outcome, Stage, Verdict
from arraynode.executors.local import failures
from arraynode.executors.local.bell import Bell
from arraynode.executors.local.failures import Blame, Failure
from arraynode.executors.local.logs import Logs
from arraynode.executors.local.process import Process
from arraynode.executors.local.ticket import Closing, NotNow, Stopped, Ticket
from arraynode.executors.local.workplace import Workplace
from copilot.formats.records import Commit, Record, Span
from copilot.job.download import download_inputs
from copilot.job.upload import BadOutput, prepare_outputs, upload_outputs

_PASSING_TROUBLE = (errno.EAGAIN, errno.EINTR, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def recall(place: Workplace, ticket: Ticket, attempt: Attempt) -> Outcome | None:
    """Return how the attempt ended under an earlier executor, if it did."""
    try:
        record = ticket.insist(lambda: place.archive.record(*attempt))
    except ValueError:
        # It may have been a commit, so the attempt must not run again. Another may take its place.
        return Outcome(Verdict.SYSTEM, "its record is damaged")
    if isinstance(record, Commit):
        place.checkpoints.drop(attempt.index)
    return failures.outcome_of(record) if record else None


class AttemptRun:
    def __init__(self, place: Workplace, ticket: Ticket, attempt: Attempt, slot: int, bell: Bell) -> None:
        self._place, self._ticket, self._attempt, self._bell = place, ticket, attempt, bell
        self._scratch = place.scratch(slot)
        self._logs = Logs(place.archive, attempt, self._scratch.folder)
        self._began = False
        self._span: Span | None = None

    def run(self) -> Outcome | None:
        """Return None if it was stopped before it began. Raise OSError if the disk is full."""
        outcome, checkpoints = None, self._place.checkpoints
        try:
            outcome = self._run()
        finally:
            (checkpoints.drop if outcome is COMMITTED else checkpoints.drop_if_empty)(self._attempt.index)
        return outcome

    def _run(self) -> Outcome | None:
        try:
            self._save(self._commit())
        except Stopped:
            if not self._began:
                return None
            self._save_failure(None)
            return STOPPED
        except Failure as failure:
            return self._fail(failure)
        except Exception as error:
            if failures.is_disk_trouble(error):
                raise
            return self._fail(Failure(Verdict.SYSTEM, f"executor error: {type(error).__name__}", error))
        return COMMITTED

    def _commit(self) -> Commit:
        argv = self._ticket.try_until_stopped(self._prepare)
        code = self._execute(argv)
        self._ticket.raise_if_stopped()
        if code != 0:
            raise failures.of_exit(code, self._logs.stderr.tail)
        commit = self._upload() if self._place.signature.outputs else Commit({})
        self._ticket.raise_if_stopped()
        return commit

    def _prepare(self) -> list[str]:
        place, scratch, index = self._place, self._scratch, self._attempt.index
        # An attempt that this node admitted itself has left nothing, and asking a bucket is dear.
        if self._ticket.inherited:
            place.archive.wipe(*self._attempt)
        scratch.reset()
        place.checkpoints.open(index)
        if place.signature.outputs:
            prepare_outputs(scratch.outputs, place.signature.outputs, place.words)
        with Blame(lambda error: Failure(Verdict.FATAL, "the item table cannot be read", error)):
            row = place.table.row(index)
        with Blame(failures.of_download):
            values = download_inputs(row, place.signature.inputs, scratch.inputs, link_from=place.cwd)
        try:
            return place.command.render(values, index=index, outputs_dir=scratch.outputs)
        except ValueError as error:
            raise Failure(Verdict.PERMANENT, "a value cannot be put in the command", error) from error

    def _execute(self, argv: list[str]) -> int:
        try:
            with self._ticket.try_until_stopped(lambda: self._spawn(argv)) as process:
                self._began, started_at = True, time.time()
                self._scratch.note_session(process.pid)
                self._ticket.announce(Stage.RUNNING, started_at, self._attempt.index)
                code = process.wait(self._bell, lambda: self._ticket.stopped)
                self._span = Span.since(started_at)
                return code
        finally:
            self._logs.close()

    def _spawn(self, argv: list[str]) -> Process:
        place = self._place
        env = {
            **place.environment,
            b"ARRAYNODE_INPUTS": os.fsencode(self._scratch.inputs),
            b"ARRAYNODE_OUTPUTS": os.fsencode(self._scratch.outputs),
            b"ARRAYNODE_CHECKPOINT": os.fsencode(place.checkpoints.folder(self._attempt.index)),
            b"ARRAYNODE_INDEX": b"%d" % self._attempt.index,
            b"ARRAYNODE_ATTEMPT": b"%d" % self._attempt.number,
        }
        try:
            return Process(argv, place.program(argv[0]), env, place.cwd, self._logs)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _PASSING_TROUBLE:
                raise NotNow(f"no process can be started: {error.strerror}") from error
            raise failures.of_spawn(error, place.words[0], place.cwd) from error

    def _upload(self) -> Commit:
        place = self._place

        def upload() -> Commit:
            with Blame(self._failure_of_upload):
                return upload_outputs(
                    self._scratch.outputs,
                    place.signature.outputs,
                    place.prefix,
                    *self._attempt,
                    move=place.archive.is_local,
                )

        return self._ticket.try_until_stopped(upload)

    def _failure_of_upload(self, error: Exception) -> Failure:
        if isinstance(error, BadOutput):
            message = f"{error.message}\n{self._logs.stderr.tail}".strip()
            return Failure(Verdict(error.kind), error.cause, message)
        return failures.of_upload(error)

    def _fail(self, failure: Failure) -> Outcome:
        failures.raise_if_disk_is_full(self._place.disks, self._logs.stderr.tail)
        self._save_failure(failure.record)
        return failure.outcome

    def _save_failure(self, record: Record | None) -> None:
        if self._ticket.closing.is_set():
            raise Closing
        # The outcome stands even if storage refuses its record.
        with contextlib.suppress(Failure):
            self._save(record)

    def _save(self, record: Record | None) -> None:
        record = record and evolve(record, span=self._span)
        stdout, stderr = self._logs.stdout, self._logs.stderr
        has_outputs = bool(self._place.signature.outputs)

        def save() -> None:
            with Blame(failures.of_upload):
                stdout.store()
                stderr.store()
                self._place.archive.save(
                    *self._attempt, stdout.small, stderr.small, record, has_outputs=has_outputs
                )

        # A write that got no answer may have landed, so a stop cannot call this off.
        self._ticket.insist(save)
