"""Maps over agents, run by the controller against the real API server and S3."""

import json

import pytest

from arraynode.kube.client import ApiError
from tests.controller.test_controller import rig as rig
from tests.executors.agents.connectors import Warehouse, agents_file, running, squared
from tests.executors.agents.servers import ConnectorServer
from tests.waiting import until

ON_AGENT = {"image": None, "command": None, "agent": {"taskType": "square"}, "outputs": {"square": "int"}}


def test_a_map_runs_on_an_agent_and_a_deletion_between_controllers_leaves_no_job(rig, cluster, tmp_path):
    warehouse = Warehouse(lambda job: running(job) if job.template.id.name == "slow" else squared(job))
    with ConnectorServer(warehouse) as server:
        agents = str(agents_file(tmp_path, server))
        with rig.controller(agents=agents):
            rig.create("quick", **ON_AGENT)
            rig.create("slow", **ON_AGENT)
            rig.wait("quick", "Succeeded")
            until(lambda: rig.get("slow").get("status", {}).get("running") == 2)
        rig.patch("slow/status", {"status": {"waiting": "the agent was down"}})
        cluster.kubectl("delete", "arraynode", "slow", "--wait=false")
        rig.start(agents=agents)
        cluster.kubectl("wait", "arraynode/slow", "--for=delete", "--timeout=120s")
    assert (warehouse.items, warehouse.live, cluster.pods()) == ([0, 0, 1, 1], [], [])
    results = cluster.s3.cat_file(f"{rig.allowed}/quick/results.jsonl").splitlines()
    assert [json.loads(line)["outputs"] for line in results] == [{"square": 0}, {"square": 1}]


def test_deleting_a_stalled_map_ends_its_own_remote_jobs_and_no_others(rig, cluster, tmp_path):
    warehouse, stalled = Warehouse(running), ("damaged", "forbidden", "ownerless")
    with ConnectorServer(warehouse) as server:
        agents = str(agents_file(tmp_path, server))
        with rig.controller(agents=agents):
            for name in stalled:
                rig.create(name, **ON_AGENT, batch=2, items={"range": 4})
            until(lambda: all(rig.get(name).get("status", {}).get("running") == 2 for name in stalled))
        rig.create("copy", **ON_AGENT, outputPrefix=f"{rig.allowed}/damaged")
        rig.patch("copy/status", {"status": rig.get("damaged")["status"]})
        rig.patch("damaged/status", {"status": {"state": {"checksum": "0"}}})
        cluster.s3.rm(f"{rig.allowed}/ownerless/owner.json")

        rig.start(agents=agents, allow_prefixes=[f"{rig.allowed}/damaged", f"{rig.allowed}/ownerless"])
        rig.wait("copy", "Stalled")
        rig.delete("copy")
        assert len(warehouse.live) == 6
        cluster.kubectl("wait", "arraynodes", *stalled, "--for=condition=Stalled")
        cluster.kubectl("delete", "arraynodes", *stalled, "--timeout=60s")
        assert (len(warehouse.items), warehouse.live) == (6, [])


def test_a_map_needs_a_command_or_a_controller_with_agents(rig):
    with pytest.raises(ApiError, match="command is missing"):
        rig.create("neither", command=None)
    rig.start()
    rig.create("refused", **ON_AGENT)
    assert "without --agents" in rig.wait("refused", "Failed")["reason"]


def test_a_stalled_map_ends_its_remote_jobs_at_its_deadline_and_fails_once_mended(rig, tmp_path):
    with ConnectorServer(warehouse := Warehouse(running)) as server:
        agents = str(agents_file(tmp_path, server))
        with rig.controller(agents=agents):
            rig.create("m", **ON_AGENT)
            until(lambda: rig.get("m").get("status", {}).get("running") == 2)
        owner = rig.cluster.s3.cat_file(url := f"{rig.allowed}/m/owner.json")
        rig.cluster.s3.rm(url)
        rig.start(agents=agents)
        rig.wait("m", "Stalled")
        rig.patch("m", {"spec": {"activeDeadlineSeconds": 1}})
        until(lambda: not warehouse.live)
        rig.cluster.s3.pipe_file(url, owner)
        assert rig.wait("m", "Complete")["reason"].startswith("DeadlineExceeded")
    assert warehouse.items == [0, 1]
    assert rig.cluster.s3.exists(f"{rig.allowed}/m/final-status.json")
