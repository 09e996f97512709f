"""An item's logs, on the streams that they were printed to."""

import time

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status
from arraynode.hosting.folder import RunFolder
from arraynode.hosting.run import LOOK_SECONDS, subtask_of
from arraynode.report.streams import STDERR, STDOUT, say, write_all
from arraynode.storage.archive import Archive, Stream

_DESCRIPTORS: dict[Stream, int] = {"stdout": STDOUT, "stderr": STDERR}


def print_logs(folder: RunFolder, index: int, attempt: int | None, *, follow: bool) -> None:
    folder.check_data()
    status, follow = folder.status, follow and folder.has_runner()
    subtask = subtask_of(status, index)
    if subtask.phase.final or not follow:
        subtask_of(status, index, attempt)
    number = subtask.attempt if attempt is None else attempt
    if subtask.phase is SubtaskPhase.PENDING and not follow:
        say(f"item {index} has not started")
    elif folder.kind.live_log_note and not (follow or _is_over(status, index, number)):
        say(f"item {index} {folder.kind.live_log_note}")
    with folder.open_archive() as archive:
        _print_attempt(folder, archive, index, number, follow=follow)
        while follow and attempt is None and folder.status.subtask(index).attempt > number:
            number += 1
            _print_attempt(folder, archive, index, number, follow=follow)


def _print_attempt(folder: RunFolder, archive: Archive, index: int, attempt: int, *, follow: bool) -> None:
    offsets = dict.fromkeys(_DESCRIPTORS, 0)
    while True:
        # Look before reading, so that the last read comes after the last write.
        more = follow and folder.has_runner() and not _is_over(folder.status, index, attempt)
        for stream, descriptor in _DESCRIPTORS.items():
            for chunk in archive.log(index, attempt, stream, start=offsets[stream]):
                write_all(descriptor, chunk)
                offsets[stream] += len(chunk)
        if not more:
            return
        time.sleep(LOOK_SECONDS)


def _is_over(status: Status, index: int, attempt: int) -> bool:
    subtask = status.subtask(index)
    return status.done or subtask.phase.final or subtask.attempt > attempt
