"""One map through the commands, on a real Slurm, while everything goes wrong."""

import shlex
import sys

from tests.cli.shell import sh
from tests.waiting import until

EAT = shlex.quote("b'x' * (150 << 20)")
SCRIPT = f"""echo {{{{item}}}}:$ARRAYNODE_ATTEMPT >> ran
test {{{{item}}}} != 101 || {sys.executable} -c {EAT}
if [ $(( {{{{item}}}} % 16 )) = 3 ]; then
    echo "$SLURM_ARRAY_JOB_ID"_$SLURM_ARRAY_TASK_ID $SLURMD_NODENAME > held-{{{{item}}}}
    while [ ! -e go ]; do sleep 0.2; done
fi
echo $(( {{{{item}}}} * {{{{item}}}} )) $SLURM_MEM_PER_NODE"""


def test_200_items_finish_rightly(cli, start_slurm, tmp_path):
    slurm = start_slurm("MessageTimeout=3")
    flags = "--range 200 --batch 16 -j 13 --memory 120Mi --max-memory 1Gi"
    runner = cli.start(f"run --dir run --executor slurm {flags}", *sh(SCRIPT))

    def held():
        jobs = {int(path.name[5:]): path.read_text().split() for path in tmp_path.glob("held-*")}
        return len(jobs) == 8 and all(jobs.values()) and jobs

    jobs = until(held)
    assert len(set(slurm.queue("%j"))) == 2
    cancelled = min(item for item, (_, node) in jobs.items() if node == "n1")
    lost = [item for item, (_, node) in jobs.items() if node == "n2"]
    slurm.run("scancel", jobs[cancelled][0])
    slurm.set_down("n2")
    until(lambda: any("-1+" in name for name in slurm.queue("%j")), pause_seconds=0.3)
    slurm.stop_controller()
    until(lambda: "squeue" in (cli.status()["waiting"] or ""), pause_seconds=0.3)
    slurm.start_controller()
    until(lambda: "squeue" not in (cli.status()["waiting"] or ""), pause_seconds=0.3)
    runner.kill()
    runner.wait()
    cli.go()
    # The second array begins with no runner.
    until((tmp_path / "held-179").exists)

    printed = cli("resume run").stdout.splitlines()
    assert printed == [f"{n * n} {240 if n == 101 else 120}" for n in range(200)]
    ran = (tmp_path / "ran").read_text().split()
    assert len(ran) == len(set(ran))
    items = [int(attempt.split(":")[0]) for attempt in ran]
    assert {item for item in items if items.count(item) > 1} >= {cancelled, *lost, 101}
    assert slurm.queue() == []
