"""Reports a map to flyteadmin as one stream of TaskExecutionEvents."""

import logging
import re
from collections.abc import Iterator

try:
    import grpc
    from flyteidl.admin.event_pb2 import EventFailureReason, TaskExecutionEventRequest
    from flyteidl.core.execution_pb2 import ExecutionError, TaskExecution
    from flyteidl.core.identifier_pb2 import TASK, Identifier, NodeExecutionIdentifier
    from flyteidl.event.event_pb2 import ExternalResourceInfo
    from flyteidl.service.admin_pb2_grpc import AdminServiceStub
    from google.rpc.status_pb2 import Status as RpcStatus
except ImportError as error:
    raise ImportError("the flyteadmin sink needs: pip install 'arraynode[flyte]'") from error

from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.sinks import AlreadyExists, AlreadyTerminal, Event

log = logging.getLogger(__name__)

# flyteadmin takes 4 MiB an event. An entry is at most 18 bytes, and each of 10,000 subtasks may add a cause.
_MAX_ENTRIES = 150_000
_MAX_CAUSE_BYTES = 100

_SUBTASK_PHASES = {
    SubtaskPhase.PENDING: TaskExecution.UNDEFINED,
    SubtaskPhase.QUEUED: TaskExecution.QUEUED,
    SubtaskPhase.RUNNING: TaskExecution.RUNNING,
    SubtaskPhase.RETRYING: TaskExecution.RETRYABLE_FAILED,
    SubtaskPhase.SUCCEEDED: TaskExecution.SUCCEEDED,
    SubtaskPhase.FAILED: TaskExecution.FAILED,
    SubtaskPhase.ABORTED: TaskExecution.ABORTED,
}
# The error's `current_phase` repeats the phase that was sent. Only its message has the stored phase.
_STORED_PHASE = re.compile(r"invalid phase change from (SUCCEEDED|FAILED|ABORTED) ")


class FlyteAdminSink:
    """Reports one map, which Flyte knows as `task_id` under `node_execution_id`.

    The caller makes the channel, with the TLS and credentials that its flyteadmin wants, and closes it.
    """

    def __init__(
        self,
        channel: grpc.Channel,
        *,
        task_id: Identifier,
        node_execution_id: NodeExecutionIdentifier,
        input_uri: str = "",
        output_uri: str = "",
        timeout_seconds: float = 5.0,
    ) -> None:
        self._stub = AdminServiceStub(channel)
        self._task_id, self._node_execution_id = task_id, node_execution_id
        self._input_uri, self._output_uri = input_uri, output_uri
        self._timeout_seconds = timeout_seconds

    def send(self, event: Event) -> None:
        try:
            self._stub.CreateTaskEvent(self._request(event), timeout=self._timeout_seconds)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.ALREADY_EXISTS:
                raise AlreadyExists(error.details()) from error
            if _is_already_terminal(error):
                stored = _STORED_PHASE.search(error.details() or "")
                raise AlreadyTerminal(MapPhase[stored[1]] if stored else None) from error
            log.warning("flyteadmin answered %s: %.300r", error.code().name, error.details())
            raise

    def _request(self, event: Event) -> TaskExecutionEventRequest:
        request = TaskExecutionEventRequest()
        message = request.event
        message.task_id.CopyFrom(self._task_id)
        message.task_id.resource_type = TASK
        message.parent_node_execution_id.CopyFrom(self._node_execution_id)
        message.retry_attempt = event.generation
        message.phase = TaskExecution.Phase.Value(event.phase.name)
        message.phase_version = event.version
        # producer_id stays empty, because flyteadmin would read it as the name of the execution's cluster.
        message.task_type, message.event_version = "container_array", 1
        message.occurred_at.GetCurrentTime()
        message.reported_at.CopyFrom(message.occurred_at)
        message.reason = event.reason
        message.metadata.plugin_identifier = "k8s-array"
        message.metadata.external_resources.extend(_entries(event))
        if self._input_uri:
            message.input_uri = self._input_uri
        if event.phase is MapPhase.SUCCEEDED and self._output_uri:
            message.output_uri = self._output_uri
        elif event.phase is MapPhase.FAILED:
            message.error.CopyFrom(ExecutionError(code="ArrayNodeFailed", message=event.reason))
        return request


def _entries(event: Event) -> Iterator[ExternalResourceInfo]:
    """Yield an entry for each subtask's attempt, and entries that close its earlier attempts.

    flyteadmin keeps an entry for each attempt, so an attempt stays open until an event names it.
    """
    most_closed = _MAX_ENTRIES // max(len(event.subtasks), 1) - 1
    for index, phase, attempt, cause in event.subtasks:
        for earlier in range(max(attempt - most_closed, 0), attempt):
            yield ExternalResourceInfo(
                index=index, retry_attempt=earlier, phase=TaskExecution.RETRYABLE_FAILED
            )
        entry = ExternalResourceInfo(index=index, retry_attempt=attempt, phase=_SUBTASK_PHASES[phase])
        if cause:
            entry.custom_info["cause"] = cause.encode()[:_MAX_CAUSE_BYTES].decode(errors="ignore")
        yield entry


def _is_already_terminal(error: grpc.RpcError) -> bool:
    trailers: dict[str, bytes] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]  # each is a pair
    reason = EventFailureReason()
    details = RpcStatus.FromString(trailers.get("grpc-status-details-bin", b"")).details
    return any(detail.Unpack(reason) and reason.HasField("already_in_terminal_state") for detail in details)
