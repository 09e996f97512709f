"""Answers that cannot be read, from scripts in front of a real Slurm."""

import pytest

from arraynode import MapPhase, SubtaskPhase
from tests.executors.slurm.outcomes import printed, reason_of_failure, words
from tests.waiting import until

COUNT_CALLS = 'echo call >> submits; exec "$real" "$@"'
GARBLE = "sed 's/|0:0|/|fine|/'"


def test_a_new_map_whose_jobs_cannot_be_read_fails_and_cancels_them(slurm, start, wrap, tmp_path):
    wrap("sbatch", COUNT_CALLS)
    wrap("squeue", f'"$real" "$@" | if test -e submits; then {GARBLE}; else cat; fi')
    reason = reason_of_failure(start("sleep 600", 6, parallelism=3))
    assert "squeue printed what arraynode cannot read: 'arraynode-" in reason
    assert words(tmp_path / "submits") == ["call"]
    until(lambda: not slurm.queue(), pause_seconds=0.2)


def test_a_new_map_submits_nothing_while_the_queue_cannot_be_read(slurm, start, wrap, tmp_path):
    wrap("sbatch", COUNT_CALLS)
    wrap("squeue", "echo JOBID NAME")
    assert "squeue printed what arraynode cannot read: 'JOBID NAME'" in reason_of_failure(start("true"))
    assert words(tmp_path / "submits") == []


def test_a_running_map_waits_until_its_jobs_can_be_read_again(slurm, start, wrap, tmp_path):
    wrap("sbatch", COUNT_CALLS)
    wrap("squeue", f'"$real" "$@" | if test -e garbled; then {GARBLE}; else cat; fi')
    run = start("until test -e go; do sleep 0.1; done; echo $ARRAYNODE_ATTEMPT", system_retries=0)
    until(lambda: run.status.subtask(0).phase is SubtaskPhase.RUNNING)
    (tmp_path / "garbled").touch()
    until(lambda: "|fine|" in run.status.waiting)
    (tmp_path / "garbled").unlink()
    (tmp_path / "go").touch()
    assert (printed(run), words(tmp_path / "submits")) == (["0\n"], ["call"])


@pytest.mark.parametrize("answer", ["", "job queued"])
def test_an_sbatch_that_gives_no_number_fails_the_map_and_leaves_no_job(slurm, start, wrap, tmp_path, answer):
    wrap("sbatch", f'"$real" "$@" >> submits; echo {answer}')
    assert f"sbatch printed what arraynode cannot read: {answer!r}" in reason_of_failure(
        start("sleep 600", 2)
    )
    assert (len(words(tmp_path / "submits")), slurm.queue()) == (1, [])


@pytest.mark.parametrize(
    ("program", "answer", "quoted"),
    [
        ("scontrol", "MaxArraySize = 11\nMinJobAge = 00:05:00", "MinJobAge = 00:05:00"),
        ("scontrol", "MaxArraySize = 4k\nMinJobAge = 300 sec", "MaxArraySize = 4k"),
        ("scontrol", "<html>", "<html>"),
        ("sinfo", "main* a day", "main* a day"),
    ],
)
def test_settings_that_cannot_be_read_fail_the_map(slurm, start, wrap, program, answer, quoted):
    wrap(program, f"echo '{answer}'")
    reason = reason_of_failure(start("true", timeout_seconds=60))
    assert f"{program} printed what arraynode cannot read: {quoted!r}" in reason


def test_the_names_of_other_jobs_do_no_harm(slurm, start):
    for name in ("a|b|\nc", "arraynode-driver\n"):
        slurm.run("sbatch", "--hold", "--array=0-1", f"--job-name={name}", "--wrap=true")
    assert start("true", 2, system_retries=0).wait(120).phase is MapPhase.SUCCEEDED
