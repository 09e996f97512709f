"""The folder of a function's maps, as their caller uses it.

    python-map.json   the format's version
    run.db            the spec, settings and status of the latest map
    data/<n>.calls    the journal of each map
    jobs.db, parcels/ while an executor has jobs of it: see `remote/`

A new map's journal gets copies of the fresh results that the folder has for its items. A journal whose
results have all been copied under the same code is then removed, and so is a journal that has grown old.
"""

import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from attrs import define

from arraynode.core.phases import SubtaskPhase
from arraynode.functions.calls import RETURNED, UNSTARTED, Calls
from arraynode.functions.fingerprint import Fingerprint
from arraynode.functions.freshness import Freshness, SourceChanges
from arraynode.functions.items import Described, without_code
from arraynode.hosting.places.folder import PYTHON_MAP, STORE, RunFolder
from arraynode.hosting.stores import lock
from arraynode.hosting.stores.folder import DEFAULT_PREFIX
from arraynode.report.progress import write_text
from arraynode.storage.results.calls import VERSION as JOURNAL_VERSION
from arraynode.storage.results.calls import CallJournal
from copilot import storage
from copilot.formats.calls import UNCHECKED, Kind, Message, append_block
from copilot.formats.documents import compact_json, parse_document
from copilot.formats.shown import show
from copilot.sources.tally import Tally

FORMAT_VERSION = 2
_UNFINISHED_MARKERS = (f"{PYTHON_MAP}.new", storage.PARTIAL_PREFIX)
_ITEMS_A_BLOCK = 8192
_BLOCK_BYTES = 8 << 20
_EARLIER_MAPS_KEPT = 2
_PATIENCE_SECONDS = 5.0
"""How long a stream or a pool that reruns items waits for its last item, before it says why."""


@define(eq=False)
class _Earlier:
    journal: CallJournal
    changes: list[str]
    """What differs between the journal's code and this call's."""
    may_lend: bool = False
    """Whether the journal's results may be taken although other code made them."""
    used: int = 0

    @cached_property
    def keys(self) -> list[str]:
        return self.journal.keys()

    @cached_property
    def indexes(self) -> dict[str, list[int]]:
        indexes = defaultdict(list)
        for index, key in enumerate(self.keys):
            indexes[without_code(key)].append(index)
        return indexes

    def changes_of(self, stored: Message, key: str, freshness: Freshness) -> SourceChanges:
        """Return what has changed since a stored result was made. `key` is its item's present key."""
        changes = freshness.changes(self.journal.made_from(stored.index))
        changes.shared.extend(self.changes)
        if key != self.keys[stored.index]:
            changes.shared.append("code that the items carry")
        if stored.kind == Kind.BORROWED and not (changes.shared or changes.own):
            changes.shared.append("the code or the random numbers")
        return changes


