"""Spells literals as Flyte does in a container's command and in its input files."""

import json
import math
from decimal import Decimal
from typing import Any

from flyteidl.core.literals_pb2 import Literal

from arraynode.storage.results.flyte_literals import from_literal
from copilot.formats.types import COLLECTIONS, ValueType
from copilot.formats.values import to_text

_STR = ValueType("str")
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "µs": 10**3, "ns": 1}


def argument_type(type: ValueType) -> ValueType:
    """Return the type that an input has in a command.

    Numbers, booleans and datetimes keep their type, so that they may stand in code. Other values become text.
    """
    return type if type.kind in ("int", "float", "bool", "datetime") else _STR


def as_argument(literal: Literal, type: ValueType) -> Any:
    value = from_literal(literal, type)
    return value if argument_type(type) != _STR else _text(value, type)


def file_type(type: ValueType) -> ValueType:
    """Return a type that is laid out as the same files, but has text in place of each value."""
    if type.has_files:
        return type
    if type.required.kind not in COLLECTIONS:
        return _STR
    return ValueType(type.kind, file_type(type.element))


def as_file(literal: Literal, type: ValueType) -> Any:
    primitive = literal.scalar.primitive
    if type.kind == "float" and not math.isfinite(primitive.float_value):
        return {math.inf: "+Inf", -math.inf: "-Inf"}.get(primitive.float_value, "NaN")
    return _laid_out(from_literal(literal, type), type)


def _laid_out(value: Any, type: ValueType) -> Any:
    if file_type(type) == _STR:
        return _text(value, type)
    if value is None or type.has_files:
        return value
    element = type.required.element
    if isinstance(value, list):
        return [_laid_out(each, element) for each in value]
    return {key: _laid_out(each, element) for key, each in value.items()}


def _text(value: Any, type: ValueType) -> str:
    match type.required.kind:
        case _ if value is None:
            return "null"
        case "float":
            return _plain(Decimal(repr(value)))
        case "duration":
            return _duration(round(Decimal(repr(value)) * 10**9))
        case "list":
            return f"[{','.join(_text(each, type.required.element) for each in value)}]"
        case "map":
            return json.dumps(value, ensure_ascii=False)
    return to_text(value, type)


def _plain(number: Decimal) -> str:
    return format(number.normalize(), "f")


def _duration(nanoseconds: int) -> str:
    """Spell a duration as Go does: 1h0m0s, 1m30s, 1.5ms."""
    if nanoseconds < 0:
        return f"-{_duration(-nanoseconds)}"
    minutes, rest = divmod(nanoseconds, 60 * 10**9)
    hours, minutes = divmod(minutes, 60)
    lead = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    unit = "s" if lead else next((unit for unit, size in _NANOSECONDS.items() if rest >= size), "s")
    return f"{lead}{_plain(Decimal(rest) / _NANOSECONDS[unit])}{unit}"
