"""Times arraynode and a peer on the same work, by turns, so that both meet the same machine."""

import statistics
import time
from collections.abc import Callable

import attrs


@attrs.frozen
class Pair:
    """Each side does the work once, checks that it was done, and returns its figure, in `unit`."""

    work: str
    peer_name: str
    ours: Callable[[], float]
    peer: Callable[[], float]
    target_ratio: float
    unit: str = "s"
    size: int | None = None
    """How many items the seconds are for, if rates are to be shown too."""


@attrs.frozen
class Comparison:
    pair: Pair
    our_figures: list[float]
    peer_figures: list[float]

    @property
    def ratios(self):
        return [ours / peer for ours, peer in zip(self.our_figures, self.peer_figures, strict=True)]

    @property
    def meets_target(self):
        return statistics.median(self.ratios) <= self.pair.target_ratio

    def __str__(self):
        verdict = "met" if self.meets_target else "MISSED"
        return (
            f"{self.pair.work}: median (least to most) of {len(self.ratios)} rounds\n"
            f"  {'arraynode':<14}{spread(self.our_figures)} {self.pair.unit}\n"
            f"  {self.pair.peer_name:<14}{spread(self.peer_figures)} {self.pair.unit}\n"
            f"  {'ratio':<14}{spread(self.ratios)}; target {self.pair.target_ratio}: {verdict}"
        ) + (self._rates() if self.pair.size else "")

    def _rates(self):
        sides = self.our_figures, self.peer_figures
        ours, peers = (spread([self.pair.size / seconds for seconds in side]) for side in sides)
        return f"\n  {'items a second':<16}{ours}, against {peers}"


def compare(pair, rounds):
    """The sides swap places each round, so that neither always runs on what the other left warm."""
    comparison = Comparison(pair, [], [])
    sides = [(pair.ours, comparison.our_figures), (pair.peer, comparison.peer_figures)]
    for _ in range(rounds):
        for run, figures in sides:
            figures.append(run())
        sides.reverse()
    return comparison


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
