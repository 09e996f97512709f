"""Checks JSON against a schema as the API server does, with messages that help to mend it."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from arraynode.document.schema import AUTO_PATTERN, INT_OR_STRING, Schema

_NOUNS = {
    "object": "names with values",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
_CLASSES = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)}


def checked(value: Any, schema: Schema, path: str) -> Any:
    """The value without its null fields. Raises ValueError, which names the path."""
    kind = schema.get("type")
    if kind == "object" and isinstance(value, Mapping):
        return _object(value, schema, path)
    if kind == "array" and isinstance(value, list | tuple):
        _check_bounds(len(value), schema, "minItems", "maxItems", f"the length of {path}")
        return [checked(each, schema["items"], f"{path}[{at}]") for at, each in enumerate(value)]
    if kind is None and "pattern" in schema:
        _check_number_or_text(value, schema, path)
    elif kind is not None:
        if type(value) not in _CLASSES.get(kind, ()):
            raise ValueError(f"{path} must be {_NOUNS[kind]}, not {value!r:.60}")
        _check_scalar(value, schema, path)
    return value


def _check_number_or_text(value: Any, schema: Schema, path: str) -> None:
    if type(value) in _CLASSES["integer" if INT_OR_STRING in schema else "number"]:
        _check_bounds(value, schema, "minimum", "maximum", path)
    elif not re.fullmatch(schema["pattern"], str(value)):
        wanted = "a quantity, such as 2, 500m or 256Mi" if INT_OR_STRING in schema else "a number"
        if schema["pattern"] == AUTO_PATTERN:
            wanted = "a whole number or auto"
        raise ValueError(f"{path} must be {wanted}, not {value!r:.60}")


def _object(given: Mapping[str, Any], schema: Schema, path: str) -> dict[str, Any]:
    fields, others = schema.get("properties", {}), schema.get("additionalProperties")
    found = {}
    for name, value in given.items():
        if name not in fields and others is None:
            raise ValueError(f"{_below(path, name):.100} is not a field{_hint(name, fields, path)}")
        if value is not None or name not in fields:
            found[name] = checked(value, fields.get(name, others), _below(path, name))
    for name in schema.get("required", ()):
        if name not in found:
            raise ValueError(f"{_below(path, name)} is missing")
    if (choices := schema.get("oneOf")) and sum(_is_chosen(each, found) for each in choices) != 1:
        raise ValueError(f"{path} must have exactly one of {', '.join(c['required'][0] for c in choices)}")
    return found


def _is_chosen(choice: Schema, names: Collection[str]) -> bool:
    rivals = choice.get("not", {}).get("anyOf", ())
    return choice["required"][0] in names and not any(_is_chosen(each, names) for each in rivals)


def _hint(name: str, fields: Mapping[str, Schema], path: str) -> str:
    for outer, schema in fields.items():
        if name in schema.get("properties", ()):
            return f"; did you mean {_below(_below(path, outer), name)}?"
    return f"; the nearest is {_nearest(name, fields)!r}"


def _nearest(name: str, names: Collection[str]) -> str:
    lowered = {each.lower(): each for each in names}
    return lowered[difflib.get_close_matches(name[:100].lower(), lowered, n=1, cutoff=0)[0]]


def _check_scalar(value: Any, schema: Schema, path: str) -> None:
    if value not in schema.get("enum", [value]):
        raise ValueError(f"{path} must be {' or '.join(schema['enum'])}, not {value!r:.60}")
    if not isinstance(value, str):
        _check_bounds(value, schema, "minimum", "maximum", path)
        return
    _check_bounds(len(value), schema, "minLength", "maxLength", f"the length of {path}")
    if "pattern" in schema and not re.fullmatch(schema["pattern"], value):
        raise ValueError(f"{path} must match {schema['pattern']}, and {value!r:.60} does not")


def _check_bounds(number: float, schema: Schema, low: str, high: str, what: str) -> None:
    if schema.get("exclusiveMinimum") and number <= schema[low]:
        raise ValueError(f"{what} must be above {schema[low]:,}, not {number!r:.60}")
    if number < schema.get(low, number):
        raise ValueError(f"{what} must be at least {schema[low]:,}, not {number!r:.60}")
    if number > schema.get(high, number):
        raise ValueError(f"{what} must be at most {schema[high]:,}, not {number!r:.60}")


def _below(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
