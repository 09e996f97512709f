"""What a workflow controller holds: maps go in, and a handle on each comes out."""

import hashlib
import json
import os
import queue
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, Self

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.document.changes import overridden
from arraynode.executors import Executor
from arraynode.hosting.loop import Loop
from arraynode.hosting.run import LOOK_SECONDS, Run, update
from arraynode.hosting.sqlite_store import SqliteStore
from arraynode.hosting.store import MemoryStore, SavedMap, Store
from arraynode.sinks import Sink

_FIXED = {
    "task": "another task",
    "items": "other items",
    "size": "other items",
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

    def submit(self, spec: ArraySpec) -> Run:
        """Start a map, or adopt the one that has its uid. Raises ValueError if that is another map."""
        if self._is_closed:
            raise RuntimeError("the host is closed")
        self._loop.traits.check(spec)
        # A copy, as the caller may go on to change its lists.
        copy = ArraySpec.from_dict(stored := spec.to_dict())
        update(self._loop.store, spec.uid, partial(_with_submitted, copy, _summary(stored)))
        self._loop.wake(spec.uid)
        return Run(self._loop.store, spec.uid, self._loop)

    def runs(self) -> list[Run]:
        """Every map in the store, the oldest first."""
        return [Run(self._loop.store, uid, self._loop) for uid in self._loop.store.uids()]

    def as_completed(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Yield each as soon as it is done."""
        waiting = dict.fromkeys(runs)
        news: queue.SimpleQueue[Run] = queue.SimpleQueue()
        with ExitStack() as watches:
            for run in waiting:
                watches.enter_context(run._watching(partial(news.put, run)))
                news.put(run)
            while waiting:
                to_look_at = [run for run in waiting if run._loop is None] if news.empty() else []
                with suppress(queue.Empty):
                    to_look_at.append(news.get(timeout=LOOK_SECONDS))
                for run in to_look_at:
                    if run in waiting and run._status_at_end() is not None:
                        del waiting[run]
                        yield run


def _summary(stored: dict[str, Any]) -> dict[str, Any]:
    """A spec's JSON, with a digest in place of its items."""
    items = json.dumps(sorted((stored["items"] or {}).items()))
    return stored | {"items": hashlib.sha256(items.encode()).hexdigest()}


def _with_submitted(spec: ArraySpec, summary: Mapping[str, Any], saved: SavedMap | None) -> SavedMap:
    """A policy counts where it differs from the last one submitted, so what a retry changed stays."""
    if saved is None:
        return SavedMap(spec=spec, status=Status.initial(spec), submitted=summary)
    before = saved.submitted
    differing = [
        name for name in summary if name != "version" and before.get(name, summary[name]) != summary[name]
    ]
    if fixed := next(filter(None, map(_FIXED.get, differing)), None):
        raise ValueError(
            f"the map {spec.uid!r:.60} was first submitted with {fixed}: give this one its own uid"
        )
    if not differing:
        return saved
    policy = {name: getattr(spec, name) for name in differing}
    return evolve(saved, spec=overridden(saved.spec, **policy), submitted=summary)
