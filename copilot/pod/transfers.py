"""A pod's part in an attempt's steps: few requests to storage, and files that another container made.

Every call blocks, raises Failure, and may be made again after StorageUnavailable.
"""

import os
import stat
from pathlib import Path
from typing import Literal

from attrs import evolve

from copilot import storage
from copilot.formats import layout
from copilot.formats.checksums import Checksum, checksum_of_file
from copilot.formats.records import Commit, ErrorRecord, Record, read_record
from copilot.job import failures
from copilot.job.failures import Failure, blame
from copilot.job.steps import Steps, earlier_record
from copilot.pod.plan import PodPlan
from copilot.pod.workspace import Workspace

_MAX_ARGUMENT_BYTES = 128 << 10
_SHORT_LOG_BYTES = 4 << 10
_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")


class PodTransfers:
    def __init__(self, plan: PodPlan, steps: Steps) -> None:
        self._plan, self._steps = plan, steps
        self._is_past_the_started = False

    def has_past(self, space: Workspace) -> bool:
        """Most items have left nothing yet, so this one request rules out both records and a checkpoint."""
        # Items take their turns in order: once one has not had its first, no later one has.
        if self._is_past_the_started and space.attempt == 0:
            return False
        with blame(failures.of_download):
            found = storage.has_folder(layout.item_prefix(self._plan.prefix, space.index))
        self._is_past_the_started |= space.attempt == 0 and not found
        return found

    def has_record(self, space: Workspace) -> bool:
        where = self._plan.prefix, space.index, space.attempt
        return earlier_record(lambda: read_record(*where, self._steps.uid)) is not None

    def prepare(self, space: Workspace, has_past: bool) -> ErrorRecord | None:
        """Fill the workspace, or return why this attempt alone cannot run."""
        space.remove()
        try:
            folders = str(space.inputs), str(space.outputs)
            argv = self._steps.prepare(space.index, *folders, read_up_to=self._plan.attempts[-1][0])
            if has_past:
                space.checkpoint.fetch()
            if any(len(os.fsencode(word)) >= _MAX_ARGUMENT_BYTES for word in argv):
                raise failures.of_long_command("read $ARRAYNODE_INPUTS")
            space.write_orders(argv, self._steps.output_folders)
        except ValueError as error:
            return failures.of_value(error).record
        except Failure as failure:
            if failure.record.verdict != "permanent":
                raise
            return failure.record
        return None

    def store_outputs(self, space: Workspace) -> Record:
        return self._steps.judge(space.index, space.attempt, 0, str(space.outputs), space.error_tail())

    def store_logs(self, space: Workspace, record: Record | None = None) -> Record | None:
        """Returns the record. In a batch, a commit takes a short stdout with it, in place of a file."""
        with blame(failures.of_upload):
            stdout = None
            if isinstance(record, Commit) and len(self._plan.attempts) > 1:
                stdout = _short_text(space.log("stdout"))
                record = evolve(record, stdout=stdout)
            if isinstance(record, Commit) and stdout is None and not self._steps.outputs:
                path = space.log("stdout")
                record = record.with_stdout(checksum_of_file(str(path)) if _has_content(path) else Checksum())
            for stream in _STREAMS if stdout is None else _STREAMS[1:]:
                if _has_content(path := space.log(stream)):
                    storage.put(
                        str(path), layout.log_url(self._plan.prefix, space.index, space.attempt, stream)
                    )
        return record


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
