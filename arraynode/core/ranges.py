"""Sets of items as people write them, such as `3,7-9`."""

import re
from collections.abc import Iterable
from functools import lru_cache

_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")
RANGES = {"pattern": r"^[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*$", "maxLength": 100_000}
"""The schema of a field that holds such text."""


@lru_cache(maxsize=64)
def parse_ranges(what: str, text: str) -> tuple[range, ...]:
    """Parse ranges, or raise a ValueError that names `what`. Each round asks again, hence the cache."""
    found = []
    for part in text.split(","):
        if not (ends := _RANGE.fullmatch(part)) or int(ends[1]) > int(ends[2] or ends[1]):
            raise ValueError(f"{what} takes indexes and ranges, such as 3,7-9, not {part!r:.60}")
        found.append(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
    return tuple(found)


def indexes_in(what: str, text: str | None, size: int) -> set[int] | None:
    """Return the items that the text names. Raises ValueError unless a map of that size has them all."""
    if text is None:
        return None
    if (last := max(run[-1] for run in parse_ranges(what, text))) >= size:
        raise ValueError(f"{what}: there is no item {last}, as the map has {size:,}, counted from 0")
    return set().union(*parse_ranges(what, text))


def ranges_of(ascending: Iterable[int]) -> list[range]:
    runs: list[range] = []
    for index in ascending:
        runs.append(range(runs.pop().start if runs and runs[-1].stop == index else index, index + 1))
    return runs


def spelled_ranges(runs: Iterable[range], separator: str = ",") -> str:
    return separator.join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
