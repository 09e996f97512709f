import os

import pytest

from arraynode.executors.cpus import cpu_count

V2 = "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw"
V1 = "31 1 0:27 {} /cg rw - cgroup cgroup rw,cpu,cpuacct"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


def machine(root, own, mount, files):
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n{mount}"
    for name, text in {"proc/self/cgroup": own, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture(autouse=True)
def many_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))


@pytest.mark.parametrize(
    ("own", "mount", "files", "count"),
    [
        ("0::/", V2, {"cg/cpu.max": "200000 100000"}, 2),
        ("0::/", V2, {"cg/cpu.max": "125000 50000"}, 3),
        ("0::/", V2, {"cg/cpu.max": "1000 100000"}, 1),
        ("0::/", V2, {"cg/cpu.max": "9900000 100000"}, 64),
        ("0::/a", V2, {"cg/a/cpu.max": "max 100000", "cg/b/cpu.max": "100000 100000"}, 64),
        ("0::/a/b/c:d", V2, {"cg/a/cpu.max": "400000 100000", "cg/a/b/cpu.max": "800000 100000"}, 4),
        ("3:cpuset:/b\n2:cpu,cpuacct:/a\n0::/", V1.format("/"), v1("cg/a", 300_000) | v1("cg/b", 1000), 3),
        ("2:cpu:/a/b", V1.format("/"), v1("cg", -1) | v1("cg/a", 500_000) | v1("cg/a/b", -1), 5),
        ("2:cpu:/docker/1", V1.format("/docker/1"), v1("cg", 200_000), 2),
        ("2:cpu:/docker/1/a", V1.format("/docker/1"), v1("cg", 900_000) | v1("cg/a", 600_000), 6),
        ("2:cpu:/docker/2", V1.format("/docker/1"), v1("cg", 200_000), 64),
    ],
)
def test_the_lowest_quota_of_the_cgroup_and_its_parents_counts(tmp_path, own, mount, files, count):
    assert cpu_count(machine(tmp_path, own, mount, files)) == count


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cpu_count(tmp_path) == 64


@pytest.mark.parametrize("text", ["lots", "100000", "100000 0", "x 100000"])
def test_a_quota_that_cannot_be_read_is_named(tmp_path, text):
    with pytest.raises(ValueError, match=r"cg/cpu\.max holds no CPU quota"):
        cpu_count(machine(tmp_path, "0::/", V2, {"cg/cpu.max": text}))
