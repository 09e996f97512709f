"""Real limits. The one on processes does not bind root, so root gives up its uid and keeps its files."""

import os
import subprocess
import sys

import pytest

from tests.executors.local.driving import drive, make_spec


def under(limit, cwd, *arguments):
    user = []
    if not os.getuid():
        files = "+dac_override,+dac_read_search"
        uid = 3_000_000 + os.getpid()
        user = ["setpriv", f"--reuid={uid}", f"--inh-caps={files}", f"--ambient-caps={files}"]
        user += ["--securebits=+no_setuid_fixup"]
    elif "nproc" in limit:
        user = ["unshare", "--map-current-user"]  # The count of processes starts afresh.
    command = [*user, "prlimit", limit, sys.executable, "-B", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=100, check=False)
    assert done.returncode == 0, done.stderr
    return done


def run_under(limit, cwd, count, script):
    flags = f"-m arraynode run --system-retries 0 --range {count} -j 50 -- sh -c"
    return under(limit, cwd, *flags.split(), script)


@pytest.mark.parametrize(("limit", "lines"), [("128:128", 1), ("128:1024", 0)])
def test_few_descriptors_fail_nothing_and_tasks_keep_the_users_limit(tmp_path, limit, lines):
    done = run_under(f"--nofile={limit}", tmp_path, 50, "sleep 0.2; ulimit -n")
    assert done.stdout == "128\n" * 50
    assert done.stderr.count("at once, as the limit on open files") == lines


def test_few_processes_fail_no_task_that_forks_a_few(tmp_path):
    done = run_under("--nproc=39", tmp_path, 20, "sleep 0.05 & " * 2 + "wait; echo {{index}}")
    assert done.stdout.split() == list(map(str, range(20)))
    assert done.stderr.count("at once, as") == 1


def test_what_a_task_prints_buys_no_attempt(executor, prefix, tmp_path):
    spec = make_spec(prefix, "echo {{index}} >> ran; sleep 0.3; echo 'sh: Cannot fork' >&2; exit 2")
    assert {each.cause for each in drive(executor, spec).subtasks()} == {"exit code 2"}
    assert sorted((tmp_path / "ran").read_text().split()) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("limit", "keywords"),
    [("--nofile=80", "parallelism=50"), ("--nproc=39", "parallelism=50"), ("--nproc=39", "concurrency=60")],
)
def test_a_functions_workers_make_do(tmp_path, limit, keywords):
    call = f"arraynode.map(lambda n: time.sleep(0.05) or n, range(70), {keywords})"
    done = under(limit, tmp_path, "-c", f"import arraynode, time; print({call})")
    assert done.stdout == f"{list(range(70))}\n"
    assert done.stderr.count("at once, as") == 1


def test_more_tasks_than_their_own_limit_on_descriptors_run_together(tmp_path):
    meet = "touch {{index}}; until [ $(ls | wc -l) -ge 50 ]; do sleep 0.3; done"
    assert "at once" not in run_under("--nofile=40:1024", tmp_path, 50, meet).stderr
