"""An immutable array of small whole numbers, stored as bit planes.

Plane k holds bit k of every value, so counting and finding are whole-array operations, and the array is
only as wide as its largest value. It is cut into pages: a change copies and encodes only the pages that it
touches, which makes a round cost about the same at any size.
"""

import base64
import zlib
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import repeat
from operator import or_
from typing import Any, Self

from attrs import evolve, frozen
from bitarray import bitarray, frozenbitarray
from bitarray.util import ones, zeros

from arraynode.core.selection import PAGE_LENGTH, Selection

MAX_WIDTH = 32


def _offsets(indexes: Sequence[int]) -> Any:
    """Where ascending indexes of one page lie in it. A run becomes a slice, which is far quicker."""
    first = indexes[0] % PAGE_LENGTH
    if indexes[-1] - indexes[0] == len(indexes) - 1:
        return slice(first, first + len(indexes))
    return [index % PAGE_LENGTH for index in indexes]


@frozen(repr=False)
class _Page:
    length: int
    planes: tuple[frozenbitarray, ...]
    """The planes, lowest bit first. The last is never all zeros, so equal pages have equal planes."""

    @classmethod
    def of(cls, length: int, planes: list[bitarray]) -> Self:
        while planes and not planes[-1].any():
            planes.pop()
        return cls(length, tuple(map(frozenbitarray, planes)))

    def matching(self, value: int) -> bitarray:
        if value >> len(self.planes):
            return zeros(self.length, "big")
        mask = ones(self.length, "big")
        for bit, plane in enumerate(self.planes):
            mask &= plane if value >> bit & 1 else ~plane
        return mask

    def among(self, values: Collection[int]) -> bitarray:
        return reduce(or_, map(self.matching, values), zeros(self.length, "big"))

    @cached_property
    def tally(self) -> Mapping[int, int]:
        """How often each value occurs, if it does."""
        masks = {0: ones(self.length, "big")}
        for bit, plane in enumerate(self.planes):
            halves = {value: mask & ~plane for value, mask in masks.items()}
            halves |= {value | 1 << bit: mask & plane for value, mask in masks.items()}
            masks = {value: mask for value, mask in halves.items() if mask.any()}
        return {value: mask.count() for value, mask in masks.items()}

    def take(self, indexes: Sequence[int]) -> list[int]:
        if not self.planes:
            return [0] * len(indexes)
        offsets = _offsets(indexes)
        values: list[int] = self.planes[-1][offsets].tolist()
        for plane in self.planes[-2::-1]:
            values = [high << 1 | low for high, low in zip(values, plane[offsets].tolist(), strict=True)]
        return values

    def put(self, indexes: Sequence[int], values: list[int]) -> Self:
        if not 0 <= min(values) <= max(values) < 1 << MAX_WIDTH:
            raise ValueError(f"a packed value must fit in {MAX_WIDTH} bits")
        planes = [bitarray(plane) for plane in self.planes]
        planes += [zeros(self.length, "big") for _ in range(len(planes), max(values).bit_length())]
        offsets = _offsets(indexes)
        for bit, plane in enumerate(planes):
            plane[offsets] = bitarray([value >> bit & 1 for value in values])
        return self.of(self.length, planes)

    def fill(self, mask: bitarray, value: int) -> Self:
        if not (value or self.planes):
            return self
        rest = ~mask
        blank = [zeros(self.length, "big")] * (value.bit_length() - len(self.planes))
        planes = enumerate([*self.planes, *blank])
        return self.of(
            self.length, [mask | plane if value >> bit & 1 else rest & plane for bit, plane in planes]
        )

    @cached_property
    def text(self) -> str:
        if not self.planes:
            return ""
        # Planes are long runs or noise. Looking only for runs packs both tighter, and faster.
        packer = zlib.compressobj(strategy=zlib.Z_RLE)
        packed = packer.compress(b"".join(plane.tobytes() for plane in self.planes)) + packer.flush()
        return base64.b64encode(packed).decode()


@lru_cache(maxsize=1024)
def _read_page(text: str, length: int, max_width: int) -> _Page:
    """Decode a page. Pages are cached, because a host hands back mostly the same ones in every round."""
    if not text:
        return _Page(length, ())
    plane_bytes = (length + 7) // 8
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(base64.b64decode(text, validate=True), plane_bytes * max_width + 1)
    except (zlib.error, ValueError) as error:
        raise ValueError("a page cannot be decoded") from error
    if (
        not unpacker.eof
        or unpacker.unused_data
        or len(data) % plane_bytes
        or len(data) > plane_bytes * max_width
    ):
        raise ValueError("a page has the wrong length")
    bits = bitarray(buffer=data, endian="big")
    return _Page.of(length, [bits[start : start + length] for start in range(0, len(bits), plane_bytes * 8)])


@lru_cache(maxsize=64)
def _page_of_flags(length: int, value: bool) -> _Page:
    return _Page.of(length, [ones(length, "big")] if value else [])


def _page_lengths(size: int) -> list[int]:
    whole, rest = divmod(size, PAGE_LENGTH)
    return [PAGE_LENGTH] * whole + [rest] * bool(rest)


