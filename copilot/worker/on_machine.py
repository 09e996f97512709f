"""`arraynode-copilot work`: a worker whose tasks are its own children, as on Slurm."""

import contextlib
import os
import signal
from collections.abc import Mapping
from pathlib import Path

from copilot import storage
from copilot.formats import layout
from copilot.formats.entries import SMALL_LOG_BYTES
from copilot.formats.records import Record
from copilot.formats.task import TaskFile
from copilot.formats.types import Signature
from copilot.job.machine import MachineWorkplace
from copilot.job.memory_kills import open_kill_counter
from copilot.job.reaper import STOP_SIGNALS
from copilot.job.run import open_workplace
from copilot.job.steps import Steps
from copilot.job.workplace import SmallLogs
from copilot.worker.serving import Worker
from copilot.worker.slots import KeepsEntries


def work(
    prefix: str,
    task: TaskFile,
    *,
    number: int,
    slots: int,
    ends_at: float,
    follows_success: bool,
    env: Mapping[str, str],
    own_cgroup: str | None,
) -> Worker:
    """Return the worker once it is over."""
    steps = Steps(prefix, task.uid, task.command, Signature.parse({}, task.outputs).outputs, task.function)
    if follows_success:
        steps.note_success()
    with contextlib.ExitStack() as stack:
        place, kills = (
            open_workplace(_WorkersMachine, prefix, task.uid, env, stack),
            open_kill_counter(own_cgroup, stack),
        )
        worker = Worker(place, steps, number=number, slots=slots, ends_at=ends_at, kills=kills)
        for each in STOP_SIGNALS:
            # Under nohup, SIGHUP stays ignored.
            if signal.getsignal(each) is not signal.SIG_IGN:
                signal.signal(each, lambda *_: worker.stop())
        worker.serve()
    return worker


class _WorkersMachine(KeepsEntries, MachineWorkplace):
    """A worker's workplace. On a disk, a slow task's small logs are also in files, for readers to follow."""

    small_log_bytes = SMALL_LOG_BYTES

    def show(self, index: int, attempt: int, logs: SmallLogs) -> None:
        for path, log in self._files_of(index, attempt, logs):
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(log[file.tell() :])

    def save(
        self, index: int, attempt: int, logs: SmallLogs, record: Record | None, has_outputs: bool
    ) -> None:
        super().save(index, attempt, logs, record, has_outputs)
        for path, _ in self._files_of(index, attempt, logs):
            with contextlib.suppress(OSError):
                path.unlink()
                os.rmdir(path.parent)
                os.rmdir(path.parent.parent)

    def _files_of(self, index: int, attempt: int, logs: SmallLogs) -> list[tuple[Path, bytes]]:
        urls = (layout.log_url(self.prefix, index, attempt, each) for each in ("stdout", "stderr"))
        pairs = zip(urls, logs, strict=True)
        return [(Path(storage.local_path(url)), log) for url, log in pairs if log and self.is_local]
