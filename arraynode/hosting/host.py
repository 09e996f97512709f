"""What a workflow controller holds: maps go in, and a handle on each comes out."""

import hashlib
import inspect
import json
import logging
import os
import queue
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, Self

from attrs import evolve

from arraynode.core.generations import next_generation
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec, Rows
from arraynode.core.status import Status
from arraynode.core.upstream import Outputs
from arraynode.document.changes import overridden
from arraynode.executors import Executor
from arraynode.hosting.chains.reducing import check_reduced, reduced, upstream_of
from arraynode.hosting.chains.replaced import has_replaced_upstream
from arraynode.hosting.chains.sources import ELSEWHERE, references
from arraynode.hosting.loop.loop import Loop
from arraynode.hosting.places.place import Place
from arraynode.hosting.refresh import ENDED_FOR_REFRESH, Refresh
from arraynode.hosting.run import Run
from arraynode.hosting.stores.sqlite import SqliteStore
from arraynode.hosting.stores.store import (
    LOOK_SECONDS,
    Conflict,
    MemoryStore,
    SavedMap,
    Store,
    read_existing,
    update,
)
from arraynode.sinks import Sink
from arraynode.storage.arrivals.stream import check_replay
from arraynode.storage.cache.keys import setting_of
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from copilot import storage
from copilot.sources.stamps import UNKNOWN

log = logging.getLogger(__name__)

_FIXED = {
    "task": "another task",
    "items": "other items",
    "size": "other items",
    "open": "other items",
    ELSEWHERE: "other items",
    "output_prefix": "another output prefix",
    "batch": "another batch",
}


