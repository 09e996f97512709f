"""Parsers for the values of flags. In each, `flag` is the name that a refusal gives."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from arraynode.core.ranges import parse_ranges

_TAINT = re.compile(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", re.ASCII)
_TASK_TYPE = re.compile(r"([^:]+)(?::([0-9]{1,10}))?")


def pairs(flag: str, texts: Sequence[str], separator: str = "=", what: str = "VALUE") -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, separated, value = text.partition(separator)
        if not (name and separated):
            raise ValueError(f"{flag} takes NAME{separator}{what}, not {text!r:.60}")
        if name in found:
            raise ValueError(f"{flag} names {name!r} twice")
        found[name] = value
    return found


def once(flag: str, values: Sequence[Any]) -> Any:
    """Return a flag's one value, if any. A repeat is refused, since click would drop the earlier value."""
    if len(values) > 1:
        raise ValueError(f"{flag} can be given only once")
    return values[0] if values else None


def character(flag: str, texts: Sequence[str]) -> str:
    if len(text := once(flag, texts) or "") > 1:
        raise ValueError(f"{flag} takes one character, not {text!r:.60}")
    return text


def time_limit(flag: str, text: str) -> float | None:
    """Return the seconds, or None for no limit."""
    from copilot.formats.sizes import seconds_in

    try:
        return seconds if (seconds := seconds_in(text)) < math.inf else None
    except ValueError as error:
        raise ValueError(f"{flag} {error}") from None


def timeout(flag: str, text: str) -> float | str | None:
    """Return what `time_limit` does, or a placeholder, which the spec checks."""
    return text if "{{" in text else time_limit(flag, text)


def devices(flag: str, text: str) -> int | str:
    if "{{" in text:
        return text
    with suppress(ValueError):
        if (number := int(text)) >= 0:
            return number
    raise ValueError(f"{flag} takes a whole number from 0, or {{{{INPUT}}}}, not {text!r:.60}")


def batch(flag: str, text: str) -> int | str:
    if text == "auto":
        return text
    with suppress(ValueError):
        if (number := int(text)) > 0:
            return number
    raise ValueError(f"{flag} takes a whole number from 1, or auto, not {text!r:.60}")


def tolerations(flag: str, texts: Sequence[str]) -> tuple[dict[str, str], ...]:
    """Return the tolerations for taints that are spelled as for `kubectl taint`."""
    found = []
    for text in texts:
        if not (taint := _TAINT.fullmatch(text)):
            raise ValueError(
                f"{flag} takes KEY[=VALUE][:EFFECT], such as spot=true:NoSchedule, not {text!r:.60}"
            )
        key, value, effect = taint.groups()
        parts = {
            "key": key,
            "operator": "Exists" if value is None else "Equal",
            "value": value,
            "effect": effect,
        }
        found.append({name: part for name, part in parts.items() if part is not None})
    return tuple(found)


def task_type(flag: str, text: str) -> tuple[str, int]:
    """Return the task type and its version."""
    if not (match := _TASK_TYPE.fullmatch(text)):
        raise ValueError(f"{flag} takes TYPE[:VERSION], such as sensor:1, not {text!r:.60}")
    return match[1], int(match[2] or 0)


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{flag} takes a JSON object: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{flag} takes a JSON object, not {text!r:.60}")
    return found


def exit_codes(flag: str, text: str) -> tuple[int, ...]:
    """Return the exit codes. An empty text gives none, which lets a retry lift the rule."""
    with suppress(ValueError):
        runs = parse_ranges(flag, text) if text.strip() else ()
        if all(1 <= run[0] <= run[-1] <= 255 for run in runs):
            return tuple(code for run in runs for code in run)
    raise ValueError(f"{flag} takes exit codes from 1 to 255, such as 2,64-78, not {text!r:.60}")
