"""The folder of a function's maps, as their caller uses it.

    python-map.json   the format's version
    run.db            the spec, settings and status of the latest map
    data/<n>.calls    the journal of each map
    jobs.db, parcels/ while an executor has jobs of it: see `remote/`

A new map's journal gets copies of the results that the folder has for its items. A journal whose results
have all been copied under the same code is then removed.
"""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from attrs import define

from arraynode.core.phases import SubtaskPhase
from arraynode.functions.calls import RETURNED, Calls
from arraynode.functions.fingerprint import Fingerprint
from arraynode.functions.items import Described, without_code
from arraynode.hosting.places.folder import PYTHON_MAP, STORE, RunFolder
from arraynode.hosting.stores import lock
from arraynode.hosting.stores.folder import DEFAULT_PREFIX
from arraynode.report.progress import write_text
from arraynode.storage.results.calls import VERSION as JOURNAL_VERSION
from arraynode.storage.results.calls import CallJournal
from copilot import storage
from copilot.formats.calls import Kind, Message, append_block
from copilot.formats.documents import compact_json, parse_document
from copilot.formats.shown import show

FORMAT_VERSION = 2
_UNFINISHED_MARKERS = (f"{PYTHON_MAP}.new", storage.PARTIAL_PREFIX)
_ITEMS_A_BLOCK = 8192
_BLOCK_BYTES = 8 << 20
_CHANGES_SHOWN = 5


@define(eq=False)
class _Earlier:
    journal: CallJournal
    changes: list[str]
    """What differs between its code and this call's."""
    may_lend: bool = False
    """Whether results that other code made are taken from it."""
    used: int = 0
    has_other_items_code: bool = False

    @cached_property
    def keys(self) -> list[str]:
        return self.journal.keys()

    @cached_property
    def indexes(self) -> dict[str, list[int]]:
        indexes = defaultdict(list)
        for index, key in enumerate(self.keys):
            indexes[without_code(key)].append(index)
        return indexes

    def result(self, index: int, key: str, new_index: int) -> Message | None:
        """The result at `index`, if it is good for the item that has that key and place now."""
        message = self.journal.result(index)
        if self.journal.drawn and new_index != index:
            return None  # Its random numbers belong to its place, where another item would repeat them.
        if message and (self.changes or message.kind == Kind.BORROWED or key != self.keys[index]):
            self.has_other_items_code |= key != self.keys[index]
            return message._replace(kind=Kind.BORROWED) if self.may_lend else None
        return message


