"""A leader with no cluster, over a resource that the first release saved in mid-map.

Of its six items two had succeeded and two ran in pods.
"""

import copy
import gc
import json
import queue
import threading
import uuid
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArrayNode, ArraySpec, Status
from arraynode.controller.leader import Leader
from arraynode.controller.monitoring import Metrics
from arraynode.controller.options import Options
from arraynode.controller.resource import Resource
from arraynode.controller.store import ResourceStore, StoredMap
from arraynode.executors.kubernetes.log_marks import MARKS_ANNOTATION, first_line
from arraynode.executors.kubernetes.names import ATTEMPT_LABEL, INDEX_LABEL
from arraynode.kube.client import ApiError, Client
from copilot import storage
from tests.kube.api_server import ApiServer
from tests.waiting import until

SAMPLE = Path(__file__).parents[1] / "samples/resource/v1alpha1-running"


class QuietWatch:
    def __init__(self):
        self.events = queue.SimpleQueue()

    def lines(self):
        return iter(self.events.get, None)

    def interrupt(self):
        self.events.put(None)


class OneResource(Client):
    """Serves one ArrayNode and takes Events. Requests about pods go on to the server."""

    def __init__(self, kubeconfig, resource):
        super().__init__(kubeconfig)
        self.resource, self.events, self.write_errors, self.watch = resource, [], [], QuietWatch()

    def change(self, **fields):
        metadata = self.resource["metadata"] | fields.get("metadata", {})
        metadata["resourceVersion"] = str(int(metadata["resourceVersion"]) + 1)
        self.resource = self.resource | fields | {"metadata": metadata}
        self.watch.events.put(json.dumps({"type": "MODIFIED", "object": self.resource}))

    def request(self, method, path, body=None, **options):
        if "/pods" in path:
            return super().request(method, path, body, **options)
        if path.endswith("/events"):
            self.events.append(body["reason"])
        elif path.endswith(("/arraynodes", "/slotpools")):
            items = [self.resource] if path.endswith("/arraynodes") else []
            return {"items": copy.deepcopy(items), "metadata": {"resourceVersion": "1"}}
        elif method == "PATCH":
            if self.write_errors:
                raise ApiError(self.write_errors.pop(0), {})
            if body["metadata"]["resourceVersion"] != self.resource["metadata"]["resourceVersion"]:
                raise ApiError(409, {})
            if path.endswith("/status"):
                self.change(status=body["status"])
            else:
                self.change(metadata={"finalizers": body["metadata"].get("finalizers", [])})
        return copy.deepcopy(self.resource)

    @contextmanager
    def stream(self, path, query, silence_seconds):
        if "/pods" in path:
            with super().stream(path, query, silence_seconds) as stream:
                yield stream
        else:
            yield self.watch if path.endswith("/arraynodes") else QuietWatch()


class MarkedLogs(ApiServer):
    """The sample's command is a shell, so a pod that is made now prints the marks round its log."""

    def _log(self, request):
        name = request["name"]
        if MARKS_ANNOTATION not in self.pods[name]["metadata"].get("annotations", {}):
            return 200, self.log
        first = first_line(name).encode()
        return 200, first + self.log + first.replace(b"begins", b"ends")


class Rig:
    def __init__(self, folder, stack):
        self.prefix, self.metrics, self.may_act = f"memory://{uuid.uuid4().hex}/relay", Metrics(), True
        for path in filter(Path.is_file, (SAMPLE / "prefix").rglob("*")):
            storage.write_bytes(f"{self.prefix}/{path.relative_to(SAMPLE / 'prefix')}", path.read_bytes())
        resource = json.loads((SAMPLE / "resource.json").read_text())
        resource["metadata"]["namespace"], resource["spec"]["outputPrefix"] = "demo", self.prefix
        self.api = stack.enter_context(closing(MarkedLogs(folder)))
        for pod in json.loads((SAMPLE / "pods.json").read_text()):
            self.api.add(pod)
        self.client = stack.enter_context(closing(OneResource(self.api.kubeconfig, resource)))
        self._stack = stack

    @property
    def status(self):
        return self.client.resource["status"]

    def lead(self):
        options = Options(allow_prefixes=[self.prefix], namespace="demo")
        leader = Leader(options, self.client, self.metrics, lambda: self.may_act, None)
        self._stack.callback(leader.close)
        until(lambda: leader.is_watching)

    def metric(self, name):
        return self.metrics.registry.get_sample_value(f"arraynode_{name}")

    def holds(self, condition):
        return {each["type"]: each["status"] for each in self.status["conditions"]}[condition] == "True"

    def created(self):
        labels = [request["body"]["metadata"]["labels"] for request in self.api.asked("create")]
        return sorted((int(each[INDEX_LABEL]), int(each[ATTEMPT_LABEL])) for each in labels)

    def finish(self):
        def is_complete():
            with self.api._lock:
                for name, pod in list(self.api.pods.items()):
                    if pod["status"]["phase"] != "Succeeded":
                        self.api.become(name, "succeeded")
            return self.holds("Complete")

        until(is_complete)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(Leader, "gather_seconds", 0.005)
    monkeypatch.setattr(Leader, "first_backoff_seconds", 0.005)
    with ExitStack() as stack:
        yield Rig(tmp_path, stack)


