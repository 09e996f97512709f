"""`arraynode-copilot run`: a whole job on this machine, for a backend that can only start a command."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NoReturn, TypeVar

from copilot import storage
from copilot.formats import layout
from copilot.formats.records import ErrorRecord, Record
from copilot.formats.task import TaskFile
from copilot.formats.types import Signature
from copilot.job import guard, scratch
from copilot.job.attempt import STOPPED, AttemptRun
from copilot.job.checkpoints import CheckpointFolders
from copilot.job.control import JobControl, Stopped
from copilot.job.machine import MachineWorkplace
from copilot.job.memory_kills import KillCounter, open_kill_counter
from copilot.job.process import GRACE_SECONDS
from copilot.job.reaper import STOP_SIGNALS
from copilot.job.steps import Steps

_Place = TypeVar("_Place", bound=MachineWorkplace)

_STOP_SECONDS = GRACE_SECONDS + 20
"""After a stop, how long the task's end and the upload of its logs and checkpoint may take."""

MAYBE_KILLED = ErrorRecord(
    "stopped", "it may have run out of memory", "A program on this machine was killed for memory as it ran."
)
"""Never stored: whoever started the job can tell whose program was killed, or else runs the item again."""


def run_job(
    prefix: str,
    task: TaskFile | None,
    attempts: Sequence[tuple[int, int]],
    follows_success: bool = False,
    env: Mapping[str, str] = {},
    own_cgroup: str | None = None,
) -> dict[int, Record]:
    """Run the attempts in order, and return how each that was reached ended, by index."""
    with contextlib.ExitStack() as stack:
        job = _ScriptJob(prefix, task, attempts, open_kill_counter(own_cgroup, stack))
        stack.callback(job.close)
        for number in STOP_SIGNALS:
            # Under nohup, SIGHUP stays ignored.
            if (before := signal.getsignal(number)) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, before)
                signal.signal(number, partial(job.on_signal, stack))
        with contextlib.suppress(_TransferTooLate):
            job.run(stack, follows_success, env)
    return job.records


class _TransferTooLate(BaseException):
    """Breaks off a transfer that is still under way long after a stop."""


def _break_off(*_: object) -> NoReturn:
    raise _TransferTooLate


class _ScriptJob(JobControl):
    def __init__(
        self, prefix: str, task: TaskFile | None, attempts: Sequence[tuple[int, int]], kills: KillCounter
    ) -> None:
        super().__init__()
        self._prefix, self._task, self._attempts = prefix, task, attempts
        self.records: dict[int, Record] = {attempts[0][0]: STOPPED}
        self._kills, self._kills_at_start = kills, 0
        self._stop_record = STOPPED

    def on_signal(self, stack: contextlib.ExitStack, *_: object) -> None:
        if not self.is_stopped:
            stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, _break_off))
            stack.callback(signal.alarm, 0)
            signal.alarm(round(_STOP_SECONDS))
        self.stop()

    def timeout(self) -> float | str | None:
        return self._task.timeout_seconds if self._task else None

    def await_start(self) -> None:
        self._kills_at_start = self._kills.read()

    def was_killed_for_memory(self) -> bool:
        has_risen = self._kills.read() > self._kills_at_start
        if has_risen and self._kills.is_shared and not self.is_stopped:
            # The program may have been another job's, so neither a commit nor a failure would be true. A job
            # that stops leaves no record, and its ending is then charged to this attempt and to no other.
            self.is_stopped, self._stop_record = True, MAYBE_KILLED
        return has_risen

    def note_not_running(self, waiting: str = "") -> None:
        if waiting:
            print(f"waiting: {waiting}", file=sys.stderr, flush=True)

    def run(self, stack: contextlib.ExitStack, follows_success: bool, env: Mapping[str, str]) -> None:
        if follows_success:
            storage.note_login_has_worked(self._prefix)
        with contextlib.suppress(Stopped):
            url = layout.task_url(self._prefix)
            task = self._task = self._task or TaskFile.decode(
                self.retry(partial(storage.read_bytes, url)), url
            )
            steps = Steps(
                self._prefix, task.uid, task.command, Signature.parse({}, task.outputs).outputs, task.function
            )
            if follows_success:
                steps.note_success()
            place = open_workplace(MachineWorkplace, self._prefix, task.uid, env, stack)
            stack.callback(place.dismiss_residents, self)
            for index, number in self._attempts:
                self.records[index] = STOPPED
                record = AttemptRun(self, place, steps, index, number).run(
                    may_have_begun=True, read_up_to=self._attempts[-1][0]
                )
                if record is None or record is STOPPED:
                    record = self._stop_record
                self.records[index] = record
                if isinstance(record, ErrorRecord) and record.is_last_of_job:
                    break


def open_workplace(
    kind: type[_Place], prefix: str, uid: str, env: Mapping[str, str], stack: contextlib.ExitStack
) -> _Place:
    checkpoints = None
    if storage.is_local(prefix):
        # A prefix that this machine cannot see must not come into being here.
        os.stat(path := os.path.abspath(storage.local_path(prefix)))
        checkpoints = CheckpointFolders(layout.checkpoint_folders(path), uid)
        stack.callback(checkpoints.remove_spares)
    folder = tempfile.mkdtemp(prefix="arraynode-")
    stack.callback(scratch.remove, folder)
    return kind(
        prefix, uid, folder=folder, checkpoints=checkpoints, cwd=os.getcwd(), env=env, mark=guard.MARK
    )
