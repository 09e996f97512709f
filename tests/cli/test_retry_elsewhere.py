"""`retry`, `scale` and `--publish` where the tasks are not local processes."""

from tests.cli.shell import sh
from tests.executors.agents.connectors import Warehouse, agents_file, running, squared
from tests.executors.agents.servers import ConnectorServer
from tests.waiting import until


def test_a_map_over_agents_is_scaled_aborted_and_retried(cli):
    warehouse = Warehouse(lambda job: running(job) if job.item else squared(job))
    with ConnectorServer(warehouse) as server:
        agents_file(cli.cwd, server)
        run = (
            "run --dir run --executor agent --agents agents.yaml --task-type square --range 5 -j 1"
            " --output square:int --publish square=out/{{item}}"
        )
        runner = cli.start(run)
        until(lambda: warehouse.live == [1])
        cli("scale run 3")
        until(lambda: warehouse.live == [1, 2, 3])
        cli("abort run")
        assert runner.wait() == 1
        warehouse.answer = squared
        assert "slot" in cli.refused("retry run", "echo", "{{slot}}")
        cli("retry run --env MODE=fast")
        assert "that stays" in cli(run).stderr
    assert warehouse.items == [0, 1, 1, 2, 2, 3, 3, 4]
    assert [(cli.cwd / f"out/{item}").read_text() for item in range(5)] == ["0", "1", "4", "9", "16"]


def test_a_retry_gives_pods_new_memory_and_publishes_from_the_bucket(pods, cli, cluster):
    limit = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes > {{outputs.limit}}"
    cli(
        f"{pods.with_copilot} --range 2 --batch 2 --memory 32Mi --max-memory 40Mi --min-success-ratio 0.5"
        " --output limit:file --publish limit=out/{{item}}",
        *sh(f"{limit}; [ {{{{item}}}} = $ARRAYNODE_ATTEMPT ]"),
    )
    cli("retry run --memory 48Mi")
    assert [int((cli.cwd / f"out/{item}").read_text()) for item in range(2)] == [32 << 20, 48 << 20]
    assert b'"failed"' not in cluster.s3.cat_file(f"{cluster.prefix}/results.jsonl")
    assert pods.names() == []
