"""The one handle on a map: read it, wait for it, steer it."""

import operator
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, TypeVar, Unpack

from attrs import evolve

from arraynode.core.generations import next_generation, without_successes
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.ranges import ranges_of, spelled_ranges
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.core.stopwatch import RunningItem
from arraynode.core.upstream import Outputs
from arraynode.document.changes import Changes
from arraynode.hosting.chains.reducing import output_values
from arraynode.hosting.chains.replaced import has_replaced_upstream, with_present_sizes
from arraynode.hosting.following import Following
from arraynode.hosting.loop.driver import Driver
from arraynode.hosting.loop.runner import Runner
from arraynode.hosting.places.deleting import delete
from arraynode.hosting.places.folder import RunFolder
from arraynode.hosting.places.place import Place
from arraynode.hosting.places.refs import Ref
from arraynode.hosting.refresh import Refresh
from arraynode.hosting.stores.store import PASSING_ERRORS, SavedMap, update
from arraynode.hosting.waiting import Lookout
from arraynode.storage.records.archive import Stream
from arraynode.storage.results.reading import Result, lost_among

_T = TypeVar("_T")


class Run:
    """The handle on one map, which `Host.submit`, `Host.runs` and `Run.open` return.

    Any thread may use a run, and it can be read after its host is closed. `await run` is `wait` for asyncio.
    `abort`, `scale`, `suspend` and `resume` return at once.
    """

    def __init__(self, place: Place, driver: Driver | None = None) -> None:
        self._place, self._uid = place, place.uid
        self._driver = driver or (Runner(place) if isinstance(place, RunFolder) else Driver())

    @classmethod
    def open(
        cls, ref: str | os.PathLike[str], *, namespace: str | None = None, context: str | None = None
    ) -> "Run":
        """Open the map in a run folder, in `arraynode/NAME`, or under a prefix, which is read-only.

        A folder's `wait` drives the map, or follows the process that does.
        """
        return cls(Ref(os.fspath(ref), namespace, context).open())

    def __repr__(self) -> str:
        return f"<Run {self._uid!r}>"

    @property
    def spec(self) -> ArraySpec:
        """The map's spec, with whatever a retry or a `scale` has changed."""
        return self._place.spec

    @property
    def status(self) -> Status:
        """The latest status that was saved."""
        return self._place.status

    def wait(self, timeout: float | None = None) -> Status:
        """Return the status once the map is done, whatever its phase, or raise TimeoutError.

        A store that is out of reach is waited for. Whatever else stops the host's rounds, such as a full
        disk, is raised. The host keeps trying.
        """
        return Lookout(self._driver, self._uid, self._status_if_over).blocking(timeout)

    def __await__(self) -> Generator[Any, None, Status]:
        return Lookout(self._driver, self._uid, self._status_if_over).awaiting().__await__()

    def results(self, *, failed: bool = False) -> Iterator[Result]:
        """Yield a result for each item, or each `failed` item, in order. A lost result raises LostResult."""
        self._place.check_data()
        saved = self._place.saved
        indexes = list(saved.status.columns.phase.find(SubtaskPhase.FAILED.value)) if failed else None

        def results() -> Iterator[Result]:
            with self._place.open_results() as read:
                yield from read(saved.spec, saved.status, indexes)

        return results()

    def follow(self, ordered: bool = True) -> Following:
        """Give each result once, as its item ends, to `for` or `async for`. Raises what `wait` does.

        In order, a result waits for those before it. Items that never started come once the map is done.
        After the last result it raises ValueError if the map stopped short: it was aborted, it failed fast,
        or its source broke off. It also raises ValueError if a retry or a refresh replaces a result already
        given.
        """
        return Following(self._place, self._driver, ordered)

    def outputs(self, name: str) -> Outputs:
        """Return every item's output `name`, to iterate or to use as another map's items or constant."""
        if self._when_readable(lambda: self._place.settings).function:
            raise ValueError(f"{self._place.ref} holds the map of a Python function: read its `results()`")
        spec = self._when_readable(self._place.saved_with_task).spec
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

        def reason() -> str:
            return self._when_readable(lambda: self.status).reason

        return evolve(outputs, values=lambda: output_values(outputs, self.follow(), reason))

    def log(
        self, index: int, *, attempt: int | None = None, stream: Literal["stdout", "stderr"] | None = None
    ) -> str:
        """Return what an item's latest attempt printed: its stdout and then its stderr, or one `stream`."""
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

    def retry(
        self, only: Iterable[int] | None = None, *, force: bool = False, **changes: Unpack[Changes]
    ) -> None:
        """Run again what did not succeed in a map that is done, or `only` some of it.

        `only` may name a success whose stored result is lost. With `force` it may name any success, whose
        result is then dropped, also from the cache. If an upstream map has replaced a result that
        this map read, the items that read it run again too.
        `changes` are `command`, fields of the spec such as `retries` and `timeout_seconds`, or, for pods,
        `image`, `env`, `resources`, `cpu`, `memory` and `gpu`. A local run folder takes `env` too.
        A size may be a placeholder, such as `memory="{{big}}"`.
        No type may change. A suspension is lifted.
        """
        self._place.check_commands()
        indexes = None if only is None else list(only)

        def retried(saved: SavedMap) -> SavedMap:
            lost = () if force else lost_among(saved.spec, saved.status, indexes or ())
            status = without_successes(saved.status, lost)
            after = self._place.changed(
                saved, {"suspend": False, "abort_items": None, **changes}, is_retry=True
            )
            if status.done and (reach := self._driver.reach(after)) and after.spec.task:
                spec, surroundings = reach
                if has_replaced_upstream(
                    spec, status, surroundings.cwd, None if only is None else set(indexes or ())
                ):
                    if force:
                        raise ValueError("an upstream map has replaced results: first retry without force")
                    self._driver.check_change(saved, after)
                    refresh = Refresh(with_present_sizes(spec), surroundings, keeps_stale=True)
                    return refresh.applied_to(evolve(after, spec=saved.spec, status=status))
            following = next_generation(status, indexes, force=force)
            if saved.status.phase is MapPhase.SUCCEEDED and not following.columns.due.count(1):
                return saved
            self._driver.check_change(saved, after)
            return evolve(after, status=following, abort_reason=None)

        self._change(retried)

    def abort(self, reason: str = "aborted", *, only: Iterable[int] | None = None) -> None:
        """End the map, unless it has ended. Its jobs are gone once `wait` returns.

        With `only`, just those items end, as failed and with no retry, and the map goes on. Their cause is
        `aborted`, whatever the `reason`.
        """
        indexes = None if only is None else set(map(operator.index, only))
        for index in (min(indexes), max(indexes)) if indexes else ():
            subtask_of(self.status, index)

        def aborted(saved: SavedMap) -> SavedMap:
            if saved.status.done or saved.abort_reason is not None or indexes == set():
                return saved
            if indexes is None:
                return evolve(saved, abort_reason=str(reason) or "aborted")
            items = spelled_ranges(ranges_of(sorted(indexes.union(*saved.spec.items_to_abort))))
            return self._place.changed(saved, {"abort_items": items})

        self._change(aborted)

    def longest_running(self) -> list[RunningItem]:
        """Return the ten items that have been running the longest, the oldest first."""
        return self._driver.longest_running(self._place)

    def scale(self, parallelism: int) -> None:
        """Run up to `parallelism` at once from now on. Nothing that runs is stopped."""
        self._place.check_commands()
        amend(self, parallelism=parallelism)

    def suspend(self) -> None:
        """Start nothing new from the map's next round until `resume`. What runs may finish."""
        self._place.check_commands("suspended")
        amend(self, suspend=True)

    def resume(self) -> None:
        """Lift a suspension."""
        amend(self, suspend=False)

    def delete(self, data: bool = False) -> None:
        """Forget a map that is done, or raise ValueError. With `data`, remove what it wrote under its prefix.

        A run folder is removed as `arraynode rm` does, with a prefix that lies inside it.
        """
        delete(self._place, data=data)
        self._driver.wake(self._uid)

    def _when_readable(self, read: Callable[[], _T]) -> _T:
        return Lookout(self._driver, self._uid, read).blocking()

    def _status_if_over(self) -> Status | None:
        """Return the status, or None while there is more to wait for. Raises whatever stops the map."""
        return saved.status if self._driver.is_over(saved := self._place.saved) else None

    def _status_at_end(self) -> Status | None:
        """Return what `_status_if_over` does, or None while the store is out of reach."""
        with suppress(*PASSING_ERRORS):
            return self._status_if_over()
        return None

    def _change(self, change: Callable[[SavedMap], SavedMap]) -> None:
        self._place.check_steerable()
        update(self._place.store, self._uid, lambda saved: change(saved or self._place.saved))
        self._driver.wake(self._uid)


def subtask_of(status: Status, index: int, attempt: int | None = None) -> Subtask:
    """Return an item's subtask. Raises ValueError unless the item exists and has made that attempt."""
    if not 0 <= index < status.size:
        raise ValueError(f"there is no item {index}: the map has {status.size:,}, counted from 0")
    subtask = status.subtask(index)
    if attempt is not None and not 0 <= attempt < subtask.attempts:
        raise ValueError(f"item {index} has no attempt {attempt}: it made {subtask.attempts}, counted from 0")
    return subtask


def amend(run: Run, **changes: Any) -> None:
    """Change a map's spec, and stay in this generation."""
    run._change(lambda saved: run._place.changed(saved, changes))
