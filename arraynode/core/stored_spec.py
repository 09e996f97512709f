"""The JSON form of a spec."""

import base64
import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from attrs import asdict, fields_dict

from arraynode.core.agent import AgentOptions
from arraynode.core.pod import PodOptions
from arraynode.core.task import PackedFunction, Task
from arraynode.core.upstream import Outputs
from copilot.formats.documents import refuse_newer
from copilot.formats.types import ValueType
from copilot.formats.values import checked

FORMAT_VERSION = 4

_ANY_JSON = ValueType("json")


def encode(spec: Any) -> dict[str, Any]:
    saved = {name: getattr(spec, name) for name in fields_dict(type(spec))}
    saved |= {name: {"fraction": str(value)} for name, value in saved.items() if isinstance(value, Fraction)}
    saved |= {name: asdict(saved[name]) for name in ("task", "pod", "agent") if saved[name]}
    saved = {name: value for name, value in saved.items() if value or name not in ("depends_on", "reuse")}
    types = spec.task.signature.inputs if spec.task else {}
    if spec.task:
        references = {name: each for name, each in spec.task.constants.items() if isinstance(each, Outputs)}
        saved["task"]["references"] = {name: _reference(each) for name, each in references.items()}
        constants = spec.task.constants.items()
        saved["task"]["constants"] = {
            name: _plain(name, value, types[name]) for name, value in constants if name not in references
        }
        # A command's form stays as it was, since a host compares it with what was submitted before.
        del saved["task"]["function"]
        if function := spec.task.function:
            saved["task"]["function"] = {
                "name": function.name,
                "digest": function.digest,
                "defaults": {
                    name: _plain(name, each, types[name]) for name, each in function.defaults.items()
                },
                "files": {name: base64.b64encode(data).decode() for name, data in function.files.items()},
            }
    if spec.agent and spec.agent.template is not None:
        saved["agent"]["template"] = base64.b64encode(spec.agent.template).decode()
    items = spec.lists and {
        name: _reference(column)
        if isinstance(column, Outputs)
        else _plain(name, list(column), ValueType("list", types.get(name, _ANY_JSON)))
        for name, column in spec.lists.items()
    }
    try:
        # The round trip turns tuples into lists, and shares nothing with the spec.
        return {"version": FORMAT_VERSION, **json.loads(json.dumps(saved | {"items": None})), "items": items}
    except TypeError as error:
        raise ValueError(f"the spec cannot be written as JSON: {error}") from None


def decode(saved: object) -> dict[str, Any]:
    """Return the arguments of `ArraySpec`. Raises TypeError for a field that does not belong."""
    if not isinstance(saved, Mapping) or type(version := saved.get("version")) is not int or version < 1:
        raise ValueError("damaged spec: it has no format version")
    refuse_newer("the spec", version, FORMAT_VERSION)
    given = {name: value for name, value in saved.items() if name != "version"}
    for name, value in given.items():
        if name != "items" and isinstance(value, Mapping) and value.keys() == {"fraction"}:
            given[name] = Fraction(value["fraction"])
    if (agent := given.get("agent")) and "template" in agent and agent["template"] is not None:
        given["agent"] = {**agent, "template": base64.b64decode(agent["template"], validate=True)}
    if isinstance(items := given.get("items"), Mapping):
        given["items"] = {
            name: Outputs(**each) if isinstance(each, Mapping) else each for name, each in items.items()
        }
    if (task := given.get("task")) and "references" in task:
        given["task"] = task = dict(task)
        task["constants"] = task["constants"] | {
            name: Outputs(**each) for name, each in task.pop("references").items()
        }
    if task and (function := task.get("function")):
        files = {name: base64.b64decode(text, validate=True) for name, text in function.get("files").items()}
        given["task"] = {**task, "function": PackedFunction(**{**function, "files": files})}
    parts = {"task": Task, "pod": PodOptions, "agent": AgentOptions}
    return given | {name: cls(**given[name]) for name, cls in parts.items() if given.get(name) is not None}


def _reference(outputs: Outputs) -> dict[str, Any]:
    return asdict(outputs, filter=lambda field, _: bool(field.eq))


def _plain(name: str, value: Any, type: ValueType) -> Any:
    try:
        return checked(value, type)
    except ValueError as error:
        raise ValueError(f"the input {name!r}: {error}") from None
