"""From attrs classes to the OpenAPI schema that Kubernetes takes, and between their instances and JSON."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import cleandoc
from types import NoneType, UnionType
from typing import Any, Literal, NewType, TypeVar, Union, get_args, get_origin

import attrs
from cattrs import Converter
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from arraynode.core.settings import PYTHON_ONLY
from copilot.formats.sizes import PLACEHOLDER

Quantity = NewType("Quantity", str)
"""An amount such as `256Mi`. In JSON it may be a whole number too."""
ItemQuantity = NewType("ItemQuantity", str)
"""A quantity, or a placeholder that gives each item its own."""
JsonObject = Mapping[str, Any]
"""An object whose fields the API server keeps without knowing them."""
Schema = dict[str, Any]

UNTYPED = "x-kubernetes-preserve-unknown-fields"
INT_OR_STRING = "x-kubernetes-int-or-string"
AUTO_PATTERN = "^auto$"

_T = TypeVar("_T")
_NUMBER_OR_AUTO = int | Literal["auto"]
_LIMIT = float | str | None
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}
_QUANTITY = r"^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$"


def json_name(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


@cache
def schema_of(cls: type) -> Schema:
    """Return the schema of a class. The result is shared, so it must not be changed."""
    fields = [field for field in attrs.fields(cls) if field.metadata != PYTHON_ONLY]
    schema = {
        "type": "object",
        "description": cleandoc(cls.__doc__ or ""),
        "properties": {json_name(field.name): _field_schema(field) for field in fields},
    }
    required = [json_name(field.name) for field in fields if field.default is attrs.NOTHING]
    return {**schema, "required": required} if required else schema


def to_json(instance: Any) -> Any:
    """Plain JSON with camelCase names. A field that is None is left out."""
    return _converter().unstructure(instance)


def from_json(cls: type[_T], checked: Mapping[str, Any]) -> _T:
    """Build an instance from JSON that fits its schema."""
    return _converter().structure(checked, cls)


@cache
def _converter() -> Converter:
    converter = Converter(detailed_validation=False, unstruct_collection_overrides={Sequence: list})
    converter.register_structure_hook_factory(attrs.has, _reader)
    converter.register_unstructure_hook_factory(attrs.has, _writer)
    # A number stays as it was written: a float cannot hold every whole number.
    converter.register_structure_hook(float, lambda number, _kind: number)
    converter.register_structure_hook(_NUMBER_OR_AUTO, lambda value, _kind: value)
    converter.register_structure_hook(_LIMIT, lambda value, _kind: value)
    return converter


def _reader(cls: type, converter: Converter) -> Callable[..., Any]:
    return make_dict_structure_fn(cls, converter, **_json_fields(cls))


def _writer(cls: type, converter: Converter) -> Callable[[Any], dict[str, Any]]:
    write: Callable[[Any], dict[str, Any]] = make_dict_unstructure_fn(cls, converter, **_json_fields(cls))
    return lambda instance: {name: value for name, value in write(instance).items() if value is not None}


def _json_fields(cls: type) -> dict[str, Any]:
    zero_for_none: dict[str, Any] = {
        "struct_hook": lambda limit, _kind: limit or None,
        "unstruct_hook": lambda limit: limit or 0,
    }
    return {
        field.name: override(rename=json_name(field.name), **(zero_for_none if _zero_is_none(field) else {}))
        for field in attrs.fields(cls)
    }


def _zero_is_none(field: "attrs.Attribute[Any]") -> bool:
    """Whether 0 stands for no limit. Null cannot, since the API server replaces null with the default."""
    is_optional = NoneType in get_args(field.type)
    return is_optional and field.default is not None and "exclusiveMinimum" in field.metadata


def _field_schema(field: "attrs.Attribute[Any]") -> Schema:
    """Return a field's schema, without the keywords that its metadata sets to None."""
    default = field.default if isinstance(field.default, int | float) else None
    schema = {**_type_schema(field.type), "default": default, **field.metadata}
    if _zero_is_none(field):
        del schema["exclusiveMinimum"]
    return {keyword: value for keyword, value in schema.items() if value is not None}


def _type_schema(kind: Any) -> Schema:
    if kind == _NUMBER_OR_AUTO:
        return {INT_OR_STRING: True, "pattern": AUTO_PATTERN}
    if kind == _LIMIT:
        # Kubernetes has a type for a whole number or text, and none for any number or text.
        return {UNTYPED: True, "pattern": f"^{PLACEHOLDER}$"}
    kind = _required(kind)
    if attrs.has(kind):
        return schema_of(kind)
    if kind is Any:
        return {UNTYPED: True}
    if kind == JsonObject:
        # Were the object itself left open, CEL would take it for unchanged after a key was renamed.
        return {"type": "object", "additionalProperties": {UNTYPED: True, "nullable": True}}
    if kind in (Quantity, ItemQuantity):
        pattern = _QUANTITY if kind is Quantity else f"{_QUANTITY}|^{PLACEHOLDER}$"
        return {INT_OR_STRING: True, "pattern": pattern, "minimum": 0}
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
