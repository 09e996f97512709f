"""Maps from every surface at once, on the real cluster, under a seeded mix of faults.

The seed fixes the maps, and the order and length of the faults. What each fault meets depends on timing.
"""

import itertools
import os
import random
import re
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from tests.cluster.http_faults import FaultyHttp
from tests.soak.faults import FAULTS
from tests.soak.ledger import Ledger
from tests.soak.maps import SURFACES, define_resources, serve_resources
from tests.soak.world import FailedCommand, World
from tests.waiting import until

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", 1))
SEED = int(os.environ.get("SOAK_SEED", 0))
CHOSEN = [each for each in FAULTS if re.search(os.environ.get("SOAK_FAULTS", ""), each.__name__)]
SECONDS_TO_FINISH = 400
"""For the maps in hand, once the faults have stopped."""


@pytest.fixture
def world(cluster, api_faults, s3_faults, webhook, tmp_path):
    with Ledger(urlsplit(cluster.s3_endpoint).hostname) as ledger, FaultyHttp(ledger.url) as web:
        yield World(cluster, api_faults, s3_faults, web, webhook, ledger, tmp_path)


def run_maps(world, surface, calm):
    """One after another until the faults stop, and until one has been checked."""
    draw, checked = random.Random(f"{SEED} {surface.__name__}"), 0
    for number in itertools.count():
        if checked and calm.is_set():
            return
        name, began = f"{surface.__name__.partition('_')[0]}-{number}", time.monotonic()
        try:
            surface(world, name, draw.randint(3, 6), draw)
        except FailedCommand as failure:
            # A login that has never worked is the user's mistake, so such a map may be refused.
            if world.ledger.has_begun(name) or not world.had_expiry_since(began) or world.is_over.is_set():
                raise
            world.say(f"{name} was refused at its start: {str(failure).splitlines()[-1]:.200}")
        else:
            checked += 1
            world.say(f"{name} matches the ledger")


def cause_faults(world, threads, calm):
    """Every fault has its turn before any has another. Some overlap, and a few last long."""
    draw, caused = random.Random(SEED), []

    def hold(fault, seconds, seed):
        world.say(f"  {fault.__name__} for {seconds:.0f} s")
        for _ in fault(world, random.Random(seed)):
            calm.wait(seconds)

    while not calm.is_set():
        for fault in draw.sample(CHOSEN, len(CHOSEN)):
            if calm.wait(draw.uniform(1, 4.5)):
                break
            seconds = draw.uniform(10, 40) if draw.random() < 0.1 else draw.uniform(1, 6)
            caused.append(threads.submit(hold, fault, seconds, draw.random()))
    for each in caused:
        each.result()


@pytest.mark.timeout(SECONDS + SECONDS_TO_FINISH + 200)
def test_every_result_matches_the_ledger_and_no_pod_is_left(world):
    assert CHOSEN, "no fault has such a name"
    define_resources(world)
    world.say(f"seed {SEED}; the logs are in {world.folder}")
    calm = threading.Event()
    with ThreadPoolExecutor(32) as threads:
        try:
            threads.submit(serve_resources, world)
            work = [threads.submit(run_maps, world, surface, calm) for surface in SURFACES]
            until(lambda: world.ledger.receipts or any(each.done() for each in work), pause_seconds=0.2)
            work.append(threads.submit(cause_faults, world, threads, calm))
            wait(work, SECONDS, FIRST_EXCEPTION)
            calm.set()
            ended, unfinished = wait(work, SECONDS_TO_FINISH, FIRST_EXCEPTION)
            for each in ended:
                each.result()
            assert not unfinished, f"a map hangs:\n{world.describe()}"
            with suppress(AssertionError):  # a pod that a fault held back needs a moment to go
                until(lambda: not world.cluster.pods(), 30, 1)
            assert not world.cluster.pods(), f"pods are left:\n{world.describe()}"
        finally:
            calm.set()
            world.end()
    met = sum(bool(each.fault) for proxy in (world.api, world.s3, world.web) for each in proxy.requests)
    world.say(f"{len(world.ledger.receipts)} tasks ran, and {met} requests met a fault")
