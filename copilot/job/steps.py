"""The steps of an attempt before and after its task, wherever that runs.

Each blocks, raises Failure, and may be taken again after StorageUnavailable.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import evolve

from copilot import storage
from copilot.command.placeholders import Command
from copilot.formats.records import ErrorRecord, Record, write_record
from copilot.formats.table import ItemTable
from copilot.formats.types import Signature, ValueType
from copilot.formats.values import map_files
from copilot.job import failures
from copilot.job.download import download_inputs
from copilot.job.failures import Failure, blame
from copilot.job.outputs import BadOutput
from copilot.job.upload import expected_folders, upload_outputs


def earlier_record(read: Callable[[], Record | None]) -> Record | None:
    """Return an attempt's stored record, if any. An attempt that has a record must not run again."""
    with blame(failures.of_download):
        try:
            return read()
        except storage.MissingDriver:
            raise
        except ValueError as error:
            # The damaged record may have been a commit, so the attempt must not run again.
            return ErrorRecord("system", "its record is damaged", str(error))


class Steps:
    """The steps for the attempts of one task under one prefix. Threads may share this object."""

    def __init__(
        self,
        prefix: str,
        uid: str | None,
        command: Sequence[str],
        outputs: Mapping[str, ValueType],
        function: str | None = None,
    ) -> None:
        self.prefix, self.uid, self.command, self.outputs = prefix, uid, command, outputs
        self.function = function
        """The digest of the function that takes the place of `command`."""
        self.output_folders = [] if function else expected_folders(outputs, command)
        self.may_fetch_files = True
        """Whether `prepare` may take long. Whoever knows that no input is a file may clear this."""
        self._rows: dict[int, dict[str, Any]] = {}
        self._follows_success = False

    def note_success(self) -> None:
        """Note that an item has succeeded, so that a refused login counts as expired, not as a mistake."""
        self._follows_success = True
        storage.note_login_has_worked(self.prefix)

    def row(self, index: int, read_up_to: int) -> dict[str, Any]:
        """Return the item's values. Later rows come in the same read."""
        with blame(failures.of_table):
            if (row := self._rows.get(index)) is None:
                rows = self.table.run_of_rows(index, max(index, read_up_to))
                row, self._rows = rows[0], dict(enumerate(rows, index))
        if self._follows_success and self.may_fetch_files:
            with blame(failures.of_input):
                for name, kind in self.table.inputs.items():
                    map_files(row[name], kind, lambda url, _: storage.note_login_has_worked(url))
        return row

    def prepare(
        self,
        index: int,
        inputs: str,
        outputs: str,
        *,
        read_up_to: int,
        link_from: str | None = None,
        slot: int | None = None,
    ) -> list[str]:
        """Fill the inputs folder, and return the command's arguments."""
        row = self.row(index, read_up_to)
        with blame(failures.of_input):
            values = download_inputs(row, self.table.inputs, inputs, link_from=link_from)
        try:
            return self._command.render(values, index=index, outputs_dir=outputs, slot=slot)
        except ValueError as error:
            raise failures.of_value(error) from error

    def judge(
        self, index: int, attempt: int, exit_code: int, outputs: str, stderr: str, *, move: bool = False
    ) -> Record:
        """The record of a task that ran to its end. The files that a commit names are stored by then."""
        if exit_code:
            return failures.of_exit(exit_code, stderr).record
        with blame(failures.of_upload):
            try:
                return upload_outputs(outputs, self.outputs, self.prefix, index, attempt, move=move)
            except BadOutput as bad:
                return evolve(bad.record, message=f"{bad.record.message}\n{stderr}".strip())

    def store(self, index: int, attempt: int, record: Record) -> None:
        """Store the record, which is the attempt's last write."""
        with blame(failures.of_upload):
            write_record(self.prefix, index, attempt, record, self.uid)

    @functools.cached_property
    def table(self) -> ItemTable:
        return ItemTable(self.prefix)

    @functools.cached_property
    def _command(self) -> Command:
        try:
            return Command(self.command, Signature(self.table.inputs, self.outputs))
        except ValueError as error:
            raise Failure("fatal", "the command does not fit the item table", error) from error
