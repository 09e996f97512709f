"""How far a map is, as a person counts: items by state, a rate, and the time left at that rate."""

from collections.abc import Iterator, Mapping

from attrs import frozen

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status

_GENERATIONS_SHOWN = 4
_SHOWN = ("succeeded", "failed", "aborted", "running", "retrying", "pending")


def visible_label(phase: SubtaskPhase, *, tasks_live: bool) -> str:
    """A phase as a person means it. What is only queued, or died with its runner, is pending."""
    waits = phase is SubtaskPhase.QUEUED or (phase is SubtaskPhase.RUNNING and not tasks_live)
    return "pending" if waits else phase.label


def visible_counts(status: Status, *, tasks_live: bool) -> dict[str, int]:
    counts = dict.fromkeys(_SHOWN, 0)
    for phase, count in status.counts().items():
        counts[visible_label(phase, tasks_live=tasks_live)] += count
    return counts


def is_held_up(status: Status) -> bool:
    """Whether the map waits for something while no item runs, so that no time left can be told."""
    return bool(status.waiting) and not status.columns.phase.count(SubtaskPhase.RUNNING.value)


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)


def count_hits(status: Status) -> int:
    return sum(status.successes_by("cached")[1:])


def describe_origins(status: Status) -> Iterator[str]:
    """Yield lines on the results that came from the cache or from retries, if there are any."""
    if hits := count_hits(status):
        yield f"cached: {hits:,} of the results came from the cache"
    if any((counts := status.successes_by("generation"))[1:]):
        origins = [(f"from generation {at}", count) for at, count in enumerate(counts) if count]
        earlier, latest = origins[:-_GENERATIONS_SHOWN], origins[-_GENERATIONS_SHOWN:]
        yield "results: " + describe_counts(
            {"from earlier generations": sum(n for _, n in earlier), **dict(latest)}
        )


@frozen
class Estimate:
    per_second: float
    items_left: int | None
    """How many items have not ended, or None while more items may come or the map is held up."""
    oldest_seconds: float = 0
    """The age of the item that has run the longest."""

    @property
    def seconds_left(self) -> float | None:
        """The time left, or None if `items_left` is, or if an item has already run for longer than that."""
        if self.items_left is None or (seconds := self.items_left / self.per_second) < self.oldest_seconds:
            return None
        return round(seconds, 1)

    def __str__(self) -> str:
        left = self.seconds_left
        return _rate(self.per_second) + ("" if left is None else f", {clock_time(left)} left")


def duration(seconds: float) -> str:
    for unit, length, up_to in (("ms", 0.001, 999.5), ("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds / length < up_to:
            return f"{seconds / length:.3g} {unit}" if seconds else "0 s"
    return f"{seconds / 86_400:,.1f} days"


def size(count: float) -> str:
    """Return a number of bytes in the units of `--memory`."""
    mebibytes = count / (1 << 20)
    return f"{mebibytes:.3g} MiB" if mebibytes < 999.5 else f"{mebibytes / 1024:,.1f} GiB"


def _rate(per_second: float) -> str:
    if per_second >= 100:
        return f"{per_second:,.0f}/s"
    if per_second >= 1:
        return f"{per_second:.1f}/s"
    return f"{per_second * 60:.1f}/min" if per_second * 60 >= 1 else f"{per_second * 3600:.1f}/h"


def clock_time(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
