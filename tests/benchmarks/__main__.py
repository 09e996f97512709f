"""Runs the benchmarks. To add one, write a context manager that yields a `Pair`, and list it here."""

import subprocess
import sys
from functools import partial

import click

from tests.benchmarks.batches import batches, pod_result_delay, pods_in_use
from tests.benchmarks.commands import gnu_parallel, hyperqueue, start_up, unchanged_run, xargs
from tests.benchmarks.engine import round_cost, subtask_cost
from tests.benchmarks.finished_maps import finished_maps
from tests.benchmarks.harness import compare
from tests.benchmarks.indexed_job import indexed_job
from tests.benchmarks.many_workers import many_workers
from tests.benchmarks.pool import search_memory, search_time, small_maps
from tests.benchmarks.python_map import async_calls, joblib_parallel, joblib_with_a_folder, process_pool
from tests.benchmarks.results import printing_results
from tests.benchmarks.slurm import (
    EAGER,
    hyperqueue_in_a_job,
    result_delay,
    sbatch_array,
    slots_in_use,
    submitit_array,
)
from tests.benchmarks.stream import stream_memory
from tests.benchmarks.uneven import compressing, parsing
from tests.cluster.provider import NoCluster

PAIRS = {
    "round": round_cost,
    "ten-million": subtask_cost,
    "many-workers": partial(many_workers, 5),
    "many-quick-workers": partial(many_workers, 0.25),
    "stream": stream_memory,
    "finished-maps": partial(finished_maps, "ms"),
    "finished-maps-memory": partial(finished_maps, "MB"),
    "parallel": gnu_parallel,
    "xz": compressing,
    "xargs": xargs,
    "unchanged": unchanged_run,
    "hyperqueue": hyperqueue,
    "help": start_up,
    "results": printing_results,
    "process-pool": process_pool,
    "parsing": parsing,
    "joblib": joblib_parallel,
    "joblib-dir": joblib_with_a_folder,
    "search-memory": search_memory,
    "search-time": search_time,
    "small-maps": small_maps,
    "async": async_calls,
    "indexed-job": indexed_job,
    "batches": batches,
    "pods-uneven": pods_in_use,
    "pods-delay": pod_result_delay,
    "sbatch": sbatch_array,
    "sbatch-eager": partial(sbatch_array, EAGER),
    "submitit": submitit_array,
    "submitit-eager": partial(submitit_array, EAGER),
    "slurm-uneven": partial(slots_in_use, "--batch=auto", "-j4"),
    "slurm-node": partial(slots_in_use, "--slots=4", "-j1", "--cpu=4"),
    "slurm-delay": result_delay,
    "slurm-hyperqueue": hyperqueue_in_a_job,
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(PAIRS))
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(names, rounds):
    """Time each pair, or those named. Exit with 1 if a median ratio misses its target."""
    names = names or list(PAIRS)
    if len(names) > 1:
        # A pair may move its process into the cluster's network for good, so each gets its own.
        command = [sys.executable, "-m", __package__, f"--rounds={rounds}"]
        sys.exit(max(abs(subprocess.call([*command, name])) for name in names))
    try:
        with PAIRS[names[0]]() as pair:
            comparison = compare(pair, rounds)
    except NoCluster as lack:
        raise click.ClickException(str(lack)) from None
    click.echo(comparison)
    sys.exit(0 if comparison.meets_target else 1)


if __name__ == "__main__":
    main()
