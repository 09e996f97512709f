"""A setting is a field whose type, description and bounds are declared once.

The check of its value here, and its schema in a document and the CRD, both follow from that declaration.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, get_args

from attrs import Attribute, field

from copilot.formats.sizes import is_by_item

Check = Callable[[object, "Attribute[Any]", Any], None]

ABOVE_ZERO = {"minimum": 0, "exclusiveMinimum": True}
PYTHON_ONLY = {"python only": True}
"""The metadata of a field that no document has."""


def about(description: str, **keywords: Any) -> dict[str, Any]:
    """A field's metadata: its description, and OpenAPI keywords such as `minimum`."""
    return {"description": description, **keywords}


def setting(default: Any, description: str, /, **keywords: Any) -> Any:
    """An attrs field of type bool, str, int or float. A number needs both bounds, or ABOVE_ZERO."""
    return field(default=default, validator=check_setting, metadata=about(description, **keywords))


def must_be(wanted: str, holds: Callable[[Any], bool]) -> Check:
    """A validator, which lets None pass if the field's type does."""

    def check(_owner: object, attribute: "Attribute[Any]", value: Any) -> None:
        if not (holds(value) or (value is None and type(None) in get_args(attribute.type))):
            raise ValueError(f"{attribute.name} must be {wanted}, not {value!r:.60}")

    return check


def check_setting(owner: object, attribute: "Attribute[Any]", value: Any) -> None:
    _check_for(attribute)(owner, attribute, value)


@cache
def _check_for(attribute: "Attribute[Any]") -> Check:
    kind, *others = get_args(attribute.type) or [attribute.type]
    if kind is bool:
        return must_be("True or False", lambda value: isinstance(value, bool))
    if kind is str:
        return must_be("text that is not empty", lambda value: isinstance(value, str) and value != "")
    noun, is_number = ("a whole number", _is_whole) if kind is int else ("a number", _is_number)
    low = attribute.metadata["minimum"]
    if attribute.metadata.get("exclusiveMinimum"):
        return must_be(
            f"{noun} above {low}",
            lambda value: low < value < math.inf if is_number(value) else str in others and is_by_item(value),
        )
    high = attribute.metadata["maximum"]
    words = [word for other in others for word in get_args(other)]
    wanted = ", or ".join([f"{noun} from {low} to {high:,}", *words])
    return must_be(wanted, lambda value: low <= value <= high if is_number(value) else value in words)


def _is_whole(value: object) -> bool:
    return type(value) is int


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Fraction) and not isinstance(value, bool)
