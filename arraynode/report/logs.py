"""An item's logs, on the streams that they were printed to."""

import time

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status
from arraynode.hosting.places.place import Place
from arraynode.hosting.run import subtask_of
from arraynode.hosting.stores.store import LOOK_SECONDS
from arraynode.report.streams import STDERR, STDOUT, say, write_all
from arraynode.storage.records.archive import Archive, Stream

_DESCRIPTORS: dict[Stream, int] = {"stdout": STDOUT, "stderr": STDERR}


def print_logs(place: Place, index: int, attempt: int | None, *, follow: bool) -> None:
    place.check_data()
    status, follow = place.status, follow and place.has_runner()
    subtask = subtask_of(status, index)
    if subtask.phase.final or not follow:
        subtask_of(status, index, attempt)
    number = subtask.attempt if attempt is None else attempt
    if subtask.phase is SubtaskPhase.PENDING and not follow:
        say(f"item {index} has not started")
    elif not (follow or _is_over(status, index, number)) and (
        note := place.settings.live_log_note(place.spec, index)
    ):
        if _print_live(place, index, number, follow=False):
            return
        say(f"item {index} {note}")
    with place.open_archive() as archive:
        _print_attempt(place, archive, index, number, follow=follow)
        while follow and attempt is None and place.status.subtask(index).attempt > number:
            number += 1
            _print_attempt(place, archive, index, number, follow=follow)


def _print_attempt(place: Place, archive: Archive, index: int, attempt: int, *, follow: bool) -> None:
    offsets = dict.fromkeys(_DESCRIPTORS, 0)
    while True:
        # Look before reading, so that the last read comes after the last write.
        more = follow and place.has_runner() and not _is_over(place.status, index, attempt)
        if more and not any(offsets.values()) and _print_live(place, index, attempt, follow=True):
            while not _is_over(place.status, index, attempt):
                time.sleep(LOOK_SECONDS)
            return
        for stream, descriptor in _DESCRIPTORS.items():
            for chunk in archive.log(index, attempt, stream, start=offsets[stream]):
                write_all(descriptor, chunk)
                offsets[stream] += len(chunk)
        if not more:
            return
        time.sleep(LOOK_SECONDS)


def _print_live(place: Place, index: int, attempt: int, *, follow: bool) -> bool:
    chunks = place.live_log(index, attempt, follow=follow)
    for chunk in chunks or ():
        write_all(STDOUT, chunk)
    return chunks is not None


def _is_over(status: Status, index: int, attempt: int) -> bool:
    subtask = status.subtask(index)
    return status.done or subtask.phase.final or subtask.attempt > attempt
