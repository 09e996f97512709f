"""Where a map is kept, as its readers see it: a host's store, a run folder, a resource or a prefix."""

import math
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.stopwatch import RunningItem, longest_running
from arraynode.core.task import Task
from arraynode.hosting.settings import NAMED
from arraynode.hosting.settings.record import Launch, RunSettings
from arraynode.hosting.stores.store import LOOK_SECONDS, SavedMap, Store, read_existing, read_status
from arraynode.storage.inputs.sizes import check_stored_sizes
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.prefix.owner import own_table
from arraynode.storage.prefix.statuses import read_latest_status
from arraynode.storage.records.archive import Archive
from arraynode.storage.results.reading import Result, read_results, results_at

ReadResults = Callable[[ArraySpec, Status, Sequence[int] | None], Iterator[Result]]
"""A function that yields the results at the given indexes, or all results for None."""


class Place:
    """Where a map is kept. The base class stands for a map in a host's store."""

    address = ""
    """The address that `open_address` takes in any process. It is empty if only the host has the map."""

    def __init__(self, store: Store, uid: str) -> None:
        self.store, self.uid = store, uid

    @property
    def ref(self) -> str:
        """The words that name the map in a shell command."""
        return shlex.quote(self.address or self.uid)

    @property
    def saved(self) -> SavedMap:
        saved = read_existing(self.store, self.uid)
        # While the map runs, the last read is held, so that a store need not read the spec's items again.
        self._last_read = None if saved.status.done else saved
        return saved

    @property
    def spec(self) -> ArraySpec:
        return self.saved.spec

    @property
    def status(self) -> Status:
        if self.address:  # A place with an address may show more than its store holds.
            return self.saved.status
        if (status := read_status(self.store, self.uid)).done:
            self._last_read = None
        return status

    @property
    def settings(self) -> RunSettings:
        return self.saved.settings

    @property
    def task(self) -> Task:
        """The map's task. The map of a Python function has a stand-in task, for its readers."""
        if self.settings.function:
            return Task(inputs={"item": "json"}, outputs={"result": "json"})
        return task_and_prefix(self.spec)[0]

    @property
    def launch(self) -> Launch:
        return self.settings.launch(self.spec)

    @property
    def prefix(self) -> str:
        return self.spec.output_prefix or ""

    def has_runner(self) -> bool:
        return not self.status.done

    @property
    def was_detached(self) -> bool:
        return False

    def awaited_runner(self) -> str:
        """Return why a detached runner has not started yet, or "". This may ask a cluster."""
        if self.status.done or not self.was_detached:
            return ""
        return self.settings.detached_runner(self.spec).why_not_started()

    def dismiss_runner(self) -> None:
        if self.was_detached:
            self.settings.detached_runner(self.spec).dismiss()

    def catch_up(self) -> None:
        """From now on, show what jobs have recorded since the runner stopped. Only a reader calls this."""

    def open_archive(self) -> Archive:
        return Archive(self.prefix, self.uid)

    def open_logs(self) -> Archive | None:
        """Open the archive after checking that the prefix is the map's. Return None if there is no task."""
        if (saved := self.saved_with_task()).spec.task is None:
            return None
        own_table(saved.spec, saved.status)
        return self.open_archive()

    def open_results(self) -> AbstractContextManager[ReadResults]:
        return nullcontext(_read_under_prefix)

    def saved_with_task(self) -> SavedMap:
        """Return the map with its task. A resource needs its stored items for that, and raises without."""
        if (saved := self.saved).spec.task:
            return saved
        self.check_data()
        return self.saved

    def check_commands(self, verb: str = "") -> None:
        """Raises ValueError for the map of a Python function, which only its caller can drive or change."""

    def check_data(self) -> None:
        """Raises ValueError or OSError if the prefix cannot give this map's results."""

    def check_steerable(self) -> None:
        """Raises ValueError if nothing would act on a change."""

    def delete(self) -> None:
        """Remove whatever keeps the map besides its files, such as its resource."""

    def changed(self, saved: SavedMap, changes: dict[str, Any], *, is_retry: bool = False) -> SavedMap:
        spec, settings = saved.settings.changed(saved.spec, saved.status.generation, **changes)
        if saved.status.has_begun and spec.size_placeholders.items() - saved.spec.size_placeholders.items():
            check_stored_sizes(spec, saved.status.size)
        return evolve(saved, spec=spec, settings=settings)

    def longest_running(self, now: float) -> list[RunningItem]:
        """Return the items that have run longest. Local tasks end with their runner, whatever was saved."""
        tasks_live = self.settings.traits.outlives_host or self.has_runner()
        return longest_running(self.status, now) if tasks_live else []

    def recent_rate(self, status: Status) -> float | None:
        return None

    def live_log(self, index: int, attempt: int, *, follow: bool) -> Iterator[bytes] | None:
        """Return both streams of a running attempt, or None if they cannot be had before they are stored."""
        return None


def _read_under_prefix(spec: ArraySpec, status: Status, indexes: Sequence[int] | None) -> Iterator[Result]:
    return read_results(spec, status) if indexes is None else results_at(spec, status, indexes)


class PrefixPlace(Place):
    """A prefix with a status, which serves as a read-only store of one map."""

    def __init__(self, prefix: str) -> None:
        self.address, self._read_at = prefix, -math.inf
        super().__init__(self, self._latest().spec.uid)

    def uids(self) -> list[str]:
        return [self.uid]

    def read(self, uid: str) -> SavedMap | None:
        return saved if (saved := self._latest()).spec.uid == uid else None

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        self.check_steerable()

    def check_steerable(self) -> NoReturn:
        raise ValueError(
            f"{self.address} is a prefix, which is read-only: name a run folder or arraynode/NAME"
        )

    def _latest(self) -> SavedMap:
        if time.monotonic() >= self._read_at + LOOK_SECONDS:
            found = read_latest_status(self.address)
            settings = NAMED.get(found.executor, RunSettings)()
            self._saved = SavedMap(spec=found.spec, status=found.status, settings=settings)
            # An ended map stays as it was read, so that its results and its status belong together.
            self._read_at = math.inf if found.status.done else time.monotonic()
        return self._saved
