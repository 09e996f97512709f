"""Runs fault schedules drawn from plain seeds, which is several times quicker than drawing with Hypothesis.

python -m tests.simulation.schedules COUNT [--first SEED] [--on jobs|workers|hosts] [--verbose]
"""

import argparse
import gc
import logging
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from random import Random

from tests.simulation import bucket
from tests.simulation.checker import Violation
from tests.simulation.hosts import world as hosts
from tests.simulation.workers import world as workers
from tests.simulation.world import ACTIONS, SETTINGS, new_world

# Time must pass and faults must strike often, and an abort must leave most maps time to get somewhere.
_WEIGHTS = {
    "wait": 24,
    "inject": 12,
    "delete": 4,
    "retry": 4,
    "abort": 1,
    "take_over_prefix": 0.3,
    "give_source": 0.5,
}
WEIGHTS = [_WEIGHTS.get(name, 2) for name in ACTIONS]


@bucket.in_miniature()
def run_schedule(seed, say=None, **fixed_settings):
    return _run("jobs", new_world, SETTINGS, ACTIONS, WEIGHTS, seed, say, fixed_settings)


@workers.in_miniature()
def run_on_workers(seed, say=None, **fixed_settings):
    tables = workers.SETTINGS, workers.ACTIONS, [workers.WEIGHTS.get(name, 2) for name in workers.ACTIONS]
    return _run("workers", workers.WorkerWorld, *tables, seed, say, fixed_settings)


@hosts.in_miniature()
def run_on_hosts(seed, say=None, **fixed_settings):
    tables = hosts.SETTINGS, hosts.ACTIONS, [hosts.WEIGHTS.get(name, 1) for name in hosts.ACTIONS]
    return _run("hosts", partial(hosts.HostsWorld, say=say), *tables, seed, say, fixed_settings)


KINDS = {"jobs": run_schedule, "workers": run_on_workers, "hosts": run_on_hosts}


def checks_that_fail(run, seeds, settings):
    for seed in seeds:
        try:
            run(seed, **settings)
        except Violation as violation:
            yield violation.check


def _run(kind, make_world, choices, actions, weights, seed, say, fixed_settings):
    random = Random(seed)

    def draw(table):
        return {name: random.choice(each) for name, each in table.items()}

    settings = draw(choices) | fixed_settings
    if say:
        say(settings)
    try:
        world = make_world(**settings)
        for action in random.choices(list(actions), weights, k=random.randint(4, 36)):
            arguments = draw(actions[action])
            if say:
                say(action, arguments)
            world.step(action, **arguments)
            if say:
                say("   ", world.checker.saved, "live:", world.live())
        world.finish()
    except BaseException as error:
        error.add_note(f"Replay: python -m tests.simulation.schedules 1 --first {seed} --on {kind} --verbose")
        raise
    return world.status.phase.label


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--on", choices=list(KINDS), help="By default, COUNT of each.")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    logging.disable()
    # The collector would walk every imported module again and again.
    gc.freeze()
    gc.set_threshold(20_000)
    for kind, run in KINDS.items():
        if options.on not in (None, kind):
            continue
        if options.verbose:
            ends = Counter(run(seed, print) for seed in seeds)
        else:
            with ProcessPoolExecutor(initializer=logging.disable) as pool:
                ends = Counter(pool.map(run, seeds, chunksize=100))
        print(f"{options.count:,} fault schedules on {kind}, no violation. The maps ended: {dict(ends)}")


if __name__ == "__main__":
    main()
