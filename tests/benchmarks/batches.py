"""Maps on worker pods: their rate beside an Indexed Job, how full their slots are, and how soon results show.

A task tells the time by /proc/uptime, so the cluster must be on this machine.
"""

import os
import time
import uuid
from contextlib import closing, contextmanager
from unittest import mock

import arraynode
from tests.benchmarks import indexed_job
from tests.benchmarks.harness import Pair
from tests.cluster.provider import Provider
from tests.cluster.sandbox import Sandbox

SIZE, PODS = 10_000, 4
PRINT_TIME = "read now idle </proc/uptime; echo $now"


@contextmanager
def sandbox():
    with (
        closing(Provider(os.getpid())) as provider,
        Sandbox(provider.connect()) as cluster,
        mock.patch.dict(os.environ, cluster.environment),
    ):
        yield cluster


@contextmanager
def batches():
    """The Job would need over an hour for as many items, so its time for fewer is scaled up."""
    with sandbox() as cluster:
        flags = [
            "--batch=auto",
            f"--copilot-image={cluster.copilot_image}",
            f"--storage-secret={cluster.storage_secret}",
        ]
        yield Pair(
            work=f"{SIZE:,} items that echo their index, on {PODS} pods "
            f"(the Job is timed on {indexed_job.SIZE} items, and scaled)",
            peer_name="Indexed Job",
            ours=lambda: indexed_job.run_map(cluster, SIZE, PODS, *flags),
            peer=lambda: indexed_job.run_job(cluster, PODS) * SIZE / indexed_job.SIZE,
            target_ratio=1 / 100,
            size=SIZE,
        )


def times_printed(cluster, script, sleeps):
    """Yield the times that each item printed, as soon as the host has its result."""
    spec = arraynode.ArraySpec(
        name="benchmark",
        uid=(uid := uuid.uuid4().hex),
        task=arraynode.Task(command=["sh", "-c", script], inputs={"sleep": "float"}),
        items={"sleep": sleeps},
        output_prefix=f"{cluster.prefix}-{uid}",
        batch="auto",
        parallelism=PODS,
        pod=arraynode.PodOptions(image=cluster.busybox_image),
    )
    options = {"copilot_image": cluster.copilot_image, "storage_secret": cluster.storage_secret}
    with (
        arraynode.KubernetesExecutor(namespace=cluster.namespace, **options) as executor,
        arraynode.Host(executor) as host,
    ):
        for result in host.submit(spec).follow(ordered=False):
            yield [float(word) for word in result.outputs["stdout"].split()]


def idle_percent(cluster):
    """From the first item's start to the last one's end. A task's time is what it measures itself."""
    sleeps = [0.2] * 80 + [4.0] * 8 + [0.2] * 120
    script = f"{PRINT_TIME}; sleep {{{{sleep}}}}; {PRINT_TIME}"
    starts, ends = zip(*times_printed(cluster, script, sleeps), strict=True)
    assert len(starts) == len(sleeps)
    return 100 - 100 * (sum(ends) - sum(starts)) / (PODS * (max(ends) - min(starts)))


@contextmanager
def pods_in_use():
    with sandbox() as cluster:
        yield Pair(
            work=f"Idle time of {PODS} pods, with 8 slow items in a row among 200, under --batch=auto",
            peer_name="all their time",
            ours=lambda: idle_percent(cluster),
            peer=lambda: 100,
            target_ratio=0.15,
            unit="%",
        )


def longest_delay(cluster):
    times = times_printed(cluster, f"sleep {{{{sleep}}}}; {PRINT_TIME}", [1.0] * 60)
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ended for [ended] in times)


@contextmanager
def pod_result_delay():
    with sandbox() as cluster:
        yield Pair(
            work=f"The longest time from an item's end to its result, of 60 items on {PODS} pods",
            peer_name="the target",
            ours=lambda: longest_delay(cluster),
            peer=lambda: 2,
            target_ratio=1,
        )
