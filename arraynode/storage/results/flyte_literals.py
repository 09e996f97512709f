"""Converts our types and values to Flyte's literal types and literals, and back."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgpack
from flyteidl.core import types_pb2
from flyteidl.core.literals_pb2 import Literal
from flyteidl.core.types_pb2 import BlobType, LiteralType

from arraynode.core.agent import MAX_EXACT_INTEGER
from copilot.formats.types import PATHS, ValueType
from copilot.formats.values import checked

_SIMPLE = {
    "int": types_pb2.INTEGER,
    "float": types_pb2.FLOAT,
    "bool": types_pb2.BOOLEAN,
    "str": types_pb2.STRING,
    "datetime": types_pb2.DATETIME,
    "duration": types_pb2.DURATION,
    "json": types_pb2.STRUCT,
}
_KINDS = {simple: kind for kind, simple in _SIMPLE.items()}
_PRIMITIVES = {"int": "integer", "float": "float_value", "bool": "boolean", "str": "string_value"}

# flytekit picks the variant of a union by the name of the transformer that wrote it.
_TAGS = {
    "duration": "timedelta",
    "json": "Typed Dict",
    "map": "Typed Dict",
    "list": "Typed List",
    "file": "FlyteFilePath",
    "dir": "FlyteDirectory",
}


def literal_type(type: ValueType) -> LiteralType:
    if type.kind == "optional":
        none = LiteralType(simple=types_pb2.NONE, structure={"tag": "none"})
        return LiteralType(union_type={"variants": [_variant(type.required), none]})
    if type.kind == "list":
        return LiteralType(collection_type=literal_type(type.element))
    if type.kind == "map":
        return LiteralType(map_value_type=literal_type(type.element))
    if type.kind in PATHS:
        return LiteralType(blob=_blob_type(type))
    return LiteralType(simple=_SIMPLE[type.kind])


def value_type(type: LiteralType) -> ValueType:
    """Return our type for a Flyte type. Raises ValueError if we have no such type."""
    match which := type.WhichOneof("type"):
        case "simple" if type.simple in _KINDS:
            return ValueType(_KINDS[type.simple])
        case "enum_type":
            return ValueType("str")
        case "blob":
            return ValueType("dir" if type.blob.dimensionality == BlobType.MULTIPART else "file")
        case "collection_type":
            return ValueType("list", value_type(type.collection_type))
        case "map_value_type":
            return ValueType("map", value_type(type.map_value_type))
        case "union_type" if (variant := _only_variant(type)) is not None:
            return ValueType("optional", value_type(variant))
        case "simple":
            which = types_pb2.SimpleType.Name(type.simple).lower()
    raise ValueError(f"arraynode has no type for Flyte's {(which or 'empty').removesuffix('_type')} type")


def to_literal(value: Any, type: ValueType) -> Literal:
    """Return a value as a literal. Raises ValueError if it is not of this type, or Flyte cannot hold it."""
    return _literal(checked(value, type), type)


def from_literal(literal: Literal, type: ValueType) -> Any:
    """Return a literal's value. Raises ValueError if the literal is not of this type."""
    return checked(_value(literal, type), type)


def none_literal() -> Literal:
    return Literal(scalar={"none_type": {}})


def _variant(type: ValueType) -> LiteralType:
    variant = literal_type(type)
    variant.structure.tag = _TAGS.get(type.kind, type.kind)
    return variant


def _only_variant(union: LiteralType) -> LiteralType | None:
    present = [
        each
        for each in union.union_type.variants
        if not (each.HasField("simple") and each.simple == types_pb2.NONE)
    ]
    return present[0] if len(present) == 1 else None


def _blob_type(type: ValueType) -> BlobType:
    return BlobType(dimensionality=BlobType.MULTIPART if type.kind == "dir" else BlobType.SINGLE)


def _literal(value: Any, type: ValueType) -> Literal:
    if type.kind == "optional":
        if value is None:
            return none_literal()
        return Literal(
            scalar={"union": {"value": _literal(value, type.required), "type": _variant(type.required)}}
        )
    if type.kind == "list":
        return Literal(collection={"literals": [_literal(each, type.element) for each in value]})
    if type.kind == "map":
        return Literal(map={"literals": {key: _literal(each, type.element) for key, each in value.items()}})
    if type.kind in PATHS:
        return Literal(scalar={"blob": {"uri": value, "metadata": {"type": _blob_type(type)}}})
    try:
        return _json(value) if type.kind == "json" else _primitive(value, type.kind)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"Flyte cannot hold {value!r:.60} as {type.noun}") from error


def _primitive(value: Any, kind: str) -> Literal:
    literal = Literal()
    primitive = literal.scalar.primitive
    if kind == "datetime":
        primitive.datetime.FromDatetime(datetime.fromisoformat(value))
    elif kind == "duration":
        primitive.duration.FromNanoseconds(round(Decimal(repr(value)) * 10**9))
    else:
        setattr(primitive, _PRIMITIVES[kind], value)
    return literal


def _json(value: Any) -> Literal:
    """Write JSON as flytekit writes a dict. A Struct holds only objects, and turns ints into floats."""
    return Literal(scalar={"binary": {"value": msgpack.packb(value), "tag": "msgpack"}})


def _value(literal: Literal, type: ValueType) -> Any:
    while literal.scalar.HasField("union"):
        literal = literal.scalar.union.value
    found, type, optional = _what(literal), type.required, type.kind == "optional"
    match type.kind, found:
        case kind, "none_type" if optional or kind == "json":
            return None
        case "list", "collection":
            return [_value(each, type.element) for each in literal.collection.literals]
        case "map", "map":
            return {key: _value(each, type.element) for key, each in sorted(literal.map.literals.items())}
        case "file" | "dir", "blob":
            return literal.scalar.blob.uri
        case "json", "generic" | "binary":
            return _json_value(literal)
        case "datetime", "datetime":
            return literal.scalar.primitive.datetime.ToDatetime(UTC)
        case "duration", "duration":
            return literal.scalar.primitive.duration.ToNanoseconds() / 10**9
        case kind, _ if found == _PRIMITIVES.get(kind) or (kind, found) == ("float", "integer"):
            return getattr(literal.scalar.primitive, found)
    raise ValueError(f"Flyte's {found.removesuffix('_value').removesuffix('_type')} is not {type.noun}")


def _what(literal: Literal) -> str:
    """Return the name of the literal's innermost field that is set."""
    found = literal.scalar.primitive.WhichOneof("value") or literal.scalar.WhichOneof("value")
    return str(found or literal.WhichOneof("value") or "empty literal")


def _json_value(literal: Literal) -> Any:
    if literal.scalar.HasField("generic"):
        return _from_struct(literal.scalar.generic)
    if literal.scalar.binary.tag != "msgpack":
        raise ValueError("Flyte's binary is not a json")
    try:
        return msgpack.unpackb(literal.scalar.binary.value)
    except ValueError:
        raise ValueError("Flyte's msgpack value is damaged, or has keys that are not text") from None


def _from_struct(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_INTEGER:
        return int(value)
    if isinstance(value, str | float | bool | None):
        return value
    if hasattr(value, "fields"):
        return {key: _from_struct(each) for key, each in sorted(value.items())}
    return [_from_struct(each) for each in value.items()]
