"""What each item asks for, where a map's resources or its timeout are placeholders."""

import math
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

from arraynode.core.quantities import amount_in
from copilot.formats.sizes import filled, input_of, seconds_in

Size = Mapping[str, float]
"""The amount of each resource that goes by item. `TIMEOUT` holds the seconds of a timeout by item."""
NO_SIZE: Size = {}
TIMEOUT = "timeout"

_UNKNOWN = -1.0


def check_inputs(placeholders: Mapping[str, str], inputs: Collection[str]) -> None:
    for name, placeholder in placeholders.items():
        if input_of(placeholder) not in inputs:
            known = f"the inputs are {', '.join(inputs):.200}" if inputs else "the map has none"
            raise ValueError(f"{name} {placeholder!r:.60} names no input: {known}")


def size_of(placeholders: Mapping[str, str], row: Mapping[str, Any]) -> Size:
    """Return a row's size. Raises ValueError, which names the input, for a value that is no size."""
    size = {}
    for name, placeholder in placeholders.items():
        try:
            size[name] = _amount(name, filled(placeholder, row))
        except ValueError as error:
            raise ValueError(f"input {input_of(placeholder)!r}: {name} {error}") from None
    return size


@lru_cache(maxsize=4096)
def _amount(name: str, text: str) -> float:
    return seconds_in(text) if name == TIMEOUT else amount_in(name, text)


class ItemSizes:
    """A column of numbers for each placeholder. An item's size never changes once it has been added."""

    def __init__(self, placeholders: Mapping[str, str], worker_seconds: float = math.inf) -> None:
        """`worker_seconds` is as in an executor's traits."""
        self._placeholders, self._worker_seconds = placeholders, worker_seconds
        self._columns = {name: array("d") for name in placeholders}
        self.count = self._count_at_choice = 0
        self.of_slot: Size = {}
        """What a worker has for each of its slots."""

    def add(self, rows: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
        """Take in items by index. Raises ValueError for the first that has a wrong value."""
        for index, row in rows if self._columns else ():
            try:
                size = size_of(self._placeholders, row)
            except ValueError as error:
                raise ValueError(f"item {index} (row {index + 1} of the items): {error}") from None
            for name, column in self._columns.items():
                column.extend([_UNKNOWN] * (index + 1 - len(column)))
                column[index] = size[name]
            self.count += 1
        # Workers of another size are replaced, so a map whose rows come late chooses again only seldom.
        if self.count > 2 * self._count_at_choice:
            of_slot = {name: _usual(column) for name, column in self._columns.items()}
            if TIMEOUT in of_slot:
                of_slot[TIMEOUT] = max(of_slot[TIMEOUT], self._worker_seconds)
            # JSON has no infinity, and a worker with no time limit needs to be told of none.
            self.of_slot = {name: amount for name, amount in of_slot.items() if amount < math.inf}
            self._count_at_choice = self.count

    def has(self, index: int) -> bool:
        return all(index < len(column) and column[index] != _UNKNOWN for column in self._columns.values())

    def of(self, indexes: Sequence[int]) -> Size:
        """Return the least size that is enough for each of these items."""
        return {name: max(map(column.__getitem__, indexes)) for name, column in self._columns.items()}

    def too_large(self, indexes: Iterable[int]) -> list[int]:
        """Return those of the items that ask for more than a worker's slot has."""
        limits = [(self._columns[name], amount) for name, amount in self.of_slot.items()]
        return [i for i in indexes if any(column[i] > amount for column, amount in limits)] if limits else []


NO_SIZES = ItemSizes({})


def for_slots(size: Size, slots: int | None) -> Size:
    """Return what a worker asks for. Its slots share the time, and nothing else."""
    return {name: amount * (1 if name == TIMEOUT else slots or 1) for name, amount in size.items()}


def _usual(column: Iterable[float]) -> float:
    """Return the largest amount that is neither in the top tenth nor over twice the median.

    Most items then fit a worker, a few huge items change nothing, and the median item uses half or more.
    """
    counts = Counter(column)
    amounts = sorted(counts.keys() - {_UNKNOWN})
    ranks = list(accumulate(counts[each] for each in amounts))
    median, high = (amounts[bisect_left(ranks, rank)] for rank in (ranks[-1] / 2, ranks[-1] * 9 // 10))
    return max(each for each in amounts if each <= min(max(high, median), 2 * median))
