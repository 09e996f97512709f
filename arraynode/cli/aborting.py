"""The command that ends a map, or some of its items."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from arraynode.cli.driving import has_ended, to_steer, waiting_notes
from arraynode.cli.exits import Exit
from arraynode.cli.signals import interruptions_deferred
from arraynode.core.errors import ErrorGroup
from arraynode.core.jobs import ABORTED_ALONE
from arraynode.core.ranges import indexes_in, ranges_of
from arraynode.core.status import Subtask
from arraynode.hosting.loop.runner import drive, when_storage_answers
from arraynode.hosting.places.folder import FUNCTIONS_JOBS, RunFolder
from arraynode.hosting.places.refs import Ref
from arraynode.hosting.run import Run
from arraynode.hosting.stores.lock import Busy
from arraynode.hosting.stores.store import LOOK_SECONDS
from arraynode.report.streams import say
from arraynode.report.summary import how_to_go_on, summarize

_ITEMS_SECONDS = 30.0
"""How long the command waits for single items. An item that is queued in a batch ends only at its turn."""


def abort_items(ref: Ref, ranges: str) -> Exit:
    if has_ended(place := to_steer(ref), "abort"):
        return Exit.OK
    if place.settings.function and not place.has_runner():
        raise ValueError("no item is aborted, as the map's Python call has stopped")
    indexes = sorted(indexes_in("--only", ranges, place.status.size) or ())
    Run(place).abort(only=indexes)
    deadline = time.monotonic() + _ITEMS_SECONDS
    while place.has_runner() and time.monotonic() < deadline:
        if all(each.phase.final for each in place.status.subtasks_at(indexes)):
            break
        time.sleep(LOOK_SECONDS / 2)
    when = "its turn" if place.has_runner() else f"`{how_to_go_on(place)}`"
    fates = {each.index: _fate(each, when) for each in place.status.subtasks_at(indexes)}
    for fate in dict.fromkeys(fates.values()):
        say(str(ErrorGroup(fate, tuple(ranges_of(index for index in fates if fates[index] == fate)))))
    return Exit.OK


def _fate(subtask: Subtask, when: str) -> str:
    if not subtask.phase.final:
        return f"to be aborted at {when}"
    return "aborted" if subtask.cause == ABORTED_ALONE.cause else f"{subtask.phase.label} already"


def abort(ref: Ref) -> Exit:
    if has_ended(place := to_steer(ref), "abort"):
        return Exit.OK
    if place.settings.function and not (place.has_runner() or place.settings.traits.outlives_host):
        say("nothing to abort: its Python call has stopped")
        return Exit.OK
    status, say_once = place.status, waiting_notes()
    Run(place).abort("aborted by the user")
    while not (now := place.status).done and now.generation == status.generation:
        if place.has_runner():
            say_once(now.waiting if now.phase.final or now.waiting != status.waiting else "")
            time.sleep(LOOK_SECONDS / 2)
        elif isinstance(place, RunFolder) and (place.home / FUNCTIONS_JOBS).exists():
            from arraynode.functions.ledger import abort_without_caller

            with suppress(Busy):
                abort_without_caller(place)
        elif isinstance(place, RunFolder):
            when_storage_answers(partial(_finish_alone, place, say_once), say)
    place.dismiss_runner()
    say(summarize(place, has_runner=False))
    return Exit.OK


def _finish_alone(folder: RunFolder, on_waiting: Callable[[str], None]) -> None:
    """Drive an aborted map to its end, unless another runner takes the folder first and does so."""
    with (
        suppress(Busy),
        folder.taken(),
        interruptions_deferred() as sleep,
        closing(drive(folder, sleep)) as statuses,
    ):
        for status in statuses:
            on_waiting(status.waiting)