class FunctionFolder:
    """Locked until `stack` is closed."""

    def __init__(
        self, path: Path, code: Fingerprint, calls: Calls, stack: ExitStack, *, reuses_any: bool
    ) -> None:
        self.path, self.code, self._calls, self._stack = path, code, calls, stack
        _take(path, stack)
        self.home = home = path.absolute()
        self.latest: RunFolder | None = None
        with suppress(ValueError):  # If the store is damaged, the journals still have all the results.
            if (home / STORE).is_file():
                self.latest = RunFolder(home)
                stack.callback(self.latest.store.close)
        names = (each.stem for each in (home / DEFAULT_PREFIX).glob("*.calls"))
        numbers = sorted((int(name) for name in names if name.isdecimal()), reverse=True)
        self.journal_name = f"{max(numbers, default=0) + 1}.calls"
        self._earlier = [self._open(f"{number}.calls") for number in numbers]
        self._newest = next((each for each in self._earlier if self._is_latest(each.journal)), None)
        if self._newest is None and self._earlier:
            self._newest = self._earlier[0]
        if self._newest and reuses_any:
            # A map that borrowed may have stopped, or had fewer items, before it had copied all.
            for each in self._earlier[self._earlier.index(self._newest) :]:
                each.may_lend = True
                if not each.journal.has_borrowed:
                    break
        self._usable = [each for each in self._earlier if each.may_lend or not each.changes]
        calls.drawn.update(*(each.journal.drawn for each in self._usable))
        self._occurrences: Counter[str] = Counter()
        self._file: BinaryIO | None = None

    def go_on_with_latest(self, keys: list[str]) -> bool:
        """Take its results and add to its journal, if it is this very map and has lost nothing."""
        newest, calls = self._newest, self._calls
        if not (self.latest and newest and self._is_latest(newest.journal)) or newest.changes:
            return False
        if newest.keys != keys:
            return False
        for message in newest.journal.all_results():
            if message.kind != Kind.BORROWED or newest.may_lend:
                self._restore(message)
        succeeded = self.latest.status.columns.phase.find(SubtaskPhase.SUCCEEDED.value)
        has_lost = any(calls.states[index] != RETURNED for index in succeeded)
        if has_lost or calls.returned < newest.journal.count_results():
            return False
        self.journal_name = os.path.basename(newest.journal.prefix)
        self._begin_writing().truncate(newest.journal.end)
        return True

    def begin_map(self) -> None:
        code = compact_json({"version": JOURNAL_VERSION, "parts": self.code.parts}).encode()
        imports = [compact_json(each.journal.imports).encode() for each in self._usable if not each.changes]
        messages = [Message(Kind.CODE, body=code), *(Message(Kind.IMPORTED, body=each) for each in imports)]
        append_block(
            self._begin_writing(), [*messages, *(Message(Kind.DREW, each) for each in self._calls.drawn)]
        )

    def add_items(self, first: int, items: Described) -> None:
        """Store new items, and give them the results that the folder has. Equal ones are matched in order."""
        for start in range(0, len(items.keys), _ITEMS_A_BLOCK):
            part = slice(start, start + _ITEMS_A_BLOCK)
            keys, shown = items.keys[part], b"[%b]" % b",".join(items.shown[part])
            body = compact_json(keys).encode()
            self._calls.keep([Message(Kind.ITEMS, first + start, len(keys), body=body, shown=shown)])
        if self._usable:
            self._keep_in_blocks(self._results_for(first, items.keys))

    @property
    def has_same_code(self) -> bool:
        """Whether the folder's latest map ran this call's code."""
        return bool(self._newest and not self._newest.changes)

    @property
    def is_first_map(self) -> bool:
        return not self._earlier

    def add_results(self, pickles: Iterable[tuple[int, bytes]]) -> int:
        """Give these to the items that have none. Returns how many were used, once they are durable."""
        before = self._calls.returned
        self._keep_in_blocks(self._usable_among(pickles))
        self._sync()
        return self._calls.returned - before

    def say_what_is_unused(self, *, has_all_items: bool) -> None:
        newest = self._newest
        if not (newest and newest.journal.count_results()) or newest.may_lend:
            return
        if has_all_items and self._calls.returned == len(self._calls.states):
            return
        if names := newest.changes:
            more = f" and {len(names) - _CHANGES_SHOWN} more" if len(names) > _CHANGES_SHOWN else ""
            why = f"{', '.join(names[:_CHANGES_SHOWN])}{more} changed"
        elif newest.journal.has_borrowed:
            why = "other code made them, or they drew random numbers inline"
        elif newest.has_other_items_code:
            why = "code that the items carry changed"
        elif has_all_items and not self._calls.returned:
            why = "the items changed"
        else:
            return
        self.say(f'stored results are not used: {why}. To keep them after an edit, give reuse="always"')

    def remove_copied_journals(self) -> None:
        copied = [
            each for each in self._earlier if not each.changes and each.used == each.journal.count_results()
        ]
        if copied:
            self._sync()
        for each in copied:
            if os.path.basename(each.journal.prefix) != self.journal_name:
                Path(each.journal.prefix).unlink(missing_ok=True)

    def _results_for(self, first: int, keys: list[str]) -> Iterator[Message]:
        for index, key in enumerate(keys, first):
            item, found = without_code(key), None
            occurrence = self._occurrences[item]
            for earlier in self._usable:
                if occurrence >= len(theirs := earlier.indexes.get(item, ())):
                    continue
                self._occurrences[item] = occurrence + 1
                if (message := earlier.result(theirs[occurrence], key, index)) is None:
                    continue
                copy = Message(message.kind, index, body=message.body, shown=message.shown)
                if found is None and self._restore(copy):
                    yield (found := copy)
                earlier.used += bool(found and message.kind == found.kind == Kind.RETURNED)

    def _usable_among(self, pickles: Iterable[tuple[int, bytes]]) -> Iterator[Message]:
        calls = self._calls
        for index, body in pickles:
            message = Message(Kind.RETURNED, index, body=body)
            if index < len(calls.states) and calls.states[index] != RETURNED and self._restore(message):
                yield message._replace(shown=show(calls.results[index]))

    def _restore(self, message: Message) -> bool:
        """A stored result that can no longer be unpickled is as good as missing."""
        with suppress(Exception):
            self._calls.restore(message)
            return True
        return False

    def _keep_in_blocks(self, messages: Iterable[Message]) -> None:
        block, size = [], 0
        for message in messages:
            block.append(message)
            if (size := size + len(message.body) + len(message.shown)) > _BLOCK_BYTES:
                self._calls.keep(block)
                block, size = [], 0
        self._calls.keep(block)

    def _open(self, name: str) -> _Earlier:
        journal = self._stack.enter_context(
            closing(CallJournal(os.fspath(self.home / DEFAULT_PREFIX / name)))
        )
        changes = (
            self.code.changes_since(journal.code, journal.imports)
            if journal.code or journal.size
            else ["the function"]
        )
        return _Earlier(journal, changes)

    def _is_latest(self, journal: CallJournal) -> bool:
        function = self.latest and self.latest.settings.function
        return bool(function and function.journal == os.path.basename(journal.prefix))

    def _begin_writing(self) -> BinaryIO:
        storage.make_folder(os.fspath(self.home / DEFAULT_PREFIX))
        file = self._file = self._stack.enter_context(
            (self.home / DEFAULT_PREFIX / self.journal_name).open("ab")
        )
        self._stack.callback(self._sync)
        self._calls.keep = lambda messages: append_block(file, messages)
        return file

    def _sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())
            storage.sync(self.home / DEFAULT_PREFIX)

    def say(self, news: str) -> None:
        write_text(sys.stderr, f"arraynode: {self.path}: {news}\n")


def _take(folder: Path, stack: ExitStack) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    stack.enter_context(lock.locked(folder))
    if (marker := folder / PYTHON_MAP).exists():
        if parse_document(marker.read_bytes(), str(marker), FORMAT_VERSION, 1)["version"] == FORMAT_VERSION:
            return
    elif not all(name.startswith(_UNFINISHED_MARKERS) for name in os.listdir(folder)):
        raise ValueError(f"{folder} holds other files: give arraynode.map a folder of its own")
    storage.write_bytes(str(marker), b'{"version": %d}\n' % FORMAT_VERSION)
