"""The fields that steer a resource, on the real API server. Most maps' pods are never scheduled."""

import json
import subprocess

import pytest

from arraynode import Status
from arraynode.controller.resource import Resource
from arraynode.hosting.stores.store import Conflict
from arraynode.kube.client import ApiError
from tests.cli.shell import ARRAYNODE
from tests.cluster.controller import resource
from tests.cluster.witnesses import NO_SCHEDULER, PretendKubelet, ResourceWitness
from tests.controller.test_controller import rig as rig
from tests.controller.test_controller import until

LONG_AGO = "2020-01-01T00:00:00Z"


class Map:
    """One resource, whose pods end when the test says so."""

    def __init__(self, rig, name, **spec):
        self.rig, self.cluster, self.name = rig, rig.cluster, name
        defaults = {
            "items": {"range": 2},
            "image": rig.cluster.busybox_image,
            "command": ["echo", "{{item}}"],
            "keepGoing": True,
            "podTemplate": NO_SCHEDULER,
        }
        self.document = resource("ArrayNode", name, **defaults | spec)

    def apply(self, *flags):
        self.cluster.kubectl("apply", *flags, "--filename=-", input=json.dumps(self.document))
        return self

    def create(self):
        self.rig.client.request("POST", self.rig.maps, self.document)
        return self

    def patch(self, **spec):
        self.rig.patch(self.name, {"spec": spec})

    def shows(self, **fields):
        """The status, once it answers the latest spec and has these values."""

        def read():
            found = self.rig.get(self.name)
            status = found.get("status", {})
            wanted = fields | {"observedGeneration": found["metadata"]["generation"]}
            return status if {name: status.get(name) for name in wanted} == wanted else None

        return until(read)

    def ended(self, phase, **fields):
        def read():
            status = self.shows(**fields)
            return status if "state" in status and Status.from_dict(status["state"]).done else None

        status = until(read)
        assert status["phase"] == phase, status["reason"]
        return status

    def pods(self, count):
        def read():
            pods = [
                each
                for each in self.cluster.pods()
                if each["metadata"]["ownerReferences"][0]["name"] == self.name
            ]
            return len(pods) == count and [sorted(pods, key=lambda each: each["metadata"]["name"])]

        return until(read)[0]

    def results(self):
        lines = self.cluster.s3.cat_file(f"{self.shows()['outputPrefix']}/results.jsonl").splitlines()
        return [json.loads(line) for line in lines]


@pytest.fixture
def options(rig):
    return {"default_prefix": f"{rig.allowed}/{{namespace}}-maps"}


def memory_of(pod):
    return pod["spec"]["containers"][0]["resources"]["limits"]["memory"]


def test_applying_the_document_again_neither_undoes_nor_repeats_anything(rig, options):
    server_side = "--server-side", "--force-conflicts"
    with rig.controller(**options):
        m = Map(rig, "m", resources={"memory": "32Mi"}, retry=4).apply()
        m.pods(2)
        m.patch(suspend=True)
        m.shows(waiting="the map is suspended", startTime=None)
        m.patch(abort=True)
        m.apply().apply(*server_side).ended("Aborted", reason="spec.abort was set", total=2, observedRetry=4)
        assert [rig.get("m")["spec"][name] for name in ("abort", "suspend")] == [True, True]
        m.patch(retry=5, resources={"memory": "64Mi"})
        m.shows(waiting="spec.retry waits until spec.abort is cleared", observedRetry=4)
        m.patch(abort=None)
        m.shows(observedRetry=5)
        m.apply(*server_side)
    assert rig.get("m")["spec"]["resources"] == {"memory": "32Mi"}
    with rig.controller(default_prefix=f"{rig.allowed}/moved"):
        m.patch(suspend=False)
        assert list(map(memory_of, m.pods(2))) == ["64Mi"] * 2
        m.patch(abort=True, retry=5)
        m.ended("Aborted")
        m.patch(abort=False)
        status, metadata = m.ended("Aborted", waiting=""), rig.get("m")["metadata"]
    assert Status.from_dict(status["state"]).generation == 1
    assert status["outputPrefix"] == "{0}/{namespace}-maps/{namespace}/m/{uid}".format(
        rig.allowed, **metadata
    )


