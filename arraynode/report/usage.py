"""What a map's items used: a sample of their last attempts, its spread, and the lines of the summary."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice, pairwise

from attrs import frozen

from arraynode.background import in_background
from arraynode.core.phases import SubtaskPhase
from arraynode.core.selection import Selection
from arraynode.core.status import Status, Subtask
from arraynode.hosting.places.place import Place
from arraynode.hosting.settings.kubernetes import PodSettings
from arraynode.report.advice import advise, cpus_busy
from arraynode.report.counts import duration, size
from arraynode.storage.records.archive import Archive
from arraynode.storage.results.reading import Usage
from copilot import storage

# How many records the summary reads from a disk and from a bucket, and how long it waits for them.
ON_DISK, IN_BUCKET, PATIENCE_SECONDS = 2000, 200, 3.0
_HUNGRIEST_NAMED = 3
# Below both of these, the figures are those of starting a process, and the summary leaves them out.
_NOTABLE_SECONDS, _NOTABLE_BYTES = 1.0, 50 << 20


@frozen
class UsageSample:
    ended: int
    """How many items ran and have ended. Hits of the cache did not run."""
    by_item: dict[int, Usage]
    """The usage of each ended item whose record was read."""

    @property
    def is_partial(self) -> bool:
        return len(self.by_item) < self.ended

    def spread(self, figure: Callable[[Usage], float | None]) -> list[float]:
        """Return the known values of a figure, ascending."""
        return sorted(value for value in map(figure, self.by_item.values()) if value is not None)

    def hungriest(self, count: int) -> list[int]:
        """Return the items that had the highest peaks of memory, the highest first."""
        peaks = sorted(
            (-peak, item) for item, each in self.by_item.items() if (peak := each.peak_memory_bytes)
        )
        return [item for _, item in peaks[:count]]


def quantile(ascending: list[float], share: float) -> float:
    return ascending[max(math.ceil(share * len(ascending)) - 1, 0)]


def sample_usage(place: Place, status: Status, *, effort: int = 1) -> UsageSample:
    """Read what can be had in a few seconds. `effort` multiplies the size of the sample and that time."""
    columns, everything = status.columns, Selection.of_runs(status.size, [range(status.size)])
    ended = columns.phase.where(everything, SubtaskPhase.SUCCEEDED.value, SubtaskPhase.FAILED.value)
    ran = ended - columns.cached.where_nonzero(columns.phase.where(ended, SubtaskPhase.SUCCEEDED.value))
    if not (ran and (place.spec.task or place.settings.function)):
        return UsageSample(0, {})
    limit = effort * (ON_DISK if storage.is_local(place.prefix) else IN_BUCKET)
    subtasks, found = _drawn(status, ran, limit), dict[int, Usage]()
    deadline = time.monotonic() + effort * PATIENCE_SECONDS

    def read() -> None:
        with place.open_archive() as archive:
            reads = (partial(_usage_of, archive, each) for each in subtasks)
            with closing(archive.in_order(reads)) as usages:
                for subtask, usage in zip(subtasks, usages, strict=True):
                    found[subtask.index] = usage
                    if time.monotonic() > deadline:
                        return

    # A request to a bucket cannot be interrupted, so it is left behind on its thread.
    with suppress(TimeoutError, OSError, ValueError):
        in_background(read).result(effort * PATIENCE_SECONDS)
    return UsageSample(ran.count(), found.copy())


def _drawn(status: Status, among: Selection, limit: int) -> list[Subtask]:
    """Draw subtasks in a random order, so that a sample that is cut short is still a fair one."""
    chance, items, count = random.Random(status.uid), iter(among), among.count()
    ranks = sorted(chance.sample(range(count), min(limit, count)))
    drawn = [next(islice(items, rank - last - 1, None)) for last, rank in pairwise([-1, *ranks])]
    chance.shuffle(subtasks := status.subtasks_at(drawn))
    return subtasks


def _usage_of(archive: Archive, subtask: Subtask) -> Usage:
    with suppress(ValueError):
        if record := archive.record(subtask.index, subtask.attempt):
            return Usage.of(record.span)
    return Usage()


def describe_usage(place: Place, status: Status) -> Iterator[str]:
    """Yield at most three lines: the spread, the hungriest items, and advice."""
    sample = sample_usage(place, status)
    if sample.ended and not sample.by_item:
        yield "usage: the records could not be read in time. `results --usage` waits for them"
        return
    advice = advise(place.spec, status, list(sample.by_item.values()))
    times, peaks = (
        sample.spread(lambda each: each.seconds),
        sample.spread(lambda each: each.peak_memory_bytes),
    )
    if not (advice or max(times, default=0) >= _NOTABLE_SECONDS or max(peaks, default=0) >= _NOTABLE_BYTES):
        return
    figures = (
        ("time", times, duration),
        ("CPUs", sample.spread(cpus_busy), "{:.1f}".format),
        ("memory", peaks, size),
    )
    spreads = [
        f"{name} {shown(quantile(each, 0.5))}/{shown(each[-1])}" for name, each, shown in figures if each
    ]
    scope = f" in a sample of {len(sample.by_item):,}" if sample.is_partial else ""
    if isinstance(place.settings, PodSettings) and not sample.spread(lambda each: each.cpu_seconds):
        spreads.append("the rest needs a copilot, as with --batch auto")
    if times or peaks:
        yield f"usage (median/most{scope}): {', '.join(spreads)}"
    if len(peaks) > 1:
        named = zip(sample.hungriest(_HUNGRIEST_NAMED), reversed(peaks), strict=False)
        yield f"most memory{scope and ' in the sample'}: " + ", ".join(
            f"item {item} ({size(peak)})" for item, peak in named
        )
    if advice:
        yield f"advice{scope and ' from the sample'}: {'; '.join(advice)}"
