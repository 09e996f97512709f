"""The map of parcels that a function's folder keeps in `jobs.db`: its executor, its start and its end."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.executors import Executor, traits_of
from arraynode.functions.worker.parcels import ParcelDesk, answer_parcel
from arraynode.hosting.loop.hooks import Hooks
from arraynode.hosting.loop.loop import Loop
from arraynode.hosting.places.folder import FUNCTIONS_JOBS
from arraynode.hosting.places.place import Place
from arraynode.hosting.run import Run
from arraynode.hosting.settings.record import RunSettings
from arraynode.hosting.stores.folder import DEFAULT_PREFIX, FolderStore
from arraynode.hosting.stores.store import SavedMap
from arraynode.storage.inputs.staging import task_and_prefix
from copilot import storage

PARCELS = "parcels"
_UNREACHABLE_SECONDS = 30.0


class Cluster:
    """An executor that is named or given, opened and checked for the map of parcels `spec`."""

    def __init__(
        self, home: Path, executor: Executor | str, spec: ArraySpec, settings: RunSettings, stack: ExitStack
    ) -> None:
        traits = settings.traits if isinstance(executor, str) else traits_of(executor)
        root = spec.output_prefix or os.fspath(home / DEFAULT_PREFIX)
        if traits.needs_uploads and storage.is_local(root):
            raise ValueError(
                'this executor cannot reach a local folder: give output_prefix="s3://BUCKET/PATH"'
            )
        task = Task.from_function(answer_parcel, setup=ParcelDesk)
        spec = evolve(spec, task=task, output_prefix=storage.join(root, spec.uid))
        self._earlier = earlier = _saved_jobs(home)
        if isinstance(executor, str):
            settings.check(spec)
            spec, settings = settings.settled(spec, (earlier.spec, earlier.settings) if earlier else None)
            executor = stack.enter_context(settings.open(spec))
        else:
            traits.check(spec)
        self.home, self.executor, self.spec, self.settings = home, executor, spec, settings

    def take_over(self, name: str) -> bool:
        """Go on with an earlier caller's map, under our policy, if it has the same name and place."""
        if not (earlier := self._earlier) or earlier.abort_reason or earlier.status.phase.final:
            return False
        ours = evolve(self.spec, name=name)
        if (
            _identity(earlier.spec, earlier.settings) != _identity(ours, self.settings)
            or not earlier.status.open
        ):
            return False
        spec = evolve(
            ours, uid=earlier.spec.uid, task=earlier.spec.task, output_prefix=earlier.spec.output_prefix
        )
        FolderStore.create(self.home / FUNCTIONS_JOBS, evolve(earlier, spec=spec, settings=self.settings))
        return True

    def begin(self, name: str) -> None:
        spec = evolve(self.spec, name=name)
        FolderStore.create(
            self.home / FUNCTIONS_JOBS,
            SavedMap(spec=spec, status=Status.initial(spec), settings=self.settings),
        )
        (self.home / PARCELS).mkdir()


def _identity(spec: ArraySpec, settings: RunSettings) -> object:
    root = task_and_prefix(spec)[1].removesuffix(spec.uid)
    return spec.name, spec.batch, root, settings.whereabouts(spec), settings.launch(spec)


def _saved_jobs(home: Path) -> SavedMap | None:
    if (home / FUNCTIONS_JOBS).is_file():
        with suppress(ValueError), closing(FolderStore(home / FUNCTIONS_JOBS)) as store:
            return store.saved()
    return None


@contextmanager
def hosted(home: Path, executor: Executor) -> Iterator[tuple[Run, Loop]]:
    hooks = Hooks()
    # The caller's folder has the status and the sources of the calls.
    hooks.serves_requests = hooks.shows_status = False
    with (
        closing(FolderStore(home / FUNCTIONS_JOBS)) as store,
        closing(Loop(executor, store, hooks=hooks)) as loop,
    ):
        loop.start()
        yield Run(Place(store, store.uids()[0]), loop), loop


def await_end(run: Run) -> bool:
    """Wait until the map is done. Return False if it has ended but its jobs stay out of reach."""
    waits_since = time.monotonic()
    while not (status := run.status).done:
        if not (status.waiting and status.phase.final):
            waits_since = time.monotonic()
        elif time.monotonic() > waits_since + _UNREACHABLE_SECONDS:
            return False
        with suppress(TimeoutError):
            run.wait(1)
    return True


def end_jobs(home: Path, executor: Executor | None = None) -> bool:
    """End the jobs that a caller has left, and return False if they are out of reach. `executor` is used if
    the folder names none.
    """
    with ExitStack() as stack:
        if (saved := _saved_jobs(home)) and saved.settings.traits.outlives_host:
            executor = stack.enter_context(saved.settings.open(saved.spec))
        if saved and executor:
            run, _ = stack.enter_context(hosted(home, executor))
            run.abort("the caller stopped")
            if not await_end(run):
                return False
    remove_jobs(home)
    return True


def remove_jobs(home: Path, *, keeps_prefix: bool = False) -> None:
    if (saved := _saved_jobs(home)) and not keeps_prefix:
        with suppress(OSError, storage.StorageUnavailable, storage.NoSuchBucket):
            storage.remove(task_and_prefix(saved.spec)[1])
    (home / FUNCTIONS_JOBS).unlink(missing_ok=True)
    shutil.rmtree(home / PARCELS, ignore_errors=True)
