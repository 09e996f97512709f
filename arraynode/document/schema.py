"""From attrs classes to the OpenAPI schema that Kubernetes takes, and between their instances and JSON."""

from collections.abc import Mapping
from functools import cache
from inspect import cleandoc
from types import NoneType, UnionType
from typing import Any, Literal, NewType, TypeVar, Union, get_args, get_origin

import attrs

Quantity = NewType("Quantity", str)
"""Such as `256Mi`. In JSON it may be a whole number too."""
JsonObject = dict[str, Any]
"""An object whose fields the API server keeps without knowing them."""
Schema = dict[str, Any]

UNTYPED = "x-kubernetes-preserve-unknown-fields"
INT_OR_STRING = "x-kubernetes-int-or-string"

_T = TypeVar("_T")
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}
_QUANTITY = r"^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$"


def about(description: str, **keywords: Any) -> Schema:
    """A field's metadata: its description, and OpenAPI keywords such as `minimum`."""
    return {"description": description, **keywords}


def json_name(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


@cache
def schema_of(cls: type) -> Schema:
    """The result is shared, so it must not be changed."""
    fields = attrs.fields(cls)
    schema = {
        "type": "object",
        "description": cleandoc(cls.__doc__ or ""),
        "properties": {json_name(field.name): _field_schema(field) for field in fields},
    }
    required = [json_name(field.name) for field in fields if field.default is attrs.NOTHING]
    return {**schema, "required": required} if required else schema


def to_json(instance: Any) -> Any:
    """Plain JSON with camelCase names. A field that is None is left out."""
    if attrs.has(type(instance)):
        values = attrs.asdict(instance, recurse=False)
        return {json_name(name): to_json(value) for name, value in values.items() if value is not None}
    if isinstance(instance, Mapping):
        return {key: to_json(value) for key, value in instance.items()}
    return [to_json(value) for value in instance] if isinstance(instance, list | tuple) else instance


def from_json(cls: type[_T], checked: Mapping[str, Any]) -> _T:
    """Build an instance from JSON that fits its schema."""
    fields = {json_name(field.name): field for field in attrs.fields(cls)}  # type: ignore[arg-type]
    return cls(**{fields[key].name: _built(fields[key].type, value) for key, value in checked.items()})


def _built(kind: Any, value: Any) -> Any:
    kind = _required(kind)
    if attrs.has(kind):
        return from_json(kind, value)
    if get_origin(kind) is tuple:
        return tuple(_built(get_args(kind)[0], element) for element in value)
    if get_origin(kind) is Mapping:
        return {key: _built(get_args(kind)[1], element) for key, element in value.items()}
    return str(value) if kind is Quantity else value


def _field_schema(field: "attrs.Attribute[Any]") -> Schema:
    schema = {**_type_schema(field.type), **field.metadata}
    if isinstance(field.default, int | float):
        schema["default"] = field.default
    return schema


def _type_schema(kind: Any) -> Schema:
    kind = _required(kind)
    if attrs.has(kind):
        return schema_of(kind)
    if kind is Any:
        return {UNTYPED: True}
    if kind == JsonObject:
        # Were the object itself left open, CEL would take it for unchanged after a key was renamed.
        return {"type": "object", "additionalProperties": {UNTYPED: True, "nullable": True}}
    if kind is Quantity:
        return {INT_OR_STRING: True, "pattern": _QUANTITY, "minimum": 0}
    if get_origin(kind) is Literal:
        return {"type": "string", "enum": list(get_args(kind))}
    if get_origin(kind) is tuple:
        return {"type": "array", "items": _type_schema(get_args(kind)[0])}
    if get_origin(kind) is Mapping:
        return {"type": "object", "additionalProperties": _type_schema(get_args(kind)[1])}
    return {"type": _SCALARS[kind]}


def _required(kind: Any) -> Any:
    if get_origin(kind) in (Union, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    return kind
