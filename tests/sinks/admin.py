"""A stand-in for flyteadmin 1.16: the checks of its CreateTaskEvent, and its merge of entries."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import attrs
import grpc
from flyteidl.admin import event_pb2
from flyteidl.core.execution_pb2 import TaskExecution
from flyteidl.core.identifier_pb2 import TASK
from flyteidl.service import admin_pb2_grpc
from google.rpc import code_pb2, status_pb2

MAX_MESSAGE_BYTES = 4 << 20
CLUSTER = "east"
WORKFLOW_EXECUTION = {"project": "genomes", "domain": "production", "name": "run-42"}
name_of = TaskExecution.Phase.Name


@attrs.define
class Execution:
    last: object = None
    attempts: dict = attrs.Factory(lambda: defaultdict(dict))
    """The phase and cause of each attempt of each index."""


class StandInAdmin(admin_pb2_grpc.AdminServiceServicer):
    """It knows one workflow execution, and each node of it but those in `missing_nodes`."""

    def __init__(self):
        self.missing_nodes = set()
        self.executions = defaultdict(Execution)
        self.largest_bytes = self.duplicates = 0
        options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
        self.server = grpc.server(ThreadPoolExecutor(1), options=options)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(self, self.server)
        self.endpoint = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def CreateTaskEvent(self, request, context):  # noqa: N802
        event = request.event
        self.largest_bytes = max(self.largest_bytes, request.ByteSize())
        self.validate(event, context)
        execution = self.executions[event.parent_node_execution_id.node_id, event.retry_attempt]
        if last := execution.last:
            if last.phase == event.phase and last.phase_version >= event.phase_version:
                self.duplicates += 1
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "recorded already")
            if name_of(last.phase) in ("SUCCEEDED", "FAILED", "ABORTED"):
                stored, sent = name_of(last.phase), name_of(event.phase)
                message = f"invalid phase change from {stored} to {sent} for task execution"
                refuse(context, message, already_in_terminal_state={"current_phase": sent})
        elif event.parent_node_execution_id.node_id in self.missing_nodes:
            context.abort(grpc.StatusCode.NOT_FOUND, "failed to get existing node execution id")
        execution.last = event
        for entry in event.metadata.external_resources:
            attempts = execution.attempts[entry.index]
            _, cause = attempts.get(entry.retry_attempt, (None, ""))
            if entry.HasField("custom_info"):
                cause = dict(entry.custom_info).get("cause", "")
            attempts[entry.retry_attempt] = name_of(entry.phase), cause
        return event_pb2.TaskExecutionEventResponse()

    def validate(self, event, context):
        node, task = event.parent_node_execution_id, event.task_id
        workflow = {name: getattr(node.execution_id, name) for name in WORKFLOW_EXECUTION}
        required = [
            ("occurred_at", event.HasField("occurred_at")),
            ("node_id", node.node_id),
            *workflow.items(),
            *((name, getattr(task, name)) for name in ("project", "domain", "name", "version")),
        ]
        for name, value in required:
            if not value:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"missing {name}")
        if task.resource_type != TASK:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "unexpected resource type")
        if workflow != WORKFLOW_EXECUTION:
            context.abort(grpc.StatusCode.NOT_FOUND, "missing entity of type execution")
        if event.producer_id not in ("", "propeller", CLUSTER):
            refuse(
                context,
                "the producer is another cluster",
                incompatible_cluster={"cluster": event.producer_id},
            )


def refuse(context, message, **reason):
    status = status_pb2.Status(code=code_pb2.FAILED_PRECONDITION, message=message)
    status.details.add().Pack(event_pb2.EventFailureReason(**reason))
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
