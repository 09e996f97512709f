"""Converts Parquet's values to JSON values. A value with no such form raises ValueError or OverflowError."""

import json
from collections.abc import Callable
from datetime import datetime, time
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import pyarrow as pa

from arraynode.items.table_cells import cell_text

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


def timestamp_text(timestamp: Any) -> str:
    return moment_text(timestamp.value * 10 ** (9 - _DIGITS[timestamp.type.unit]), timestamp.type)


def moment_text(nanoseconds: int, kind: Any) -> str:
    """Format a timestamp or a time of day, with the nanoseconds that Python's own types cannot hold."""
    microseconds, extra = divmod(nanoseconds, 1000)
    coarse = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else pa.time64("us")
    moment: datetime | time = pa.scalar(microseconds, coarse).as_py()
    if not extra:
        return cell_text(moment)
    seconds, _, rest = moment.isoformat(timespec="microseconds").partition(".")
    return f"{seconds}.{rest[:6]}{extra:03}{rest[6:]}"


def value_of(scalar: Any, field: Any, read_timestamp: Callable[[Any], Any] = timestamp_text) -> Any:
    """Return the scalar as a JSON value. `field` describes its column, or its place in a nested value."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.DictionaryScalar):
        return value_of(scalar.value, field, read_timestamp)
    name, settings = _extension(field)
    if isinstance(scalar, pa.ExtensionScalar):
        scalar = scalar.value
    if name == "arrow.uuid":
        return str(UUID(bytes=scalar.as_py()))
    stored = _stored(scalar, read_timestamp)
    return _extended(stored, name, settings) if name else stored


def _stored(scalar: Any, read_timestamp: Callable[[Any], Any]) -> Any:
    kind, inner = scalar.type, partial(value_of, read_timestamp=read_timestamp)
    match scalar:
        case pa.StructScalar():
            return {field.name: inner(scalar[at], field) for at, field in enumerate(kind)}
        case pa.MapScalar():
            return [
                [inner(pair[0], kind.key_field), inner(pair[1], kind.item_field)] for pair in scalar.values
            ]
        case pa.ListScalar():
            return [inner(each, kind.value_field) for each in scalar.values]
        case pa.DurationScalar():
            return cell_text(Decimal(scalar.value).scaleb(-_DIGITS[kind.unit]).normalize())
        case pa.TimestampScalar():
            return read_timestamp(scalar)
        case pa.Time64Scalar():
            return timestamp_text(scalar)
        case pa.HalfFloatScalar():
            return float(scalar.as_py())
    value = scalar.as_py()
    return value if isinstance(value, str | int | float) else cell_text(value)


def _extension(field: Any) -> tuple[str, bytes]:
    """Return the name and settings of an extension type. pyarrow leaves unknown types in the metadata."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    if isinstance(field.type, pa.BaseExtensionType):
        return field.type.extension_name, b""
    about = field.metadata or {}
    return about.get(b"ARROW:extension:name", b"").decode(), about.get(b"ARROW:extension:metadata", b"")


def _extended(stored: Any, name: str, settings: bytes) -> Any:
    if name == "pandas.period":
        try:
            from pandas import Period  # type: ignore[import-untyped]
        except ModuleNotFoundError:
            raise ValueError("a period of pandas needs: pip install pandas") from None
        return str(Period(ordinal=stored, freq=json.loads(settings)["freq"]))
    if name == "pandas.interval":
        return stored | {"closed": json.loads(settings)["closed"]}
    if name == "arrow.bool8":
        return bool(stored)
    if isinstance(stored, int):
        raise ValueError(f"the type {name!r} is unknown, and its number {stored} may stand for anything")
    return stored
