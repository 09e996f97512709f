"""A set of subtasks, as one bit mask for each page that it touches. A run costs as much as one index."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Self

from bitarray import bitarray
from bitarray.util import intervals, zeros

PAGE_LENGTH = 32_768


def _stretches(runs: Iterable[range]) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch of runs that follow one another, as a round's mostly do."""
    start = stop = 0
    for run in filter(None, runs):
        if run.start != stop:
            yield start, stop
            start = run.start
        stop = run.stop
    yield start, stop


class Selection:
    __slots__ = ("masks",)

    def __init__(self, masks: Mapping[int, bitarray] = {}) -> None:
        self.masks = {number: mask for number, mask in masks.items() if mask.any()}
        """By page number, each as long as its page. A mask is never changed, and never all zeros."""

    @classmethod
    def of_runs(cls, size: int, runs: Iterable[range]) -> Self:
        """Select the runs in a map of `size` subtasks, leaving out what lies beyond the map."""
        masks: dict[int, bitarray] = {}
        for start, stop in _stretches(runs):
            stop = min(stop, size)
            while start < stop:
                number, offset = divmod(start, PAGE_LENGTH)
                base = start - offset
                if number not in masks:
                    masks[number] = zeros(min(PAGE_LENGTH, size - base), "big")
                masks[number][offset : stop - base] = 1
                start = base + PAGE_LENGTH
        return cls(masks)

    @classmethod
    def of(cls, size: int, indexes: Iterable[int]) -> Self:
        return cls.of_runs(size, (range(index, index + 1) for index in indexes))

    def resized(self, size: int) -> Self:
        """Return the same subtasks in a map of `size`, leaving out what lies beyond that map."""
        masks = {}
        for number, mask in self.masks.items():
            if (length := min(PAGE_LENGTH, size - number * PAGE_LENGTH)) == len(mask):
                masks[number] = mask
            elif length > 0:
                masks[number] = (mask + zeros(length, "big"))[:length]
        return type(self)(masks)

    def __bool__(self) -> bool:
        return bool(self.masks)

    def count(self) -> int:
        return sum(mask.count() for mask in self.masks.values())

    def __iter__(self) -> Iterator[int]:
        """Yield the indexes in ascending order."""
        return chain.from_iterable(
            map((number * PAGE_LENGTH).__add__, self.masks[number].search(1)) for number in sorted(self.masks)
        )

    def runs(self) -> Iterator[range]:
        for number, mask in self.masks.items():
            base = number * PAGE_LENGTH
            yield from (range(base + start, base + stop) for bit, start, stop in intervals(mask) if bit)

    def __or__(self, other: Self) -> Self:
        if not (self.masks and other.masks):
            return self if self.masks else other
        both = {
            number: self.masks[number] | other.masks[number] for number in self.masks.keys() & other.masks
        }
        return type(self)(self.masks | other.masks | both)

    def __and__(self, other: Self) -> Self:
        return self - (self - other)

    def __sub__(self, other: Self) -> Self:
        if not (self.masks and other.masks):
            return self
        both = {
            number: self.masks[number] & ~other.masks[number] for number in self.masks.keys() & other.masks
        }
        return type(self)(self.masks | both)
