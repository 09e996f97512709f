from itertools import pairwise

import pytest

from arraynode import ArraySpec, Host, Task
from arraynode.executors.local import LocalExecutor
from arraynode.testing import SimulatedPods
from tests.executors.local.driving import drive, make_spec, record
from tests.waiting import until

# A slot is taken if its lock is. The kernel frees that only once the task's last process is gone.
HOLDS_SLOT = """
exec 9> lock-{{slot}}; flock -n 9 && [ "$DEVICE" = "gpu{{slot}} {{{{index}}" ] || echo {{index}} >> wrong
echo {{index}} {{slot}} >> taken
case $ARRAYNODE_ATTEMPT-{{index}} in 0-*3) exit 1;; 0-*27) sleep 60;; esac
[ {{index}} -lt 100 ] || until [ -e scaled ]; do sleep 0.01; done
"""


def test_no_two_live_tasks_share_a_slot_through_retries_timeouts_and_a_scale(prefix, tmp_path):
    spec = make_spec(prefix, HOLDS_SLOT, items=range(200), parallelism=4, retries=9, timeout_seconds=1)
    executor = LocalExecutor(processes=8, cwd=tmp_path, env={"DEVICE": "gpu{{slot}} {{index}}"})
    with executor, Host(executor) as host:
        run = host.submit(spec)
        until(lambda: (tmp_path / "taken").exists() and "\n100 " in (tmp_path / "taken").read_text())
        run.scale(2)
        (tmp_path / "scaled").touch()
        assert run.wait(60).phase.name == "SUCCEEDED"
    slots = [int(line.split()[1]) for line in (tmp_path / "taken").read_text().splitlines()]
    assert not (tmp_path / "wrong").exists()
    assert len(slots) >= 222
    assert set(slots) == {0, 1, 2, 3}
    assert set(slots[-5:]) <= {0, 1}


def test_an_input_called_slot_wins_in_the_command(cli):
    done = cli("run --product slot=a,b -j 1 --env S={{slot}}", "sh", "-c", "echo {{slot}} $S")
    assert done.stdout == "a 0\nb 0\n"


@pytest.mark.parametrize("flags", ["kubernetes --image i", "agent --task-type t --agents a.yaml"])
def test_other_executors_refuse_a_slot(cli, flags):
    assert "{{slot}} has a value only" in cli.refused(f"run --range 1 --executor {flags}", "echo", "{{slot}}")


def test_agents_refuse_a_number_of_slots(cli):
    flags = "run --range 1 --executor agent --task-type t --agents a.yaml --slots 2"
    assert "runs on agents" in cli.refused(flags, "true")


def test_a_host_refuses_a_slot_that_its_executor_lacks(prefix):
    with Host(SimulatedPods(run=lambda *_: {})) as host, pytest.raises(ValueError, match="has a value only"):
        host.submit(make_spec(prefix, ["echo", "{{slot}}"]))


def test_the_rate_spaces_the_attempts_of_a_batch(executor, prefix):
    spec = make_spec(prefix, ["true"], items=range(6), batch=6, rate="10/s")
    drive(executor, spec)
    starts = [record(spec, index).span.started_at for index in range(6)]
    assert starts[-1] - starts[0] > 0.3


def test_the_rate_counts_retries_on_any_executor(prefix):
    starts = []

    def fails_once(spec, index, inputs):
        starts.append((pods.clock(), index))
        if [each for _, each in starts].count(index) == 1:
            raise ValueError
        return {}

    pods, task = SimulatedPods(run=fails_once), Task(command=["true"], inputs={"x": "int"})
    spec = ArraySpec(
        name="m", task=task, items={"x": [1, 2, 3, 4]}, output_prefix=str(prefix), retries=1, rate="1/m"
    )
    with Host(pods) as host:
        assert host.submit(spec).wait(30).phase.name == "SUCCEEDED"
    assert [round(later - earlier) for (earlier, _), (later, _) in pairwise(starts)] == [60] * 7
