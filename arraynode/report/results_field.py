"""One field of the results, a value a line, for other programs to read."""

import json
from collections.abc import Iterable
from typing import Any, TextIO

from attrs import asdict, fields_dict

from arraynode.core.columns import ORIGINS
from arraynode.hosting.places.place import Place
from arraynode.storage.results.reading import Printed, Result, Usage

_OWN_FIELDS = ("index", "phase", "attempts", "inputs", "outputs", "error")


def write_field(place: Place, field: str, results: Iterable[Result], stream: TextIO) -> str:
    """Write the field of item i on line i. Return a warning if some items lack it and got empty lines."""
    group, name = _find(place, field)
    lacking, first = 0, ""
    for result in results:
        line = result.to_dict() | {"result": {each: getattr(result, each) for each in ORIGINS}}
        line |= {"usage": asdict(result.usage)} if group == "usage" else {}
        values = line[group] if group else line
        omitted = values.get("omitted") if isinstance(values, Printed) else None
        if values and name in values and not omitted:
            stream.write(_line(values[name]) + "\n")
            continue
        stream.write("\n")
        cause = omitted or (result.error or result.phase.label).partition("\n")[0]
        lacking, first = lacking + 1, first or f"item {result.index} ({cause:.200})"
    others = f" and {lacking - 1:,} more have" if lacking > 1 else " has"
    return first and f"{first}{others} no {field!r}: an empty line keeps the place"


def _find(place: Place, field: str) -> tuple[str, str]:
    """Return the group that has the field, and the field's name there. An output wins over an input."""
    task = place.task
    groups = {"outputs": list(task.outputs) or ["stdout"], "": list(_OWN_FIELDS), "inputs": list(task.inputs)}
    has_free_names = place.spec.agent and not task.outputs  # An agent names its outputs item by item.
    if field.startswith("result.") or not has_free_names:
        groups["result"] = list(ORIGINS)
    if field.startswith("usage.") or not has_free_names:
        groups["usage"] = list(fields_dict(Usage))
    for group, names in groups.items():
        if (name := field.removeprefix(f"{group}.")) in names:
            return group, name
    if has_free_names:
        return "outputs", field.removeprefix("outputs.")
    known = dict.fromkeys([*groups["outputs"], *groups["inputs"], *_OWN_FIELDS, *ORIGINS, *groups["usage"]])
    raise ValueError(f"--field: there is no {field!r:.60}; the fields are {', '.join(known)}")


def _line(value: Any) -> str:
    if isinstance(value, str) and not {"\n", "\r"} & set(text := value.removesuffix("\n")):
        return text
    return json.dumps(value, ensure_ascii=False)
