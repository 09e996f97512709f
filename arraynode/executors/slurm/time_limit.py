"""The time limit that a map's timeout gives its jobs, and the shorter ones to try where a site objects."""

import math

_SPARE_SECONDS, _SPARE_SECONDS_AN_ITEM = 300, 10
"""Time for what an item's timeout does not count: starting up, and moving the item's files."""
_ITEMS_A_WORKER = 4
_HOUR, _DAY = 60, 24 * 60
_ROUND_MINUTES = (
    *(days * _DAY for days in (90, 60, 30, 28, 21, 14, 10, 7, 5, 4, 3, 2)),
    *(hours * _HOUR for hours in (36, 24, 16, 12, 8, 6, 4, 3, 2, 1)),
    *(30, 20, 15, 10, 5, 2, 1),
)
"""Slurm names the limit that a job is over, but not its value. Sites choose round values."""

WORKER_SECONDS = (60 * _HOUR - _SPARE_SECONDS) // _ITEMS_A_WORKER - _SPARE_SECONDS_AN_ITEM
"""The longest timeout for which a worker asks for no more than its least time."""
NO_LIMIT_OF_OURS = 0
YEAR_MINUTES = 365 * _DAY


def minutes_for(items: int, timeout_seconds: float) -> int:
    seconds = items * (timeout_seconds + _SPARE_SECONDS_AN_ITEM) + _SPARE_SECONDS
    return math.ceil(min(seconds / 60, YEAR_MINUTES))


def minutes_for_worker(timeout_seconds: float) -> int:
    """Return a worker's time limit. A short limit starts sooner, and a long limit queues less often."""
    return max(minutes_for(_ITEMS_A_WORKER, timeout_seconds), _HOUR)


def shorter_than(minutes: int) -> int:
    return next((each for each in _ROUND_MINUTES if each < minutes), NO_LIMIT_OF_OURS)
