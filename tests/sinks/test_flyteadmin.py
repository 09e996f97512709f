from random import Random
from types import SimpleNamespace

import grpc
import pytest
from flyteidl.core.identifier_pb2 import Identifier, NodeExecutionIdentifier

from arraynode import MapPhase, SubtaskPhase
from arraynode.core import events
from arraynode.core.events import MAX_UPDATES
from arraynode.core.status import Subtask
from arraynode.sinks import Event
from arraynode.sinks.flyteadmin import FlyteAdminSink
from arraynode.testing import SinkContract
from tests.host import Host, fates
from tests.sinks.admin import MAX_MESSAGE_BYTES, WORKFLOW_EXECUTION, StandInAdmin, name_of


@pytest.fixture
def admin():
    admin = StandInAdmin()
    with grpc.insecure_channel(admin.endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        admin.sink = lambda node="test", version="v7", workflow=WORKFLOW_EXECUTION: FlyteAdminSink(
            channel,
            task_id=Identifier(project="genomes", domain="production", name="align", version=version),
            node_execution_id=NodeExecutionIdentifier(node_id=node, execution_id=workflow),
            output_uri="s3://bucket/outputs.pb",
            timeout_seconds=120,
        )
        yield admin
    admin.server.stop(0)


class TestContract(SinkContract):
    @pytest.fixture(autouse=True)
    def connect(self, admin):
        self.admin = admin
        self.sink = SimpleNamespace(send=lambda event: admin.sink(event.uid).send(event))

    def held(self, uid, generation, index):
        execution = self.admin.executions[uid, generation]
        attempt, (phase, cause) = max(execution.attempts[index].items())
        phase = SubtaskPhase[phase.replace("RETRYABLE_FAILED", "RETRYING")]
        return MapPhase[name_of(execution.last.phase)], Subtask(index, phase, attempt, cause)


@pytest.mark.parametrize(
    ("size", "max_updates"), [(4000, 200), pytest.param(40_000, MAX_UPDATES, marks=pytest.mark.slow)]
)
def test_it_ends_with_the_true_state_of_more_subtasks_than_events_hold_though_saves_are_lost(
    admin, monkeypatch, size, max_updates
):
    monkeypatch.setattr(events, "MAX_UPDATES", max_updates)
    draw = Random(6)
    retried = set(draw.sample(range(size), size // 50))
    failing = set(sorted(retried)[::10])
    outcome = fates(fail=failing | {(index, 0) for index in retried})
    host = Host(
        outcome, size=size, parallelism=max_updates, retries=1, min_success_ratio=0.9, sink=admin.sink()
    )
    while not host.status.done:
        result = host.node.reconcile(host.status)
        if draw.random() < 0.2:
            host.restart()
        else:
            host.save(result)
        host.pods.tick(3)

    execution = admin.executions["test", 0]
    assert (name_of(execution.last.phase), execution.last.output_uri) == (
        "SUCCEEDED",
        "s3://bucket/outputs.pb",
    )
    assert admin.duplicates > 0
    for index in range(size):
        last = "FAILED" if index in failing else "SUCCEEDED"
        phases = [phase for _, (phase, _) in sorted(execution.attempts[index].items())]
        assert phases == ["RETRYABLE_FAILED"] * (index in retried) + [last]


def test_the_largest_event_is_under_4_mib(admin):
    indexes = range(10**7 - MAX_UPDATES, 10**7)
    subtasks = tuple(Subtask(index, SubtaskPhase.FAILED, 2**31, "\N{SNOWMAN}" * 200) for index in indexes)
    admin.sink().send(Event(uid="x", phase=MapPhase.FAILED, version=0, subtasks=subtasks, reason="é" * 1000))
    assert MAX_MESSAGE_BYTES * 0.8 < admin.largest_bytes < MAX_MESSAGE_BYTES
    assert admin.executions["test", 0].last.error.message == "é" * 1000


def test_a_map_that_flyte_has_aborted_says_so(admin):
    admin.sink().send(Event(uid="test", phase=MapPhase.ABORTED, version=0))
    assert Host(size=2, sink=admin.sink()).finish().sink_phase == "aborted"


@pytest.mark.parametrize(
    ("mistake", "answer"),
    [
        ({"version": ""}, "INVALID_ARGUMENT: 'missing version'"),
        ({"workflow": WORKFLOW_EXECUTION | {"name": "other"}}, "NOT_FOUND: 'missing entity"),
        ({"node": "later"}, "NOT_FOUND: 'failed to get existing node"),
    ],
)
def test_a_refusal_is_named_and_does_not_end_the_reports(admin, caplog, mistake, answer):
    admin.missing_nodes.add("later")
    host = Host(size=1, sink=admin.sink(**mistake))
    assert host.run().sink_error
    assert not host.status.sink_phase
    assert f"flyteadmin answered {answer}" in caplog.text


def test_a_server_that_is_down_leaves_its_error_as_the_cause(admin):
    admin.server.stop(0).wait()
    error = Host(size=1, sink=admin.sink()).run().sink_error
    assert error.__cause__.code() is grpc.StatusCode.UNAVAILABLE