class FunctionFolder:
    """The folder of a function's maps, which stays locked until `stack` is closed."""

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
            # A map that borrowed results may not have copied them all, so earlier maps may lend too.
            for each in self._earlier[self._earlier.index(self._newest) :]:
                each.may_lend = True
                if not each.journal.has_borrowed:
                    break
        self._usable = [each for each in self._earlier if each.may_lend or not each.changes]
        calls.drawn.update(*(each.journal.drawn for each in self._usable))
        self._occurrences: Counter[str] = Counter()
        self._file: BinaryIO | None = None
        self._reuses_any, self._tally = reuses_any, Tally()
        self._has_spoken, self._opened_at = False, time.monotonic()

    def check_with(self, freshness: Freshness) -> None:
        """Set how results' sources are checked. Call this before any result is looked for."""
        self.freshness = freshness
        for each in reversed(self._earlier):  # A later journal has later marks.
            freshness.learn(each.journal.states())

    def go_on_with_latest(self, keys: list[str]) -> bool:
        """Go on with the latest map, and return True, if it is this very map and nothing is lost or stale."""
        newest, calls = self._newest, self._calls
        if not (self.latest and newest and self._is_latest(newest.journal)) or newest.changes:
            return False
        journal, freshness = newest.journal, self.freshness
        if newest.keys != keys or journal.has_borrowed or journal.version != JOURNAL_VERSION:
            return False
        for each in journal.all_made_from():
            if not (each and each.body != UNCHECKED and freshness.holds(each)) or freshness.has_new_marks:
                return False
        for message in journal.all_results():
            self._restore(message)
        for index in journal.discarded:
            calls.states[index] = UNSTARTED
            if redone := journal.result(index):
                self._restore(redone)
        succeeded = self.latest.status.columns.phase.find(SubtaskPhase.SUCCEEDED.value)
        has_lost = any(calls.states[index] != RETURNED for index in succeeded)
        if has_lost or calls.returned < newest.journal.count_results():
            return False
        self.journal_name = os.path.basename(newest.journal.prefix)
        freshness.stored.update(each.shown for each in journal.states())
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
        """Store new items, and give them the results that the folder has. Equal items match in order."""
        for start in range(0, len(items.keys), _ITEMS_A_BLOCK):
            part = slice(start, start + _ITEMS_A_BLOCK)
            keys, shown = items.keys[part], b"[%b]" % b",".join(items.shown[part])
            body = compact_json(keys).encode()
            self._calls.keep([Message(Kind.ITEMS, first + start, len(keys), body=body, shown=shown)])
        if self._earlier:
            self.freshness.look_again()
            self._keep_in_blocks(self._results_for(first, items.keys))

    @property
    def has_same_sources(self) -> bool:
        """Whether the folder's latest map ran this call's code, in workers that have read nothing stale."""
        if not self._newest or self._newest.changes or self._newest.journal.version != JOURNAL_VERSION:
            return False
        return not any(self.freshness.changed_in(each.shown) for each in self._newest.journal.states())

    @property
    def is_first_map(self) -> bool:
        return not self._earlier

    def add_results(self, pickles: Iterable[tuple[int, bytes]]) -> None:
        """Give these results of an earlier release to the items that have none, and make them durable."""
        self._keep_in_blocks(self._usable_among(pickles))
        self._sync()

    def say_what_is_kept(self, *, has_all_items: bool) -> None:
        """Say how many results are kept and why the rest run, at most once."""
        is_late = self._tally.stale and time.monotonic() > self._opened_at + _PATIENCE_SECONDS
        if self._tally.has_news and (has_all_items or is_late) and not self._has_spoken:
            self._has_spoken = True
            self.say("so far, " * (not has_all_items) + self._tally.line())

    def remove_old_journals(self) -> None:
        """Remove earlier journals, except the latest few with results of their own, and the largest.

        Keeping the largest lets a long run's results outlast any number of trials on a few items.
        """
        others = [
            each for each in self._earlier if os.path.basename(each.journal.prefix) != self.journal_name
        ]
        counts = {each: each.journal.count_results() for each in others}
        useful = [each for each in others if counts[each] > (0 if each.changes else each.used)]
        kept = useful[:_EARLIER_MAPS_KEPT]
        largest = max(useful, key=counts.__getitem__, default=None)
        if largest and counts[largest] > self._calls.returned:
            kept.append(largest)
        if len(kept) < len(others):
            self._sync()
        for each in set(others).difference(kept):
            Path(each.journal.prefix).unlink(missing_ok=True)

    def _results_for(self, first: int, keys: list[str]) -> Iterator[Message]:
        # The latest map is asked even if its code differs, to tell a stale result from a new item.
        asked = [each for each in self._earlier if each in self._usable or each is self._newest]
        for index, key in enumerate(keys, first):
            item, found, stale = without_code(key), None, None
            occurrence = self._occurrences[item]
            for earlier in asked:
                if occurrence >= len(theirs := earlier.indexes.get(item, ())):
                    continue
                self._occurrences[item] = occurrence + 1
                if (stored := earlier.journal.result(theirs[occurrence])) is None:
                    continue
                shared, own, made_from = earlier.changes_of(stored, key, self.freshness)
                may_lend = earlier.may_lend or (self._reuses_any and not earlier.changes)
                if earlier.journal.drawn and stored.index != index:
                    # The result's random numbers belong to its old index, where another item would repeat
                    # them.
                    shared, may_lend = [*shared, "the order of the items"], False
                if (shared or own) and not may_lend:
                    stale = stale or (shared, own)
                    continue
                kind = Kind.BORROWED if shared or own else Kind.RETURNED
                copy = stored._replace(kind=kind, index=index, attempt=0)
                if found is None and self._restore(copy):
                    self._count_kept(shared, own, made_from)
                    yield Message(Kind.MADE_FROM, index, 1, body=made_from.body, shown=made_from.shown)
                    if used := earlier.journal.used_by(stored):
                        yield used._replace(index=index, attempt=0)
                    yield (found := copy)
                earlier.used += bool(found and stored.kind == kind == found.kind)
            if stale and not found:
                self._tally.note_stale(*stale)
            self._tally.new += self._occurrences[item] == occurrence

    def _count_kept(self, shared: list[str], own: list[str], made_from: Message) -> None:
        self._tally.unchecked += made_from.body == UNCHECKED
        if shared or own:
            self._tally.note_stale(shared, own, kept=True)
        else:
            self._tally.kept += 1

    def _usable_among(self, pickles: Iterable[tuple[int, bytes]]) -> Iterator[Message]:
        calls = self._calls
        shared, own, made_from = self.freshness.changes(Message(Kind.MADE_FROM, 0, 1, body=UNCHECKED))
        for index, body in pickles:
            message = Message(Kind.BORROWED if shared else Kind.RETURNED, index, body=body)
            if shared and not self._reuses_any:
                self._tally.note_stale(shared)
            elif index < len(calls.states) and calls.states[index] != RETURNED and self._restore(message):
                self._count_kept(shared, own, made_from)
                yield from (
                    made_from._replace(index=index),
                    message._replace(shown=show(calls.results[index])),
                )

    def _restore(self, message: Message) -> bool:
        """Take a stored result, and return False if it can no longer be unpickled."""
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
        self._calls.keep = lambda messages: append_block(file, self.freshness.with_states(messages))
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
