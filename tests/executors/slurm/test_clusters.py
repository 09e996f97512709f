"""A site with several clusters. They need Slurm's database, so scripts stand in for the way to a second."""

import pytest

from arraynode import MapPhase, SlurmExecutor
from arraynode.executors.slurm import cluster_of
from tests.executors.slurm.outcomes import reason_of_failure, words
from tests.waiting import until

PROGRAMS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue")


@pytest.fixture
def calls(slurm, wrap, tmp_path):
    """Gives the set of calls so far, each as PROGRAM@CLUSTER. The test Slurm answers them all."""
    for program in PROGRAMS:
        call = '"$real" "$@"'
        answer = f"grep -v -e --clusters= | {call} | sed 's/$/;gpu/'" if program == "sbatch" else call
        heading = "echo CLUSTER: gpu; " if program in ("sinfo", "squeue") else ""
        wrap(program, f"echo {program}@$SLURM_CLUSTERS >> calls; unset SLURM_CLUSTERS; {heading}{answer}")
    return lambda: set(words(tmp_path / "calls"))


@pytest.mark.parametrize(
    ("variables", "sbatch", "cluster"),
    [
        ({}, [], ""),
        ({"SLURM_CLUSTERS": "gpu"}, [], "gpu"),
        ({"SBATCH_CLUSTERS": "gpu"}, [], "gpu"),
        ({"SLURM_CLUSTERS": "all"}, ["-M gpu"], "gpu"),
        ({}, ["-Mcpu", "--cluster=gpu"], "gpu"),
        ({"SLURM_CLUSTERS": "gpu"}, ["--clusters="], ""),
    ],
)
def test_an_option_or_else_a_variable_names_the_cluster(monkeypatch, variables, sbatch, cluster):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cluster_of(sbatch) == cluster


@pytest.mark.parametrize("clusters", ["cpu,gpu", "all"])
def test_several_clusters_are_refused(clusters):
    with pytest.raises(ValueError, match=f"one Slurm cluster.*{clusters}"):
        SlurmExecutor(sbatch=[f"--clusters={clusters}"])


def test_every_program_goes_to_the_cluster(slurm, calls, start):
    run = start("sleep 600", executor={"sbatch": ["--clusters=gpu"]}, timeout_seconds=900)
    until(slurm.queue, pause_seconds=0.2)
    run.abort()
    assert (run.wait(120).phase, slurm.queue()) == (MapPhase.ABORTED, [])
    assert calls() == {f"{program}@gpu" for program in PROGRAMS}


def test_a_cluster_that_slurm_does_not_know_fails_the_map(slurm, start):
    assert "'absent' can't be reached" in reason_of_failure(start("true", executor={"sbatch": ["-Mabsent"]}))
