"""The last thing an attempt writes: a commit with its outputs, or an error, which commits nothing."""

import time
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, get_args

from attrs import asdict, field, frozen

from copilot import storage
from copilot.formats import layout
from copilot.formats.documents import compact_json, parse_document
from copilot.formats.types import ValueType
from copilot.formats.values import checked, map_files

VERSION = 1

ErrorKind = Literal["user", "system", "permanent"]

_YEAR_3000 = 32_503_680_000


class Span(NamedTuple):
    """When an attempt's task ran, without its queueing and its transfers."""

    started_at: float
    """Seconds since 1970."""
    seconds: float

    @classmethod
    def since(cls, started_at: float) -> Self:
        return cls(round(started_at, 4), round(max(time.time() - started_at, 0.0), 4))


@frozen
class Commit:
    outputs: dict[str, Any]
    """Files are relative to the attempt's prefix, so a folder that was moved still reads."""
    span: Span | None = field(default=None, eq=False, kw_only=True)
    stdout: str | None = field(default=None, eq=False, kw_only=True)
    """If set, all that the task printed, and there is no file of it. A batch saves requests that way."""


@frozen
class ErrorRecord:
    kind: ErrorKind
    cause: str
    """A few words that many items may share, with no value or log text in them."""
    message: str
    span: Span | None = field(default=None, eq=False, kw_only=True)


Record = Commit | ErrorRecord


def encode(record: Record) -> bytes:
    """One line of JSON, without a line end."""
    fields = asdict(record, recurse=False)
    times = span._asdict() if (span := fields.pop("span")) else {}
    fields = {name: value for name, value in fields.items() if value is not None}
    return compact_json({"version": VERSION, **fields, **times}).encode()


def decode(data: bytes, what: str = "the record") -> Record:
    match document := parse_document(data, what, VERSION):
        case {"outputs": dict(outputs)}:
            if isinstance(stdout := document.get("stdout"), str | None):
                return Commit(outputs, span=_span_of(document), stdout=stdout)
        case {"kind": kind, "cause": str(cause), "message": str(message)} if kind in get_args(ErrorKind):
            return ErrorRecord(kind, cause, message, span=_span_of(document))
    raise ValueError(f"{what} is damaged: it has neither outputs nor an error")


def _span_of(document: Mapping[str, Any]) -> Span | None:
    """Times are optional, and no result is lost for the sake of bad ones."""
    times = [document.get(name) for name in Span._fields]
    is_sound = all(isinstance(each, int | float) and 0 <= each < _YEAR_3000 for each in times)
    return Span._make(times) if is_sound else None


def write_record(prefix: str, index: int, attempt: int, record: Record) -> None:
    url_of = layout.commit_url if isinstance(record, Commit) else layout.error_url
    storage.write_bytes(url_of(prefix, index, attempt), encode(record) + b"\n")


def read_record(prefix: str, index: int, attempt: int) -> Record | None:
    """The attempt's commit, else its error, else None. Raises ValueError if the record is damaged."""
    for url_of, expected in ((layout.commit_url, Commit), (layout.error_url, ErrorRecord)):
        url = url_of(prefix, index, attempt)
        try:
            record = decode(storage.read_bytes(url), url)
        except FileNotFoundError:
            continue
        if not isinstance(record, expected):
            raise ValueError(f"{url} is damaged: it holds the other kind of record")
        return record
    return None


def resolve_outputs(
    commit: Commit, output_types: Mapping[str, ValueType], prefix: str, index: int, attempt: int
) -> dict[str, Any]:
    """The outputs with full paths or URLs. Raises ValueError if a declared one is absent or mistyped."""

    def resolve(path: str, _kind: str) -> str:
        if {"", ".", ".."} & set(path.split("/")):
            raise ValueError(f"{path!r} is not a path inside the attempt's folder")
        return storage.join(layout.attempt_prefix(prefix, index, attempt), path)

    outputs = dict(commit.outputs)
    for name, type in output_types.items():
        try:
            if name not in outputs:
                raise ValueError("it is missing")
            outputs[name] = map_files(checked(outputs[name], type), type, resolve)
        except ValueError as error:
            raise ValueError(f"the record of item {index} is damaged: output {name!r}: {error}") from None
    return outputs
