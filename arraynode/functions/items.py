"""A function's items on their way to workers and into a folder: from a list, a stream or a pool."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import copy_context
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple

from attrs import frozen

from arraynode.core.intake import Intake
from arraynode.core.spec import MAX_ITEMS
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.settings import SCALARS, Packed, Pickled
from copilot.formats.shown import show

_NUMBERS = SCALARS - {str, bytes}
_SMALL_LENGTH = 256
_SHOWN_BYTES = 4096
_CHUNK_BYTES = 1 << 20
_AHEAD_SECONDS = 0.25
_MAX_AHEAD = 16_384
_AHEAD_OF_A_SLOW_ITEM = 16
"""How many windows of later items may be done while the consumer waits for an earlier one."""


def too_many() -> ValueError:
    return ValueError(f"a map takes at most {MAX_ITEMS:,} items")


def _is_small(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= 8 and all(map(_is_small, value))
    return type(value) in _NUMBERS or (type(value) in SCALARS and len(value) <= _SMALL_LENGTH)


class Described(NamedTuple):
    """Consecutive items as a folder keeps them."""

    keys: list[str]
    """For each item, a repr or a digest of each argument, with NULs between them."""
    shown: list[bytes]


class Unsendable(NamedTuple):
    """A stand-in for an item that gets no call, and fails for good."""

    error: Exception


@frozen
class Encoder:
    dump: Callable[[object], Packed]
    digest: Callable[[object], str] | None
    """The function that digests an item, or None if no folder is kept."""
    spreads: bool

    def pack(self, item: Any) -> Packed:
        try:
            return item if _is_small(item) else self.dump(item)
        except Exception as error:
            return Unsendable(pickle.PicklingError(f"the item cannot be pickled: {describe(error)}"))

    def describe(self, items: Sequence[Any]) -> Described:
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
    """Return the part of an item's key that stays the same when code that the item carries is edited."""
    return "\0".join(part.partition("\n")[0] for part in key.split("\0")) if "\n" in key else key


def _shown(item: Any) -> bytes:
    return text if len(text := show(item)) <= _SHOWN_BYTES else show(item, abridged=True)


def _handy(packed: Iterable[Packed]) -> list[Packed]:
    """Return the first items, up to about a chunk's bytes. An unsendable item is returned alone."""
    taken, size = list[Packed](), 0
    for item in packed:
        if type(item) is Unsendable:
            return taken or [item]
        taken.append(item)
        size += _CHUNK_BYTES * (item.buffers != []) + len(item.data) if type(item) is Pickled else 0
        if size >= _CHUNK_BYTES:
            break
    return taken


class ListedItems:
    """The items of lists are pickled only as they go to a worker, so that many may share one large object.

    The items of any other source are pickled as they are read, since the source may go on to change them.
    """

    def __init__(self, columns: Sequence[Iterable[Any]], encoder: Encoder) -> None:
        if max(map(length_hint, columns)) > MAX_ITEMS:
            raise too_many()
        if (
            len(lengths := {len(each): 0 for each in columns if isinstance(each, list | tuple | range | str)})
            > 1
        ):
            raise ValueError(f"the iterables must be equally long, and they have {list(lengths)} items")
        self._encoder, self.described = encoder, Described([], [])
        self._is_packed = not all(type(each) in (list, tuple, range, str) for each in columns)
        rows = islice(zip(*columns, strict=True) if encoder.spreads else columns[0], MAX_ITEMS + 1)
        if self._is_packed:
            self._items: Sequence[Any] = list(map(self._read, rows))
        else:
            self._items = columns[0] if isinstance(columns[0], range) and not encoder.spreads else list(rows)
            self.described = encoder.describe(self._items)
        if len(self._items) > MAX_ITEMS:
            raise too_many()
        self.size = len(self._items)

    @property
    def values(self) -> list[Any]:
        """The items as a list, for a folder of format 1."""
        is_whole = [self._is_packed and type(each) is Pickled and not each.buffers for each in self._items]
        return [
            pickle.loads(each.data) if whole else each
            for each, whole in zip(self._items, is_whole, strict=True)
        ]

    def pack(self, indexes: range) -> list[Packed]:
        items = list(self._items[indexes.start : indexes.stop])
        if isinstance(self._items, range) or set(map(type, items)) <= _NUMBERS:
            return items
        return _handy(items if self._is_packed else map(self._encoder.pack, items))

    def _read(self, item: Any) -> Packed:
        packed, (keys, shown) = self._encoder.pack(item), self._encoder.describe([item])
        self.described.keys.extend(keys)
        self.described.shown.extend(shown)
        return packed


