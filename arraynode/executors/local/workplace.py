"""A map's workplace under the local executor: small logs and records share the journal."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from arraynode.core.spec import ArraySpec
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive
from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Record
from copilot.job import orphans, scratch
from copilot.job.checkpoints import CheckpointFolders
from copilot.job.launcher import Launcher
from copilot.job.workplace import SmallLogs, Workplace


class JournalWorkplace(Workplace):
    """Opening one first ends and removes what an earlier executor left of the map."""

    small_log_bytes = 16 << 10

    def __init__(
        self,
        spec: ArraySpec,
        *,
        cwd: str,
        work_dir: str | None,
        env: Mapping[str, str],
        launcher: Launcher,
        is_inherited: bool,
    ) -> None:
        (task, prefix), uid = task_and_prefix(spec), spec.uid
        local = os.path.realpath(storage.local_path(prefix)) if storage.is_local(prefix) else None
        name = hashlib.sha256(repr((uid, local or prefix, os.getuid())).encode()).hexdigest()[:24]
        if local and not work_dir:
            root = Path(local, ".scratch")  # On the same disk, outputs are moved and not copied.
        else:
            root = Path(work_dir or tempfile.gettempdir(), f"arraynode-{name}")
        kept = layout.checkpoint_folders(local) if local else f"{root}-checkpoints"
        # When the task changes, the node discards only the checkpoints that are under the prefix.
        owner = uid if local else repr((uid, task.command, sorted(env.items())))
        # The launcher's mark keeps the late launcher of an earlier executor away from this one's tasks.
        folder, mark = str(root / launcher.mark), f"{name}-{launcher.mark}"
        for each in (root, kept):
            if os.path.lexists(each) and os.getuid() not in (0, os.lstat(each).st_uid):
                raise ValueError(f"the scratch folder {each} belongs to another user")
        if is_inherited or os.path.lexists(root):
            orphans.end_orphans(name, map(str, root.glob("*")), sparing=launcher.mark)
            scratch.remove(root)
        with contextlib.ExitStack() as stack:
            root.mkdir(mode=0o700, parents=True)
            stack.callback(scratch.remove, root)
            folders = stack.enter_context(contextlib.closing(CheckpointFolders(kept, owner)))
            self._archive = stack.enter_context(Archive(prefix, uid, writable=True))
            self._clean_up = stack.pop_all()
        super().__init__(
            prefix, uid, folder=folder, checkpoints=folders, cwd=cwd, env=env, launcher=launcher, mark=mark
        )
        self.save_blocks = not self.is_local

    def record(self, index: int, attempt: int) -> Record | None:
        return self._archive.record(index, attempt)

    def wipe(self, index: int, attempt: int) -> None:
        self._archive.wipe(index, attempt)

    def show(self, index: int, attempt: int, logs: SmallLogs) -> None:
        if self.is_local:
            self._archive.save(index, attempt, *logs)

    def save(
        self, index: int, attempt: int, logs: SmallLogs, record: Record | None, has_outputs: bool
    ) -> None:
        self._archive.save(index, attempt, *logs, record, has_outputs=has_outputs)

    def sync(self) -> None:
        """Make all that was saved survive a power cut. It survives the death of this process at once."""
        self._archive.sync()

    def close(self) -> None:
        self._clean_up.close()
