"""The calls that wait for a worker, as runs of indexes."""

from collections import deque


class CallQueue:
    def __init__(self) -> None:
        self._runs: deque[tuple[range, int]] = deque()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def first(self) -> tuple[range, int]:
        """The next run, and the attempt of its calls."""
        return self._runs[0]

    def add(self, indexes: range, attempt: int, *, goes_first: bool = False) -> None:
        self._count += len(indexes)
        if goes_first:
            self._runs.appendleft((indexes, attempt))
        elif self._runs and self._runs[-1][1] == attempt and self._runs[-1][0].stop == indexes.start:
            self._runs.append((range(self._runs.pop()[0].start, indexes.stop), attempt))
        else:
            self._runs.append((indexes, attempt))

    def drop(self, count: int) -> None:
        """Remove that many calls from the start of the first run."""
        run, attempt = self._runs.popleft()
        self._count -= count
        if run[count:]:
            self._runs.appendleft((run[count:], attempt))

    def remove(self, index: int) -> None:
        runs, self._runs, self._count = self._runs, deque(), 0
        for run, attempt in runs:
            parts = [range(run.start, index), range(index + 1, run.stop)] if index in run else [run]
            for part in filter(None, parts):
                self.add(part, attempt)

    def __contains__(self, index: int) -> bool:
        return any(index in run for run, _ in self._runs)
