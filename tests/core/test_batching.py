import pytest

from arraynode.core.batching import auto_batch


@pytest.mark.parametrize(
    ("size", "parallelism", "batch"),
    [(0, 4, 1), (16, 4, 1), (17, 4, 2), (2000, 10, 50), (1_000_000, 2, 5000), (None, 4, 100)],
)
def test_a_slot_gets_about_four_jobs(size, parallelism, batch):
    assert auto_batch(size, parallelism) == batch
