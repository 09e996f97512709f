"""What all attempts of one map share: its storage, its command and its scratch space."""

import contextlib
import functools
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from arraynode.core.spec import ArraySpec
from arraynode.executors.local import orphans, scratch
from arraynode.executors.local.checkpoints import Checkpoints
from arraynode.executors.local.scratch import Scratch
from arraynode.storage.archive import Archive
from copilot import storage
from copilot.command.placeholders import Command
from copilot.formats.table import ItemTable


class Workplace:
    """Opening one first ends and removes what an earlier executor left of the map."""

    def __init__(self, spec: ArraySpec, cwd: str, work_dir: str | None, env: Mapping[str, str]) -> None:
        if spec.task is None or spec.output_prefix is None:
            raise ValueError(f"the map {spec.name!r} has no task to run")
        self.cwd = cwd
        self.prefix = spec.output_prefix
        self.signature = spec.task.signature
        self.command = Command(spec.task.command, self.signature)
        self.words = spec.task.command
        self._programs: dict[str, str] = {}
        self._slots: dict[int, Scratch] = {}

        local = os.path.realpath(storage.local_path(self.prefix)) if storage.is_local(self.prefix) else None
        name = hashlib.sha256(repr((spec.uid, local or self.prefix, os.getuid())).encode()).hexdigest()[:24]
        if local and not work_dir:
            root = Path(local, ".scratch")  # On the same disk, outputs are moved and not copied.
        else:
            root = Path(work_dir or tempfile.gettempdir(), f"arraynode-{name}")
        kept = Path(local, ".checkpoints") if local else root.with_name(f"{root.name}-checkpoints")
        # The second half keeps a late watchdog of an earlier executor away from this one's tasks.
        mark = f"{name}-{secrets.token_hex(8)}"
        self._folder = root / mark.removeprefix(f"{name}-")
        self.disks = [str(self._folder), cwd, *([local] if local else [])]
        self.environment = {
            **os.environb,
            **{os.fsencode(name): os.fsencode(env[name]) for name in env},
            b"PWD": os.fsencode(cwd),
            orphans.MARK.encode(): mark.encode(),
        }

        with contextlib.ExitStack() as stack:
            _take_over(root, name)
            stack.callback(scratch.remove, root)
            _check_ours(kept)
            self.checkpoints = stack.enter_context(contextlib.closing(Checkpoints(kept)))
            self.archive = stack.enter_context(Archive(self.prefix, writable=True))
            stack.callback(orphans.Watchdog(mark, self._folder).dismiss)
            stack.callback(orphans.end_orphans, mark, self._folder)
            self._clean_up = stack.pop_all()

    @functools.cached_property
    def table(self) -> ItemTable:
        """Opened at the first attempt, as the items may be staged only after the map is first observed."""
        return ItemTable(self.prefix)

    def scratch(self, slot: int) -> Scratch:
        if slot not in self._slots:
            self._slots[slot] = Scratch(self._folder / str(slot))
            self._clean_up.callback(self._slots[slot].close)
        return self._slots[slot]

    def program(self, word: str) -> str:
        """Search PATH once for the map's command, and not for every item."""
        if found := self._programs.get(word):
            return found
        folders = os.fsdecode(self.environment.get(b"PATH", os.defpath)).split(os.pathsep)
        path = os.pathsep.join(os.path.join(self.cwd, folder) for folder in folders)
        found = word if "/" in word else shutil.which(word, path=path)
        if found and word == self.words[0]:
            self._programs[word] = found
        return found or word

    def close(self) -> None:
        self._clean_up.close()


def _check_ours(folder: Path) -> None:
    if os.path.lexists(folder) and folder.lstat().st_uid != os.getuid() and os.getuid() != 0:
        raise ValueError(f"the scratch folder {folder} belongs to another user")


def _take_over(root: Path, name: str) -> None:
    _check_ours(root)
    orphans.end_orphans(name, root)
    scratch.remove(root)
    root.mkdir(mode=0o700, parents=True)
