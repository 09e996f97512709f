"""A host keeps nothing of a map that is done. ARRAYNODE_TEST_MAPS=1000 runs these at full size."""

import os
from functools import partial

import psutil
import pytest

from arraynode import (
    AgentExecutor,
    AgentOptions,
    AgentRegistry,
    ArraySpec,
    Host,
    KubernetesExecutor,
    LocalExecutor,
    MapPhase,
    PodOptions,
    Task,
)
from tests.waiting import until

MAPS = int(os.environ.get("ARRAYNODE_TEST_MAPS", "30"))
AT_ONCE = 10
ECHO = Task(command=["echo", "{{item}}"], inputs={"item": "int"})

pytestmark = pytest.mark.timeout(300 + MAPS * 3)


def held():
    me = psutil.Process()
    return {
        "threads": me.num_threads(),
        "children": len(me.children(recursive=True)),
        "descriptors": me.num_fds(),
    }


def check_nothing_piles_up(executor, folder, task=ECHO, **fields):
    new_spec = partial(ArraySpec, task=task, items={"item": [1]}, **fields)
    with executor, Host(executor, folder / "maps.db") as host:
        for first in range(0, MAPS, AT_ONCE):
            names = [f"map-{n}" for n in range(first, first + AT_ONCE)]
            runs = [host.submit(new_spec(name=name, output_prefix=str(folder / name))) for name in names]
            assert {run.wait().phase for run in runs} == {MapPhase.SUCCEEDED}
            if not first:
                after_ten = held()
        try:
            until(lambda: all(count <= after_ten[name] for name, count in held().items()), seconds=30)
        finally:
            print(f"after 10 maps: {after_ten}; after {MAPS}: {held()}")


def test_on_local_processes(tmp_path):
    check_nothing_piles_up(LocalExecutor(), tmp_path)


def test_on_pods(cluster, tmp_path):
    executor = KubernetesExecutor(namespace=cluster.namespace, kubeconfig=cluster.kubeconfig)
    check_nothing_piles_up(executor, tmp_path, pod=PodOptions(image=cluster.busybox_image))


def test_on_agents(tmp_path):
    from tests.executors.agents.connectors import Warehouse, agents_file
    from tests.executors.agents.servers import ConnectorServer

    with ConnectorServer(Warehouse()) as server, AgentRegistry(agents_file(tmp_path, server)) as registry:
        task = Task(inputs={"item": "int"}, outputs={"square": "int"})
        check_nothing_piles_up(AgentExecutor(registry), tmp_path, task, agent=AgentOptions("square"))
