"""`Host`, which a workflow controller holds: it takes maps, and returns a handle on each."""

import asyncio
import math
import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Self

from attrs import evolve

from arraynode.background import in_background
from arraynode.core.spec import ArraySpec
from arraynode.executors import Executor
from arraynode.hosting.chains.sources import references
from arraynode.hosting.loop.leased import LeasedLoop
from arraynode.hosting.loop.loop import CLOSE_SECONDS
from arraynode.hosting.places.place import Place
from arraynode.hosting.run import Run
from arraynode.hosting.stores.opening import opened_store
from arraynode.hosting.stores.pending import PendingSubmit
from arraynode.hosting.stores.store import LOOK_SECONDS, Store, read_patiently
from arraynode.hosting.submitting import Submit
from arraynode.sinks import Sink
from copilot.limits.backoff import Backoff
from copilot.storage import StorageUnavailable
from copilot.storage.fence import NO_FENCE, Fence

_PREFIX_SECONDS = 2.0
"""How long `submit` waits for a prefix to answer. After that it returns, and the map waits instead."""
_LOOK_AT_ALL_SECONDS = 1.0


class Host:
    """Runs every map of its store in the background, from when it is made until it is closed.

    `executor` is one executor, or several by name, of which the first is the default. They stay the caller's.
    `store` is the path of a SQLite file, a `postgresql://` URL, a `Store`, or None for memory. A host that
    has been silent for `lease_seconds` loses its maps to any other host that has them.
    """

    def __init__(
        self,
        executor: Executor | Mapping[str, Executor],
        store: Store | str | os.PathLike[str] | None = None,
        *,
        sink: Sink | None = None,
        lease_seconds: float = 30,
    ) -> None:
        if not (isinstance(lease_seconds, int | float) and 0 < lease_seconds < math.inf):
            raise ValueError(f"lease_seconds must be a number above 0, not {lease_seconds!r:.60}")
        self._fence, self._submitting = Fence(), threading.Lock()
        with ExitStack() as opened:
            store = opened.enter_context(opened_store(store))
            self._loop = LeasedLoop(executor, store, sink=sink, lease_seconds=lease_seconds)
            self._loop.start()
            opened.callback(self._end_submits)
            opened.callback(self._loop.close)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop making rounds, and give up the leases. Nothing is aborted, and the next host goes on.

        Local tasks end, and run again under that host. Pods and other jobs run on.
        """
        self._fence.close()
        self._opened.close()

    def submit(self, spec: ArraySpec, *, executor: str | None = None, refresh: bool = False) -> Run:
        """Start a map, or adopt the one that has its uid in the store or under its prefix.

        `executor` names one of the host's executors. With `refresh`, a map that exists is brought up to date:
        its items may differ from before, and those that are new, stale or have failed are run.

        Raises ValueError if the store has another map of that uid, an item is mistyped, or the executor
        cannot run it. In an event loop, the call waits for neither storage nor a source, and the `Run` raises
        what goes wrong with those.
        """
        if not self._fence.is_open:
            raise RuntimeError("the host is closed")
        submit, submits = Submit(self._loop, spec, executor, refresh=refresh), self._loop.shown.submits
        pending = PendingSubmit(submit.as_new, is_held=submit.is_new)
        with self._submitting:
            earlier, submits[spec.uid] = submits.get(spec.uid), pending
        has_prefix = threading.Event()
        try:
            submit.begin()
        except BaseException:
            self._end(submit, pending)
            raise
        with self._fence.applied():
            work = in_background(partial(self._settle, submit, pending, earlier, has_prefix))
        if not _is_in_event_loop() and has_prefix.wait(_PREFIX_SECONDS) and not pending.shown.status.waiting:
            work.result()
            if pending.error:
                submits.pop(spec.uid, None)
                raise pending.error
        return self._run(spec.uid)

    def run(self, uid: str) -> Run:
        """Return the map in the store that has this uid. Raises KeyError if there is none."""
        if read_patiently(self._loop.shown, uid) is None:
            raise KeyError(uid)
        return self._run(uid)

    def runs(self) -> list[Run]:
        """Return every map in the store, the oldest first."""
        return [self._run(uid) for uid in self._loop.shown.uids()]

    def as_completed(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Yield each run as soon as it is done. Raises what `wait` would raise for any of them."""
        waiting = dict.fromkeys(runs)
        news: queue.SimpleQueue[Run] = queue.SimpleQueue()
        with ExitStack() as watches:
            for run in waiting:
                watches.enter_context(run._driver.watching(run._uid, partial(news.put, run)))
            looked_at = -math.inf
            while waiting:
                to_look_at = [run for run in waiting if run._driver is not self._loop] if news.empty() else []
                # Another host's save, or an error far upstream, sends no news, so all runs are polled too.
                if time.monotonic() >= looked_at + _LOOK_AT_ALL_SECONDS:
                    to_look_at, looked_at = list(waiting), time.monotonic()
                else:
                    with suppress(queue.Empty):
                        to_look_at.append(news.get(timeout=LOOK_SECONDS))
                for run in to_look_at:
                    if run in waiting and run._status_at_end() is not None:
                        del waiting[run]
                        yield run

    def _run(self, uid: str) -> Run:
        return Run(Place(self._loop.shown, uid), self._loop)

    def _settle(
        self,
        submit: Submit,
        pending: PendingSubmit,
        earlier: PendingSubmit | None,
        has_prefix: threading.Event,
    ) -> None:
        try:
            if earlier:
                earlier.has_ended.wait()
            self._read_prefix(submit, pending, has_prefix)
            pending.is_held = False
            submit.finish(partial(self._await_upstreams, submit.spec))
        except Exception as error:
            pending.error = error
        finally:
            has_prefix.set()
            with NO_FENCE.applied():
                self._end(submit, pending)

    def _read_prefix(self, submit: Submit, pending: PendingSubmit, has_prefix: threading.Event) -> None:
        backoff = Backoff(first=0.5)
        while self._fence.is_open:
            try:
                return submit.take_from_prefix()
            except StorageUnavailable as error:
                pending.shown = evolve(pending.shown, status=evolve(pending.shown.status, waiting=str(error)))
            finally:
                has_prefix.set()
            if pending.is_hurried.wait(backoff.next()):
                break
        return None

    def _await_upstreams(self, spec: ArraySpec) -> None:
        for outputs in references(spec).values():
            if outputs.uid != spec.uid and (upstream := self._loop.shown.submits.get(outputs.uid)):
                upstream.has_ended.wait()

    def _end(self, submit: Submit, pending: PendingSubmit) -> None:
        with self._submitting:
            pending.is_held, submits = False, self._loop.shown.submits
            if submits.get(submit.uid) is pending and not pending.error:
                del submits[submit.uid]
        pending.has_ended.set()
        self._loop.wake(submit.uid)
        for uid in self._loop.sources.downstream(submit.uid):
            self._loop.wake_soon(uid)

    def _end_submits(self) -> None:
        for pending in list(self._loop.shown.submits.values()):
            pending.is_hurried.set()
            pending.has_ended.wait(CLOSE_SECONDS)


def _is_in_event_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop() is not None
    return False
