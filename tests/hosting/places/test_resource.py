"""The commands on a resource and on its prefix, for a user who may edit the namespace and read the bucket."""

import os
from types import SimpleNamespace

import pytest

from arraynode import Run
from arraynode.hosting.places import resource
from arraynode.kube.client import ApiError
from tests.cluster.controller import DeployedController, eventually
from tests.cluster.witnesses import PodWitness
from tests.controller.test_controller import UNSCHEDULABLE
from tests.controller.test_controller import rig as rig
from tests.controller.test_runbook import keys_of_a_reader, kubeconfig_of_an_editor
from tests.controller.test_steering import Map

SCRIPT = "echo out {{index}}; case {{index}} in 1|3) [ $MENDED ] || { echo no luck >&2; exit 3; }; esac"
GATED = "echo early; until [ -e /go ]; do sleep 0.2; done; echo late; [ {{index}} = 0 ] || sleep 600"


def test_a_user_reads_and_steers_resources_and_then_reads_their_prefixes(cluster, cli, tmp_path):
    space, prefix = f"-n {cluster.namespace}", f"{cluster.prefix}/some"
    with DeployedController(cluster) as controller, PodWitness(cluster) as pods:
        quick_end = {"spec": {"terminationGracePeriodSeconds": 1}}
        cluster.apply(
            controller.map("some", 4, SCRIPT, keepGoing=True, env={"TOKEN": "hunter2"}),
            controller.map("gated", 2, GATED, podTemplate=quick_end),
            controller.map("idle", 2, suspend=True),
            controller.map("refused", 1, "echo {{nothing}}"),
        )
        limited = (
            os.environ | kubeconfig_of_an_editor(cluster, tmp_path / "kubeconfig") | keys_of_a_reader(cluster)
        )

        def user(flags, *command, code=0):
            return cli(f"{flags} {space}", *command, code=code, env=limited)

        def run(name):
            return Run.open(f"arraynode/{name}", namespace=cluster.namespace)

        some = run("some")
        assert [result.phase.label for result in some.follow()] == ["succeeded", "failed"] * 2
        assert "exit code 3: items 1, 3\n" in user("status arraynode/some").stdout
        assert user("logs arraynode/some 3").stdout == "out 3\nno luck\n"
        assert user("results arraynode/some --usage").stdout.count('"usage": {"seconds": ') == 4
        assert "nothing" in run("refused").wait(60).reason
        with pytest.raises(ValueError, match=r"has not begun: .*nothing"):
            run("refused").results()
        listed = [" ".join(line.split()[:4]) for line in user("ls").stdout.splitlines()]
        assert listed[1:] == [
            "arraynode/idle suspended: 2 items,",
            "arraynode/refused failed: 0 items",
            "arraynode/some failed: 4 items,",
        ]

        eventually(lambda: 0 in pods.running("gated"))
        follower = cli.start(f"logs arraynode/gated 0 --follow {space}", env=limited)
        assert follower.stdout.readline() == "early\n"
        cluster.kubectl("exec", pods.running("gated")[0], "--", "touch", "/go")
        assert (follower.stdout.read(), follower.wait()) == ("late\n", 0)
        assert "has not ended" in user("rm arraynode/gated", code=2).stderr
        eventually(lambda: [each.index for each in run("gated").longest_running()] == [1])
        shown = cluster.kubectl("get", "arraynode", "gated", "-o=jsonpath={.status.longestRunning[*].index}")
        assert (shown, user("abort arraynode/gated --only 1").stderr) == ("1", "aborted: item 1\n")
        run("gated").wait(60)
        run("gated").retry()
        eventually(lambda: [each[:2] for each in run("gated").longest_running()] == [(1, 1)])
        assert "aborted: 2 items, 1 succeeded, 1 aborted" in user("abort arraynode/gated").stderr

        with pytest.raises(ValueError, match="the API server says"):
            some.retry(system_retries=9)
        printed = "out 0\nout 1\nout 2\nout 3\n"
        assert user("retry arraynode/some --memory 64Mi --env MENDED=1").stdout == printed
        assert user("retry arraynode/some --only 2 --force").stdout == printed
        again = [key for key in sorted(pods.created.values()) if key[2]]
        assert again == [("gated", 1, 1), ("some", 1, 1), ("some", 2, 1), ("some", 3, 1)]
        assert some.spec.pod.resources == {"memory": "64Mi"}
        assert user("run --items-from arraynode/some --dir next", "echo", "{{item}}").stdout == printed

        idle = run("idle")
        idle.scale(1)
        assert (idle.spec.parallelism, idle.spec.suspend) == (1, True)
        cluster.kubectl("delete", "arraynode", "idle", "--timeout=1m")
        assert idle.wait(60).reason == "the resource was deleted"

        assert "arraynode: " in user("rm arraynode/some --data", code=2).stderr
        assert user("rm arraynode/some").stderr == f"its data stays in {prefix}\n"
        cli(f"rm arraynode/gated --data {space}")
        expiry = '{"spec": {"ttlSecondsAfterFinished": 0}}'
        cluster.kubectl("patch", "arraynode", "refused", "--type=merge", "--patch", expiry)
        eventually(lambda: not cluster.kubectl("get", "arraynodes", "-o=name"))

    with pytest.raises(ValueError, match="there is no arraynode/some in the namespace"):
        run("some")
    assert user(f"results {prefix} --field stdout").stdout == printed
    assert b"hunter2" not in cluster.s3.cat(f"{prefix}/final-status.json")
    cli(f"rm --data {prefix}")
    assert not cluster.s3.find(prefix)
    assert not cluster.s3.find(f"{cluster.prefix}/gated")


