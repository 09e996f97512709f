"""The JSON form of a status.

Every key is always there and none is null, so a status survives a JSON merge patch. It holds no float, so its
checksum survives any JSON library. A host may keep keys of its own beside those of the status.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from arraynode.core import stored_v1_to_v3
from arraynode.core.columns import Columns
from arraynode.core.errors import MAX_CAUSES
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import MAX_ITEMS
from copilot.formats.documents import refuse_newer

FORMAT_VERSION = 5

_SCALARS: dict[str, type] = {
    "uid": str,
    "size": int,
    "batch": int,
    "revision": int,
    "generation": int,
    "done": bool,
    "reason": str,
    "waiting": str,
    "sink_phase": str,
    "phase_version": int,
    "partial": bool,
    "claim": str,
    "source": str,
    "workers": int,
}
_TYPES = _SCALARS | {"phase": str, "abandoned": list, "causes": list, "backoffs": list, "columns": dict}
_SINCE_V5 = "running_since"
_PHASES = {phase.label: phase for phase in MapPhase}
_SORTED_JSON = json.JSONEncoder(sort_keys=True)


def encode(status: Any) -> dict[str, Any]:
    saved = {
        "version": FORMAT_VERSION,
        **{name: getattr(status, name) for name in _SCALARS},
        "batch": 0 if status.batch == "auto" else status.batch,
        "phase": status.phase.label,
        "abandoned": list(status.abandoned),
        "causes": list(status.causes),
        "backoffs": [[until_ms, *batches] for until_ms, batches in status.backoffs],
        _SINCE_V5: list(map(list, status.running_since)),
        "columns": status.columns.encode(),
    }
    return saved | {"checksum": checksum(saved)}


def decode(saved: object) -> dict[str, Any]:
    """Return the arguments of `Status`. Raises ValueError if `saved` is damaged or of a later format."""
    if not isinstance(saved, Mapping) or type(version := saved.get("version")) is not int or version < 1:
        raise ValueError("damaged status: it has no format version")
    refuse_newer("the status", version, FORMAT_VERSION)
    try:
        return _fields(saved)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"damaged status: {error}") from error


def checksum(saved: Mapping[str, Any]) -> str:
    names = stored_v1_to_v3.CHECKED if saved["version"] in (1, 2) else ("version", *_TYPES, _SINCE_V5)
    content = _SORTED_JSON.encode([saved[name] for name in names if name in saved])
    return f"{zlib.crc32(content.encode()):08x}"


def _fields(written: Mapping[str, Any]) -> dict[str, Any]:
    is_older = written["version"] <= 3
    saved = {**stored_v1_to_v3.DEFAULTS, **written} if is_older else written
    for name, kind in _TYPES.items():
        value = saved.get(name)
        negative = isinstance(value, int) and value < 0
        _require(type(value) is kind and not negative, f"{name} is missing or mistyped")
    size, causes, pages = saved["size"], saved["causes"], saved["columns"]
    _require(size <= MAX_ITEMS, f"a map has at most {MAX_ITEMS:,} items")
    _require(saved.get("checksum") == checksum(written), "its checksum does not match")
    _require(saved["source"] in ("", "open", "sealed"), "the source is unknown")
    _require(saved["batch"] > 0 or not is_older, "batch is 0")
    _require(saved["phase"] in _PHASES, "the phase is unknown")
    _require(len(causes) <= MAX_CAUSES and all(type(cause) is str for cause in causes), "bad causes")

    columns = Columns.decode(stored_v1_to_v3.with_origins(pages, size) if is_older else pages, size)
    caused = any(columns.phase.count(phase.value) for phase in (SubtaskPhase.RETRYING, SubtaskPhase.FAILED))
    _require(not caused or columns.cause.largest() < len(causes), "a failure has no cause")
    return {name: saved[name] for name in _SCALARS} | {
        "batch": saved["batch"] or "auto",
        "phase": _PHASES[saved["phase"]],
        "abandoned": tuple(map(str, saved["abandoned"])),
        "causes": tuple(causes),
        "backoffs": tuple(_backoff(entry, size) for entry in saved["backoffs"]),
        "running_since": tuple(_start(entry, size) for entry in saved.get(_SINCE_V5, ())),
        "columns": columns,
    }


def _backoff(entry: Any, size: int) -> tuple[int, tuple[int, ...]]:
    until_ms, *batches = entry
    _require(type(until_ms) is int and all(type(n) is int and 0 <= n < size for n in batches), "bad back-off")
    return until_ms, tuple(batches)


def _start(entry: Any, size: int) -> tuple[int, int, int]:
    index, attempt, since_ms = entry
    _require(all(type(each) is int for each in entry) and 0 <= index < size, "bad start of an attempt")
    return index, attempt, since_ms


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
