"""A value as JSON, for readers that never unpickle. What is not plain becomes `{"repr": ...}`."""

import json
import reprlib

_ABRIDGED = reprlib.Repr()
_ABRIDGED.maxother = _ABRIDGED.maxstring = 1000


def _as_repr(value: object) -> dict[str, str]:
    return {"repr": _ABRIDGED.repr(value)}


_as_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_as_repr).encode


def show(value: object, *, abridged: bool = False) -> bytes:
    try:
        if type(value) is int:
            return b"%d" % value
        return _as_json(_as_repr(value) if abridged else value).encode()
    except Exception:
        try:
            return _as_json(_as_repr(value)).encode()
        except Exception:
            return _as_json({"repr": object.__repr__(value)}).encode()
