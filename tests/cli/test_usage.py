"""`results --usage`, and what the summary says of usage, with tasks that hold known amounts of memory."""

import csv
import json
import re
import sys

import pytest

import arraynode
from tests.cli.pods import Pods
from tests.cli.shell import sh

MIB = 1 << 20
UNKNOWN = {"seconds": None, "cpu_seconds": None, "peak_memory_bytes": None}
UNEVEN = [20 + 7 * index % 30 * 2 for index in range(30)]
# `dd` holds its one block for as long as nobody reads that block.
HOLD = "hold() { dd if=/dev/zero bs=$1M count=1 2>/dev/null | sleep $2; }"
SPIN = f"{sys.executable} -Sc 'import time\nwhile time.process_time() < 0.3: pass'"


def usages(cli, ref="run"):
    return [json.loads(line)["usage"] for line in cli(f"results {ref} --usage").stdout.splitlines()]


def peaks(cli, ref="run"):
    return [each["peak_memory_bytes"] and each["peak_memory_bytes"] / MIB for each in usages(cli, ref)]


def run_each(cli, scripts, flags="", code=0):
    cases = " ".join(f"{index}) {script};;" for index, script in enumerate(scripts))
    script = f"{HOLD}; case $ARRAYNODE_INDEX in {cases} esac"
    return cli(f"run --dir run --range {len(scripts)} -j 2 {flags}", *sh(script), code=code)


def run_uneven(cli, flags):
    """Each odd item holds its memory in two processes. The wait begins once a block is full."""
    (cli.cwd / "sizes").write_text("".join(f"{each}\n" for each in UNEVEN))
    hold = "hold() { dd if=/dev/zero bs=$1M count=1 2>/dev/null | { head -c 1 >/dev/null; sleep 2.5; }; }"
    script = "n=$(($1 / ($2 % 2 + 1))); [ $n = $1 ] || hold $n & hold $n; wait"
    return cli(f"{flags} --items sizes", *sh(f"{hold}; {script}"), "_", "{{item}}", "{{index}}").stderr


def test_the_peak_is_that_of_the_whole_tree_and_never_the_spawners(cli):
    forks = "import os, time; held = b'x' * (90 << 20); os.fork(); os.fork(); time.sleep(1)"
    scripts = [
        "hold 60 1 & hold 40 1; wait",
        "hold 12 0.5",
        "dd if=/dev/zero of=/dev/null bs=150M count=1",
        f'{sys.executable} -Sc "{forks}"',
        "hold 50 0.6; exit 3",
        "hold 70 60",
    ]
    summary = run_each(cli, scripts, "--timeout 2s", code=1).stderr
    assert peaks(cli) == pytest.approx([100, 12, 150, 95, 50, 70], rel=0.2)
    assert re.search(
        r"^usage \(median/most\): time .*\nmost memory: item 2 \(15\d MiB\), item", summary, re.M
    )
    assert "advice" not in summary


def test_cpu_time_counts_children_whether_or_not_they_were_waited_for(cli):
    orphan = f"( ({SPIN}; touch spun; sleep 0.5) & ); until [ -e spun ]; do sleep 0.2; done"
    run_each(cli, [f"{SPIN} | {SPIN}", f"{orphan}; {SPIN}", "sleep 0.3"])
    assert [each["cpu_seconds"] for each in usages(cli)] == pytest.approx([0.6, 0.6, 0], abs=0.12)
    assert usages(cli)[2]["seconds"] >= 0.25


def test_only_the_flag_shows_usage_and_every_reader_agrees(cli):
    run_each(cli, ["hold 20 0.3"] * 2)
    found, plain = usages(cli), cli("results run").stdout
    assert plain == (cli.cwd / "run/data/results.jsonl").read_text()
    assert "usage" not in plain
    assert usages(cli, "run/data") == found
    first = next(arraynode.Run.open(cli.cwd / "run").results())
    assert first.usage == arraynode.Usage(**found[0]) != arraynode.Usage()
    assert first == arraynode.Result(0, first.phase, 1, first.inputs, first.outputs, None)
    rows = csv.DictReader(cli("results run --usage --format csv").stdout.splitlines())
    assert [{name: float(row[name]) for name in UNKNOWN} for row in rows] == found
    assert "seconds" not in cli("results run --format csv").stdout
    assert "cannot go with --usage" in cli.refused("results run --usage --field index")


def test_a_kept_result_keeps_its_usage_and_a_hit_has_none(cli):
    def run(folder, items):
        (cli.cwd / "items").write_text(items)
        cli(f"run --dir {folder} --items items --cache cache", "sleep", "{{item}}")
        return usages(cli, folder)

    [first] = run("run", "0.1\n")
    assert run("run", "0\n0.1\n")[1] == first != UNKNOWN
    assert run("other", "0.1\n") == [UNKNOWN]


def test_uneven_items_on_slurm(cli, slurm):
    summary = run_uneven(cli, "run --dir run --executor slurm -j 2 --slots 5 --memory 1400Mi")
    assert peaks(cli) == pytest.approx(UNEVEN, rel=0.2)
    assert re.search(r"advice: --memory \d+Mi, not 1400Mi \(5 slots may hold 3\d\d MiB\)", summary)


def test_uneven_items_on_pods(cli, cluster):
    summary = run_uneven(cli, f"{Pods(cli, cluster).with_copilot} -j 2 --slots 5 --memory 1400Mi")
    assert peaks(cli, cluster.prefix) == pytest.approx(UNEVEN, rel=0.2)
    assert all(0 <= each["cpu_seconds"] < 1.2 <= each["seconds"] for each in usages(cli))
    assert re.search(r"advice: --memory \d+Mi, not 1400Mi \(5 slots may hold 3\d\d MiB\)", summary)
