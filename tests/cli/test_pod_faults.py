"""Maps on a real cluster, when things go wrong. Each ends right and leaves no pod."""

import json
import time
from datetime import datetime

import pytest

from tests.cli.pods import FIRST_HANGS, HELD, until

ANSWER = "echo $ARRAYNODE_ATTEMPT > {{outputs.n}}"
SPOT = "--range 1 --interruptible --spot-selector pool=absent"


def test_a_deleted_pod_is_run_again_and_spends_no_retry(pods, cluster):
    runner = pods.start(f"{pods.plain} --range 1", f"{FIRST_HANGS}; echo done")
    cluster.kubectl("delete", "pod", *pods.running(1), "--wait=false")
    assert pods.ended(runner)[0] == "up\ndone\n"
    assert pods.attempts() == [2]


def test_an_evicted_pod_that_exits_0_has_not_succeeded(pods):
    runner = pods.start(f"{pods.plain} --range 1", f"{FIRST_HANGS}; echo done")
    pods.evict(*pods.running(1))
    assert pods.ended(runner)[0] == "up\ndone\n"
    assert pods.attempts() == [2]


def test_an_evicted_pod_that_exits_0_commits_none_of_its_outputs(pods, cli, cluster):
    runner = pods.start(f"{pods.with_copilot} --range 1 --output n:int", f"{ANSWER}; {FIRST_HANGS}; true")
    pods.evict(*pods.running(1))
    pods.ended(runner)
    assert cli.results()[0]["outputs"] == {"n": 1}
    assert not cluster.s3.exists(f"{cluster.prefix}/0/0/outputs.json")


@pytest.mark.parametrize("outputs", ["", "--output n:optional[int]"])
def test_running_out_of_memory_is_the_tasks_failure_even_if_it_exits_0(pods, cli, outputs):
    script = "[ $ARRAYNODE_ATTEMPT = 0 ] && dd if=/dev/zero of=/dev/null bs=200M count=1; exit 0"
    runner = pods.start(f"{pods.with_copilot} --range 1 --memory 32Mi {outputs}", script)
    assert "out of memory: item 0" in pods.ended(runner, code=1)[1]
    assert pods.attempts() == [1]


def test_a_quota_of_2_pods_makes_the_map_wait_and_spends_nothing(pods, cluster):
    cluster.kubectl("create", "quota", "two", "--hard=pods=2")
    until(lambda: cluster.kubectl("get", "quota", "two", "--output=jsonpath={.status.hard}"))
    flags = f"{pods.plain} --range 4 -j 4 --system-retries 0"
    runner = pods.start(flags, HELD)
    pods.waits_for(runner, "quota")
    first = pods.running(2)
    assert len(first) == 2
    for name in first:
        pods.go(name)
    until(lambda: not set(first) & set(pods.names()))
    for name in pods.running(2):
        pods.go(name)
    pods.ended(runner)
    assert pods.attempts() == [1] * 4


def test_the_map_waits_while_the_api_server_is_out_of_reach(pods, api_proxy):
    flags = f"{pods.plain} --range 2 -j 1 --system-retries 0"
    runner = pods.start(flags, "[ {{item}} = 1 ] && exit; " + HELD)
    (name,) = pods.running(1)
    api_proxy.cut()
    pods.go(name)
    pods.waits_for(runner, "out of reach")
    api_proxy.restore()
    assert pods.ended(runner)[0] == "up\n"
    assert pods.attempts() == [1, 1]


def test_the_map_waits_while_storage_is_out_of_reach(pods, cli, s3_proxy):
    flags = f"{pods.with_copilot} --storage-secret {s3_proxy.storage_secret} --range 1 --output n:int"
    s3_proxy.cut()
    runner = pods.start(f"{flags} --system-retries 0", f"{HELD}; {ANSWER}")
    assert "out of reach" in runner.stderr.readline()
    s3_proxy.restore()
    (name,) = pods.running(1)
    s3_proxy.cut()
    pods.go(name)
    time.sleep(10)
    assert (cli.status()["phase"], runner.poll()) == ("running", None)
    s3_proxy.restore()
    assert pods.ended(runner)[0] == "up\n"
    assert [(result["attempts"], result["outputs"]) for result in cli.results()] == [(1, {"n": 0})]


def test_without_a_spot_node_the_map_times_out_and_then_succeeds_off_spot(pods):
    runner = pods.start(f"{pods.plain} {SPOT} --unschedulable-timeout 2s", "echo $ARRAYNODE_ATTEMPT")
    assert pods.ended(runner)[0] == "1\n"


def test_the_spot_timeout_can_be_off_and_does_not_fire_early(pods, cluster):
    runner = pods.start(f"{pods.plain} {SPOT} --unschedulable-timeout off", "true")
    pods.waits_for(runner, "selector")
    (pod,) = cluster.pods()
    assert "interruptible" in pod["metadata"]["labels"]
    time.sleep(5)
    assert (pods.names(), pods.attempts()) == ([pod["metadata"]["name"]], [1])
    runner.kill()
    runner.wait()

    born = datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
    limit = round(time.time() - born) + 10
    runner = pods.start(f"{pods.plain} {SPOT} --unschedulable-timeout {limit}s", "true")
    until(lambda: pod["metadata"]["name"] not in pods.names())
    assert time.time() >= born + limit, "it fired under the timeout"
    pods.ended(runner)
    assert pods.attempts() == [2]


def test_an_invalid_image_name_fails_the_whole_map_at_once(pods, cli):
    runner = pods.start(f"{pods.plain} --image localhost/Not_Valid:: --range 50 -j 1 --retries 3", "true")
    assert "image name" in pods.ended(runner, code=1)[1]
    assert sum(pods.attempts()) == 1


@pytest.mark.parametrize("verbs", ["get,list,watch,delete,patch", "get"])
def test_a_missing_permission_fails_the_whole_map_at_once(pods, cluster, tmp_path, monkeypatch, verbs):
    cluster.kubectl("create", "role", "partial", f"--verb={verbs}", "--resource=pods,pods/log")
    account = f"--serviceaccount={cluster.namespace}:default"
    cluster.kubectl("create", "rolebinding", "partial", "--role=partial", account)
    config = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", "default").strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    runner = pods.start(f"{pods.plain} --range 50 -j 1 --retries 3", "true")
    assert "permission" in pods.ended(runner, code=1)[1]
    assert sum(pods.attempts()) <= 1


def test_an_image_that_cannot_be_pulled_is_named_and_follows_the_start_timeout(pods):
    flags = f"{pods.plain} --image localhost/absent:1 --range 1 --system-retries 1 --start-timeout"
    runner = pods.start(f"{flags} off", "true")
    pods.waits_for(runner, "localhost/absent:1")
    runner.kill()
    runner.wait()
    assert "did not start in time: item 0" in pods.ended(pods.start(f"{flags} 2s", "true"), code=1)[1]
    assert pods.attempts() == [2]
