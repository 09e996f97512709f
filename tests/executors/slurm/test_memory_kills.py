"""Kills for memory on a real Slurm, in jobs that cannot read the count of their own cgroup."""

import shlex
import sys

import pytest

from arraynode import PodOptions, SubtaskPhase
from tests.cluster.slurm import on_each_version
from tests.executors.slurm.outcomes import printed, words

HUNGRY = shlex.quote("import sys; print(len(b'x' * (int(sys.argv[1]) % 2 * 110 << 20)) >> 20)")
SCRIPT = f"echo {{{{n}}}} >> ran; {sys.executable} -c {HUNGRY} {{{{n}}}}; echo $SLURM_MEM_PER_NODE"
"""An odd item needs more than 100 MiB, and exits 0 even if it did not get that."""
SHORT_LAG = {"record_lag_seconds": 0.5}

HIDDEN = "mount -t tmpfs hidden /sys/fs/cgroup"
REMOUNTED = f"{HIDDEN} && mount --mkdir -t cgroup -o memory cgroup /sys/fs/cgroup/memory"
# The kernel's notices are real. Only the count, which an old kernel lacks, is kept from Python.
OLD_KERNEL = """\
import pathlib
read = pathlib.Path.read_text
pathlib.Path.read_text = lambda *given, **named: read(*given, **named).replace("oom_kill ", "unknown ")
"""


@pytest.fixture
def contain(slurm, wrap, tmp_path):
    """Runs each job's command in new namespaces, after a line of shell."""

    def contain(namespaces, line):
        (tmp_path / "container").write_text(f'{line} && exec "$@"\n')
        wrap("sbatch", f'sed "s|^exec |exec unshare {namespaces} sh {tmp_path}/container |" | $real "$@"')

    return contain


@pytest.mark.parametrize(
    ("namespaces", "line"),
    [("--mount", HIDDEN), ("--cgroup", "true"), ("--cgroup --mount", REMOUNTED)],
    ids=["hidden", "namespace", "remounted"],
)
def test_only_the_item_that_was_hit_gets_more_memory(contain, start, namespaces, line):
    contain(namespaces, line)
    pod = PodOptions(resources={"memory": "100Mi"}, max_memory="1Gi")
    run = start(SCRIPT, 3, SHORT_LAG, batch=3, pod=pod)
    assert printed(run) == ["0\n100\n", "110\n200\n", "0\n100\n"]


@on_each_version
def test_a_single_item_that_was_hit_fails(contain, start):
    contain("--mount", HIDDEN)
    status = start(SCRIPT, 2, pod=PodOptions(resources={"memory": "100Mi"}), keep_going=True).wait(120)
    assert status.subtask(0).phase is SubtaskPhase.SUCCEEDED
    assert (status.subtask(1).phase, status.subtask(1).cause) == (SubtaskPhase.FAILED, "out of memory")


def test_another_jobs_kill_runs_one_item_again_and_fails_none(contain, start, tmp_path):
    (tmp_path / "vmstat").write_text("oom_kill 0\n")
    contain("--mount", f"{HIDDEN} && mount --bind {tmp_path}/vmstat /proc/vmstat")
    script = "echo {{n}} >> ran; test {{n}} != 1 || echo oom_kill 1 > vmstat; echo $ARRAYNODE_ATTEMPT"
    assert printed(start(script, 3, batch=3, system_retries=1))[:2] == ["0\n", "1\n"]
    assert sorted(words(tmp_path / "ran")) == ["0", "1", "1", "2"]


def test_a_kernel_that_keeps_no_count_gives_notice(contain, start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OLD_KERNEL)
    contain("", f"export PYTHONPATH={tmp_path}")
    pod = PodOptions(resources={"memory": "100Mi"}, max_memory="1Gi")
    run = start(SCRIPT, 3, batch=3, pod=pod, system_retries=0)
    assert printed(run) == ["0\n100\n", "110\n200\n", "0\n100\n"]
