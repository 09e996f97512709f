"""A size that each item takes from one of its inputs, such as `{{mem}}` or `{{mem}}Gi`."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeGuard

from copilot.formats.values import parse_duration

PLACEHOLDER = r"\{\{ *(?:inputs\.)?([^{}. ](?:[^{}.]*[^{}. ])?) *\}\}([A-Za-z]*)"
"""The name of the input, and the unit that follows each value. The CRD has this pattern too."""

_PLACEHOLDER = re.compile(PLACEHOLDER)
_CLOCK = re.compile(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])")
"""A time as Slurm spells it in full. Its shorter forms can be read in two ways."""


def is_by_item(size: object) -> TypeGuard[str]:
    """Whether the size is meant as a placeholder. `input_of` checks that the placeholder is well formed."""
    return isinstance(size, str) and "{{" in size


def input_of(placeholder: str) -> str:
    return _parts(placeholder)[1]


def filled(placeholder: str, row: Mapping[str, Any]) -> str:
    """Return the item's size as it would be written in a flag."""
    name, unit = _parts(placeholder).groups()
    return ("" if row.get(name) is None else str(row[name]).strip()) + unit


def seconds_in(text: str) -> float:
    """Return the seconds of a time limit, or infinity for `off`."""
    if text.strip().lower() == "off":
        return math.inf
    clock = _CLOCK.fullmatch(text.strip())
    with suppress(ValueError):
        if (seconds := parse_duration("{}d{}h{}m{}s".format(*clock.groups("0")) if clock else text)) > 0:
            return seconds
    raise ValueError(f"takes a time above 0, such as 30s or 1h30m, or off, not {text!r:.60}")


def stored_limit(limit: float | str | None) -> float | str | None:
    """Return a spec's timeout in a form that JSON can hold: a fraction becomes a float."""
    return float(limit) if limit and not isinstance(limit, str) else limit


def _parts(placeholder: str) -> re.Match[str]:
    if not (parts := _PLACEHOLDER.fullmatch(placeholder)):
        raise ValueError(
            f"{placeholder!r:.60} is no size: give one placeholder, and at most a unit, as in {{{{mem}}}}Gi"
        )
    return parts
