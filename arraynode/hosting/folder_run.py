"""The handle on the map in a run folder."""

import os
import threading
from collections.abc import Iterator

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.upstream import Outputs
from arraynode.hosting.folder import RunFolder
from arraynode.hosting.function_run import FunctionRun
from arraynode.hosting.run import Run
from arraynode.hosting.runner import BackgroundRunner
from arraynode.storage.results import Result


def run_in(folder: RunFolder) -> Run:
    return FunctionRun(folder) if folder.plan.function else FolderRun(folder)


class FolderRun(Run):
    """Waiting for it drives the map, unless another process does. That goes on after a timeout."""

    def __init__(self, folder: RunFolder) -> None:
        self._runner: BackgroundRunner | None = None
        self._runner_lock = threading.Lock()
        self._folder = folder
        super().__init__(folder.store, folder.spec.uid)

    def __del__(self) -> None:
        if self._runner:
            self._runner.stopping.set()

    def results(self, *, failed: bool = False) -> Iterator[Result]:
        self._folder.check_data()
        return super().results(failed=failed)

    def follow(self, ordered: bool = True) -> Iterator[Result]:
        self._folder.check_data()
        return super().follow(ordered)

    def outputs(self, name: str) -> Outputs:
        return evolve(super().outputs(name), folder=os.fspath(self._folder.home))

    def _until_done(self, timeout: float | None = None) -> Iterator[Status | None]:
        try:
            yield from super()._until_done(timeout)
        except KeyboardInterrupt:
            if runner := self._runner:
                runner.stop()
            raise

    def _check(self, spec: ArraySpec) -> None:
        self._folder.kind.check(evolve(self._folder.plan, spec=spec))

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
