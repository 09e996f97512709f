"""Turns an agent's Resource, or an error that is not waited out, into the attempt's record."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import grpc
from flyteidl.admin import agent_pb2
from flyteidl.core.execution_pb2 import TaskExecution
from flyteidl.core.literals_pb2 import LiteralMap
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError

from arraynode.core.jobs import STOPPED, Attempt
from arraynode.core.spec import ArraySpec
from arraynode.executors.agents.submission import parts_of, place_of
from arraynode.executors.agents.watcher import OUT_OF_REACH
from arraynode.storage.records.committed import paths_in, stored_files
from arraynode.storage.results.flyte_literals import from_literal
from copilot import storage
from copilot.formats import layout, records
from copilot.formats.checksums import checksum_of
from copilot.formats.records import Commit, ErrorRecord, Record, write_record
from copilot.formats.types import SCALARS, ValueType
from copilot.formats.values import map_files
from copilot.job import reported
from copilot.limits.refusals import Refusal, RefusalKind

MAX_OUTPUTS_BYTES = 16 << 20
STOP_RECORD = ErrorRecord("stopped", STOPPED.cause, "")

_MAX_MESSAGE_LENGTH = 8192
_MAX_READ_BYTES = 16 << 20
"""The host would have to download a larger output for its checksum, so a record holds only its size."""
_TOO_LARGE = re.compile("larger than max|metadata size exceeds")
_NO_CONNECTOR = re.compile("Cannot find (agent|connector) for task type")
_PHASE_OF_STATE = {
    agent_pb2.RETRYABLE_FAILURE: TaskExecution.RETRYABLE_FAILED,
    agent_pb2.PERMANENT_FAILURE: TaskExecution.FAILED,
    agent_pb2.PENDING: TaskExecution.INITIALIZING,
    agent_pb2.RUNNING: TaskExecution.RUNNING,
    agent_pb2.SUCCEEDED: TaskExecution.SUCCEEDED,
}
_FAILURES: dict[int, tuple[records.Verdict, str]] = {
    TaskExecution.RETRYABLE_FAILED: ("user", "the agent's job failed"),
    TaskExecution.FAILED: ("permanent", "the agent's job failed for good"),
    TaskExecution.ABORTED: ("permanent", "the agent's job was aborted"),
}
_Code = grpc.StatusCode
_VERDICT_OF_CODE: dict[grpc.StatusCode, records.Verdict] = {
    _Code.INVALID_ARGUMENT: "permanent",
    _Code.FAILED_PRECONDITION: "permanent",
    _Code.OUT_OF_RANGE: "permanent",
    _Code.UNAUTHENTICATED: "fatal",
    _Code.PERMISSION_DENIED: "fatal",
}
_KIND_OF_CODE = {
    **dict.fromkeys((*OUT_OF_REACH, _Code.RESOURCE_EXHAUSTED), RefusalKind.OUTAGE),
    **dict.fromkeys((_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED), RefusalKind.LOGIN),
}


def refusal_of(error: grpc.RpcError) -> Refusal:
    """Classify a call's error as one to wait out or not.

    Most codes are doubtful, since flytekit answers INTERNAL for any exception, be that a bug or an outage.
    """
    kind = (
        RefusalKind.LASTING if _is_too_large(error) else _KIND_OF_CODE.get(error.code(), RefusalKind.DOUBTFUL)
    )
    return Refusal(kind, error.code().name)


def is_unknown_job(error: grpc.RpcError) -> bool:
    """Whether the agent knows no such job. flytekit also answers NOT_FOUND if it lacks the connector."""
    return error.code() is _Code.NOT_FOUND and not _NO_CONNECTOR.match(error.details() or "")


def _is_too_large(error: grpc.RpcError) -> bool:
    """Whether a message was over gRPC's limit. A used-up quota, which passes, has the same code."""
    return error.code() is _Code.RESOURCE_EXHAUSTED and bool(_TOO_LARGE.search(error.details() or ""))


def failure_of(error: grpc.RpcError) -> ErrorRecord:
    code, message = error.code(), (error.details() or "")[-_MAX_MESSAGE_LENGTH:]
    if _is_too_large(error):
        return ErrorRecord("permanent", "a message to or from the agent is too large", message)
    if code is _Code.DEADLINE_EXCEEDED:
        return ErrorRecord(
            "system", "the agent did not answer in time", "see its timeouts in the agents file"
        )
    return ErrorRecord(_VERDICT_OF_CODE.get(code, "system"), f"the agent answered {code.name}", message)


def has_ended(resource: agent_pb2.Resource) -> bool:
    return _phase(resource) in (TaskExecution.SUCCEEDED, *_FAILURES)


