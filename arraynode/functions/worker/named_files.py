"""The files that one item names. They are sources of that item's result alone."""

import gc
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from types import FunctionType, ModuleType

from copilot.sources.observer import Observer
from copilot.sources.stamps import ABSENT, Stamp, lines_added

_NUMBERS = frozenset({type(None), bool, int, float, bytes})
_SEARCH_DEPTH, _SEARCH_WIDTH = 8, 20_000
_LONGEST_PATH = 4096


def paths_in(item: object) -> Iterator[str | PurePath]:
    """The values in an item that could be paths. The search is bounded."""
    level, seen = [item], set[int]()
    for _ in range(_SEARCH_DEPTH):
        inner: list[object] = []
        for each in () if set(map(type, level)) <= _NUMBERS else level:
            if (kind := type(each)) in _NUMBERS or id(each) in seen:
                continue
            if issubclass(kind, str | PurePath):
                if 0 < len(text := str(each)) < _LONGEST_PATH and "\0" not in text:
                    yield each  # type: ignore[misc]
            elif not issubclass(kind, type | ModuleType | FunctionType) and kind.__module__ != "logging":
                seen.add(id(each))
                parts = (*each, *each.values()) if type(each) is dict else gc.get_referents(each)
                inner += islice(parts, _SEARCH_WIDTH)
        if not (level := inner[:_SEARCH_WIDTH]):
            return


def names_a_file(items: list[object]) -> bool:
    """Whether any item names a file. The items must hold only numbers, text and tuples."""
    kinds = set(map(type, items))
    if tuple in kinds:
        return names_a_file([part for each in items for part in (each if type(each) is tuple else [each])])
    texts = {each for each in items if type(each) is str} if str in kinds else ()
    return any(map(_is_file, texts))


def _is_file(path: str) -> bool:
    try:
        return os.access(path, os.F_OK) and os.path.isfile(path)  # `access` spares most text an exception.
    except ValueError:
        return False


def full_path(path: str) -> str:
    """Return an absolute path that keeps `..`, whose meaning depends on links and on the project's place."""
    path = path if path.startswith("/") else os.path.join(os.getcwd(), path)
    return path if ".." in path else os.path.normpath(path)


class NamedFiles:
    """Stamps the files before their call. The watcher then notes what that call does."""

    def __init__(self, observer: Observer, item: object, left_out: tuple[str, ...]) -> None:
        self._observer, self._left_out = observer, left_out
        self._before: dict[str, Stamp] = {}
        self._texts: dict[str, None] = {}
        """The item's texts that name no file yet. A text turns out to be a path if the call opens it."""
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.has_started_a_program = False
        for each in paths_in(item):
            if _is_file(text := str(each)) or isinstance(each, PurePath):
                path = full_path(text)
                if not (self.leaves_out(path) or observer.is_out_of_bounds(path)):
                    self._before[path] = observer.stamp(observer.label_of(path))
            else:
                self._texts[text] = None

    def leaves_out(self, path: str) -> bool:
        return f"{path}/".startswith(self._left_out)

    def claims(self, given: str, path: str) -> bool:
        """Whether a file that the call opens by the name `given` is one of the item's files."""
        if given in self._texts:
            self._before.setdefault(path, ABSENT)
        return path in self._before

    def stamps(self, logs: set[str]) -> dict[str, Stamp]:
        """Return the files' stamps after the call. `logs` are the files that were opened to append."""
        observer, stamps = self._observer, {}
        for path, before in self._before.copy().items():
            if path not in self.read and (path in logs or (before == ABSENT and os.path.isfile(path))):
                continue  # The file is a log or an output.
            now = observer.look(label := observer.label_of(path))
            may_have_edited = self.has_started_a_program or path in self.written
            # An edit that the call cannot have made is someone else's, and leaves the result stale.
            if now.mark == before.mark or not (may_have_edited or now.mark == ABSENT.mark):
                stamps[label] = before
            elif path in self.read or path in self.written or not lines_added(before, now):
                stamps[label] = observer.with_content(now)
        return stamps
