"""Failures grouped by cause, with their indexes as ranges."""

from collections.abc import Iterable

from attrs import frozen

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
        items = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in shown)
        hidden = self.count - sum(map(len, shown))
        rest = f" and {hidden:,} more" if hidden else ""
        return f"{self.cause}: {'item' if self.count == 1 else 'items'} {items}{rest}"


def group_by_cause(failures: Iterable[tuple[int, str]]) -> list[ErrorGroup]:
    """Group (index, cause) pairs, whose indexes ascend. The most common cause comes first."""
    runs: dict[str, list[range]] = {}
    for index, cause in failures:
        ranges = runs.setdefault(cause, [])
        start = ranges.pop().start if ranges and ranges[-1].stop == index else index
        ranges.append(range(start, index + 1))
    groups = (ErrorGroup(cause, tuple(ranges)) for cause, ranges in runs.items())
    return sorted(groups, key=lambda group: -group.count)


def storable(text: str, max_length: int = MAX_MESSAGE_LENGTH) -> str:
    """Text that any store or sink takes. A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")[:max_length]


def intern_cause(causes: list[str], cause: str) -> int:
    """The position of `cause` in a status's bounded list, to which it is added if there is room."""
    cause = storable(cause, MAX_CAUSE_LENGTH)
    if cause not in causes and len(causes) >= MAX_CAUSES - 1:
        cause = OTHER_CAUSES
    if cause not in causes:
        causes.append(cause)
    return causes.index(cause)
