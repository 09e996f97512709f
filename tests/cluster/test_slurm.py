import subprocess

import pytest

from tests.cluster.provider import HERE
from tests.waiting import until


def test_jobs_see_this_machines_files_and_only_loopback(slurm, tmp_path):
    listing = f"ip -brief link > {tmp_path}/links"
    slurm.run("sbatch", "--output=/dev/null", f"--wrap={listing}")
    until(lambda: not slurm.queue(), 30, 0.1)
    assert [line.split()[0] for line in (tmp_path / "links").read_text().splitlines()] == ["lo"]
    with pytest.raises(RuntimeError, match="Invalid job array specification"):
        slurm.run("sbatch", "--array=0-11", "--wrap=true")


def test_a_job_outlives_the_controller_and_not_its_node(start_slurm):
    slurm = start_slurm("MessageTimeout=2")
    slurm.run("sbatch", "--output=/dev/null", "--nodelist=n2", "--no-requeue", "--wrap=sleep 100")
    until(lambda: slurm.queue("%T") == ["RUNNING"], 30, 0.1)
    slurm.stop_controller()
    with pytest.raises(RuntimeError, match="Unable to contact"):
        slurm.queue()
    slurm.start_controller()
    assert slurm.queue("%T") == ["RUNNING"]
    slurm.set_down("n2")
    until(lambda: not slurm.queue(), 30, 0.1)


def test_it_ends_with_its_owner(slurm_can_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TESTSLURM_STATE", str(state := tmp_path / "state"))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        subprocess.run([HERE / "testslurm", "up", str(owner.pid)], check=True)
        assert state.exists()
    until(lambda: not state.exists(), 30, 0.1)
