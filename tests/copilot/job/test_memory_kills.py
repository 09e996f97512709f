import os
from contextlib import ExitStack

import pytest

from copilot.job.memory_kills import open_kill_counter

OWN, SHARED = (3, False), (3, True)
MACHINE, NONE = (7, True), (0, False)
COUNTED = "oom_kill_disable 0\noom_kill 3\n"


def counted(root, texts, own_cgroup="step"):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    with ExitStack() as stack:
        counter = open_kill_counter(own_cgroup, stack, root)
        return counter.read(), counter.is_shared


@pytest.mark.parametrize(
    ("line", "file", "expected"),
    [
        ("4:memory:/job_1/step/task", "memory/job_1/step/task/memory.oom_control", OWN),
        ("0::/job_1/step/user/task", "job_1/step/memory.events", OWN),
        ("0::/sEKNKTV3WPV500/step/user/task", "sEKNKTV3WPV500/step/memory.events", OWN),
        ("0::/job_1/step/user/task", "job_1/memory.events", SHARED),
        ("0::/shared.service", "shared.service/memory.events", NONE),
    ],
)
def test_only_the_jobs_own_cgroup_counts_as_its_own(tmp_path, line, file, expected):
    texts = {"proc/self/cgroup": f"5:cpu:/\n{line}\n", f"sys/fs/cgroup/{file}": COUNTED}
    assert counted(tmp_path, texts) == expected


@pytest.mark.parametrize(("is_member", "expected"), [(True, SHARED), (False, MACHINE)])
@pytest.mark.parametrize(
    ("line", "file"), [("4:memory:/", "memory/memory.oom_control"), ("0::/", "memory.events")]
)
def test_a_cgroup_of_another_name_counts_only_if_it_holds_this_process(
    tmp_path, line, file, is_member, expected
):
    texts = {
        "proc/self/cgroup": line,
        "proc/vmstat": "pgfault 9\noom_kill 7\n",
        f"sys/fs/cgroup/{file}": COUNTED,
        f"sys/fs/cgroup/{os.path.dirname(file)}/cgroup.procs": f"{os.getpid() + (not is_member)}\n",
    }
    assert counted(tmp_path, texts) == expected


@pytest.mark.parametrize(
    ("own_cgroup", "vmstat", "expected"),
    [("step", "oom_kill 7\n", MACHINE), ("step", "pgfault 9\n", NONE), (None, "oom_kill 7\n", NONE)],
)
def test_the_machine_counts_for_a_hidden_cgroup(tmp_path, own_cgroup, vmstat, expected):
    texts = {"proc/self/cgroup": "4:memory:/job_1/step\n", "proc/vmstat": vmstat}
    assert counted(tmp_path, texts, own_cgroup) == expected


def test_a_count_that_cannot_be_read_is_not_zero(tmp_path):
    with pytest.raises(ValueError, match=r"\?"):
        counted(
            tmp_path, {"proc/self/cgroup": "0::/step\n", "sys/fs/cgroup/step/memory.events": "oom_kill ?"}
        )
