"""`--batch auto` and `--slots`, on a real Slurm."""

import subprocess
import sys

import pytest

from tests.cli.shell import WAIT, sh, snapshot
from tests.cluster.slurm import on_each_version
from tests.waiting import until

ON_SLURM = "run --dir run --executor slurm"
NOTE = "echo {{index}} >> ledger"


def printed(cli, folder="run"):
    return [result["outputs"] and result["outputs"]["stdout"].strip() for result in cli.results(folder)]


def ledger(cli):
    return sorted(map(int, (cli.cwd / "ledger").read_text().split()))


def meet(count):
    """A script that goes on only once so many items have come to it."""
    return f'touch here-{{{{index}}}}; until [ "$(ls here-* | wc -l)" -ge {count} ]; do sleep 0.05; done'


def test_a_dry_run_prints_a_workers_script_with_its_time_limit(cli):
    script = cli(f"{ON_SLURM} --range 9 --slots 4 --timeout 1h --dry-run", "echo", "{{slot}}").stdout
    assert [each for each in ("--time=246\n", "--slots=4 ", "--worker=0 ") if each not in script] == []
    assert subprocess.run(["sh", "-n"], input=script, text=True).returncode == 0


def test_slow_items_in_a_row_are_shared_out(cli, slurm):
    script = f"case {{{{item}}}} in 4[012]) {meet(3)} ;; esac; echo $SLURM_JOB_ID"
    jobs = cli(f"{ON_SLURM} --range 100 -j 3 --batch auto --timeout 1m", *sh(script)).stdout.split()
    assert (len(jobs), len(set(jobs)), len(set(jobs[40:43]))) == (100, 3, 3)
    assert not slurm.queue()


def test_slots_count_within_each_job(cli, slurm):
    script = f"{meet(4)}; echo $SLURM_JOB_ID {{{{slot}}}} $DEVICE $SLURM_CPUS_PER_TASK"
    cli(f"{ON_SLURM} --range 4 -j 2 --slots 2 --cpu 2 --timeout 1m --env DEVICE=d{{{{slot}}}}", *sh(script))
    jobs = {line.split()[0] for line in printed(cli)}
    assert sorted(printed(cli)) == sorted(f"{job} {slot} d{slot} 2" for job in jobs for slot in (0, 1))
    assert cli.status()["slots"] == 2


def test_a_worker_outlasts_a_pause_in_a_stream_and_feeds_a_chained_map(cli, slurm, tmp_path):
    flags, script = "--executor slurm --batch auto -j 1", "echo {{item}} $SLURM_JOB_ID; touch {{index}}.$0"
    first = cli.start(f"run --dir a {flags} --stream --items -", *sh(script), "a", stdin=subprocess.PIPE)
    print("x", file=first.stdin, flush=True)
    until((tmp_path / "0.a").exists, 60)
    second = cli.start(f"run --dir b {flags} --items-from a", *sh(script), "b")
    until((tmp_path / "0.b").exists, 60)
    first.communicate("y\n", timeout=60)
    one, two = (line.split() for line in second.communicate(timeout=60)[0].splitlines())
    assert (one[0], two[0], len(one), one[1:]) == ("x", "y", 3, two[1:])


@on_each_version
def test_a_worker_is_told_when_its_job_ends(cli, slurm):
    limit = "SLURM_TIME_FORMAT=%s squeue -h -j $SLURM_JOB_ID -o %e"
    told = "tr '\\0' '\\n' < /proc/$SLURM_TASK_PID/cmdline | sed -n s/^--ends-at=//p"
    flags = f"{ON_SLURM} --range 1 --batch auto --sbatch=--time=9"
    by_slurm, by_us = cli(flags, *sh(f"{limit}; {told}")).stdout.split()
    assert by_slurm == by_us


def test_a_short_time_limit_costs_no_retry_and_an_item_that_is_too_long_fails_once(cli, slurm, wrap):
    """Slurm's shortest limit is a minute, so the script is told of an earlier end."""
    wrap("sbatch", """sed '/^task=/i SLURM_JOB_END_TIME=$(( $(date +%s) + 8 ))' | "$real" "$@" """)
    script = "test {{item}} = 0 && sleep 600; sleep 0.5; echo $SLURM_JOB_ID"
    said = cli(f"{ON_SLURM} --range 14 -j 2 --batch auto --system-retries 0", *sh(script), code=1).stderr
    assert "it is too long for a job's time limit: item 0\n" in said
    assert [result["phase"] for result in cli.results()] == ["failed", *["succeeded"] * 13]
    assert len(set(printed(cli)[1:])) > 1


def test_an_item_that_is_killed_for_memory_gets_more_and_its_neighbour_does_not_pay(cli, slurm):
    hog = f"{sys.executable} -S -c 'b\"x\" * (200 << 20)' || exit; touch done"
    script = f"{meet(2)}; case {{{{item}}}} in 0) {hog} ;; *) sleep 1 ;; esac; echo $SLURM_MEM_PER_NODE"
    flags = "--range 2 -j 1 --slots 2 --memory 150Mi --max-memory 300Mi --system-retries 0"
    assert cli(f"{ON_SLURM} {flags}", *sh(script)).stdout.split() == ["300", "150"]


def test_a_cancelled_worker_costs_only_the_item_that_it_ran(cli, slurm):
    runner = cli.start(f"{ON_SLURM} --range 3 -j 1 --batch auto --system-retries 0", *sh(WAIT))
    until((cli.cwd / "started-0").exists, 60)
    slurm.run("scancel", *slurm.queue())
    until((cli.cwd / "started-1").exists, 60)
    cli.go()
    assert "cancelled in Slurm: item 0\n" in runner.communicate(timeout=60)[1]
    assert [(each["phase"], each["attempts"]) for each in cli.results()[1:]] == [("succeeded", 1)] * 2


@pytest.mark.parametrize("has_output", [False, True])
def test_workers_go_on_with_no_runner_are_read_and_are_adopted(cli, slurm, tmp_path, has_output):
    store = "echo 7 > {{outputs.n}}" if has_output else ":"
    script = f"{NOTE}; {WAIT}; echo $SLURM_JOB_ID; echo said >&2; {store}; test {{{{item}}}} != 1"
    runner = cli.start(f"{ON_SLURM} --range 9 -j 1 --slots 2 {'--output n:int' * has_output}", *sh(script))
    until(lambda: all((tmp_path / f"started-{index}").exists() for index in (0, 1)), 60)
    runner.kill()
    runner.wait()
    cli.go()
    until(lambda: cli.status()["counts"]["succeeded"] == 3, 60, 0.2)
    until(lambda: all(cli(f"logs run {index}").stderr == "said\n" for index in range(4)), 60, 0.2)
    until(lambda: cli.status()["counts"]["running"] == 0, 60, 0.2)
    before = snapshot(tmp_path / "run")
    said = cli("status run").stdout
    assert said.startswith("stopped: 9 items, 3 succeeded, 1 failed, 5 pending\nexit code 1: item 1\n")
    assert "item 1 | said" in said
    assert "jobs (up to 1) keep running in Slurm" in said
    (job,) = slurm.queue("%A")
    assert cli.results()[3]["outputs"] == ({"n": 7} if has_output else {"stdout": f"{job}\n"})
    changed = {path for path, _ in snapshot(tmp_path / "run").items() ^ before.items()}
    # The worker may add a report meanwhile.
    assert {path for path in changed if path in before or path.parent.name != "reports"} == set()
    assert cli("resume run", code=1).stdout.split() == [job] * 9
    assert ledger(cli) == list(range(9))
