"""The controller under one huge map and under many small ones. No pod runs: a test ends each one."""

import os
import random
import re
from collections import Counter
from contextlib import closing
from itertools import islice

import click

from arraynode import Status
from arraynode.core.phases import SubtaskPhase
from tests.cluster.controller import DeployedController, eventually
from tests.cluster.provider import NoCluster, Provider
from tests.cluster.sandbox import Sandbox
from tests.cluster.witnesses import NO_SCHEDULER, PretendKubelet, ResourceWitness

MAX_STATUS_BYTES = 100_000
SMALL_MAP_SIZE = 5
TIMEOUT_SECONDS = 1800


def one_huge_map(controller, size=1_000_000, first=5000):
    """Run a map until its first items have succeeded, a random 1% of them on their second attempt."""
    cluster, unlucky = controller.cluster, set(random.Random(0).sample(range(first), first // 100))

    def first_subtasks():
        assert not maps.have_succeeded("huge")
        if (status := maps.statuses["huge"]).get("succeeded", 0) < first:
            return None
        subtasks = list(islice(Status.from_dict(status["state"]).subtasks(), first))
        return subtasks if all(each.phase is SubtaskPhase.SUCCEEDED for each in subtasks) else None

    with (
        ResourceWitness(cluster) as maps,
        PretendKubelet(cluster, lambda index, attempt: int(index in unlucky and not attempt)) as pods,
    ):
        cluster.apply(controller.map("huge", size, retries=1, parallelism=100, podTemplate=NO_SCHEDULER))
        subtasks = eventually(first_subtasks, TIMEOUT_SECONDS)
        figures = _figures(controller, maps, pods)
        assert maps.statuses["huge"]["total"] == size
        cluster.kubectl("delete", "arraynode", "huge", "--timeout=5m")
        eventually(lambda: not pods.present)

    attempts = [1 + (index in unlucky) for index in range(first)]
    created = Counter(index for _, index, _ in pods.created.values())
    assert [each.attempts for each in subtasks] == attempts
    assert [created[index] for index in range(first)] == attempts
    assert pods.most_live <= 100
    assert maps.largest_status_bytes < MAX_STATUS_BYTES
    return figures


def many_small_maps(controller, count=200):
    cluster, names = controller.cluster, [f"small-{number}" for number in range(count)]
    watches = []

    def have_finished():
        watches.append(_pod_watches(cluster))
        return maps.have_succeeded(*names) and not pods.present

    with ResourceWitness(cluster) as maps, PretendKubelet(cluster) as pods:
        watches_before = _pod_watches(cluster)
        cluster.apply(*(controller.map(name, SMALL_MAP_SIZE, podTemplate=NO_SCHEDULER) for name in names))
        eventually(have_finished, TIMEOUT_SECONDS, pause_seconds=2)
        figures = _figures(controller, maps, pods)

    indexes = range(SMALL_MAP_SIZE)
    assert sorted(pods.created.values()) == sorted((name, index, 0) for name in names for index in indexes)
    for name in names:
        results = [(each["inputs"]["item"], each["phase"]) for each in controller.results(name)]
        assert results == [(index, "succeeded") for index in indexes]
    more_watches = max(watches) - watches_before
    # The API server counts for the whole cluster, where a few other tests may be at work.
    assert more_watches < count / 2
    return figures | {"more pod watches than with no map": more_watches}


def _figures(controller, maps, pods):
    writes = list(maps.writes.values())
    return {
        "pods": len(pods.created),
        "largest status, bytes": maps.largest_status_bytes,
        "writes per map, mean": round(sum(writes) / len(writes), 1),
        "writes per map, most": max(writes),
        "controller's peak memory, MiB": controller.peak_memory_bytes() >> 20,
    }


def _pod_watches(cluster):
    lines = re.findall(r"^apiserver_longrunning_requests{.*", cluster.kubectl("get", "--raw=/metrics"), re.M)
    counts = [int(line.split()[-1]) for line in lines if 'resource="pods"' in line and "WATCH" in line]
    assert counts, "the API server does not count its watches"
    return sum(counts)


CASES = {"huge-map": one_huge_map, "small-maps": many_small_maps}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(CASES))
def main(names):
    """Run each case, or those named, on a controller of its own, and print its figures."""
    with closing(Provider(os.getpid())) as provider:
        try:
            access = provider.connect()
        except NoCluster as lack:
            raise click.ClickException(str(lack)) from None
        for name in names or CASES:
            with Sandbox(access) as cluster, DeployedController(cluster) as controller:
                figures = CASES[name](controller)
            click.echo("\n".join([name, *(f"  {what:<36}{value:>9,}" for what, value in figures.items())]))


if __name__ == "__main__":
    main()
