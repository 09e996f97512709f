"""The controller in this process, against the real API server, kubelet and S3."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from unittest.mock import ANY
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from arraynode import Run, node
from arraynode.controller import reporting
from arraynode.controller.controller import Controller, Options
from arraynode.controller.lease import LEASE_NAME, LeaseTimings
from arraynode.controller.manifests import crds
from arraynode.controller.resource import FIELD_MANAGER, FINALIZER, Resource
from arraynode.document.fields import API_VERSION
from arraynode.hosting.stores.store import Conflict
from arraynode.kube.client import Client
from tests import waiting
from tests.cluster.http_faults import Answer, s3_refusal
from tests.cluster.plugin import forget_s3_clients

QUICK = LeaseTimings(duration_seconds=6, renew_deadline_seconds=3, retry_seconds=0.3)
# Such pods are live, and cost the node nothing.
UNSCHEDULABLE = {"spec": {"nodeSelector": {"no-such": "node"}}}


until = partial(waiting.until, pause_seconds=0.1)


class Rig:
    def __init__(self, cluster, stack):
        self.cluster, self._stack = cluster, stack
        self.client = Client(cluster.kubeconfig)
        self.allowed = f"s3://{cluster.bucket}/allowed"
        self.maps = f"/apis/{API_VERSION}/namespaces/{cluster.namespace}/arraynodes"

    def controller(self, **options):
        defaults = {
            "allow_prefixes": [self.allowed],
            "namespace": self.cluster.namespace,
            "kubeconfig": self.cluster.kubeconfig,
            "lease": LeaseTimings(retry_seconds=0.3),
        }
        return Controller(Options(**defaults | options))

    def start(self, **options):
        return self._stack.enter_context(self.controller(**options))

    def create(self, name, metadata=None, **spec):
        spec = {
            "items": {"range": 2},
            "image": self.cluster.busybox_image,
            "command": ["echo", "{{item}}"],
            "outputPrefix": f"{self.allowed}/{name}",
        } | spec
        metadata = {"name": name, **(metadata or {})}
        body = {"apiVersion": API_VERSION, "kind": "ArrayNode", "metadata": metadata, "spec": spec}
        return self.client.request("POST", self.maps, body)

    def get(self, name):
        return self.client.request("GET", f"{self.maps}/{name}")

    def patch(self, path, body):
        self.client.request("PATCH", f"{self.maps}/{path}", body, content_type="application/merge-patch+json")

    def delete(self, name):
        self.cluster.kubectl("delete", "arraynode", name, "--timeout=120s")

    def wait(self, name, condition):
        self.cluster.kubectl("wait", f"arraynode/{name}", f"--for=condition={condition}", "--timeout=120s")
        return self.get(name)["status"]

    def events(self, name):
        path = f"/api/v1/namespaces/{self.cluster.namespace}/events"
        found = self.client.request("GET", path, query={"fieldSelector": f"involvedObject.name={name}"})
        return sorted((event["type"], event["reason"]) for event in found["items"])

    def lease(self):
        path = f"/apis/coordination.k8s.io/v1/namespaces/{self.cluster.namespace}/leases"
        found = self.client.request("GET", path, query={"fieldSelector": f"metadata.name={LEASE_NAME}"})
        return found["items"][0]["spec"] if found["items"] else {}


@pytest.fixture
def rig(cluster):
    cluster.kubectl(
        "apply", "--server-side", "--force-conflicts", "-f", "-", input="\n".join(map(json.dumps, crds()))
    )
    cluster.kubectl("wait", "--for=condition=Established", *(f"crd/{c['metadata']['name']}" for c in crds()))
    with ExitStack() as stack:
        yield Rig(cluster, stack)


def fetch(controller, path):
    try:
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{controller.port}{path}") as answer:
            return answer.status, answer.read().decode()
    except HTTPError as error:
        return error.code, ""


def metric(controller, name):
    return controller.metrics.registry.get_sample_value(f"arraynode_{name}")


def test_a_map_succeeds_and_its_prefix_is_not_taken_for_a_namesakes(rig, cluster):
    controller = rig.start()
    rig.create("echo", {"labels": {"team": "a"}, "annotations": {"note": "b"}})
    assert rig.wait("echo", "Succeeded")["progress"] == "2/2"
    results = cluster.s3.cat_file(f"{rig.allowed}/echo/results.jsonl").splitlines()
    assert [json.loads(line)["outputs"]["stdout"] for line in results] == ["0\n", "1\n"]

    rig.wait("echo", "Complete")
    metadata = rig.get("echo")["metadata"]
    assert (metadata["labels"], metadata["annotations"]) == ({"team": "a"}, {"note": "b"})
    assert {each["operation"] for each in metadata["managedFields"] if each["manager"] == FIELD_MANAGER} == {
        "Apply"
    }
    assert rig.events("echo") == [("Normal", "Started"), ("Normal", "Succeeded")]
    assert cluster.pods() == []
    assert [fetch(controller, path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    assert "arraynode_pod_watches 1.0" in fetch(controller, "/metrics")[1]
    assert 0 < metric(controller, "status_writes_total") <= 12
    assert metric(controller, "errors_total") == 0

    rig.delete("echo")
    until(lambda: metric(controller, "maps") == 0)
    rig.create("echo")
    assert "another run's results" in rig.wait("echo", "Failed")["reason"]


def test_a_running_map_is_idle_then_scaled_then_deleted(rig, cluster):
    controller = rig.start()
    template = UNSCHEDULABLE | {"metadata": {"labels": {"team": "a"}}}
    made = rig.create(
        "stuck", {"finalizers": ["example.com/keep"]}, items={"range": 5}, parallelism=1, podTemplate=template
    )
    until(lambda: rig.get("stuck").get("status", {}).get("waiting"))
    (pod,) = cluster.pods()
    assert [owner["uid"] for owner in pod["metadata"]["ownerReferences"]] == [made["metadata"]["uid"]]

    before, rounds = rig.get("stuck")["status"], metric(controller, "rounds_total")
    writes = metric(controller, "status_writes_total")
    for poke in range(1, 4):
        rig.patch("stuck", {"metadata": {"labels": {"poke": str(poke)}}})
        until(lambda poke=poke: metric(controller, "rounds_total") >= rounds + poke)
    assert (rig.get("stuck")["status"], metric(controller, "status_writes_total")) == (before, writes)

    rig.patch("stuck", {"spec": {"parallelism": 3, "suspend": True}})
    until(lambda: rig.get("stuck")["status"]["waiting"] == "the map is suspended")
    assert len(cluster.pods()) == 1
    rig.patch("stuck", {"spec": {"suspend": False}})
    until(lambda: len(cluster.pods()) == 3)
    assert rig.get("stuck")["status"]["observedGeneration"] == 3

    rig.client.request("DELETE", f"{rig.maps}/stuck")
    until(lambda: rig.get("stuck")["metadata"]["finalizers"] == ["example.com/keep"])
    assert cluster.pods() == []
    assert rig.get("stuck")["status"]["phase"] == "Aborted"


def test_a_map_that_may_not_run_fails_with_its_reason_and_writes_nothing(rig, cluster, tmp_path):
    outside = f"s3://{cluster.bucket}/allowed-not"
    (local := tmp_path / "items.txt").write_text("a\n")
    cluster.s3.pipe_file(f"{rig.allowed}/rows.csv", f"item\n{outside}/x\n".encode())
    files = {"inputs": {"item": "file"}, "copilotImage": "unused"}
    refused = {
        "prefix": ({"outputPrefix": outside}, "--allow-prefix"),
        "local": ({"items": {"file": str(local)}}, "only remote URLs"),
        "glob": ({"items": {"glob": f"{rig.allowed}*/x"}}, "--allow-prefix"),
        "row": ({"items": {"file": f"{rig.allowed}/rows.csv"}, **files}, "--allow-prefix"),
        "constant": ({"constants": {"c": f"{outside}/x"}, "inputs": {"c": "file"}}, "--allow-prefix"),
        "missing": ({"items": {"file": f"{rig.allowed}/none.csv"}}, "none.csv"),
        "placeholder": ({"command": ["echo", "{{nothing}}"]}, "nothing"),
    }
    for name, (spec, _) in refused.items():
        rig.create(name, **spec)
    rig.start()
    for name, (_, reason) in refused.items():
        assert reason in rig.wait(name, "Failed")["reason"]
        assert until(lambda name=name: rig.events(name)) == [("Warning", "Failed")]
    assert cluster.s3.find(cluster.bucket) == [f"{cluster.bucket}/allowed/rows.csv"]


def test_a_namespace_reaches_no_other_teams_prefix_by_any_field(rig, cluster):
    ours = f"{rig.allowed}/{cluster.namespace}"
    theirs, files = f"{ours}b", {"inputs": {"item": "file"}, "copilotImage": "unused"}
    cluster.s3.pipe({f"{theirs}/x": b"a", f"{ours}/rows.csv": f"item\n../{cluster.namespace}b/x\n".encode()})
    refused = {
        "prefix": {"outputPrefix": f"{theirs}/out"},
        "cache": {"cache": theirs},
        "files": {"items": {"files": [f"{ours}/rows.csv", f"{theirs}/x"]}},
        "globs": {"items": {"globs": [f"{ours}/*", f"{ours}?/x"]}},
        "row": {"items": {"file": f"{ours}/rows.csv"}, **files},
        "value": {"items": {"values": [[f"{theirs}/x"]]}, **files, "inputs": {"item": "list[dir]"}},
        "product": {"items": {"product": {"item": [f"{theirs}/x"]}}, **files},
        "constant": {"constants": {"c": f"{theirs}/x"}, "inputs": {"c": "file"}},
    }
    for name, spec in (refused | {"own": {"items": {"range": 0}}}).items():
        rig.create(name, **{"outputPrefix": f"{ours}/{name}"} | spec)
    rig.start(allow_prefixes=[f"{rig.allowed}/{{namespace}}"], lease_name="team")
    rig.wait("own", "Succeeded")
    for name in refused:
        assert "--allow-prefix" in until(lambda name=name: rig.get(name).get("status", {}).get("reason"))
    assert cluster.kubectl("get", "leases", "--output=name").split() == ["lease.coordination.k8s.io/team"]
    assert len(cluster.s3.find(theirs)) == 1


def test_a_gated_pod_has_the_maps_labels_and_its_long_wait_is_shown_and_spends_nothing(
    rig, cluster, monkeypatch
):
    monkeypatch.setattr(reporting, "LONG_WAIT_SECONDS", 2)
    monkeypatch.setattr(node, "IDLE_SECONDS", 0.3)
    controller, name = rig.start(), "g" * 62 + ".long"
    queued = {"kueue.x-k8s.io/queue-name": "q"}
    labels = queued | {"team": "a", "app.kubernetes.io/instance": "argo", "arraynode.dev/pool": "other"}
    template = {
        "metadata": {"labels": {"team": "b"}},
        "spec": {"schedulingGates": [{"name": "example.com/gate"}]},
    }
    rig.create(name, {"labels": labels}, items={"range": 1}, podTemplate=template, startTimeoutSeconds=0.1)
    rig.wait(name, "Waiting")
    until(lambda: ("Warning", "Waiting") in rig.events(name))
    [pod] = cluster.pods()
    ours = {"name": "g" * 62, "index": "0", "attempt": "0", "map": ANY}
    assert pod["metadata"]["labels"] == queued | {"team": "b"} | {
        f"arraynode.dev/{k}": v for k, v in ours.items()
    }
    sample, here = controller.metrics.registry.get_sample_value, {"namespace": cluster.namespace}
    assert sample("arraynode_waiting_seconds_total", here | {"reason": "SchedulingGated"}) > 0
    assert sample("arraynode_maps_by_phase", here | {"phase": "Running"}) == 1
    assert rig.events(name) == [("Normal", "Started"), ("Warning", "Waiting")]


def test_a_damaged_state_is_reported_and_kept_and_the_map_can_be_deleted(rig, cluster):
    with rig.controller():
        rig.create("hurt", {"finalizers": [FINALIZER]}, podTemplate=UNSCHEDULABLE)
        until(lambda: len(cluster.pods()) == 2)
    rig.patch("hurt/status", {"status": {"state": {"checksum": "0"}}})
    damaged = rig.get("hurt")["status"]["state"]

    rig.start()
    status = rig.wait("hurt", "Stalled")
    assert (status["state"], status["phase"]) == (damaged, "Running")
    assert "checksum" in status["waiting"]
    until(lambda: ("Warning", "UnreadableState") in rig.events("hurt"))
    rig.delete("hurt")
    assert cluster.pods() == []


def test_a_map_waits_for_storage(rig, s3_proxy):
    s3_proxy.cut()
    rig.start()
    rig.create("patient", items={"range": 0})
    until(lambda: rig.get("patient").get("status", {}).get("waiting") == "storage is out of reach")
    s3_proxy.restore()
    assert rig.wait("patient", "Succeeded")["waiting"] == ""


def test_a_map_that_has_begun_waits_for_the_next_controllers_login(rig, s3_faults):
    with rig.controller():
        rig.create("patient", podTemplate=UNSCHEDULABLE)
        until(lambda: rig.get("patient").get("status", {}).get("phase") == "Running")
    forget_s3_clients()
    with s3_faults.rule(s3_refusal(400, "ExpiredToken")):
        rig.start()
        until(lambda: "waits for a new login" in rig.get("patient")["status"]["waiting"])
    until(lambda: "login" not in rig.get("patient")["status"]["waiting"])
    assert rig.get("patient")["status"]["phase"] == "Running"


def test_a_deletion_does_not_wait_for_storage(rig, cluster, s3_proxy):
    rig.start()
    template = {"spec": {"terminationGracePeriodSeconds": 1}}
    rig.create("doomed", command=["sleep", "600"], podTemplate=template)
    until(lambda: rig.get("doomed").get("status", {}).get("running") == 2)
    s3_proxy.cut()
    rig.delete("doomed")
    assert cluster.pods() == []


def test_a_waiting_map_that_is_deleted_between_leaders_leaves_its_final_status(rig, cluster):
    with rig.controller():
        rig.create("idle", suspend=True)
        until(lambda: "suspended" in rig.get("idle").get("status", {}).get("waiting", ""))
    cluster.kubectl("delete", "arraynode", "idle", "--wait=false")

    rig.start()
    until(lambda: rig.client.get(f"{rig.maps}/idle") is None)
    assert Run.open(f"{rig.allowed}/idle").status.phase.name == "ABORTED"


def test_a_deletion_does_not_wait_for_ever_for_a_pod_on_a_lost_node(rig, cluster):
    rig.start()
    template = {"spec": {"nodeName": cluster.absent_node, "terminationGracePeriodSeconds": 1}}
    rig.create("lost", items={"range": 1}, startTimeoutSeconds=1, podTemplate=template)
    until(cluster.pods)
    rig.delete("lost")
    assert ["deletionTimestamp" in pod["metadata"] for pod in cluster.pods()] == [True]


def test_a_write_from_an_old_read_is_refused_and_creates_nothing(rig):
    made = rig.create("old")
    edited, deleted = Resource(rig.client, made), Resource(rig.client, made)
    edited.refresh()
    rig.patch("old", {"spec": {"parallelism": 3}})
    with pytest.raises(Conflict, match="modified"):
        edited.save_status({"phase": "Running"})
    deleted.refresh()
    rig.delete("old")
    with pytest.raises(Conflict, match="uid mismatch"):
        deleted.add_finalizer()
    assert rig.client.request("GET", rig.maps)["items"] == []


def test_a_leader_that_is_cut_off_stops_before_the_other_leads(rig, api_proxy):
    first = rig.start(kubeconfig=api_proxy.kubeconfig, lease=QUICK)
    until(lambda: metric(first, "pod_watches"))
    second = rig.start(lease=QUICK)
    until(lambda: second.is_ready)
    assert not second.is_leader

    api_proxy.stall()
    until(lambda: second.is_leader)
    assert (first.is_leader, metric(first, "pod_watches")) == (False, 0)
    api_proxy.cut()
    until(lambda: fetch(first, "/readyz")[0] == 503)
    assert rig.lease()["holderIdentity"] == second.options.identity


def test_sigterm_ends_the_command_and_releases_the_lease(rig, cluster):
    flags = ["--namespace", cluster.namespace, "--address", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([sys.executable, "-m", "arraynode", "controller", *flags]) as process:
        try:
            rig.create("any")
            assert "--allow-prefix" in rig.wait("any", "Failed")["reason"]
            assert rig.lease()["holderIdentity"]
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert not rig.lease().get("holderIdentity")


def test_a_refused_login_and_a_proxys_404_do_not_end_a_map(rig, api_faults):
    rules = [
        api_faults.rule(Answer(404, "<html>"), "GET", "/arraynodes/echo", times=1),
        api_faults.rule(Answer(401), "PATCH", "/status", times=2),
        api_faults.rule(Answer(401), "GET", r"/pods\?", times=2),
    ]
    rig.start(kubeconfig=api_faults.kubeconfig)
    rig.create("echo", items={"range": 1}, podTemplate=UNSCHEDULABLE)
    until(rig.cluster.pods)
    assert rig.get("echo")["status"]["phase"] == "Running"
    assert [rule.hits for rule in rules] == [1, 2, 2]


def test_a_reason_with_any_text_is_saved_in_the_status_and_an_event(rig):
    rig.start()
    rig.create(
        "text", outputPrefix=f"{rig.allowed}/text", items={"file": f"{rig.allowed}/\U0001f600\x7f\x85.csv"}
    )
    assert "\U0001f600" in rig.wait("text", "Failed")["reason"]
    assert until(lambda: rig.events("text")) == [("Warning", "Failed")]
