"""The one handle on a map: read it, wait for it, steer it."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Literal, Unpack

from attrs import evolve

from arraynode.core.generations import next_generation, without_successes
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.core.upstream import Outputs
from arraynode.document.changes import Changes
from arraynode.hosting.chains.reducing import output_values
from arraynode.hosting.chains.replaced import has_replaced_upstream, with_present_sizes
from arraynode.hosting.loop.driver import Driver
from arraynode.hosting.loop.runner import Runner
from arraynode.hosting.places.folder import RunFolder
from arraynode.hosting.places.place import Place
from arraynode.hosting.places.refs import Ref
from arraynode.hosting.refresh import Refresh
from arraynode.hosting.stores.store import LOOK_SECONDS, SavedMap, update
from arraynode.storage.records.archive import Stream
from arraynode.storage.results.following import Cursor
from arraynode.storage.results.reading import Result, lost_among

_RESULTS_AT_ONCE = 4096


class Run:
    """One map. `Host.submit`, `Host.runs` and `Run.open` give one.

    Any thread may use it, and it can be read after its host is closed. `await run` is `wait` for asyncio.
    `abort`, `scale`, `suspend` and `resume` return at once.
    """

    def __init__(self, place: Place, driver: Driver | None = None) -> None:
        self._place, self._uid = place, place.uid
        self._driver = driver or (Runner(place) if isinstance(place, RunFolder) else Driver())

    @classmethod
    def open(
        cls, ref: str | os.PathLike[str], *, namespace: str | None = None, context: str | None = None
    ) -> "Run":
        """The map in a run folder, in `arraynode/NAME`, or under a prefix, which is read-only.

        A folder's `wait` drives the map, or follows the process that does.
        """
        return cls(Ref(os.fspath(ref), namespace, context).open())

    def __repr__(self) -> str:
        return f"<Run {self._uid!r}>"

    @property
    def spec(self) -> ArraySpec:
        """With what a retry or a `scale` has changed."""
        return self._place.spec

    @property
    def status(self) -> Status:
        """The latest that was saved."""
        return self._place.status

    def wait(self, timeout: float | None = None) -> Status:
        """Return the status once the map is done, whatever its phase, or raise TimeoutError.

        It also raises what stops the host's rounds, such as a full disk. The host keeps trying.
        """
        (status,) = filter(None, self._until_done(timeout))
        return status

    def __await__(self) -> Generator[Any, None, Status]:
        return self._wait_async().__await__()

    def results(self, *, failed: bool = False) -> Iterator[Result]:
        """One result for each item, or each `failed` one, in order. One that is lost raises LostResult."""
        self._place.check_data()
        saved = self._place.saved
        indexes = list(saved.status.columns.phase.find(SubtaskPhase.FAILED.value)) if failed else None

        def results() -> Iterator[Result]:
            with self._place.open_results() as read:
                yield from read(saved.spec, saved.status, indexes)

        return results()

    def follow(self, ordered: bool = True) -> Iterator[Result]:
        """Yield each result once, as its item ends, until the map is done. Raises what `wait` does.

        In order, a result waits for those before it. Items that never started come once the map is done.
        """
        cursor = Cursor(ordered)
        with self._place.open_results() as read:
            for last_status in self._until_done():
                saved = self._place.saved
                ended = cursor.take(status := last_status or saved.status)
                if saved.spec.task is None and (status.size or status.done):
                    saved = self._place.saved_with_task()
                while indexes := [subtask.index for subtask in islice(ended, _RESULTS_AT_ONCE)]:
                    yield from read(saved.spec, status, indexes)

    def outputs(self, name: str) -> Outputs:
        """That output of every item, as items or as a constant of another map. It can be iterated too."""
        if self._place.settings.function:
            raise ValueError(f"{self._place.ref} holds the map of a Python function: read its `results()`")
        spec = self._place.saved_with_task().spec
        types = (spec.task.outputs or {"stdout": "str"}) if spec.task else {}
        if name not in types:
            known = ", ".join(types) or "none"
            raise ValueError(f"the map {self._uid} has no output {name!r:.60}; it has: {known}")
        size = None if spec.open else spec.size
        outputs = Outputs(
            uid=self._uid,
            name=name,
            type=types[name],
            size=size,
            folder=self._place.address,
            read=lambda: self._place.saved,
        )
        return evolve(outputs, values=lambda: output_values(outputs, self.follow(), lambda: self.status))

    def log(
        self, index: int, *, attempt: int | None = None, stream: Literal["stdout", "stderr"] | None = None
    ) -> str:
        """What an item's latest attempt has printed: its stdout and then its stderr, or only one."""
        if stream not in (None, "stdout", "stderr"):
            raise ValueError(f"stream must be 'stdout' or 'stderr', not {stream!r:.60}")
        subtask = subtask_of(self.status, index, attempt)
        if not subtask.attempts or (archive := self._place.open_logs()) is None:
            return ""
        streams: tuple[Stream, ...] = (stream,) if stream else ("stdout", "stderr")
        number = subtask.attempt if attempt is None else attempt
        with archive:
            data = b"".join(chunk for each in streams for chunk in archive.log(index, number, each))
        return data.decode(errors="replace")

    def retry(self, only: Iterable[int] | None = None, **changes: Unpack[Changes]) -> None:
        """Run again what did not succeed in a map that is done, or `only` some of it.

        `only` may name a success whose stored result is lost. If an upstream map has replaced a result that
        this map read, the items that read it run again too.
        `changes` are `command`, fields of the spec such as `retries` and `timeout_seconds`, or, for pods,
        `image`, `env`, `resources`, `cpu`, `memory` and `gpu`. A local run folder takes `env` too.
        No type may change. A suspension is lifted.
        """
        self._place.check_commands()
        indexes = None if only is None else list(only)

        def retried(saved: SavedMap) -> SavedMap:
            status = without_successes(saved.status, lost_among(saved.spec, saved.status, indexes or ()))
            after = self._place.changed(saved, {"suspend": False, **changes}, is_retry=True)
            if status.done and (reach := self._driver.reach(after)) and after.spec.task:
                spec, surroundings = reach
                if has_replaced_upstream(
                    spec, status, surroundings.cwd, None if only is None else set(indexes or ())
                ):
                    self._driver.check_change(saved, after)
                    refresh = Refresh(with_present_sizes(spec), surroundings, keeps_stale=True)
                    return refresh.applied_to(evolve(after, spec=saved.spec, status=status))
            following = next_generation(status, indexes)
            if saved.status.phase is MapPhase.SUCCEEDED and not following.columns.due.count(1):
                return saved
            self._driver.check_change(saved, after)
            return evolve(after, status=following, abort_reason=None)

        self._change(retried)

    def abort(self, reason: str = "aborted") -> None:
        """End the map, unless it has ended. Its jobs are gone once `wait` returns."""

        def aborted(saved: SavedMap) -> SavedMap:
            is_needless = saved.status.done or saved.abort_reason is not None
            return saved if is_needless else evolve(saved, abort_reason=str(reason) or "aborted")

        self._change(aborted)

    def scale(self, parallelism: int) -> None:
        """Run that many at once from now on. Nothing that runs is stopped."""
        self._place.check_commands()
        amend(self, parallelism=parallelism)

    def suspend(self) -> None:
        """Start nothing new from the map's next round until `resume`. What runs may finish."""
        self._place.check_commands("suspended")
        amend(self, suspend=True)

    def resume(self) -> None:
        """Lift a suspension."""
        amend(self, suspend=False)

    def _until_done(self, timeout: float | None = None) -> Iterator[Status | None]:
        """Yields None whenever the map may have changed, and at last the status with which it is done."""
        deadline, news = time.monotonic() + (math.inf if timeout is None else timeout), threading.Event()
        with self._driver.watching(self._uid, news.set):
            yield None
            while (status := self._status_at_end()) is None:
                if (seconds_left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"the map {self._uid} is not done after {timeout:g} s")
                news.wait(min(seconds_left, LOOK_SECONDS))
                news.clear()
                yield None
        yield status

    async def _wait_async(self) -> Status:
        news = asyncio.Event()
        with self._driver.watching(
            self._uid, partial(asyncio.get_running_loop().call_soon_threadsafe, news.set)
        ):
            while (status := self._status_at_end()) is None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), LOOK_SECONDS)
                news.clear()
        return status

    def _status_at_end(self) -> Status | None:
        """None while there is more to wait for. Raises what keeps the map from going on."""
        return saved.status if self._driver.is_over(saved := self._place.saved) else None

    def _change(self, change: Callable[[SavedMap], SavedMap]) -> None:
        self._place.check_steerable()
        update(self._place.store, self._uid, lambda saved: change(saved or self._place.saved))
        self._driver.wake(self._uid)


def subtask_of(status: Status, index: int, attempt: int | None = None) -> Subtask:
    """Raises ValueError unless the map has that item, and the item has made that attempt."""
    if not 0 <= index < status.size:
        raise ValueError(f"there is no item {index}: the map has {status.size:,}, counted from 0")
    subtask = status.subtask(index)
    if attempt is not None and not 0 <= attempt < subtask.attempts:
        raise ValueError(f"item {index} has no attempt {attempt}: it made {subtask.attempts}, counted from 0")
    return subtask


def amend(run: Run, **changes: Any) -> None:
    """Change a map's spec, and stay in this generation."""
    run._change(lambda saved: run._place.changed(saved, changes))
