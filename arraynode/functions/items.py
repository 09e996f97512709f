"""A function's items on their way to workers and into a folder: from a list, or from a stream."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple

from attrs import frozen

from arraynode.core.intake import Intake
from arraynode.core.spec import MAX_ITEMS
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.settings import SCALARS, Packed
from copilot.formats.shown import show

_NUMBERS = SCALARS - {str, bytes}
_SMALL_LENGTH = 256
_SHOWN_BYTES = 4096
_CHUNK_BYTES = 1 << 20
_AHEAD_SECONDS = 0.25
_MAX_AHEAD = 16_384
_AHEAD_OF_A_SLOW_ITEM = 16
"""How many windows of later items may be done while the consumer waits for an earlier one."""


def listed(items: Iterable[Any]) -> list[Any]:
    if length_hint(items) <= MAX_ITEMS and len(whole := list(islice(items, MAX_ITEMS + 1))) <= MAX_ITEMS:
        return whole
    raise _too_many()


def _too_many() -> ValueError:
    return ValueError(f"a map takes at most {MAX_ITEMS:,} items")


def _is_small(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= 8 and all(map(_is_small, value))
    return type(value) in _NUMBERS or (type(value) in SCALARS and len(value) <= _SMALL_LENGTH)


class Described(NamedTuple):
    """Consecutive items as a folder keeps them."""

    keys: list[str]
    """A repr or a digest of each argument, with NULs between."""
    shown: list[bytes]


@frozen
class Encoder:
    dump: Callable[[object], bytes]
    digest: Callable[[object], str] | None
    """None if no folder is kept."""
    spreads: bool

    def pack(self, item: Any) -> Packed:
        try:
            return item if _is_small(item) else [self.dump(item)]
        except Exception as error:
            return [describe(error)]

    def describe(self, items: list[Any]) -> Described:
        if self.digest is None:
            return Described([], [])
        if set(map(type, items)) == {int} and max(map(abs, items)) < 1 << 64:
            keys = list(map(str, items))
            return Described(keys, list(map(str.encode, keys)))
        keys = ["\0".join(map(self._key, item)) if self.spreads else self._key(item) for item in items]
        return Described(keys, list(map(_shown, items)))

    def _key(self, value: Any) -> str:
        assert self.digest is not None
        is_plain = (
            type(value) is not tuple and _is_small(value) and (type(value) is not int or abs(value) < 1 << 64)
        )
        return repr(value) if is_plain else f"#{self.digest(value)}"


def without_code(key: str) -> str:
    """What stays of an item's key when code that it carries is edited."""
    return "\0".join(part.partition("\n")[0] for part in key.split("\0")) if "\n" in key else key


def _shown(item: Any) -> bytes:
    return text if len(text := show(item)) <= _SHOWN_BYTES else show(item, abridged=True)


def _handy(packed: Iterable[Packed]) -> list[Packed]:
    """The first items, up to about a chunk's bytes."""
    taken, size = [], 0
    for item in packed:
        taken.append(item)
        if type(item) is list and (size := size + len(item[0])) >= _CHUNK_BYTES:
            break
    return taken


class ListedItems:
    """An item is pickled only as it goes to a worker, so many may share one large object."""

    def __init__(self, items: list[Any], encoder: Encoder) -> None:
        self._items, self._encoder = items, encoder

    def pack(self, indexes: range) -> list[Packed]:
        items = self._items[indexes.start : indexes.stop]
        return items if set(map(type, items)) <= _NUMBERS else _handy(map(self._encoder.pack, items))


class StreamedItems:
    """Reads on a thread of its own, so that a source that waits holds back no result.

    An item is pickled as it is read, since the source may go on to change it.
    """

    def __init__(self, source: Iterator[Any], encoder: Encoder, window: int) -> None:
        self.intake = Intake()
        """What `take_new` has handed over."""
        self.error: BaseException | None = None
        self._encoder, self._least_window = encoder, window
        self._packed: dict[int, Packed] = {}
        self._new: deque[tuple[Packed, Described]] = deque()
        self._limit, self._has_ended, self._is_closed = window, False, False
        self._limit_moved = threading.Event()
        self._history = deque([(time.monotonic(), 0)])
        reader = copy_context().run
        threading.Thread(
            target=reader, args=(self._read, source), name="arraynode-source", daemon=True
        ).start()

    def close(self) -> None:
        self._is_closed = True
        self._limit_moved.set()

    def pack(self, indexes: range) -> list[Packed]:
        return _handy(map(self._packed.__getitem__, indexes))

    def forget(self, index: int) -> None:
        del self._packed[index]

    def take_new(self) -> tuple[range, Described]:
        has_ended, first, new = self._has_ended, self.intake.size, Described([], [])
        indexes = range(first, first + len(self._new))
        for index in indexes:
            self._packed[index], described = self._new.popleft()
            new.keys.extend(described.keys)
            new.shown.extend(described.shown)
        error = f"the source raised {type(self.error).__name__}" if has_ended and self.error else ""
        self.intake = Intake(size=indexes.stop, ended=has_ended and not error, error=error)
        return indexes, new

    def read_ahead(self, held: int, *, is_awaited: bool) -> None:
        """Follow the consumer's pace. `held` items have ended, and have not been yielded."""
        now, history, yielded = time.monotonic(), self._history, self.intake.size - len(self._packed)
        history.append((now, yielded))
        while history[0][0] < now - _AHEAD_SECONDS:
            history.popleft()
        window = max(self._least_window, min(yielded - history[0][1], _MAX_AHEAD))
        waiting = min(held, _AHEAD_OF_A_SLOW_ITEM * self._least_window) if is_awaited else 0
        if (limit := yielded + waiting + window) > self._limit:
            self._limit = limit
            self._limit_moved.set()

    def _read(self, source: Iterator[Any]) -> None:
        try:
            for count, item in enumerate(source, 1):
                if count > MAX_ITEMS:
                    raise _too_many()
                self._new.append((self._encoder.pack(item), self._encoder.describe([item])))
                while count >= self._limit and not self._is_closed:
                    self._limit_moved.wait()
                    self._limit_moved.clear()
                if self._is_closed:
                    return
        except BaseException as error:
            self.error = error
        self._has_ended = True
