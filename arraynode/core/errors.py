"""Failures grouped by cause, with their indexes as ranges."""

from collections import defaultdict
from collections.abc import Iterable

from attrs import frozen

from arraynode.core.ranges import ranges_of, spelled_ranges

MAX_CAUSES = 64
MAX_CAUSE_LENGTH = 200
MAX_MESSAGE_LENGTH = 1000
OTHER_CAUSES = "other causes"
RANGES_SHOWN = 20


@frozen
class ErrorGroup:
    cause: str
    ranges: tuple[range, ...]

    @property
    def count(self) -> int:
        return sum(map(len, self.ranges))

    def __str__(self) -> str:
        shown = self.ranges[:RANGES_SHOWN]
        items = spelled_ranges(shown, ", ")
        hidden = self.count - sum(map(len, shown))
        rest = f" and {hidden:,} more" if hidden else ""
        return f"{self.cause}: {'item' if self.count == 1 else 'items'} {items}{rest}"


def group_by_cause(failures: Iterable[tuple[int, str]]) -> list[ErrorGroup]:
    """Group (index, cause) pairs, whose indexes ascend. The most common cause comes first."""
    indexes = defaultdict(list)
    for index, cause in failures:
        indexes[cause].append(index)
    groups = (ErrorGroup(cause, tuple(ranges_of(each))) for cause, each in indexes.items())
    return sorted(groups, key=lambda group: -group.count)


def storable(text: str, max_length: int = MAX_MESSAGE_LENGTH) -> str:
    """Return text that any store or sink takes. A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")[:max_length]


def intern_cause(causes: list[str], cause: str) -> int:
    """The position of `cause` in a status's bounded list, to which it is added if there is room."""
    cause = storable(cause, MAX_CAUSE_LENGTH)
    if cause not in causes and len(causes) >= MAX_CAUSES - 1:
        cause = OTHER_CAUSES
    if cause not in causes:
        causes.append(cause)
    return causes.index(cause)
