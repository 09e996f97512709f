"""A map's document in a file: its envelope, and what YAML's own typing must not do to its values."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

from attrs import field, frozen

from arraynode.document.checking import checked
from arraynode.document.fields import API_VERSION, MapDocumentSpec, parse_spec
from arraynode.document.schema import AUTO_PATTERN, INT_OR_STRING, JsonObject, Schema, schema_of
from arraynode.items.names import LONE_INPUT, same_name
from arraynode.items.yaml_file import Respelt, read_document
from copilot.formats.types import parse_type

_TEXT_KINDS = ("str", "file", "dir")


@frozen(kw_only=True)
class _Metadata:
    name: str | None = None
    generate_name: str | None = None
    namespace: str | None = None
    labels: Mapping[str, str] = field(factory=dict)
    annotations: Mapping[str, str] = field(factory=dict)
    owner_references: tuple[JsonObject, ...] = ()


@frozen(kw_only=True)
class _Envelope:
    api_version: str
    kind: Literal["ArrayNode"]
    metadata: _Metadata | None = None
    spec: MapDocumentSpec


# What a cluster writes into a resource, and `kubectl get -o yaml` prints.
_CLUSTERS_OWN = ("creationTimestamp", "finalizers", "generation", "managedFields", "resourceVersion", "uid")


@frozen
class Document:
    plain: dict[str, Any]
    """The fields that the file has, as JSON."""
    spec: MapDocumentSpec
    folder: str
    """The folder that the document's paths are relative to."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        return dict(self.plain.get("metadata", {}))


@contextmanager
def opened(path: str) -> Iterator[Document]:
    """Read a document. A ValueError that is raised inside the block gains the file's name."""
    given = read_document(path, "a document", spellings=True)
    is_pipe = path == "-" or path.startswith("/dev/")
    try:
        plain = _plain(given)
        yield Document(plain, parse_spec(plain["spec"]), "" if is_pipe else os.path.dirname(path))
    except ValueError as error:
        raise ValueError(f"{'standard input' if path == '-' else path}: {error}") from None


def _plain(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError("a document has the fields apiVersion, kind, metadata and spec")
    # These two come first, as the fields of another kind or version would only mislead.
    if given.get("kind", "ArrayNode") != "ArrayNode":
        raise ValueError(f"kind must be ArrayNode, not {given['kind']!r:.60}")
    if given.get("apiVersion", API_VERSION) != API_VERSION:
        raise ValueError(
            f"apiVersion is {given['apiVersion']!r:.60}, and this arraynode reads only {API_VERSION}: "
            "mend it, or upgrade arraynode"
        )
    given.pop("status", None)
    if isinstance(metadata := given.get("metadata"), dict):
        given["metadata"] = {name: value for name, value in metadata.items() if name not in _CLUSTERS_OWN}
    if isinstance(spec := given.get("spec"), dict):
        _settle_inputs(spec)
    schema = schema_of(_Envelope)
    return dict(checked(_settled(given, schema), schema, ""))


def _settled(value: Any, schema: Schema) -> Any:
    """Text as it was written where the schema wants text, and YAML's meaning elsewhere."""
    if isinstance(value, dict):
        fields, others = schema.get("properties", {}), schema.get("additionalProperties", {})
        return {name: _settled(each, fields.get(name, others)) for name, each in value.items()}
    if isinstance(value, list):
        return [_settled(each, schema.get("items", {})) for each in value]
    is_quantity = schema.get(INT_OR_STRING) and schema["pattern"] != AUTO_PATTERN
    if schema.get("type") == "string" or is_quantity:
        return _as_text(value)
    if isinstance(value, Respelt):
        value = value.meaning
    is_whole = isinstance(value, float) and value.is_integer()
    return (
        int(value) if is_whole and (schema.get("type") == "integer" or schema.get(INT_OR_STRING)) else value
    )


def _settle_inputs(spec: dict[str, Any]) -> None:
    """Settle the inputs' values by their declared types, since the schema leaves those values open."""
    types, source = _object(spec.get("inputs")), _object(spec.get("items"))
    constants = _object(spec.get("constants"))
    for name, value in constants.items():
        (constants[name],) = _column([value], name, types)
    for key in ("values", "product"):
        if isinstance(lists := source.get(key), dict):
            source[key] = {
                name: _column(values, name, types) if isinstance(values, list) else values
                for name, values in lists.items()
            }
    if isinstance(values := source.get("values"), list):
        source["values"] = _rows(values, types)


def _rows(values: list[Any], types: Mapping[str, Any]) -> list[Any]:
    if not all(isinstance(row, dict) for row in values):
        return _column(values, LONE_INPUT, types)
    cells: dict[str, list[Any]] = {}
    for row in values:
        for name, value in row.items():
            cells.setdefault(name, []).append(value)
    columns = {name: iter(_column(column, name, types)) for name, column in cells.items()}
    return [{name: next(columns[name]) for name in row} for row in values]


def _column(values: list[Any], name: str, types: Mapping[str, Any]) -> list[Any]:
    """Settle one input's values. If it has no type, any text or respelt value makes all values text."""
    declared = same_name(name, types)
    if declared is None:
        has_text = any(isinstance(value, str) for value in values)
        return [_as_text(each) if has_text else _as_written(each) for each in values]
    with suppress(ValueError):  # A wrong type is refused later, by its path.
        kind = leaf = parse_type(types[declared])
        while leaf.inner:
            leaf = leaf.inner
        if leaf.kind in _TEXT_KINDS:
            return list(map(_as_text, values))
        if kind.required == leaf and leaf.kind != "json":
            # Read as a cell of a sheet is: 010 is ten, and not eight.
            return list(map(_as_written, values))
    return values


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    if isinstance(value, dict):
        return {name: _as_text(each) for name, each in value.items()}
    return json.dumps(value) if isinstance(value, int | float) else _as_written(value)


def _as_written(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_written, value))
    if isinstance(value, dict):
        return {name: _as_written(each) for name, each in value.items()}
    return str(value) if isinstance(value, Respelt) else value


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
