"""The handle on the map in a run folder."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.function_run import FunctionRun
from arraynode.hosting.loop.runner import BackgroundRunner
from arraynode.hosting.places.folder import RunFolder
from arraynode.hosting.places.place import Place
from arraynode.hosting.run import Run
from arraynode.storage.results.reading import Result


def run_in(place: Place) -> Run:
    if isinstance(place, RunFolder):
        return FunctionRun(place) if place.plan.function else FolderRun(place)
    return Run(place.store, place.uid, place=place)


class FolderRun(Run):
    """Waiting for it drives the map, unless another process does. That goes on after a timeout."""

    def __init__(self, folder: RunFolder) -> None:
        self._runner: BackgroundRunner | None = None
        self._runner_lock = threading.Lock()
        self._folder = folder
        super().__init__(folder.store, folder.uid, place=folder)

    def __del__(self) -> None:
        if self._runner:
            self._runner.stopping.set()

    def follow(self, ordered: bool = True) -> Iterator[Result]:
        self._folder.check_data()
        return super().follow(ordered)

    def _until_done(self, timeout: float | None = None) -> Iterator[Status | None]:
        try:
            yield from super()._until_done(timeout)
        except KeyboardInterrupt:
            if runner := self._runner:
                runner.stop()
            raise

    def _changed(self, spec: ArraySpec, changes: Mapping[str, Any]) -> ArraySpec:
        return self._folder.kind.changed(spec, **changes)

    def _check(self, spec: ArraySpec) -> None:
        before, kind = self._folder.plan, self._folder.kind
        kind.check(plan := before.with_spec(spec, self.status.generation))
        if not kind.has_slots:
            spec.refuse_slot()
        if plan.launch != before.launch:
            kind.settle(plan, lambda: before)

    def _status_at_end(self) -> Status | None:
        """A runner of our own has ended too by then: all is published, and the folder is free."""
        with self._runner_lock:
            if self._runner and not self._runner.thread.is_alive():
                error, self._runner = self._runner.error, None
                if error:
                    raise error
            status = self.status
            if not (status.done or self._runner or self._folder.has_runner()):
                self._runner = BackgroundRunner(self._folder)
            return status if status.done and self._runner is None else None