def test_the_map_goes_on_with_no_extra_attempt_and_is_then_let_go(rig):
    rig.lead()
    rig.finish()
    assert (rig.status["phase"], rig.created()) == ("Succeeded", [(4, 0), (5, 0)])
    assert (rig.status["outputPrefix"], rig.status["observedRetry"]) == (rig.prefix, 0)
    assert rig.status["task"]["command"] == rig.client.resource["spec"]["command"]
    results = map(json.loads, storage.read_bytes(f"{rig.prefix}/results.jsonl").splitlines())
    assert [each["outputs"]["stdout"] for each in results] == ["0\n", "1\n", *["the log\n"] * 4]
    until(lambda: rig.client.events == ["Succeeded"])

    def has_node():
        gc.collect()
        return any(
            type(each) is ArrayNode and each.spec.output_prefix == rig.prefix for each in gc.get_objects()
        )

    until(lambda: not has_node())
    assert (rig.metric("maps"), rig.metric("errors_total"), rig.api.pods) == (1, 0, {})


def test_writes_that_fail_are_counted_and_cost_no_attempt(rig):
    rig.client.write_errors = [409, 500, 500]
    rig.lead()
    rig.finish()
    assert (rig.metric("conflicts_total"), rig.metric("errors_total")) == (1, 2)
    assert (rig.status["phase"], rig.created()) == ("Succeeded", [(4, 0), (5, 0)])


def test_nothing_is_done_while_the_lease_is_in_doubt(rig):
    class Doubt:
        asked = threading.Semaphore(0)

        def __bool__(self):
            self.asked.release()
            return False

    rig.may_act = Doubt()
    rig.lead()
    assert all(Doubt.asked.acquire(timeout=30) for _ in range(5))
    assert rig.metric("reconcile_seconds_count") == 0
    rig.may_act = True
    until(lambda: rig.metric("rounds_total"))


def test_a_stall_ends_when_it_is_mended_though_the_state_does_not_change(rig):
    owner = storage.read_bytes(url := f"{rig.prefix}/owner.json")
    storage.remove_file(url)
    # The sample has no ages, and a round that added them would change the state.
    state = evolve(Status.from_dict(rig.status["state"]), running_since=((2, 0, 1), (3, 0, 1)))
    rig.status["state"] = state.to_dict()
    rig.lead()
    until(lambda: rig.client.events == ["CannotResume"])
    assert rig.holds("Stalled")
    storage.write_bytes(url, owner)
    rig.client.change(metadata={"labels": {"poke": "1"}})
    until(lambda: not rig.holds("Stalled"))
    assert (Status.from_dict(rig.status["state"]), len(rig.api.pods)) == (state, 2)


@pytest.mark.parametrize("has_rounds", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"finalizers": []}},
        {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}},
        {"spec": {"abort": True, "retry": 1}},
        {"spec": {"activeDeadlineSeconds": 1}, "status": {"startTime": "2020-01-01T00:00:00Z"}},
    ],
    ids=["no finalizer", "deleted", "steered", "late"],
)
def test_a_read_sends_no_request_whatever_the_resource_asks_for(rig, monkeypatch, change, has_rounds):
    rig.client.change(**{part: rig.client.resource[part] | fields for part, fields in change.items()})
    resource, store, requests = Resource(rig.client, rig.client.resource), ResourceStore(), []
    resource.refresh()
    spec = ArraySpec(name=resource.name, uid=resource.uid, size=6) if has_rounds else None
    store.maps[resource.uid] = StoredMap(resource, None, rig.metrics, spec)
    monkeypatch.setattr(rig.client, "request", lambda *request, **_: requests.append(request))
    saved = store.read(resource.uid)
    assert (saved and (saved.spec, saved.status.live), requests) == (spec and (spec, 2), [])


def test_a_deleted_map_is_aborted_and_then_loses_its_finalizer(rig):
    rig.client.change(metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
    rig.lead()
    until(lambda: not rig.client.resource["metadata"]["finalizers"])
    assert (rig.status["phase"], rig.client.events) == ("Aborted", ["Aborted"])
    assert (rig.api.pods, rig.created()) == ({}, [])
