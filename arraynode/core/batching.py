"""The batch size for executors whose jobs take seconds to start."""

MAX_AUTO_BATCH = 5000
_JOBS_PER_SLOT = 4
"""With one job a slot, the slowest batch would keep the map waiting while the other slots are idle."""
_STREAM_BATCH = 100


def auto_batch(size: int | None, parallelism: int) -> int:
    """Few jobs, yet enough to keep the slots evenly busy. The size of a stream is None."""
    if size is None:
        return _STREAM_BATCH
    return max(1, min(-(-size // (parallelism * _JOBS_PER_SLOT)), MAX_AUTO_BATCH))
