"""What the copilot asks of storage for each attempt, and who is to blame when that fails.

Every call blocks, and may be made again after StorageUnavailable.
"""

import functools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from attrs import evolve

from copilot import storage
from copilot.command.placeholders import Command
from copilot.formats import layout
from copilot.formats.records import Commit, ErrorRecord, Record, read_record, write_record
from copilot.formats.table import ItemTable
from copilot.formats.types import Signature
from copilot.job.download import download_inputs
from copilot.job.upload import BadOutput, expected_folders, upload_outputs
from copilot.pod.plan import Plan
from copilot.pod.workspace import Workspace
from copilot.storage import NoSuchBucket, StorageUnavailable

SHARED_CAUSE, TRANSFER_FAILED = 2, 3

_MAX_ARGUMENT_BYTES = 128 << 10
_SHORT_LOG_BYTES = 4 << 10
_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")


class GiveUp(Exception):
    """Ends the copilot with attempts unrecorded. `cause` is a few words that many pods can share."""

    def __init__(self, exit_code: int, cause: str, detail: object = "") -> None:
        super().__init__(f"{cause}\n{detail}".strip())
        self.exit_code = exit_code


class Transfers:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._outputs = Signature.parse({}, plan.outputs).outputs
        self._folders = expected_folders(self._outputs, plan.command)
        self._is_past_the_started = False
        self._window: dict[int, dict[str, Any]] = {}

    def has_past(self, space: Workspace) -> bool:
        """Most items have left nothing yet, so this one request rules out both records and a checkpoint."""
        # Items take their turns in order: once one has not had its first, no later one has.
        if self._is_past_the_started and space.attempt == 0:
            return False
        with _blaming("download failed"):
            found = storage.has_folder(layout.item_prefix(self._plan.prefix, space.index))
        self._is_past_the_started |= space.attempt == 0 and not found
        return found

    def has_record(self, space: Workspace) -> bool:
        with _blaming("download failed"):
            try:
                return read_record(self._plan.prefix, space.index, space.attempt) is not None
            except ValueError:
                # A damaged record may have been a commit.
                return True

    def prepare(self, space: Workspace, has_past: bool) -> ErrorRecord | None:
        """Fill the workspace, or return why this attempt cannot run."""
        space.remove()
        with _blaming("download failed"):
            row = self._row(space.index)
            try:
                values = download_inputs(row, self._table.inputs, space.inputs)
            except FileNotFoundError as error:
                return ErrorRecord("permanent", "an input file is missing", str(error))
            except (PermissionError, ValueError) as error:
                return ErrorRecord("permanent", "an input cannot be read", str(error))
            try:
                if has_past:
                    space.checkpoint.fetch()
            except ValueError as error:
                return ErrorRecord("permanent", "its checkpoint cannot be read", str(error))
            command = self._command
            try:
                argv = command.render(values, index=space.index, outputs_dir=str(space.outputs))
                if any(len(os.fsencode(word)) >= _MAX_ARGUMENT_BYTES for word in argv):
                    return ErrorRecord("permanent", "the command line is too long", "read $ARRAYNODE_INPUTS")
                space.write_orders(argv, self._folders)
            except ValueError as error:
                return ErrorRecord("permanent", "a value cannot be put in the command", str(error))
        return None

    def store_checkpoint(self, space: Workspace) -> None:
        with _at_worst_saying(f"the checkpoint of item {space.index} was not saved"):
            space.checkpoint.save()

    def store_logs(self, space: Workspace, record: Record | None = None) -> Record | None:
        """Returns the record. In a batch, a commit takes a short stdout with it, in place of a file."""
        with _blaming("upload failed"):
            stdout = None
            if isinstance(record, Commit) and len(self._plan.attempts) > 1:
                stdout = _short_text(space.log("stdout"))
                record = evolve(record, stdout=stdout)
            for stream in _STREAMS if stdout is None else _STREAMS[1:]:
                if _has_content(path := space.log(stream)):
                    storage.put(
                        str(path), layout.log_url(self._plan.prefix, space.index, space.attempt, stream)
                    )
        return record

    def store_outputs(self, space: Workspace) -> Record:
        with _blaming("upload failed"):
            try:
                return upload_outputs(
                    space.outputs, self._outputs, self._plan.prefix, space.index, space.attempt
                )
            except BadOutput as bad:
                return ErrorRecord(bad.kind, bad.cause, f"{bad.message}\n{space.error_tail()}".strip())

    def store_record(self, space: Workspace, record: Record) -> None:
        with _blaming("upload failed"):
            write_record(self._plan.prefix, space.index, space.attempt, record)
        if isinstance(record, Commit):
            with _at_worst_saying(f"the checkpoint of item {space.index} was not removed"):
                space.checkpoint.discard()
        space.remove()

    @functools.cached_property
    def _table(self) -> ItemTable:
        return ItemTable(self._plan.prefix)

    @functools.cached_property
    def _command(self) -> Command:
        return Command(self._plan.command, Signature(self._table.inputs, self._outputs))

    def _row(self, index: int) -> dict[str, Any]:
        try:
            if index not in self._window:
                self._window = dict(
                    enumerate(self._table.run_of_rows(index, self._plan.attempts[-1][0]), index)
                )
        except (FileNotFoundError, ValueError) as error:
            raise GiveUp(SHARED_CAUSE, "the item table cannot be read", error) from error
        return self._window[index]


def _short_text(path: Path) -> str | None:
    if not _has_content(path):
        return ""
    try:
        return path.read_bytes().decode() if path.stat().st_size <= _SHORT_LOG_BYTES else None
    except UnicodeDecodeError:
        return None


def _has_content(path: os.PathLike[str]) -> bool:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size > 0


@contextmanager
def _at_worst_saying(complaint: str) -> Iterator[None]:
    """Trouble with a checkpoint does not change how the attempt ended."""
    try:
        yield
    except StorageUnavailable:
        raise
    except (OSError, RecursionError) as error:
        print(f"{complaint}: {error}", flush=True)


@contextmanager
def _blaming(transfer_failed: str) -> Iterator[None]:
    try:
        yield
    except StorageUnavailable:
        raise
    except NoSuchBucket as error:
        raise GiveUp(SHARED_CAUSE, error.strerror or "no such bucket", error) from error
    except PermissionError as error:
        raise GiveUp(SHARED_CAUSE, "no permission to use the output prefix", error) from error
    except (OSError, ValueError) as error:
        raise GiveUp(TRANSFER_FAILED, transfer_failed, error) from error
