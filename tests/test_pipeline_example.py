"""docs/examples/pipeline.py."""

import glob
import random
import runpy
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from arraynode import Host, LocalExecutor
from arraynode.testing import SimulatedPods
from tests.waiting import until

PIPELINE = Path(__file__).parents[1] / "docs/examples/pipeline.py"
PRICES = {"fig": 30, "nut": 5, "pear": 70}
SHOPS = {
    "east": [("fig", 1), ("nut", 2), ("fig", 0), ("nut", -1), ("fig", 3), ("nut", 4)],
    "north": [("pear", 2), ("pear", 1)],
    "west": [("nut", 7), ("fig", 2), ("pear", 0), ("pear", 5), ("nut", 1)],
}


def write(path, rows):
    Path(path).write_text("".join(f"{product},{number}\n" for product, number in rows))


def expected(shops):
    cents = Counter()
    for rows in shops.values():
        for product, units in rows:
            cents[product] += max(units, 0) * PRICES[product]
    return "\n".join(f"{product} {cents[product]}" for product in sorted(cents))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sales").mkdir()
    write("prices.csv", PRICES.items())
    for shop, rows in SHOPS.items():
        write(f"sales/{shop}.csv", rows)


def on_simulated_pods(*outcome):
    """Returns the answer, and how many attempts each map has made in its latest generation."""
    with LocalExecutor() as here, Host({"here": here, "pods": SimulatedPods(*outcome)}, "maps.db") as host:
        before = {run.spec.name: run.status.generation for run in host.runs()}
        answer = runpy.run_path(PIPELINE)["revenue"](host)
        return answer, {
            run.spec.name: [
                each.attempts for each in run.follow() if each.generation > before.get(run.spec.name, -1)
            ]
            for run in host.runs()
        }


def test_evictions_do_not_change_the_answer():
    answer, attempts = on_simulated_pods(lambda index, attempt: "evict" if attempt < index % 3 else "succeed")
    assert (answer, attempts["sales"], attempts["totals"]) == (expected(SHOPS), [1, 2, 3, 1, 2], [1, 2, 3])


def test_a_mended_item_is_taken_in_and_the_rest_does_not_run_again():
    write("sales/north.csv", [("pear", "two")])
    with pytest.raises(ValueError, match=r"totals|lines"):
        on_simulated_pods()
    write("sales/north.csv", SHOPS["north"])
    answer, attempts = on_simulated_pods()
    assert (answer, len(attempts["shard"]), attempts["prices"]) == (expected(SHOPS), 1, [])

    write("sales/north.csv", more := [("pear", 9)])
    answer, attempts = on_simulated_pods()
    assert answer == expected(SHOPS | {"north": more})
    assert {name: len(each) for name, each in attempts.items()} == dict.fromkeys(attempts, 1) | {"prices": 0}
    assert on_simulated_pods() == (answer, {name: [] for name in attempts})


def test_kills_at_random_moments_do_not_change_the_answer():
    moments, command = random.Random(3), [sys.executable, PIPELINE]

    def attempts():
        # Unlike Path.glob, this passes over a folder that is removed meanwhile.
        return len(glob.glob("data/*/[0-9]*"))

    for begun in sorted(moments.sample(range(15), 5)):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as host:
            until(lambda count=begun, host=host: attempts() > count or host.poll() is not None)
            time.sleep(moments.uniform(0, 0.3))
            host.kill()
    last = subprocess.run(command, capture_output=True, text=True)
    assert last.stdout.strip() == expected(SHOPS), last.stderr
