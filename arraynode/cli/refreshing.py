"""A `run` whose folder exists: what it would run, and the generation that brings the folder up to date."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from attrs import evolve

from arraynode.cli.signals import interruptions_deferred
from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.hosting.chains.replaced import has_replaced_upstream
from arraynode.hosting.chains.sources import Sources
from arraynode.hosting.loop.runner import drive, when_storage_answers
from arraynode.hosting.places.folder import RunFolder
from arraynode.hosting.places.setup import has_other_items, refuse_other_map
from arraynode.hosting.refresh import ENDED_FOR_REFRESH, Refresh
from arraynode.hosting.run import Run
from arraynode.hosting.settings.record import RunSettings
from arraynode.hosting.stores.store import update
from arraynode.items.source import row_checker
from arraynode.items.sources import Items
from arraynode.report.streams import say
from arraynode.storage.inputs.staging import given_table
from arraynode.storage.prefix.owner import own_table
from copilot.sources.tally import Tally

Row = dict[str, Any]


def bring_up_to_date(
    folder: RunFolder, spec: ArraySpec, settings: RunSettings, items: Items
) -> Iterator[Row] | None:
    """Start a new generation in a folder that is taken, if anything is new or stale.

    If the items are a stream, return its rows from the start.
    """
    refresh, settings = _request(folder, spec, settings)
    rows = items.rows() if spec.open and not spec.upstreams else None
    is_outdated = has_other_items(folder.saved, spec, settings)
    if rows and not is_outdated:
        rows, is_outdated = _compared(folder, rows)
    if is_outdated or when_storage_answers(partial(_is_outdated, folder, refresh), say):
        _renew(folder, refresh, settings, None if spec.has_late_rows else items)
    return rows


def _renew(folder: RunFolder, refresh: Refresh, settings: RunSettings, items: Items | None) -> None:
    if not folder.status.done:
        Run(folder).abort(ENDED_FOR_REFRESH)
        with interruptions_deferred() as sleep, closing(drive(folder, sleep)) as statuses:
            for _ in statuses:
                pass
    before = folder.saved
    after = when_storage_answers(partial(refresh.applied_to, before, items), say)
    update(folder.store, folder.uid, lambda _: evolve(after, settings=settings))
    with folder.open_sink() as sink:
        sink.remove_generations(folder.uid, before=before.status.generation)


def _compared(folder: RunFolder, rows: Iterator[Row]) -> tuple[Iterator[Row], bool]:
    """Compare a stream with the folder's rows. Return the stream from its start, and whether it differs."""
    status, task = folder.status, folder.task
    if not status.size:
        return rows, status.source == "sealed"
    own_table(folder.spec, status)
    check, read = row_checker(task, folder.settings.cwd), []
    for stored, row in zip(islice(given_table(folder.prefix, task).rows(), status.size), rows, strict=False):
        read.append(row)
        if {**check(row), **{name: stored[name] for name in task.constants}} != stored:
            return chain(read, rows), True
    read += islice(rows, 0 if status.open else 1)
    return chain(read, rows), len(read) != status.size


def would_run(path: Path, spec: ArraySpec, settings: RunSettings, items: Items) -> Iterator[str] | None:
    """Return the commands that a repeated `run` would start, or None if the folder lacks this task."""
    try:
        folder = RunFolder.open(path)
    except ValueError:
        return None
    refresh, settings = _request(folder, spec, settings)
    folder.check_commands()
    refuse_other_map(folder, refresh.spec, settings)
    status, (is_outdated, tally) = folder.status, (True, Tally())
    if not has_other_items(folder.saved, spec, settings):
        is_outdated, tally = refresh.survey(folder.saved, is_dry=True)
    if is_outdated:
        indexes = set(refresh.indexes_to_run(folder.saved, items, tally := Tally()))
    else:
        waiting = [] if status.done else [phase.value for phase in SubtaskPhase if not phase.final]
        indexes = set(status.columns.phase.among(waiting).nonzero())
    say(f"{folder.spec.name}: {tally.line()}")
    return settings.commands(refresh.spec, items, indexes)


def _request(folder: RunFolder, spec: ArraySpec, settings: RunSettings) -> tuple[Refresh, RunSettings]:
    kept = folder.spec
    spec, settings = settings.with_retries_of(spec, (kept, folder.settings))
    spec = evolve(spec, name=kept.name, uid=kept.uid, suspend=kept.suspend or spec.suspend)
    return Refresh(spec, settings.surroundings(), spec.reuse == "always"), settings


def _is_outdated(folder: RunFolder, refresh: Refresh) -> bool:
    saved = folder.saved
    if has_replaced_upstream(Sources(folder.store).with_references(saved), saved.status, saved.settings.cwd):
        return True
    is_outdated, tally = refresh.survey(saved)
    if saved.status.done and tally.has_news and not is_outdated:
        say(f"{saved.spec.name}: {tally.line()}")
    return is_outdated