class Host:
    """Runs every map of its store in the background, from when it is made until it is closed.

    `store` is the path of a SQLite file, a `Store`, or None for memory. The executor stays the caller's.
    """

    def __init__(
        self,
        executor: Executor,
        store: Store | str | os.PathLike[str] | None = None,
        *,
        sink: Sink | None = None,
    ) -> None:
        with ExitStack() as opened:
            if isinstance(store, str | os.PathLike):
                store = opened.enter_context(closing(SqliteStore(store)))
            self._loop = Loop(executor, MemoryStore() if store is None else store, sink=sink)
            self._loop.start()
            opened.callback(self._loop.close)
            self._opened = opened.pop_all()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop making rounds. Nothing is aborted, and the next host on this store goes on."""
        self._is_closed = True
        self._opened.close()

    def submit(self, spec: ArraySpec, *, refresh: bool = False) -> Run:
        """Start a map, or adopt the one that has its uid, and return at once.

        With `refresh`, a map that exists is brought up to date: its items may differ from before, and those
        that are new, stale or have failed are run. That call returns once it has checked the map's sources.

        Raises ValueError if that is another map, an item is mistyped, or the executor cannot run it.
        """
        if self._is_closed:
            raise RuntimeError("the host is closed")
        self._loop.traits.check(spec)
        if spec.task:
            check_reduced(spec.task)
        # A copy, as the caller may go on to change its lists.
        stored = spec.to_dict()
        places = {name: _absolute(getattr(spec, name)) for name in ("output_prefix", "cache")}
        copy = ArraySpec.from_dict(stored | places)
        elsewhere = {name: each for name, each in references(spec).items() if self._is_elsewhere(each)}
        prefixes = {name: upstream_of(each).spec.output_prefix for name, each in elsewhere.items()}
        summary = _summary(stored) | {ELSEWHERE: prefixes}

        if refresh and copy.task and self._loop.store.read(spec.uid):
            self._loop.sources.give_references(spec.uid, elsewhere)
            if self._has_refreshed(copy, summary, None if isinstance(spec.items, Mapping) else spec.items):
                return self._run(spec.uid)

        def submitted(before: SavedMap | None) -> SavedMap:
            saved = _with_submitted(copy, summary, before)
            self._loop.sources.give_references(spec.uid, elsewhere)
            return saved if isinstance(spec.items, Mapping | None) else self._with_stream(spec.items, saved)

        update(self._loop.store, spec.uid, submitted)
        self._loop.wake(spec.uid)
        if refresh and _has_ended_with_failures((run := self._run(spec.uid)).status):
            run.wait()
            run.retry()
        return self._run(spec.uid)

    def runs(self) -> list[Run]:
        """Every map in the store, the oldest first."""
        return [self._run(uid) for uid in self._loop.store.uids()]

    def as_completed(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Yield each as soon as it is done."""
        waiting = dict.fromkeys(runs)
        news: queue.SimpleQueue[Run] = queue.SimpleQueue()
        with ExitStack() as watches:
            for run in waiting:
                watches.enter_context(run._driver.watching(run._uid, partial(news.put, run)))
                news.put(run)
            while waiting:
                to_look_at = (
                    [run for run in waiting if not isinstance(run._driver, Loop)] if news.empty() else []
                )
                with suppress(queue.Empty):
                    to_look_at.append(news.get(timeout=LOOK_SECONDS))
                for run in to_look_at:
                    if run in waiting and run._status_at_end() is not None:
                        del waiting[run]
                        yield run

    def _run(self, uid: str) -> Run:
        return Run(Place(self._loop.store, uid), self._loop)

    def _has_refreshed(self, spec: ArraySpec, summary: Mapping[str, Any], rows: Rows | None) -> bool:
        """Start the generation that brings the map up to date, if anything is new or stale."""
        loop, uid = self._loop, spec.uid
        before = read_existing(loop.store, uid)
        wanted, is_outdated = _for_refresh(spec, summary, before)
        bound, surroundings = loop.reach(before)
        old_task, _ = task_and_prefix(before.spec)
        is_elsewise = setting_of(before.spec, old_task, surroundings) != setting_of(
            wanted, old_task, surroundings
        )
        changed = {"setting:the image or the environment": UNKNOWN} if is_elsewise else {}
        refresh = Refresh(wanted, surroundings, spec.reuse == "always", changed)
        is_outdated |= rows is not None and not (_is_spent(rows) or loop.sources.is_reading(uid, rows))
        if not (is_outdated or has_replaced_upstream(bound, before.status, surroundings.cwd)):
            is_outdated, tally = refresh.survey(before)
            if not is_outdated:
                if tally.has_news:
                    log.warning("%s: %s", spec.name, tally.line())
                return False
        self._run(uid).abort(ENDED_FOR_REFRESH)
        status = self._run(uid).wait()
        if rows is not None and (_is_spent(rows) or loop.sources.is_reading(uid, rows)):
            rows = _stored_rows(before.spec, status)
        after = evolve(refresh.applied_to(read_existing(loop.store, uid)), submitted=summary)
        if rows is not None:
            loop.sources.give_stream(uid, rows)
        update(loop.store, uid, lambda _: after)
        loop.wake(uid)
        return True

    def _is_elsewhere(self, outputs: Outputs) -> bool:
        """Whether the upstream is another host's, so that nothing in the store leads to it."""
        if outputs.folder:
            return False
        ours = self._loop.store.read(outputs.uid)
        if ours is None or outputs.read is None:
            return ours is None
        theirs = upstream_of(outputs)
        return (ours.spec.output_prefix, ours.submitted) != (theirs.spec.output_prefix, theirs.submitted)

    def _with_stream(self, rows: Rows, saved: SavedMap) -> SavedMap:
        uid, status = saved.spec.uid, saved.status
        if not status.open:
            if not _is_spent(rows):
                check_replay(saved.spec, status, rows, self._loop.traits.cwd)
            return saved
        self._loop.sources.give_stream(uid, rows)
        if not _has_lost_its_source(saved):
            # A round that has seen the old source must lose its save.
            return evolve(saved, status=evolve(status, revision=status.revision + 1))
        if not status.done:
            self._run(uid).wait()
            raise Conflict(f"the map {uid} has changed since it was read")
        return evolve(saved, status=next_generation(status), abort_reason=None)


def _has_ended_with_failures(status: Status) -> bool:
    has_all = status.phase is MapPhase.SUCCEEDED and status.counts()[SubtaskPhase.SUCCEEDED] == status.size
    return status.phase.final and not has_all