def opened(rig, name):
    return Run.open(f"arraynode/{name}", namespace=rig.cluster.namespace)


def test_a_wait_outlasts_an_outage_and_a_change_does_not_pass_for_made(rig, api_proxy):
    Map(rig, "m", items={"range": 0}).create()
    run = opened(rig, "m")
    api_proxy.cut()
    with pytest.raises(TimeoutError):
        run.wait(0.5)
    assert run.status.waiting.startswith("the API server is out of reach")
    with pytest.raises(ConnectionError):
        run.abort()
    api_proxy.restore()
    rig.start(default_prefix=rig.allowed)
    assert run.wait(60).phase.label == "succeeded"


def test_a_retry_that_an_apply_overtakes_is_noticed(rig):
    with rig.controller(default_prefix=rig.allowed):
        m = Map(rig, "m", abort=True).create()
        m.ended("Aborted")
    run = opened(rig, "m")
    run.retry(image="mended")
    m.patch(retry=0)
    with pytest.raises(ValueError, match=r"lowered spec\.retry"):
        run.wait(60)
    run.retry(image="newer", retries=2)
    m.patch(image="first")
    rig.start()
    with pytest.raises(ValueError, match="began with other image: abort and retry it"):
        run.wait(60)
    assert (run.status.generation, run.spec.pod.image) == (1, "first")


def test_one_map_is_resumed_stalled_aborted_mended_and_reported(rig, cluster, cli, tmp_path):
    def user(flags, *command, code=0):
        return cli(f"{flags} arraynode/m -n {cluster.namespace}", *command, code=code)

    m = Map(rig, "m", items={"range": 1}, image="unknown.invalid/x", suspend=True)
    m.document["spec"]["podTemplate"] = {"spec": {"schedulingGates": [{"name": "example.com/gate"}]}}
    with rig.controller(default_prefix=rig.allowed):
        m.create().shows(waiting="the map is suspended")
        user("resume")
        m.pods(1)
        user("suspend")
        assert rig.get("m")["spec"]["suspend"]
    with rig.controller(allow_prefixes=[f"{rig.allowed}/other"]):
        rig.wait("m", "Stalled")
        assert "under no --allow-prefix" in user("status").stdout
        opened(rig, "m").abort()
        m.pods(0)
        assert "ends once it is mended" in m.shows(phase="Running")["waiting"]
    rig.start()
    assert Run.open(m.ended("Aborted")["outputPrefix"]).status.reason == "spec.abort was set"

    retry = cli.start(
        f"retry arraynode/m -n {cluster.namespace} --image {cluster.busybox_image}", "echo", "new"
    )
    [pod] = m.pods(1)
    cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--patch", '{"spec": {"schedulingGates": null}}')
    assert (retry.stdout.read(), retry.wait()) == ("new\n", 0)
    assert "succeeded" in user("results --format csv").stdout.splitlines()[1]
    user(f"report -o {tmp_path}/page.html")
    assert "echo new" in (tmp_path / "page.html").read_text()


def test_a_map_that_is_deleted_while_it_waits_leaves_its_final_status(rig, cluster):
    rig.start()
    rig.create("unplaced", podTemplate=UNSCHEDULABLE)
    eventually(lambda: "not scheduled" in rig.get("unplaced").get("status", {}).get("waiting", ""))
    cluster.kubectl("create", "quota", "pods", "--hard=pods=0")
    rig.create("over")
    eventually(lambda: "quota" in rig.get("over").get("status", {}).get("waiting", ""))
    cluster.kubectl("delete", "arraynodes", "--all", "--timeout=1m")
    for name in ("unplaced", "over"):
        assert Run.open(f"{rig.allowed}/{name}").status.reason == "the resource was deleted"


def test_a_reader_waits_out_what_the_controller_would_and_no_other_refusal(monkeypatch):
    def refuse(_path):
        raise refusal

    monkeypatch.setattr(resource, "_FRESH_SECONDS", -1)
    body = {"metadata": {"name": "m", "namespace": "demo", "uid": "u"}, "spec": {}}
    place = resource.ResourcePlace(SimpleNamespace(context=None, get=refuse), body)
    for code in (401, 408, 429, 503):
        refusal = ApiError(code, {})
        assert place.status.waiting == f"the API server says: HTTP {code}"
    refusal = ApiError(403, {"message": 'User "me" cannot get resource "arraynodes"'})
    with pytest.raises(ValueError, match="cannot get resource"):
        place.store.read("u")
