"""Waits that double while something keeps failing."""

from attrs import define


def backoff_seconds(failures: int, first: float = 0.25, longest: float = 10.0) -> float:
    """Return the wait after that many failures in a row."""
    return min(first * (1 << min(failures - 1, 32)), longest)


@define
class Backoff:
    first: float = 0.25
    longest: float = 10.0
    failures: int = 0

    def next(self) -> float:
        self.failures += 1
        return backoff_seconds(self.failures, self.first, self.longest)

    def reset(self) -> None:
        self.failures = 0
