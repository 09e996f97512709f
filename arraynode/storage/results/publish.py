"""Copies committed outputs to the names that the user chose.

Nothing records what was published. Each copy can be repeated, so a new publisher starts from the first item.
The checksums in an item's records tell which files of a folder the run wrote.
"""

import hashlib
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from arraynode.core.generations import forced_items
from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.records.archive import Archive, LostResult, reading_result
from arraynode.storage.records.committed import check_copies
from arraynode.storage.results.following import StatusFollower
from arraynode.storage.results.publish_guard import Contents, is_same, must_replace
from arraynode.storage.results.publish_names import Publication, namers
from arraynode.storage.sources.named import Row
from arraynode.storage.sources.shelf import ItemNames, Shelf
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.formats.layout import OUTPUTS_FOLDER
from copilot.formats.records import Commit, resolve_outputs
from copilot.formats.table import ItemTable
from copilot.formats.types import ValueType
from copilot.formats.values import to_text
from copilot.job.download import download_inputs


class Publisher(StatusFollower):
    def __init__(
        self, publication: Publication | None, spec: ArraySpec, status: Status, surroundings: Surroundings
    ) -> None:
        task, prefix = task_and_prefix(spec)
        self._names = ItemNames(spec, surroundings, surroundings.cwd)
        self._namers = namers(publication, task) if publication else []
        super().__init__(status, ordered=False)
        self._task, self._prefix = task, prefix
        self._output_types = task.signature.outputs

    def _catch_up(self, status: Status) -> None:
        if not self._namers:
            return
        successes = self._successes(status)
        if (first := next(successes, None)) is None:
            return
        table = given_table(self._prefix, self._task)
        with Archive(self._prefix, status.uid) as archive:
            copies = (
                partial(self._publish, archive, table, subtask.index, subtask.attempt)
                for subtask in chain([first], successes)
            )
            for index in archive.in_order(copies):
                self._cursor.mark_passed(index)

    def _successes(self, status: Status) -> Iterator[Subtask]:
        for subtask in takewhile(lambda _: not self._is_leaving, self._cursor.peek(status)):
            if subtask.phase is SubtaskPhase.SUCCEEDED:
                yield subtask
            else:
                self._cursor.mark_passed(subtask.index)

    def withdraw_forced(self) -> None:
        """Remove the copies of the results that a forced retry has dropped, unless they were edited."""
        if not (self._namers and (forced := forced_items(self._status))):
            return
        table = given_table(self._prefix, self._task)
        with Archive(self._prefix, self._status.uid) as archive:
            for index, _, attempt, _ in self._status.subtasks_at(forced):
                with suppress(LostResult):
                    for _, name, copy in self._drafts(archive, table.row(index), index, attempt):
                        _withdraw(copy, name)

    def _publish(self, archive: Archive, table: ItemTable, index: int, attempt: int) -> int:
        with closing(self._drafts(archive, inputs := table.row(index), index, attempt)) as drafts:
            for output, name, copy in drafts:
                if copy.is_dir():
                    earlier = self._earlier_attempts(index, attempt, inputs)
                    _place_folder(copy, name, _committed_files(archive, earlier, output))
                elif not is_same(copy, name):
                    # A file that is right already keeps its time, which tools such as make go by.
                    storage.put(os.fspath(copy), name, move=True)
        return index

    def _drafts(
        self, archive: Archive, inputs: Row, index: int, attempt: int
    ) -> Generator[tuple[str, str, Path], None, None]:
        """Yield each published output with its name, and a copy that lasts until the next is asked for."""
        commit = archive.commit(index, attempt)
        with reading_result(index):
            outputs = resolve_outputs(commit, self._output_types, self._prefix, index, attempt)
        for namer in self._namers:
            name = namer.name(index, inputs)
            with _draft_folder(name) as folder:
                if not self._output_types:
                    yield namer.output, name, _written(archive.stdout(index, attempt, commit), folder)
                elif outputs[namer.output] is not None or namer.type.kind != "optional":
                    with reading_result(index):
                        source = commit.folder(self._prefix, index, attempt)
                        copy = _copied(outputs[namer.output], namer.type, folder, source, commit)
                    yield namer.output, name, copy

    def _earlier_attempts(self, index: int, attempt: int, row: Row) -> Iterator[tuple[int, int]]:
        """Yield the attempts that may have been published under the item's name, by index or equal item."""
        yield from ((index, earlier) for earlier in range(attempt))
        yield from self._shelved[index]
        yield from self._shelved[self._names.of(index, row)]

    @cached_property
    def _shelved(self) -> defaultdict[int | str, list[tuple[int, int]]]:
        homes = defaultdict[int | str, list[tuple[int, int]]](list)
        for each in Shelf.read(self._prefix, self._status).results:
            homes[each.last_index].append(each.home)
            homes[each.item].append(each.home)
        return homes


@contextmanager
def _draft_folder(name: str) -> Iterator[Path]:
    """Yield a folder for the copy. A local name always has the same folder, so a repeat clears it up."""
    if storage.is_local(name):
        folder = Path(name).with_name(
            storage.PARTIAL_PREFIX + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        )
        storage.remove(os.fspath(folder))
        folder.mkdir(parents=True)
    else:
        folder = Path(tempfile.mkdtemp(prefix="arraynode-"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _copied(value: Any, kind: ValueType, folder: Path, source: str, commit: Commit) -> Path:
    if kind.has_files:
        copies: dict[str, str] = {}
        copy = download_inputs({"new": value}, {"new": kind}, folder, copies=copies)["new"]
        check_copies(source, commit, copies)
        return Path(copy)
    return _written([to_text(value, kind).encode(errors="surrogateescape")], folder)


def _written(chunks: Iterable[bytes], folder: Path) -> Path:
    with (path := folder / "new").open("wb") as file:
        file.writelines(chunks)
    return path


def _committed_files(
    archive: Archive, attempts: Iterable[tuple[int, int]], output: str
) -> Iterator[Contents]:
    """Yield the output's files for each of the attempts that is a success."""
    for attempt in attempts:
        with suppress(ValueError):
            if isinstance(record := archive.record(*attempt), Commit):
                root = f"{OUTPUTS_FOLDER}/{output}/"
                yield {
                    name.removeprefix(root): each
                    for name, each in record.files.items()
                    if name.startswith(root)
                }


def _place_folder(copy: Path, name: str, written_before: Iterable[Contents]) -> None:
    if os.path.isdir(name):
        if not must_replace(name, copy, written_before):
            return
        os.rename(name, tempfile.mkdtemp(dir=copy.parent))
    os.rename(copy, name)


def _withdraw(copy: Path, name: str) -> None:
    if not storage.is_local(name):
        storage.remove_if_there(name)
    elif is_same(copy, name):
        os.rename(name, copy.with_name("old"))  # The draft's folder is removed next.
