"""Runs fault schedules drawn from plain seeds, which is several times quicker than drawing with Hypothesis.

python -m tests.simulation.schedules COUNT [--first SEED] [--verbose]
"""

import argparse
import gc
import logging
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from random import Random

from tests.simulation import bucket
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
    random = Random(seed)

    def draw(table):
        return {name: random.choice(choices) for name, choices in table.items()}

    settings = draw(SETTINGS) | fixed_settings
    if say:
        say(settings)
    try:
        world = new_world(**settings)
        for action in random.choices(list(ACTIONS), WEIGHTS, k=random.randint(4, 36)):
            arguments = draw(ACTIONS[action])
            if say:
                say(action, arguments)
            world.step(action, **arguments)
            if say:
                say("   ", world.checker.saved, "live:", sorted(map(tuple, world.pods.live)))
        world.finish()
    except BaseException as error:
        error.add_note(f"Replay: python -m tests.simulation.schedules 1 --first {seed} --verbose")
        raise
    return world.status.phase.label


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    logging.disable()
    # The collector would walk every imported module again and again.
    gc.freeze()
    gc.set_threshold(20_000)
    if options.verbose:
        ends = Counter(run_schedule(seed, print) for seed in seeds)
    else:
        with ProcessPoolExecutor(initializer=logging.disable) as pool:
            ends = Counter(pool.map(run_schedule, seeds, chunksize=100))
    print(f"{options.count:,} fault schedules, no violation. The maps ended: {dict(ends)}")


if __name__ == "__main__":
    main()
