import pytest

from copilot.job.memory_kills import count_memory_kills


@pytest.mark.parametrize(
    ("line", "file", "count"),
    [
        ("4:memory:/job_1/step/task", "memory/job_1/step/task/memory.oom_control", 3),
        ("0::/job_1/step/user/task", "job_1/step/memory.events", 3),
        ("0::/job_1/step/user/task", "job_1/memory.events", 0),
        ("0::/shared.service", "shared.service/memory.events", 0),
    ],
)
def test_only_the_jobs_own_cgroup_counts(tmp_path, line, file, count):
    texts = {
        "proc/self/cgroup": f"5:cpu:/\n{line}\n",
        f"sys/fs/cgroup/{file}": "oom_kill_disable 0\noom_kill 3\n",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert count_memory_kills("step", tmp_path) == count


def test_a_count_that_cannot_be_read_is_not_zero(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/step\n",
        "sys/fs/cgroup/step/memory.events": "oom_kill ?",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=r"\?"):
        count_memory_kills("step", tmp_path)