def test_a_retry_waits_for_the_end_and_an_invalid_one_loses_nothing(rig, options):
    rig.start(**options)
    m = Map(rig, "m").create()
    m.pods(2)
    m.patch(retry=1, command=["echo", "{{nothing}}"])
    assert m.shows(phase="Running", observedRetry=0)["task"]["command"] == ["echo", "{{item}}"]
    m.patch(activeDeadlineSeconds=1)
    refused = m.ended("Failed", observedRetry=1)
    assert "nothing" in refused["retryRefusal"]
    assert refused["reason"].startswith("DeadlineExceeded")
    assert (refused["task"]["command"], m.pods(0)) == (["echo", "{{item}}"], [])
    until(lambda: ("Warning", "RetryRefused") in rig.events("m"))

    m.patch(retry=2, command=["true"], activeDeadlineSeconds=600)
    m.pods(2)
    assert m.shows(observedRetry=2, retryRefusal=None)["startTime"] > refused["startTime"]


def test_a_map_that_was_refused_starts_afresh_when_it_is_mended_and_retried(rig, options):
    with rig.controller():
        m = Map(rig, "m", items={"range": 0}).create()
        assert "--default-prefix" in m.ended("Failed")["reason"]
    rig.start(**options)
    m.patch(retry=1)
    m.ended("Succeeded", observedRetry=1)
    m.patch(retry=2)
    m.ended("Succeeded", observedRetry=2, retryRefusal="every item has succeeded")


def test_the_deadline_and_the_time_to_live_outlast_a_leader_and_spare_a_suspended_map(rig, options):
    with rig.controller(**options):
        late, paused = (Map(rig, name, activeDeadlineSeconds=600).create() for name in ("late", "paused"))
        for each in (late, paused):
            each.pods(2)
    for name in ("late", "paused"):
        (stored := Resource(rig.client, rig.get(name))).refresh()
        stored.save_status(stored.status | {"startTime": LONG_AGO})
    paused.patch(suspend=True, ttlSecondsAfterFinished=0)
    rig.start(**options)
    prefix = late.ended("Failed")["outputPrefix"]
    paused.shows(startTime=None)
    paused.patch(suspend=False)
    assert paused.shows(phase="Running")["startTime"] > LONG_AGO

    late.patch(ttlSecondsAfterFinished=2)
    until(lambda: rig.client.get(f"{rig.maps}/late") is None)
    assert rig.cluster.s3.exists(f"{prefix}/final-status.json")
    paused.shows(phase="Running")


def test_an_expiry_does_not_delete_a_resource_that_was_just_retried(rig):
    stale = Resource(rig.client, rig.create("m"))
    stale.refresh()
    rig.patch("m", {"spec": {"retry": 1}})
    with pytest.raises(Conflict):
        stale.delete()


def test_delete_and_apply_succeeds_three_times_and_each_run_stays_readable(rig, options):
    rig.start(**options)
    m, prefixes = Map(rig, "m", items={"range": 1}, command=["hostname"], podTemplate={}), []
    for _ in range(3):
        prefixes.append(m.apply().ended("Succeeded")["outputPrefix"])
        rig.delete("m")
    printed = {
        json.loads(rig.cluster.s3.cat_file(f"{each}/results.jsonl"))["outputs"]["stdout"] for each in prefixes
    }
    assert len(printed) == 3


