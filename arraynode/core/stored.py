"""The JSON form of a status.

It holds no null and no key that goes again, so it survives a JSON merge patch, and no float, so its
checksum survives any JSON library. A host may keep keys of its own beside these.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from arraynode.core.columns import Columns
from arraynode.core.errors import MAX_CAUSES
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import MAX_ITEMS
from copilot.formats.documents import refuse_newer

FORMAT_VERSION = 2
"""Version 2 adds `source`. A map that never was open has no need of it, and stays at 1."""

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
}
_TYPES = _SCALARS | {"phase": str, "causes": list, "backoffs": list, "columns": dict}
_PHASES = {phase.label: phase for phase in MapPhase}
_SORTED_JSON = json.JSONEncoder(sort_keys=True)


def encode(status: Any) -> dict[str, Any]:
    saved = {name: getattr(status, name) for name in _SCALARS} | {
        "phase": status.phase.label,
        "causes": list(status.causes),
        "backoffs": [[until_ms, *batches] for until_ms, batches in status.backoffs],
        # Only a retry can undo a hit, so the origins never go again.
        "columns": status.columns.encode(with_origins=bool(status.generation or status.origins)),
    }
    # The first release has neither of these, and must still find the checksum right.
    claim = {"claim": status.claim} if status.claim else {}
    abandoned = {"abandoned": list(status.abandoned)} if status.abandoned else {}
    saved |= {"source": status.source} if status.source else {}
    version = FORMAT_VERSION if status.source else 1
    return {"version": version, **saved, **claim, **abandoned, "checksum": checksum(saved)}


def decode(saved: object) -> dict[str, Any]:
    """The arguments of `Status`."""
    if not isinstance(saved, Mapping) or type(version := saved.get("version")) is not int or version < 1:
        raise ValueError("damaged status: it has no format version")
    refuse_newer("the status", version, FORMAT_VERSION)
    try:
        return _fields(saved)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"damaged status: {error}") from error


def checksum(saved: Mapping[str, Any]) -> str:
    content = _SORTED_JSON.encode([saved[name] for name in (*_TYPES, "source") if name in saved])
    return f"{zlib.crc32(content.encode()):08x}"


def _fields(saved: Mapping[str, Any]) -> dict[str, Any]:
    for name, kind in _TYPES.items():
        value = saved.get(name)
        negative = isinstance(value, int) and value < 0
        _require(type(value) is kind and not negative, f"{name} is missing or mistyped")
    size, causes = saved["size"], saved["causes"]
    _require(size <= MAX_ITEMS, f"a map has at most {MAX_ITEMS:,} items")
    _require(saved.get("checksum") == checksum(saved), "its checksum does not match")
    _require(saved.get("source", "") in ("", "open", "sealed"), "the source is unknown")
    _require(saved["batch"] > 0, "batch is 0")
    _require(saved["phase"] in _PHASES, "the phase is unknown")
    _require(len(causes) <= MAX_CAUSES and all(type(cause) is str for cause in causes), "bad causes")

    columns = Columns.decode(saved["columns"], size)
    caused = any(columns.phase.count(phase.value) for phase in (SubtaskPhase.RETRYING, SubtaskPhase.FAILED))
    _require(not caused or columns.cause.largest() < len(causes), "a failure has no cause")
    return {name: saved[name] for name in _SCALARS} | {
        "phase": _PHASES[saved["phase"]],
        "source": saved.get("source", ""),
        "claim": str(saved.get("claim", "")),
        "abandoned": tuple(map(str, saved.get("abandoned", ()))),
        "causes": tuple(causes),
        "backoffs": tuple(_backoff(entry, size) for entry in saved["backoffs"]),
        "columns": columns,
    }


def _backoff(entry: Any, size: int) -> tuple[int, tuple[int, ...]]:
    until_ms, *batches = entry
    _require(type(until_ms) is int and all(type(n) is int and 0 <= n < size for n in batches), "bad back-off")
    return until_ms, tuple(batches)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
