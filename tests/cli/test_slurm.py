"""`--executor slurm`, on a real Slurm where a job must run."""

import subprocess

import pytest

from arraynode import MapPhase, Run
from tests.cli.shell import WAIT, sh
from tests.waiting import until

ON_SLURM = "run --dir run --executor slurm"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--partition p", "--partition is for Slurm: add --executor slurm"),
        ("--executor kubernetes --image i --sbatch=--qos=q", "--sbatch is for Slurm"),
        ("--cpu 2", "--cpu is for pods and Slurm"),
        ("--executor slurm --image i", "--image is for pods"),
        ("--executor slurm --interruptible", "--interruptible is for pods"),
        ("--executor slurm --agents a.yaml", "--agents is for agents"),
        ("--executor slurm --max-memory 1Gi", "needs a memory to start from"),
    ],
)
def test_flags_that_do_not_fit_are_refused_by_name(cli, tmp_path, flags, message):
    assert message in cli.refused(f"run --range 1 {flags}", "true")
    assert not list(tmp_path.iterdir())


def test_a_dry_run_prints_the_script_and_needs_no_slurm(cli, tmp_path):
    flags = "--cpu 2 --memory 1Gi --gpu 1 --partition p --account a --sbatch=--qos=low --sbatch=--nice=5"
    script = cli(f"{ON_SLURM} --range 3 --dry-run {flags}", "echo", "{{item}}").stdout
    asked = ("cpus-per-task=2", "mem=1024", "partition=p", "account=a", "qos=low", "nice=5", "gpu")
    assert [option for option in asked if option not in script.replace('"', "")] == []
    assert f"--prefix={tmp_path}/run/data " in script
    assert subprocess.run(["sh", "-n"], input=script, text=True).returncode == 0
    assert not list(tmp_path.iterdir())


def test_files_variables_and_a_retry_keep_the_options(cli, slurm, tmp_path):
    (tmp_path / "a.txt").write_text("A")
    (tmp_path / "it's.txt").write_text("B")
    flags = "--glob *.txt --memory 200Mi --sbatch=--nodelist=n2 --env WORD=$HOME --cache cache"
    script = (
        'cat {{item}}; echo " $WORD $SLURM_MEM_PER_NODE $SLURMD_NODENAME"; test -e mended -o {{index}} = 0'
    )
    cli(f"{ON_SLURM} {flags}", *sh(script), code=1)
    assert cli.status()["executor"] == cli.status("run/data")["executor"] == "slurm"
    assert "is for pods" in cli.refused("retry run --image i")
    (tmp_path / "mended").touch()
    assert cli("retry run --memory 300Mi --env WORD=new").stdout == "A $HOME 200 n2\nB new 300 n2\n"
    again = cli(f"run --executor slurm {flags.replace('$HOME', 'other')} --dir again", *sh(script))
    assert again.stdout == "A other 200 n2\nB other 200 n2\n"
    cli("rm run")
    assert not (tmp_path / "run").exists()


def test_a_repeated_run_mends_a_bad_partition(cli, slurm):
    said = cli(f"{ON_SLURM} --range 3 --partition absent", "true", code=1).stderr
    assert said.count("invalid partition specified: absent") == 1
    assert "the new options for Slurm" in cli(f"{ON_SLURM} --range 3 --partition main", "true", code=1).stderr
    cli("retry run")


def test_jobs_outlive_their_runner_and_a_new_shell_steers_them(cli, slurm, tmp_path):
    script = f"echo began {{{{item}}}}; {WAIT}"
    runners = [cli.start(f"run --executor slurm --range 1 --dir {name}", *sh(script)) for name in ("a", "b")]
    until(lambda: slurm.queue("%T") == ["RUNNING"] * 2, 60, 0.2)
    until(lambda: cli("logs a 0").stdout == "began 0\n", 60, 0.2)
    for runner in runners:
        runner.kill()
        runner.wait()
    assert "Slurm" in cli("status a").stdout
    assert "has not ended" in cli.refused("rm b")
    cli("abort b")
    assert len(slurm.queue()) == 1
    cli("rm b")
    cli.go()
    assert cli("resume a").stdout == "began 0\n"
    assert [result["attempts"] for result in cli.results("a")] == [1]
    assert Run.open(tmp_path / "a").status.phase is MapPhase.SUCCEEDED
    assert not (tmp_path / "b").exists()


def test_a_folder_keeps_its_cluster_whatever_a_later_shell_says(cli, slurm, tmp_path, monkeypatch):
    command = sh("test -e mended")
    cli(f"{ON_SLURM} --range 1", *command, code=1)
    (tmp_path / "mended").touch()
    with monkeypatch.context() as shell:
        shell.setenv("SLURM_CLUSTERS", "absent")
        assert "on the Slurm cluster of the login node" in cli.refused(f"{ON_SLURM} --range 1", *command)
        cli("retry run")


def test_a_repeated_run_makes_again_only_what_is_stale(cli, slurm, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"{name}\n")
    (tmp_path / "tool.sh").write_text("cat $1; echo $1 >> ran")
    run = f"{ON_SLURM} --glob *.txt --batch auto -j 1", "sh", "tool.sh", "{{item}}"
    cli(*run)
    (tmp_path / "a.txt").unlink()
    (tmp_path / "c.txt").write_text("C\n")
    assert cli(*run).stdout == "b\nC\n"
    assert (tmp_path / "ran").read_text().split()[3:] == ["c.txt"]
    (tmp_path / "tool.sh").write_text("echo edited")
    assert cli(*run).stdout == "edited\n" * 2