def _is_spent(rows: Rows) -> bool:
    """The generator of a spec that is submitted twice has nothing left to compare."""
    return inspect.isgenerator(rows) and inspect.getgeneratorstate(rows) == inspect.GEN_CLOSED


def _stored_rows(spec: ArraySpec, status: Status) -> Rows:
    """Raises ValueError unless they are all of the source."""
    if status.open:
        raise ValueError(f"the map {spec.uid} has read a part of this source: give a new one to refresh it")
    task, prefix = task_and_prefix(spec)
    mapped = task.inputs.keys() - task.constants.keys()
    return iter([{name: row[name] for name in mapped} for row in given_table(prefix, task).rows()])


def _absolute(place: str | None) -> str | None:
    """A map stays in one folder, wherever this process or the next one works."""
    if place and storage.is_local(place) and not os.path.isabs(path := storage.local_path(place)):
        return os.path.abspath(path)
    return place


def _has_lost_its_source(saved: SavedMap) -> bool:
    """Whether an open map has failed, and not because one of its items did."""
    spec, status = saved.spec, saved.status
    is_tolerant = spec.keep_going or status.partial or spec.has_threshold
    return status.phase is MapPhase.FAILED and (is_tolerant or not status.counts()[SubtaskPhase.FAILED])


def _summary(stored: dict[str, Any]) -> dict[str, Any]:
    """A spec's JSON, with a digest in place of its items and references, and without a function's files."""
    task = stored["task"] and dict(stored["task"])
    if task and "function" in task:
        task["function"] = task["function"]["digest"]
    inputs = (stored["items"] or {}) | (task.pop("references", {}) if task else {})
    items = json.dumps(sorted(inputs.items()))
    return (
        {"depends_on": [], "reuse": None}
        | stored
        | {"task": task, "items": hashlib.sha256(items.encode()).hexdigest()}
    )


def _with_submitted(spec: ArraySpec, summary: Mapping[str, Any], saved: SavedMap | None) -> SavedMap:
    """A policy counts where it differs from the last one submitted, so what a retry changed stays."""
    if saved is None:
        return SavedMap(spec=spec, status=Status.initial(spec), submitted=summary)
    if not (differing := _differing(spec, summary, saved)):
        return saved
    policy = {name: getattr(spec, name) for name in differing}
    return evolve(saved, spec=overridden(saved.spec, **policy), submitted=summary)


def _for_refresh(spec: ArraySpec, summary: Mapping[str, Any], saved: SavedMap) -> tuple[ArraySpec, bool]:
    """The spec of the next generation, and whether it has other items or another function."""
    task, kept = task_and_prefix(spec)[0], task_and_prefix(saved.spec)[0]
    before = {**(saved.submitted.get("task") or {}), "function": task.digest}
    is_edited_function = bool(task.function and kept.function) and before == summary["task"]
    allowed = {name for name, words in _FIXED.items() if words == "other items"}
    differing = _differing(spec, summary, saved, allowed | ({"task"} if is_edited_function else set()))
    fields = {
        name: getattr(spec, name)
        for name in (*differing, "items", "size", "open", "depends_on", "reuse")
        if name != ELSEWHERE
    }
    fields.setdefault("task", evolve(kept, constants={**kept.constants, **reduced(task)}))
    return overridden(saved.spec, **fields), not _FIXED.keys().isdisjoint(differing)


def _differing(
    spec: ArraySpec, summary: Mapping[str, Any], saved: SavedMap, allowed: Container[str] = ()
) -> list[str]:
    """The fields that differ from the last submit. Raises ValueError for a fixed one that is not allowed."""
    before = dict(saved.submitted)
    if spec.output_prefix == saved.spec.output_prefix:
        before.pop("output_prefix", None)  # One folder may be spelled as relative or absolute.
    differing = [
        name for name in summary if name != "version" and before.get(name, summary[name]) != summary[name]
    ]
    if fixed := next((_FIXED[name] for name in differing if name in _FIXED and name not in allowed), None):
        advice = "submit it with refresh=True, or give" if fixed == "other items" else "give"
        raise ValueError(
            f"the map {spec.uid!r:.60} was first submitted with {fixed}: {advice} this one its own uid"
        )
    return differing
