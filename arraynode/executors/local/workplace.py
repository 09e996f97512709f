"""The host's part of a map's workplace: the folders that workers use, and the journal."""

import contextlib
import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from arraynode.core.jobs import COMMITTED, Attempt, Outcome
from arraynode.core.spec import ArraySpec
from arraynode.executors.table.records import recorded_outcome, storage_failure
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive
from copilot import storage
from copilot.formats import layout
from copilot.formats.entries import Entry, read_entries
from copilot.formats.records import ErrorRecord
from copilot.job import orphans, scratch
from copilot.job.checkpoints import CheckpointFolders
from copilot.job.lots import SiteOpened, lot_log
from copilot.storage import fence

_SITE_KEYS = itertools.count()


class JournalWorkplace:
    """A map's folders and journal.

    Opening a workplace first ends what an earlier executor left of the map, and takes in its workers' logs.
    """

    def __init__(
        self,
        spec: ArraySpec,
        *,
        cwd: str,
        work_dir: str | None,
        env: Mapping[str, str],
        mark: str,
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
        owner = uid if local else repr((uid, task.identity, sorted(env.items())))
        for each in (root, kept):
            if os.path.lexists(each) and os.getuid() not in (0, os.lstat(each).st_uid):
                raise ValueError(f"the scratch folder {each} belongs to another user")
        if is_inherited or os.path.lexists(root):
            orphans.end_orphans(name, map(str, root.glob("*")), sparing=mark)
        # The logs are under the prefix, so that a resume finds them whatever its work folder.
        logs = local and f"{local}/.scratch/logs-{mark}"
        self._roots = {root, Path(logs).parent} if logs else {root}
        self._has_outputs = bool(task.outputs)
        with contextlib.ExitStack() as stack:
            self._archive = stack.enter_context(Archive(prefix, uid, writable=True))
            # With nothing inherited, the logs are of attempts whose end is saved, or whose status is lost.
            if local and is_inherited:
                self._take_in(
                    sorted(Path(local).glob(".scratch/logs-*/*.log"), key=lambda log: int(log.stem))
                )
            self._remove_roots()
            for each in self._roots:
                each.mkdir(mode=0o700, parents=True)
            if logs:
                os.mkdir(logs)
            self._checkpoints, self._fence = CheckpointFolders(kept, owner), fence.current()
            self._clean_up = stack.pop_all()
        where = storage.absolute(prefix), uid, str(root), logs, (kept, owner), cwd
        self.site = SiteOpened(next(_SITE_KEYS), *where, env, dict(os.environ), name)

    def look_up(self, attempts: Sequence[Attempt]) -> dict[Attempt, Outcome]:
        """Return the outcomes of those attempts that have a record."""
        outcomes = list(self._archive.in_order(partial(self._outcome, each) for each in attempts))
        return {each: outcome for each, outcome in zip(attempts, outcomes, strict=True) if outcome}

    def save(self, entries: Sequence[Entry]) -> None:
        if entries:
            self._archive.save_entries(entries)

    def sync(self) -> None:
        """Make all that was saved survive a power cut."""
        self._archive.sync()

    def remove_log(self, lot: int) -> None:
        """Remove a lot's log. Call this only once all of the lot's entries are synced."""
        if self.site.logs_folder:
            storage.remove_file(lot_log(self.site.logs_folder, lot))

    def salvage(self, lot: int, worker_mark: str) -> None:
        """End the tasks of a worker that has died, and take in the log of one of its lots."""
        orphans.end_orphans(worker_mark, [f"{self.site.scratch_root}/{worker_mark}"])
        if self.site.logs_folder:
            self._take_in([Path(lot_log(self.site.logs_folder, lot))])

    def save_failure(self, attempt: Attempt, record: ErrorRecord) -> None:
        """Store the record of an attempt whose worker could not, beside what it was seen to print."""
        stdout, stderr = self._archive.small_logs(*attempt)
        self._archive.save(*attempt, stdout, stderr, record, has_outputs=self._has_outputs)

    def close(self, *, keeps_logs: bool = False) -> None:
        """Close the workplace. `keeps_logs` leaves a resume the logs whose records the journal lacks."""
        with self._clean_up:
            if not self._fence.is_open:
                return  # Another host's tasks may be working in the folders by now.
            self._checkpoints.close()
            if not keeps_logs:
                self._remove_roots()

    def _outcome(self, attempt: Attempt) -> Outcome | None:
        try:
            outcome = recorded_outcome(self._archive.record, attempt)
        except OSError as error:
            if ending := storage_failure(error, self.site.prefix):
                return ending.outcome
            raise
        if outcome == COMMITTED:
            # The item may have committed just before its runner died.
            self._checkpoints.of(attempt.index).discard()
        return outcome

    def _take_in(self, logs: Iterable[Path]) -> None:
        for log in logs:
            entries: list[Entry] = []
            # A log ends in mid-entry if its writer was killed. That attempt has no record, and runs again.
            with contextlib.suppress(FileNotFoundError, ValueError):
                entries.extend(read_entries(log.read_bytes(), str(log)))
            self.save(entries)
        self.sync()

    def _remove_roots(self) -> None:
        for root in self._roots:
            scratch.remove(root)
