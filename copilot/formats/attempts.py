"""Attempts by name, singly and as a set in which a run of indexes costs as much as one."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

_INDEXES = 1 << 32
_LAST_NUMBER = (1 << 32) - 1
_BEYOND = (_LAST_NUMBER + 2) * _INDEXES


class Attempt(NamedTuple):
    """One try of one subtask. Both numbers count from 0."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    number: int


class Attempts:
    """An immutable set of attempts, in running order: later tries first, and then by index."""

    __slots__ = ("_edges",)

    def __init__(self, edges: list[int] | None = None) -> None:
        self._edges = edges or []
        """Where each run of places starts and stops, ascending."""

    @classmethod
    def of_runs(cls, runs: Iterable[Sequence[int]]) -> Self:
        """Build a set from runs. A run is a first index, the index after its last, and an attempt number."""
        edges: list[int] = []
        for start, stop in sorted((_place(a, number), _place(b, number)) for a, b, number in runs if a < b):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], stop)
            else:
                edges += start, stop
        return cls(edges)

    @classmethod
    def of(cls, attempts: Iterable[Sequence[int]]) -> Self:
        return cls.of_runs((index, index + 1, number) for index, number in attempts)

    @classmethod
    def union(cls, sets: Iterable[Self]) -> Self:
        return cls.of_runs(run for each in sets for run in each.runs())

    def runs(self) -> list[tuple[int, int, int]]:
        """Return the set as runs, in the form that `of_runs` takes."""
        return [
            (start % _INDEXES, stop % _INDEXES, _LAST_NUMBER - start // _INDEXES)
            for start, stop in _pairs(self._edges)
        ]

    def ranges(self) -> Iterator[range]:
        """Yield the attempts' indexes as ranges."""
        return (range(start, stop) for start, stop, _ in self.runs())

    def first(self, count: int) -> Self:
        edges: list[int] = []
        for start, stop in _pairs(self._edges):
            if count <= 0:
                break
            edges += start, min(stop, start + count)
            count -= stop - start
        return type(self)(edges)

    def __and__(self, other: Self) -> Self:
        return type(self)(_common(self._edges, other._edges))

    def __sub__(self, other: Self) -> Self:
        return type(self)(_common(self._edges, [-1, *other._edges, _BEYOND])) if other else self

    def __or__(self, other: Self) -> Self:
        return type(self)(_common([-1, *self._edges, _BEYOND], [-1, *other._edges, _BEYOND])[1:-1])

    def __contains__(self, attempt: Sequence[int]) -> bool:
        return bisect_right(self._edges, _place(*attempt)) % 2 == 1

    def __iter__(self) -> Iterator[Attempt]:
        return (Attempt(index, number) for start, stop, number in self.runs() for index in range(start, stop))

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attempts) and self._edges == other._edges

    def __hash__(self) -> int:
        return hash(tuple(self._edges))

    def __repr__(self) -> str:
        return f"Attempts.of_runs({self.runs()})"


NO_ATTEMPTS = Attempts()


def _place(index: int, number: int) -> int:
    return (_LAST_NUMBER - number) * _INDEXES + index


def _pairs(edges: list[int]) -> Iterator[tuple[int, int]]:
    return zip(each := iter(edges), each, strict=True)


def _common(one: list[int], other: list[int]) -> list[int]:
    """Return the edges of what two sets share. A place after an odd number of edges is inside a set."""
    few, many = sorted((one, other), key=len)
    edges: list[int] = []
    for start, stop in _pairs(few):
        low, high = bisect_right(many, start), bisect_left(many, stop)
        edges += [start] * (low % 2) + many[low:high] + [stop] * (high % 2)
    return edges
