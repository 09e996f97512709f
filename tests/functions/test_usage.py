"""What a function's calls used: in the workers of `map`, and in residents."""

import subprocess
import time

import pytest

import arraynode
from arraynode import ArraySpec, Host, LocalExecutor, Run, Task, Usage

MIB = 1 << 20


def hold(mebibytes: int) -> int:
    """An odd amount fails, and 0 returns at once."""
    if mebibytes:
        held, until = b"x" * (mebibytes * MIB), time.process_time() + 0.1
        while time.process_time() < until:
            pass
        if len(held) // MIB % 2:
            raise ValueError("odd")
    return mebibytes


def hold_in_children(sizes: list[int]) -> None:
    script = "".join(f"dd if=/dev/zero bs={each}M count=1 | sleep 0.6 & " for each in sizes)
    subprocess.run(f"{script} sleep 0.02; wait", shell=True, check=True)


def usages(folder):
    return [result.usage for result in Run.open(folder).results()]


def above_the_first(found):
    return [(each.peak_memory_bytes - found[0].peak_memory_bytes) / MIB for each in found[1:]]


def as_tasks(function, items, tmp_path):
    task, prefix = Task.from_function(function), str(tmp_path / "data")
    with Host(LocalExecutor()) as host:
        options = {"parallelism": 1, "keep_going": True, "output_prefix": prefix}
        run = host.submit(ArraySpec(name="usage", task=task, items=items, **options))
        run.wait()
        return [result.usage for result in run.results()]


@pytest.mark.parametrize("venue", ["map", "resident"])
def test_each_call_has_its_own_peak_and_cpu_time_even_if_it_fails(venue, tmp_path):
    sizes = [2, 122, 43, 82]
    if venue == "map":
        arraynode.map(hold, sizes, dir=tmp_path / "run", parallelism=1, errors="return")
    found = usages(tmp_path / "run") if venue == "map" else as_tasks(hold, {"mebibytes": sizes}, tmp_path)
    assert above_the_first(found) == pytest.approx([120, 41, 80], abs=5)
    assert all(0.1 <= each.cpu_seconds <= each.seconds + 0.02 for each in found)


def test_a_residents_children_count_together_and_only_for_their_own_call(tmp_path):
    found = as_tasks(hold_in_children, {"sizes": [[], [60, 60], [40]]}, tmp_path)
    assert above_the_first(found) == pytest.approx([120, 40], abs=12)


def test_the_peak_of_a_workers_child_is_unknown_behind_that_of_an_earlier_child(tmp_path):
    arraynode.map(hold_in_children, [[150], [100]], dir=tmp_path, parallelism=1)
    first, second = usages(tmp_path)
    assert (first.peak_memory_bytes / MIB, second.peak_memory_bytes) == (pytest.approx(150, abs=5), None)


def test_a_slow_call_among_trivial_ones_is_measured_and_keeps_its_figures_in_a_later_map(tmp_path):
    arraynode.map(hold, [0] * 3000 + [100], dir=tmp_path, parallelism=1)
    *trivial, slow = usages(tmp_path)
    assert slow.peak_memory_bytes > 100 * MIB
    assert trivial.count(Usage()) > 1500
    arraynode.map(hold, [100, 2], dir=tmp_path, parallelism=1)
    assert usages(tmp_path)[0] == slow


def test_calls_that_overlap_have_only_their_times(tmp_path):
    arraynode.map(time.sleep, [0.05, 0.05], dir=tmp_path, parallelism=1, concurrency=2)
    assert [each == Usage(each.seconds) != Usage() for each in usages(tmp_path)] == [True, True]