def test_a_retry_with_more_memory_runs_three_pods_though_the_leader_dies_as_it_begins(rig):
    cluster, memory = rig.cluster, {}

    class Kubelet(PretendKubelet):
        def appeared(self, pod, owner, index, attempt):
            memory[index, attempt] = memory_of(pod)
            super().appeared(pod, owner, index, attempt)

    class Killer(ResourceWitness):
        def changed(self, changed, *, deleted):
            if changed.get("status", {}).get("observedRetry") and changed["status"]["phase"] == "Running":
                leader.kill()

    flags = [f"--namespace={cluster.namespace}", "--address=127.0.0.1", "--port=0"]
    flags += [f"--allow-prefix={rig.allowed}", f"--default-prefix={rig.allowed}"]
    flags += ["--lease-duration=4", "--renew-deadline=3", "--retry-period=0.3"]
    with (
        Kubelet(cluster, lambda index, attempt: int(index % 10 == 7 and not attempt)) as pods,
        Killer(cluster),
    ):
        leader = subprocess.Popen([*ARRAYNODE, "controller", *flags])
        try:
            m = Map(rig, "m", items={"range": 30}, resources={"memory": "32Mi"}).apply()
            assert m.ended("Failed")["logCommand"] == f"arraynode logs arraynode/m 7 -n {cluster.namespace}"
            m.patch(retry=1, resources={"memory": "64Mi"})
            assert leader.wait(60) == -9
        finally:
            leader.kill()
        m.apply()
        rig.start()
        m.ended("Succeeded", succeeded=30)
    assert sorted(pods.created.values()) == sorted(
        [*(("m", index, 0) for index in range(30)), *(("m", index, 1) for index in (7, 17, 27))]
    )
    assert {(attempt, amount) for (_, attempt), amount in memory.items()} == {(0, "32Mi"), (1, "64Mi")}


def test_a_chain_streams_and_outlives_its_upstream(rig, options):
    script = '[ {{item}} = 0 ] || [ -n "$OPEN" ] || sleep 600; echo -n up{{item}}'
    quick = {"spec": {"terminationGracePeriodSeconds": 0}}
    up = Map(rig, "up", command=["sh", "-c", script], podTemplate=quick)
    down = Map(rig, "down", items={"from": "up"}, podTemplate={})
    with rig.controller(**options):
        down.create().shows(waiting="upstream up does not exist, or has no items yet")
        up.create()
        down.shows(succeeded=1, phase="Running")
        up.patch(abort=True)
        failed = down.ended("Failed")
        assert failed["errors"] == ["upstream up ended with no result: spec.abort was set: item 1"]
        assert failed["logCommand"] == f"arraynode logs arraynode/down 1 -n {rig.cluster.namespace}"
        up.patch(abort=None, retry=1, env={"OPEN": "1"}, ttlSecondsAfterFinished=0)
        until(lambda: rig.client.get(f"{rig.maps}/up") is None)
    Map(rig, "up", items={"range": 0}).create()
    down.patch(retry=1)
    rig.start(**options)
    down.ended("Succeeded", observedRetry=1, logCommand=None)
    assert [each["outputs"]["stdout"] for each in down.results()] == ["up0\n", "up1\n"]


def test_a_chain_that_cannot_begin_says_why(rig, options):
    with rig.controller(**options):
        Map(rig, "other", items={"range": 0}).create().ended("Succeeded")
    chains = {"a": "b", "b": "a", "self": "self", "after": "a", "outside": "other", "alone": "none"}
    maps = {
        name: Map(rig, name, items={"from": source}, outputPrefix=f"{rig.allowed}/mine/{name}").create()
        for name, source in chains.items()
    }
    rig.start(allow_prefixes=[f"{rig.allowed}/mine"])
    for name in ("a", "b", "self", "after"):
        assert "makes a cycle" in maps[name].ended("Failed")["reason"]
    assert "under no --allow-prefix" in maps["outside"].ended("Failed")["reason"]
    with pytest.raises(ApiError, match=r"spec\.items\.from"):
        Map(rig, "foreign", items={"from": "team-b/up"}).create()
    maps["alone"].patch(abort=True)
    maps["alone"].ended("Aborted")
