"""Maps on a real cluster that injects sidecars and loses nodes."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from arraynode.storage.records.archive import Archive
from copilot.formats.records import Commit
from tests.cli.pods import until

PROXY = "trap 'exit 7' TERM; sleep 600 & wait"


@pytest.mark.parametrize("has_copilot", [False, True])
def test_containers_that_a_webhook_injects_have_no_say(pods, cli, webhook, has_copilot):
    webhook.inject("a-proxy", PROXY, first=True)
    webhook.inject("z-crash", "exit 9")
    webhook.inject("native", PROXY, kind="native", first=has_copilot)
    webhook.inject("init", "true", kind="init", first=not has_copilot)
    flags = f"{pods.with_copilot} --output n:optional[int]" if has_copilot else pods.plain
    runner = pods.start(f"{flags} --range 2 -j 2 --min-success-ratio 0.5", "exit $(( {{item}} * 3 ))")
    assert "exit code 3: item 1" in pods.ended(runner)[1]
    assert [(each["phase"], each["attempts"]) for each in cli.results()] == [("succeeded", 1), ("failed", 1)]


def test_a_command_with_no_shell_keeps_its_variables_and_fails_if_its_log_is_rotated(pods, cli, cluster):
    # The kubelet looks at the sizes of logs every 10 s. The first item waits until it is told to go on.
    script = 'if (ENVIRON["ARRAYNODE_INDEX"] == 1) { print ENVIRON["a.b"]; exit }'
    script += 'for (; n < 11000; n++) printf "%1000s\\n", n; '
    script += 'fflush(); while (system("sleep 0.2; test -e /tmp/go")); print "tail"'
    flags = f"{pods.plain} --copilot-image {cluster.copilot_image} --range 2 -j 1 --env a.b=kept"
    flags += " --min-success-ratio 0.5"
    runner = cli.start(flags, "awk", f"BEGIN {{ {script} }}")
    until(lambda: pods.names() or runner.poll() is not None)
    assert runner.poll() is None, runner.communicate()
    [pod] = pods.names()
    until(lambda: "startedAt" in str(cluster.pods()[0]["status"].get("containerStatuses")))
    until(lambda: not cluster.kubectl("logs", pod, "--limit-bytes=9").startswith("arraynode"))
    pods.go(pod)
    stdout, stderr = pods.ended(runner)
    assert (stdout, "its log was rotated" in stderr) == ("kept\n", True)


def test_the_static_shell_does_not_hide_a_missing_program(pods, cli, cluster):
    runner = cli.start(
        f"{pods.plain} --copilot-image {cluster.copilot_image} --range 1 --retries 1", "absent"
    )
    assert "the command cannot be run" in pods.ended(runner, code=1)[1]


def start_on_a_lost_node(pods, webhook, flags, script):
    """The first pod is bound to a node with no kubelet. A finalizer keeps Kubernetes from removing it."""
    webhook.patches = [
        {"op": "add", "path": "/spec/nodeName", "value": pods.cluster.absent_node},
        {"op": "add", "path": "/metadata/finalizers", "value": ["arraynode.dev/test"]},
    ]
    runner = pods.start(flags, script)
    until(pods.names)
    webhook.patches = []
    return runner, *pods.names()


def fall_silent(cluster, pod, seconds_ago):
    """What the node controller does to the pods of a node that it no longer hears from."""
    since = f"{datetime.now(UTC) - timedelta(seconds=seconds_ago):%FT%TZ}"
    conditions = [
        {"type": "Ready", "status": "False", "lastTransitionTime": since},
        {"type": "ContainersReady", "status": "True"},
    ]
    patch = json.dumps({"status": {"conditions": conditions}})
    cluster.kubectl("patch", "pod", pod, "--subresource=status", "--patch", patch)


def test_a_batch_on_a_lost_node_is_abandoned_and_its_late_commits_replace_nothing(
    pods, cli, cluster, webhook
):
    flags = f"{pods.with_copilot} --range 2 -j 1 --batch 2 --output n:int"
    runner, pod = start_on_a_lost_node(pods, webhook, flags, "echo {{item}} > {{outputs.n}}")
    fall_silent(cluster, pod, 10)
    pods.waits_for(runner, f"pod {pod} is on node {cluster.absent_node}, which does not answer")
    fall_silent(cluster, pod, 400)
    stderr = runner.communicate(timeout=240)[1]
    assert runner.returncode == 0, stderr
    assert [
        (each["metadata"]["name"], "deletionTimestamp" in each["metadata"]) for each in cluster.pods()
    ] == [(pod, True)]
    with Archive(cluster.prefix, writable=True) as archive:
        for index in range(2):
            archive.save(index, 0, None, None, Commit({"n": 99}))
    assert [(each["outputs"], each["attempts"]) for each in cli.results()] == [({"n": 0}, 2), ({"n": 1}, 2)]


def test_abort_ends_and_names_a_pod_that_is_stuck_in_terminating(pods, cli, cluster, webhook, tmp_path):
    (template := tmp_path / "pod.json").write_text('{"spec": {"terminationGracePeriodSeconds": 1}}')
    flags = f"{pods.plain} --range 1 --start-timeout 2s --pod-template {template}"
    runner, pod = start_on_a_lost_node(pods, webhook, flags, "sleep 600")
    runner.kill()
    runner.communicate()
    stderr = (abort := cli.start("abort run")).communicate(timeout=240)[1]
    assert (abort.returncode, pods.names()) == (0, [pod])
    assert f"abandoned, and may still exist: pod {pod}" in stderr
