"""What the attempts of one map share on one machine: folders, environment, and where records go."""

import itertools
import os
import shutil
from collections.abc import Mapping

from copilot import storage
from copilot.command.placeholders import SLOT
from copilot.formats import layout
from copilot.formats.records import Record, read_record, write_record
from copilot.job import orphans
from copilot.job.checkpoints import CheckpointFolders, FolderCheckpoint, PackedCheckpoint
from copilot.job.launcher import Launcher
from copilot.job.scratch import Scratch

_SCRATCH_NUMBERS = itertools.count()
"""Shared, since a workplace that is opened again has the same folder."""

SmallLogs = tuple[bytes | None, bytes | None]
"""The stdout and the stderr. None stands for a log that has its own file."""


class Workplace:
    """This one keeps each record and log in a file, so that many machines can share the prefix.

    Scratch folders go in `folder`. With no `checkpoints`, each is packed and stored under the prefix.
    """

    small_log_bytes = 0
    save_blocks = True
    """Whether `save` may wait for a disk or a network, even for an attempt that left no file."""

    def __init__(
        self,
        prefix: str,
        uid: str,
        *,
        folder: str,
        checkpoints: CheckpointFolders | None,
        cwd: str,
        env: Mapping[str, str],
        launcher: Launcher,
        mark: str,
    ) -> None:
        self.prefix, self.uid, self.cwd, self.launcher = prefix, uid, cwd, launcher
        self.is_local = storage.is_local(prefix)
        self.disks = [folder, cwd, *([storage.local_path(prefix)] if self.is_local else [])]
        added = {**env, "PWD": cwd, orphans.MARK: mark}
        self.environment = {**os.environb, **{os.fsencode(name): os.fsencode(added[name]) for name in added}}
        self._with_slot = {name: value for name, value in env.items() if SLOT in value}
        self._folder, self._checkpoints = folder, checkpoints
        self._programs: dict[str, str] = {}
        self.free_scratches: list[Scratch] = []

    def slot_variables(self, slot: int | None) -> dict[bytes, bytes]:
        return {
            os.fsencode(name): os.fsencode(value.replace(SLOT, str(slot)))
            for name, value in self._with_slot.items()
        }

    def take_scratch(self) -> Scratch:
        """The caller puts the scratch folder in `free_scratches` afterwards."""
        spare = self.free_scratches.pop() if self.free_scratches else None
        return Scratch(f"{self._folder}/{next(_SCRATCH_NUMBERS)}", spare)

    def checkpoint(self, index: int, attempt: int, scratch: Scratch) -> FolderCheckpoint | PackedCheckpoint:
        if self._checkpoints:
            return self._checkpoints.of(index)
        return PackedCheckpoint(self.prefix, self.uid, index, attempt, scratch.folder)

    def discard_checkpoint(self, index: int) -> None:
        """For an item that committed just before its runner died."""
        if self._checkpoints:
            self._checkpoints.of(index).discard()

    def program(self, word: str, *, is_shared: bool) -> str:
        """Search PATH once for a program that all items share."""
        if found := self._programs.get(word):
            return found
        folders = os.fsdecode(self.environment.get(b"PATH", os.defpath)).split(os.pathsep)
        path = os.pathsep.join(os.path.join(self.cwd, folder) for folder in folders)
        found = word if "/" in word else shutil.which(word, path=path) or shutil.which(word, os.F_OK, path)
        if found and is_shared:
            self._programs[word] = found
        return found or word

    def record(self, index: int, attempt: int) -> Record | None:
        return read_record(self.prefix, index, attempt, self.uid)

    def wipe(self, index: int, attempt: int) -> None:
        """Remove what an interrupted attempt left, so that it can run again."""
        storage.remove(layout.attempt_prefix(self.prefix, index, attempt))

    def show(self, index: int, attempt: int, logs: SmallLogs) -> None:
        """Let readers follow a running task."""

    def save(
        self, index: int, attempt: int, logs: SmallLogs, record: Record | None, has_outputs: bool
    ) -> None:
        """Store the logs and then the record."""
        if record:
            write_record(self.prefix, index, attempt, record, self.uid)
