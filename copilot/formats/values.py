"""Values and their text.

A value is plain JSON. A datetime is RFC 3339 text, a duration is seconds, a file or dir is a path or URL,
and an optional that is absent is None.
"""

import json
import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from copilot.formats.types import COLLECTIONS, PATHS, ValueType

MAX_DEPTH = 64
MAX_KEY_BYTES = 200

_PADDING = "\ufeff \t\r\n\u00a0"
_INT = re.compile(r"[+-]?[0-9]{1,4000}")
_DECIMAL = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_FLOAT = re.compile(rf"[+-]?{_DECIMAL}(?:[eE][+-]?[0-9]+)?")
_BOOLS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_UNITS = {
    "ns": "1e-9",
    "us": "1e-6",
    "µs": "1e-6",
    "ms": "1e-3",
    "s": "1",
    "m": "60",
    "h": "3600",
    "d": "86400",
}
_SPAN = re.compile(rf"({_DECIMAL}) ?({'|'.join(_UNITS)}) ?")
_SPANS = re.compile(rf"[+-]?(?:{_SPAN.pattern})+")
_TOO_DEEP = f"a value may be nested at most {MAX_DEPTH} deep"


def from_text(text: str, type: ValueType) -> Any:
    """The value that `text` spells. Text and paths are taken as they are; collections are JSON."""
    if type.kind == "str" or type.kind in PATHS:
        return checked(text, type)
    bare = text.strip(_PADDING)
    if type.kind == "optional":
        absent = not text if type.required.kind == "str" else bare in ("", "null")
        return None if absent else from_text(text, type.element)
    if type.kind == "json" or type.kind in COLLECTIONS:
        return checked(_parse_json(bare, type), type)
    if type.kind == "int" and _INT.fullmatch(bare):
        return int(bare)
    if type.kind == "float" and _FLOAT.fullmatch(bare) and math.isfinite(number := float(bare)):
        return number
    if type.kind == "bool" and bare.lower() in _BOOLS:
        return _BOOLS[bare.lower()]
    # What is left is a datetime or duration, which `checked` reads from text, or a mistake, which it names.
    return checked(bare, type)


def to_text(value: Any, type: ValueType) -> str:
    """The text that a task sees. An absent optional is empty."""
    value = checked(value, type)
    kind = type.required.kind
    if value is None and type.kind == "optional":
        return ""
    if kind in ("str", "datetime", *PATHS):
        return str(value)
    if kind == "duration":
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    return str(value) if kind == "int" else json.dumps(value, ensure_ascii=False)


def checked(value: Any, type: ValueType) -> Any:
    """The plain JSON form of a JSON or Python value, or ValueError if it is not of this type."""
    if type.kind == "optional":
        return None if value is None else checked(value, type.element)
    if value.__class__.__module__ == "numpy" and type.kind in ("bool", "float", "json", "list"):
        value = value.tolist() if hasattr(value, "tolist") else value
    if type.kind == "json":
        return _plain_json(value, MAX_DEPTH)
    if type.kind == "list" and isinstance(value, list | tuple | range):
        return [_checked_element(place, element, type) for place, element in enumerate(value)]
    if type.kind == "map" and isinstance(value, Mapping):
        return {checked_key(key): _checked_element(key, element, type) for key, element in value.items()}
    if type.kind in _NORMALISERS and (normal := _NORMALISERS[type.kind](value)) is not None:
        return normal
    raise ValueError(f"{reprlib.repr(value)} is not {type.noun}{_HINTS.get(type.kind, '')}")


def checked_key(key: object) -> str:
    """Return a map's key, or raise ValueError if the key cannot serve as a file's name."""
    if not isinstance(key, str) or key in ("", ".", "..") or "/" in key or "\0" in key:
        raise ValueError(f"{reprlib.repr(key)} cannot be a map's key, which must be usable as a file name")
    if len(key.encode(errors="replace")) > MAX_KEY_BYTES:
        raise ValueError(f"the map key {reprlib.repr(key)} is longer than {MAX_KEY_BYTES} bytes")
    return key


def parse_duration(text: str) -> float:
    """The seconds in `90`, `1.5h` or `1m30s`."""
    bare = text.strip(_PADDING)
    seconds = math.nan
    if _FLOAT.fullmatch(bare):
        seconds = float(bare)
    elif len(bare) < 100 and _SPANS.fullmatch(bare):
        total = sum(Decimal(count) * Decimal(_UNITS[unit]) for count, unit in _SPAN.findall(bare))
        seconds = float(-total if bare.startswith("-") else total)
    if not math.isfinite(seconds):
        raise ValueError(f"{reprlib.repr(text)} is not a duration{_HINTS['duration']}")
    return seconds


def map_files(value: Any, type: ValueType, fn: Callable[[str, str], Any]) -> Any:
    """A checked value with each file or dir in it replaced by `fn(path, kind)`."""
    if value is None or not type.has_files:
        return value
    if type.kind == "list":
        return [map_files(element, type.element, fn) for element in value]
    if type.kind == "map":
        return {key: map_files(element, type.element, fn) for key, element in value.items()}
    return map_files(value, type.element, fn) if type.kind == "optional" else fn(value, type.kind)


def _checked_element(place: int | str, element: Any, collection: ValueType) -> Any:
    try:
        return checked(element, collection.element)
    except ValueError as error:
        raise ValueError(f"at [{place!r}]: {error}") from None


def _parse_json(text: str, type: ValueType) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"{reprlib.repr(text)} is not {type.noun}: bad JSON ({error})") from None


def _plain_json(value: Any, depth_left: int) -> Any:
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth_left == 0:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list | tuple):
        return [_plain_json(element, depth_left - 1) for element in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain_json(element, depth_left - 1) for key, element in value.items()}
    raise ValueError(f"{reprlib.repr(value)} cannot be written as JSON")


# Each function below gives the plain form of a value, or None if the value is not of its kind.


def _int(value: Any) -> int | None:
    return int(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None


def _float(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


def _datetime(value: Any) -> str | None:
    if not isinstance(value, str | date):
        return None
    try:
        moment = datetime.fromisoformat(value.upper() if isinstance(value, str) else value.isoformat())
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).isoformat().replace("+00:00", "Z")


def _duration(value: Any) -> float | None:
    if isinstance(value, str):
        return parse_duration(value)
    return value.total_seconds() if isinstance(value, timedelta) else _float(value)


def _path(value: Any) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    return path if isinstance(path, str) and path and "\0" not in path else None


_NORMALISERS: dict[str, Callable[[Any], Any]] = {
    "int": _int,
    "float": _float,
    "bool": lambda value: value if isinstance(value, bool) else None,
    "str": lambda value: value if isinstance(value, str) else None,
    "datetime": _datetime,
    "duration": _duration,
    "file": _path,
    "dir": _path,
}
_HINTS = {
    "float": " (a finite number such as 1.5)",
    "bool": " (true or false)",
    "datetime": " (such as 2025-03-04T12:00:00Z)",
    "duration": " (such as 90, 30s or 1h30m)",
}
