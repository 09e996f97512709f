"""The handle on the latest map in the folder of a Python function. Only its caller can drive it."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status
from arraynode.hosting.places.folder import CALL_AGAIN, RunFolder
from arraynode.hosting.run import Run
from arraynode.storage.records.archive import Archive
from arraynode.storage.results.following import Cursor
from arraynode.storage.results.reading import Result, with_origins


class FunctionRun(Run):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        super().__init__(folder.store, folder.uid, place=folder)

    def results(self, *, failed: bool = False) -> Iterator[Result]:
        status = self.status
        wanted = (each for each in status.subtasks() if not failed or each.phase is SubtaskPhase.FAILED)
        with self._folder.open_journal() as journal:
            yield from with_origins(journal.results(wanted), status)

    def follow(self, ordered: bool = True) -> Iterator[Result]:
        cursor = Cursor(ordered)
        with self._folder.open_journal() as journal:
            for last_status in self._until_done():
                status = last_status or self.status
                yield from with_origins(journal.results(cursor.take(status)), status)

    def outputs(self, name: str) -> NoReturn:
        self._folder.refuse_for_function()

    def retry(self, only: Iterable[int] | None = None, **changes: Any) -> NoReturn:
        self._folder.refuse_for_function()

    def scale(self, parallelism: int) -> NoReturn:
        self._folder.refuse_for_function()

    def suspend(self) -> NoReturn:
        raise ValueError(
            f"{self._folder.path} holds the map of a Python function, which cannot be suspended: "
            f"stop it, and later {CALL_AGAIN}"
        )

    def _open_logs(self) -> Archive:
        return self._folder.open_journal()

    def _status_at_end(self) -> Status | None:
        has_runner, status = self._folder.has_runner(), self.status
        if not (status.done or has_runner):
            self._folder.refuse_for_function()
        return status if status.done else None
