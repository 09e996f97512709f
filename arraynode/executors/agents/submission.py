"""Builds the request that gives one attempt to an agent."""

import re
from collections.abc import Mapping
from typing import Any

from flyteidl.admin.agent_pb2 import CreateTaskRequest, TaskExecutionMetadata
from flyteidl.core import identifier_pb2
from flyteidl.core.interface_pb2 import TypedInterface, Variable, VariableMap
from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError

from arraynode.core.agent import NO_FUNCTIONS, AgentOptions
from arraynode.core.jobs import Attempt
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.executors.backend import map_id
from arraynode.storage.results.flyte_literals import literal_type, to_literal
from copilot import storage
from copilot.command.placeholders import Command
from copilot.formats import layout
from copilot.formats.types import ValueType
from copilot.formats.values import map_files

_PROJECT, _DOMAIN = "arraynode", "default"
_COMMAND_TEMPLATE = re.compile(r"\{\{\s*[.$](\w+)\s*\}\}")


def parts_of(spec: ArraySpec) -> tuple[AgentOptions, Task, str]:
    """Return the map's agent options, task and prefix. Raises ValueError if agents cannot run the map."""
    if spec.task and spec.task.function:
        raise ValueError(NO_FUNCTIONS)
    if spec.agent is None or spec.task is None or spec.output_prefix is None:
        raise ValueError("a map over agents needs agent, task and output_prefix")
    return spec.agent, spec.task, spec.output_prefix


def check_spec(spec: ArraySpec) -> None:
    if (template := parts_of(spec)[0].template) is not None:
        _given_template(template)


def _given_template(data: bytes) -> TaskTemplate:
    try:
        return TaskTemplate.FromString(data)
    except DecodeError:
        raise ValueError("the agent's template is not a serialised TaskTemplate") from None


def place_of(prefix: str, attempt: Attempt) -> str:
    """Return the attempt's prefix as a full path or URL, since the agent runs in another folder."""
    return storage.absolute(layout.attempt_prefix(prefix, *attempt))


def inputs_url(prefix: str, attempt: Attempt) -> str:
    return storage.join(place_of(prefix, attempt), "inputs.pb")


def create_request(spec: ArraySpec, attempt: Attempt, row: Mapping[str, Any], cwd: str) -> CreateTaskRequest:
    """Build an attempt's request. Raises ValueError for a value that Flyte's literals cannot hold."""
    options, task, prefix = parts_of(spec)
    types, place = task.signature.inputs, place_of(prefix, attempt)
    row = {
        name: map_files(row[name], types[name], lambda path, _: storage.absolute(path, cwd)) for name in types
    }
    if options.template is not None:
        template = _given_template(options.template)
        _fill_places(template, prefix, attempt)
    else:
        template = _template(spec)
        if task.command:
            outputs = storage.join(place, layout.OUTPUTS_FOLDER)
            command = Command(task.command, task.signature)
            template.container.args.extend(command.render(row, index=attempt.index, outputs_dir=outputs))
    return CreateTaskRequest(
        template=template,
        inputs=LiteralMap(literals={name: to_literal(value, types[name]) for name, value in row.items()}),
        output_prefix=place,
        task_execution_metadata=_metadata(spec, attempt, template),
    )


def _fill_places(template: TaskTemplate, prefix: str, attempt: Attempt) -> None:
    """Replace Flyte's templates for paths with places under the attempt's prefix.

    An agent passes a Python task's arguments on to the service that runs the task, and fills in nothing.
    """
    place, previous = place_of(prefix, attempt), place_of(prefix, Attempt(attempt.index, attempt.number - 1))
    places = {
        "input": inputs_url(prefix, attempt),
        "inputprefix": place,
        "outputprefix": place,
        "rawoutputdataprefix": f"{place}/raw",
        "checkpointoutputprefix": f"{place}/raw/_flytecheckpoints",
        "prevcheckpointprefix": f"{previous}/raw/_flytecheckpoints" if attempt.number else '""',
    }
    args = template.container.args
    for at, word in enumerate(args):
        args[at] = _COMMAND_TEMPLATE.sub(lambda found: places.get(found[1].lower(), found[0]), word)


def _template(spec: ArraySpec) -> TaskTemplate:
    options, task, _ = parts_of(spec)
    signature = task.signature
    template = TaskTemplate(
        id=identifier_pb2.Identifier(
            resource_type=identifier_pb2.TASK,
            project=_PROJECT,
            domain=_DOMAIN,
            name=spec.name,
            version=_execution_name(spec),
        ),
        type=options.task_type,
        task_type_version=options.version,
        interface=TypedInterface(inputs=_variables(signature.inputs), outputs=_variables(signature.outputs)),
    )
    ParseDict(dict(options.custom), template.custom)
    return template


def _variables(types: Mapping[str, ValueType]) -> VariableMap:
    return VariableMap(variables={name: Variable(type=literal_type(kind)) for name, kind in types.items()})


def _metadata(spec: ArraySpec, attempt: Attempt, template: TaskTemplate) -> TaskExecutionMetadata:
    execution = identifier_pb2.WorkflowExecutionIdentifier(
        project=template.id.project or _PROJECT,
        domain=template.id.domain or _DOMAIN,
        name=_execution_name(spec),
    )
    return TaskExecutionMetadata(
        task_execution_id=identifier_pb2.TaskExecutionIdentifier(
            task_id=template.id,
            node_execution_id=identifier_pb2.NodeExecutionIdentifier(
                node_id=f"n{attempt.index}", execution_id=execution
            ),
            retry_attempt=attempt.number,
        ),
        environment_variables={
            **(parts_of(spec)[0].env or {}),
            "ARRAYNODE_INDEX": str(attempt.index),
            "ARRAYNODE_ATTEMPT": str(attempt.number),
        },
    )


def _execution_name(spec: ArraySpec) -> str:
    """Return a hash that names the map. Agents build job names from it, and a uid may be any text."""
    return "a" + map_id(spec.uid, storage.absolute(parts_of(spec)[2]))[:19]