def record_of(spec: ArraySpec, attempt: Attempt, resource: agent_pb2.Resource) -> Record:
    """Judge a job that has ended, and store its logs. Raises OSError as storage does."""
    _, task, prefix = parts_of(spec)
    message = resource.message[-_MAX_MESSAGE_LENGTH:]
    lines = [message, *(f"{link.name}: {link.uri}" for link in resource.log_links)]
    if log := "".join(f"{line}\n" for line in lines if line):
        storage.write_bytes(layout.log_url(prefix, *attempt, "stderr"), log.encode())
    if failure := _FAILURES.get(_phase(resource)):
        return ErrorRecord(*failure, ": ".join(filter(None, (resource.agent_error.code, message))))
    place = place_of(prefix, attempt)
    if not resource.outputs.literals and "error" not in task.outputs:
        # A flytekit task that fails exits 0, so the service that ran it reports success.
        with suppress(FileNotFoundError):
            document = storage.read_bytes(storage.join(place, "error.pb"), 0, reported.MAX_BYTES)
            return reported.error_document(document).record
    try:
        literals = resource.outputs.literals or _stored_outputs(place).literals
    except ValueError as error:
        return ErrorRecord("user", "unreadable outputs.pb", str(error))
    if task.outputs:
        return _typed(literals, task.signature.outputs, place)
    return Commit({name: _plain(literals[name]) for name in sorted(literals)})


def store(spec: ArraySpec, attempt: Attempt, record: Record) -> None:
    """Write the attempt's record. Undeclared outputs also become its stdout, as one line of JSON."""
    _, task, prefix = parts_of(spec)
    if isinstance(record, Commit) and record.outputs and not task.outputs:
        line = json.dumps(record.outputs, ensure_ascii=False) + "\n"
        storage.write_bytes(layout.log_url(prefix, *attempt, "stdout"), line.encode())
        record = record.with_stdout(checksum_of([line.encode()]))
    write_record(prefix, *attempt, record, spec.uid)


def _phase(resource: agent_pb2.Resource) -> int:
    return int(resource.phase or _PHASE_OF_STATE.get(resource.state, TaskExecution.RUNNING))


def _stored_outputs(place: str) -> LiteralMap:
    url = storage.join(place, "outputs.pb")
    try:
        data = storage.read_bytes(url, 0, MAX_OUTPUTS_BYTES + 1)
        if len(data) > MAX_OUTPUTS_BYTES:
            raise ValueError(f"{url} is over {MAX_OUTPUTS_BYTES >> 20} MiB: return large data as a file")
        return LiteralMap.FromString(data)
    except FileNotFoundError:
        return LiteralMap()
    except DecodeError:
        raise ValueError(f"{url} is not a LiteralMap") from None


def _typed(literals: Mapping[str, Any], types: Mapping[str, ValueType], place: str) -> Record:
    outputs: dict[str, Any] = {}
    for name, kind in types.items():
        if name not in literals:
            if kind.kind != "optional":
                returned = ", ".join(sorted(literals)) or "nothing"
                return ErrorRecord("user", f"missing output {name}", f"the agent returned {returned:.500}")
            outputs[name] = None
            continue
        try:
            value = from_literal(literals[name], kind)
            outputs[name] = map_files(value, kind, lambda url, _kind: _inside(place, url))
        except ValueError as error:
            return ErrorRecord("user", f"mistyped output {name}", str(error))
    roots = set(paths_in(outputs, types))
    return Commit(outputs, files=stored_files(place, roots, _MAX_READ_BYTES) if roots else {})


def _inside(place: str, url: str) -> str:
    """Return the URL's path within the attempt's prefix. Raises ValueError if it is outside or missing.

    A record may name only its own attempt's files, so an agent cannot make the host fetch anything else.
    """
    path = storage.absolute(url).rstrip("/").removeprefix(f"{place}/")
    if not storage.absolute(url).startswith(f"{place}/") or {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f"{url!r:.200} is not under the attempt's output prefix, {place}")
    if not storage.exists(storage.join(place, path)):
        raise ValueError(f"{url!r:.200} does not exist")
    return path


def _plain(literal: Any) -> Any:
    """Return an undeclared output as JSON. A literal of none of our types keeps protobuf's JSON form."""
    scalar = literal.scalar
    match literal.WhichOneof("value"), scalar.WhichOneof("value"):
        case "collection", _:
            return [_plain(each) for each in literal.collection.literals]
        case "map", _:
            return {key: _plain(each) for key, each in sorted(literal.map.literals.items())}
        case _, "union":
            return _plain(scalar.union.value)
        case _, "none_type":
            return None
        case _, "blob" | "structured_dataset" as kind:
            return getattr(scalar, kind).uri
    primitive = {"integer": "int", "float_value": "float", "boolean": "bool", "string_value": "str"}
    held = scalar.primitive.WhichOneof("value")
    kind = primitive.get(held, held)
    try:
        return from_literal(literal, ValueType(kind if kind in SCALARS else "json"))
    except ValueError:
        return MessageToDict(literal)