@frozen(repr=False)
class PackedArray:
    size: int
    _pages: tuple[_Page, ...]

    def __repr__(self) -> str:
        return f"<PackedArray of {self.size}>"

    @classmethod
    def flags(cls, size: int, value: bool = False) -> Self:
        """An array of all zeros or all ones."""
        return cls(size, tuple(map(_page_of_flags, _page_lengths(size), repeat(value))))

    @classmethod
    def decode(cls, texts: object, size: int, max_width: int = MAX_WIDTH) -> Self:
        lengths = _page_lengths(size)
        if not isinstance(texts, list) or len(texts) != len(lengths) or set(map(type, texts)) - {str}:
            raise ValueError(f"expected {len(lengths)} pages of text")
        return cls(size, tuple(map(_read_page, texts, lengths, repeat(max_width))))

    def encode(self) -> list[str]:
        return [page.text for page in self._pages]

    def take(self, indexes: Sequence[int]) -> list[int]:
        """The values at `indexes`, which must ascend without repeats."""
        if not indexes:
            return []
        if 0 <= indexes[0] <= indexes[-1] < min(self.size, PAGE_LENGTH):
            return self._pages[0].take(indexes)
        values: list[int] = []
        for number, part in self._by_page(indexes):
            values += self._pages[number].take(part)
        return values

    def put(self, changes: Mapping[int, int]) -> Self:
        """A copy with new values at some indexes."""
        pages = list(self._pages)
        for number, part in self._by_page(sorted(changes)):
            pages[number] = pages[number].put(part, [changes[index] for index in part])
        return type(self)(self.size, tuple(pages))

    def fill(self, selection: Selection, value: int) -> Self:
        """A copy with one value at all the selected indexes."""
        pages = list(self._pages)
        for number, mask in selection.masks.items():
            pages[number] = pages[number].fill(mask, value)
        return type(self)(self.size, tuple(pages))

    def where(self, selection: Selection, *values: int) -> Selection:
        """The selected indexes that hold any of `values`."""
        masks = selection.masks.items()
        return Selection({number: mask & self._pages[number].among(values) for number, mask in masks})

    def where_nonzero(self, selection: Selection) -> Selection:
        masks = ((number, mask, self._pages[number].planes) for number, mask in selection.masks.items())
        return Selection({number: mask & reduce(or_, planes) for number, mask, planes in masks if planes})

    def selected(self) -> Selection:
        """All the indexes that do not hold 0."""
        pages = enumerate(self._pages)
        return Selection({number: reduce(or_, page.planes) for number, page in pages if page.planes})

    def grown(self, size: int, value: bool = False) -> Self:
        """A longer copy, whose new places are all zeros or all ones."""
        whole, rest = divmod(self.size, PAGE_LENGTH)
        pages = [*self._pages[:whole], *self.flags(size - whole * PAGE_LENGTH, value)._pages]
        if rest:
            length, planes = pages[whole].length, self._pages[whole].planes or (zeros(rest, "big"),)
            added = [ones if value and not bit else zeros for bit in range(len(planes))]
            pairs = zip(planes, added, strict=True)
            pages[whole] = _Page.of(length, [bitarray(old) + new(length - rest, "big") for old, new in pairs])
        return type(self)(size, tuple(pages))

    def count(self, value: int) -> int:
        return sum([page.tally.get(value, 0) for page in self._pages])

    def largest(self) -> int:
        return max([0, *[max(page.tally) for page in self._pages if page.planes]])

    def find(self, value: int) -> Iterator[int]:
        """The indexes that hold `value`, ascending."""
        for number, page in enumerate(self._pages):
            if value in page.tally:
                yield from map((number * PAGE_LENGTH).__add__, page.matching(value).search(1))

    def nonzero(self, start: int = 0, stop: int | None = None) -> Iterator[int]:
        """The indexes from `start` up to `stop` that do not hold 0, ascending."""
        stop = self.size if stop is None else min(stop, self.size)
        for base in range(start - start % PAGE_LENGTH, stop, PAGE_LENGTH):
            if planes := self._pages[base // PAGE_LENGTH].planes:
                yield from map(base.__add__, reduce(or_, planes).search(1, max(start - base, 0), stop - base))

    def firsts(self, batch: int, stop: int | None = None) -> Iterator[int]:
        """Yield each batch's first index that is below `stop` and does not hold 0."""
        found = self.nonzero(0, stop)
        while (first := next(found, None)) is not None:
            yield first
            if batch > 1:
                found = self.nonzero(first - first % batch + batch, stop)

    def members(self, span: range) -> Sequence[int]:
        """The indexes of a span that do not hold 0: a range if they are consecutive."""
        masks = self.where_nonzero(Selection.of_runs(self.size, [span])).masks
        last = max(masks, default=0)
        run = range(span.start, span.start + sum(mask.count() for mask in masks.values()))
        if masks and last * PAGE_LENGTH + masks[last].find(1, right=True) == run[-1]:
            return run
        return list(Selection(masks))

    def among(self, values: Collection[int]) -> Self:
        """Return an array of flags, with 1 wherever this array holds any of `values`."""
        return evolve(self, pages=tuple(_Page.of(page.length, [page.among(values)]) for page in self._pages))

    def _by_page(self, indexes: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
        if indexes and not 0 <= indexes[0] <= indexes[-1] < self.size:
            outside = indexes[0] if indexes[0] < 0 else indexes[-1]
            raise IndexError(f"index {outside} is out of range: there are {self.size} items")
        start = 0
        while start < len(indexes):
            number = indexes[start] // PAGE_LENGTH
            stop = bisect_left(indexes, (number + 1) * PAGE_LENGTH, start)
            yield number, indexes[start:stop]
            start = stop