class ArrivingItems:
    """Items that any thread may `put` while their map runs."""

    def __init__(self) -> None:
        self.intake = Intake()
        """The count of items that `take_new` has handed over, and how their source has ended."""
        self.error: BaseException | None = None
        self.has_ended = False
        self.on_news: Callable[[], None] = lambda: None
        self._packed: dict[int, Packed] = {}
        self._new: deque[tuple[Packed, Described]] = deque()

    def put(self, packed: Packed, described: Described) -> None:
        self._new.append((packed, described))
        if len(self._new) == 1:
            self.on_news()

    def pack(self, indexes: range) -> list[Packed]:
        return _handy(map(self._packed.__getitem__, indexes))

    def forget(self, index: int) -> None:
        del self._packed[index]

    def take_new(self) -> tuple[range, Described]:
        has_ended, first, new = self.has_ended, self.intake.size, Described([], [])
        indexes = range(first, first + len(self._new))
        for index in indexes:
            self._packed[index], described = self._new.popleft()
            new.keys.extend(described.keys)
            new.shown.extend(described.shown)
        if self._new:
            self.on_news()
        error = f"the source raised {type(self.error).__name__}" if has_ended and self.error else ""
        self.intake = Intake(size=indexes.stop, ended=has_ended and not error, error=error)
        return indexes, new


class StreamedItems(ArrivingItems):
    """Items that are read on a thread of their own, so that a source that waits holds back no result.

    With a `window` of 0, the consumer's own thread reads each item once the one before it has been yielded.
    """

    def __init__(
        self, source: Iterator[Any], encoder: Encoder, window: int, round_trip_seconds: float
    ) -> None:
        super().__init__()
        self._encoder, self._least_window, self._source = encoder, window, enumerate(source, 1)
        self._ahead_seconds = _AHEAD_SECONDS + round_trip_seconds
        self._limit, self._is_closed, self._limit_moved = window, False, threading.Event()
        self._history = deque([(time.monotonic(), 0)])
        if window:
            reader = copy_context().run
            threading.Thread(target=reader, args=(self._read,), name="arraynode-source", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._limit_moved.set()

    def read_ahead(self, held: int, *, is_awaited: bool) -> None:
        """Follow the consumer's pace. `held` items have ended, and have not been yielded."""
        if not (self._least_window or self._packed or self._new or self.has_ended):
            self._read_one()
        now, history, yielded = time.monotonic(), self._history, self.intake.size - len(self._packed)
        history.append((now, yielded))
        while history[0][0] < now - self._ahead_seconds:
            history.popleft()
        window = max(self._least_window, min(yielded - history[0][1], _MAX_AHEAD))
        waiting = min(held, _AHEAD_OF_A_SLOW_ITEM * self._least_window) if is_awaited else 0
        if (limit := yielded + waiting + window) > self._limit:
            self._limit = limit
            self._limit_moved.set()

    def _read(self) -> None:
        while not (self.has_ended or self._is_closed):
            count = self._read_one()
            while count >= self._limit and not self._is_closed:
                self._limit_moved.wait()
                self._limit_moved.clear()

    def _read_one(self) -> int:
        """Read one item. Return how many items have been read, or 0 at the source's end."""
        try:
            count, item = next(self._source)
            if count > MAX_ITEMS:
                raise too_many()
            self.put(self._encoder.pack(item), self._encoder.describe([item]))
            return count
        except BaseException as error:
            self.error, self.has_ended = None if type(error) is StopIteration else error, True
            self.on_news()
            return 0
