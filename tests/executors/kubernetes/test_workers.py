"""Maps on worker pods, on the real cluster."""

import threading

from arraynode import ArraySpec, MapPhase, Task
from arraynode.core.pod import PodOptions
from arraynode.executors.kubernetes import KubernetesExecutor
from tests.executors.kubernetes.test_on_cluster import Host, wait_for

HELD = "trap 'exit 1' TERM; echo up; while [ ! -e /tmp/go ]; do sleep 0.1; done"


def worker_map(cluster, script, items, pod=None, **policy):
    images = {"image": cluster.busybox_image, "copilot_image": cluster.copilot_image}
    return ArraySpec(
        name="workers",
        task=Task(command=["sh", "-c", script], inputs={"n": "int"}),
        items=items,
        output_prefix=cluster.prefix,
        batch="auto",
        pod=PodOptions(storage_secret=cluster.storage_secret, **images, **pod or {}),
        **policy,
    )


def printed(host):
    return [result.outputs["stdout"].split() for result in host.node.results(host.status)]


def labels(host):
    return [subtask.phase.label for subtask in host.status.subtasks()]


def until(host, condition):
    wait_for(lambda: host.is_done() or condition())
    assert condition(), host.status.reason


def pod_names(cluster):
    return sorted(pod["metadata"]["name"] for pod in cluster.pods())


def release(cluster, name):
    cluster.kubectl("exec", name, "--container=task", "--", "touch", "/tmp/go")


def test_slow_items_in_a_row_fill_every_slot_and_the_workers_outlast_a_pause_in_their_stream(cluster):
    resumed = threading.Event()

    def rows():
        yield from ({"n": n} for n in range(60))
        resumed.wait()
        yield from ({"n": n} for n in range(60, 70))

    script = f"case {{{{n}}}} in 2[0-3]) {{ {HELD}; }} >&2;; esac; echo $(hostname) {{{{slot}}}} $GPU"
    spec = worker_map(cluster, script, rows(), {"env": {"GPU": "{{slot}}"}}, parallelism=2, slots=2)
    with KubernetesExecutor(namespace=cluster.namespace) as executor:
        host = Host(spec, executor)
        try:
            until(host, lambda: labels(host)[20:24] == ["running"] * 4)
            for name in (names := pod_names(cluster)):
                release(cluster, name)
            until(host, lambda: labels(host) == ["succeeded"] * 60)
        finally:
            resumed.set()
        wait_for(host.is_done)
    assert (host.status.phase, cluster.pods()) == (MapPhase.SUCCEEDED, [])
    assert sorted(printed(host)[20:24]) == [[name, slot, slot] for name in names for slot in "01"]
    assert {words[0] for words in printed(host)[60:]} <= set(names)


def test_a_new_host_adopts_a_worker_and_only_the_item_that_ran_pays_for_a_deleted_one(cluster):
    script = f"case {{{{n}}}}-$ARRAYNODE_ATTEMPT in [13]-0) {{ {HELD}; }} >&2; rm /tmp/go;; esac; hostname"
    spec = worker_map(cluster, script, {"n": range(6)}, parallelism=1)
    with KubernetesExecutor(namespace=cluster.namespace) as executor:
        first = Host(spec, executor)
        until(first, lambda: labels(first)[1] == "running")
    [name] = pod_names(cluster)
    release(cluster, name)
    with KubernetesExecutor(namespace=cluster.namespace) as executor:
        host = Host(spec, executor)
        host.status = first.status
        until(host, lambda: labels(host)[3] == "running")
        wait_for(lambda: cluster.kubectl("logs", name, "--container=task").split().count("up") == 2)
        cluster.kubectl("delete", "pod", name, "--wait=false")
        wait_for(host.is_done)
    assert (host.status.phase, cluster.pods()) == (MapPhase.SUCCEEDED, [])
    assert [words == [name] for words in printed(host)] == [True] * 3 + [False] * 3
    assert [subtask.attempt for subtask in host.status.subtasks()] == [0, 0, 0, 1, 0, 0]


def test_an_item_that_is_killed_for_memory_gets_more_alone_and_its_neighbour_does_not_pay(cluster):
    # At their first attempts, the two items wait for each other.
    script = (
        "await() { until [ -e /tmp/$1 -o $ARRAYNODE_ATTEMPT != 0 ]; do sleep 0.1; done; }; touch /tmp/{{n}};"
        " if [ {{n}} = 0 ]; then await 1; dd if=/dev/zero of=/dev/null bs=40M count=1; touch /tmp/over;"
        " else await over; fi; cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; true"
    )
    pod = {"resources": {"memory": "32Mi"}, "max_memory": "64Mi"}
    spec = worker_map(cluster, script, {"n": [0, 1]}, pod, parallelism=1, slots=2, system_retries=0)
    with KubernetesExecutor(namespace=cluster.namespace) as executor:
        wait_for((host := Host(spec, executor)).is_done)
    assert (host.status.phase, cluster.pods()) == (MapPhase.SUCCEEDED, []), host.status.reason
    assert printed(host) == [[str(64 << 20)], [str(32 << 20)]]
    assert [subtask.attempt for subtask in host.status.subtasks()] == [2, 1]
