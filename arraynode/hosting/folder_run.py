"""The handle on the map in a run folder."""

import threading
from collections.abc import Iterator

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.folder import RunFolder
from arraynode.hosting.run import Run
from arraynode.hosting.runner import BackgroundRunner
from arraynode.storage.results import Result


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

    def wait(self, timeout: float | None = None) -> Status:
        try:
            return super().wait(timeout)
        except KeyboardInterrupt:
            if runner := self._runner:
                runner.stop()
            raise

    def results(self) -> Iterator[Result]:
        self._folder.check_data()
        return super().results()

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
