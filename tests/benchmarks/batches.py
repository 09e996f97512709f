"""Many short items in batches, beside an Indexed Job, which pays for a pod an item."""

import os
from contextlib import closing, contextmanager

from tests.benchmarks import indexed_job
from tests.benchmarks.harness import Pair
from tests.cluster.provider import Provider
from tests.cluster.sandbox import Sandbox

SIZE = 2000


@contextmanager
def batches():
    """The Job would need a quarter of an hour for as many items, so its time for fewer is scaled up."""
    with closing(Provider(os.getpid())) as provider, Sandbox(provider.connect()) as cluster:
        flags = [
            "--batch=auto",
            f"--copilot-image={cluster.copilot_image}",
            f"--storage-secret={cluster.storage_secret}",
        ]
        yield Pair(
            work=f"{SIZE:,} items that echo their index, with --batch auto "
            f"(the Job is timed on {indexed_job.SIZE} items, and scaled)",
            peer_name="Indexed Job",
            ours=lambda: indexed_job.run_map(cluster, SIZE, indexed_job.PARALLELISM, *flags),
            peer=lambda: indexed_job.run_job(cluster) * SIZE / indexed_job.SIZE,
            target_ratio=1 / 50,
        )
