"""The command `logs`."""

import time
from pathlib import Path
from typing import Literal

from arraynode.cli.exits import say, write_all
from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status
from arraynode.hosting.folder import RunFolder
from arraynode.storage.archive import Archive

_POLL_SECONDS = 0.2
_DESCRIPTORS: dict[Literal["stdout", "stderr"], int] = {"stdout": 1, "stderr": 2}


def print_logs(path: Path, index: int, attempt: int | None, *, follow: bool) -> None:
    with RunFolder.open(path) as folder, Archive(folder.prefix) as archive:
        status = folder.store.status()
        if index >= status.size:
            raise ValueError(f"there is no item {index}: the map has {status.size:,}, counted from 0")
        subtask = status.subtask(index)
        number = subtask.attempt if attempt is None else attempt
        follow = follow and folder.has_runner()
        if attempt is not None and attempt >= subtask.attempts and (subtask.phase.final or not follow):
            raise ValueError(
                f"item {index} has no attempt {attempt}: it made {subtask.attempts}, counted from 0"
            )
        if subtask.phase is SubtaskPhase.PENDING and not follow:
            say(f"item {index} has not started")
        elif folder.plan.cluster and not (follow or _is_over(status, index, number)):
            say(f"item {index} is in a pod: its log is stored when it ends, and `kubectl logs` has it now")
        _print_attempt(folder, archive, index, number, follow=follow)
        while follow and attempt is None and folder.store.status().subtask(index).attempt > number:
            number += 1
            _print_attempt(folder, archive, index, number, follow=follow)


def _print_attempt(folder: RunFolder, archive: Archive, index: int, attempt: int, *, follow: bool) -> None:
    offsets = dict.fromkeys(_DESCRIPTORS, 0)
    while True:
        # Look before reading, so that the last read comes after the last write.
        more = follow and folder.has_runner() and not _is_over(folder.store.status(), index, attempt)
        for stream, descriptor in _DESCRIPTORS.items():
            for chunk in archive.log(index, attempt, stream, start=offsets[stream]):
                write_all(descriptor, chunk)
                offsets[stream] += len(chunk)
        if not more:
            return
        time.sleep(_POLL_SECONDS)


def _is_over(status: Status, index: int, attempt: int) -> bool:
    subtask = status.subtask(index)
    return status.done or subtask.phase.final or subtask.attempt > attempt
