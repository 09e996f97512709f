"""The last thing an attempt writes: a commit with its outputs, or an error, which commits nothing."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self, get_args

from attrs import asdict, evolve, field, frozen

from copilot import storage
from copilot.formats import layout
from copilot.formats.checksums import Checksum
from copilot.formats.documents import compact_json, is_altered, parse_document, with_checksum
from copilot.formats.records_without_verdict import with_verdict
from copilot.formats.types import ValueType
from copilot.formats.values import checked, map_files
from copilot.sources.observer import MadeFrom

VERSION = 1
MOVED_VERSION = 2
"""The version of a commit that has a `home`, which an earlier reader would overlook."""

Verdict = Literal["user", "system", "permanent", "fatal", "stopped"]
"""Who pays for an attempt that did not commit. These are the values of the engine's own `Verdict`."""

_YEAR_3000 = 32_503_680_000


class Span(NamedTuple):
    """When an attempt's task ran, without its queueing and its transfers, and what it used."""

    started_at: float
    """Seconds since 1970."""
    seconds: float
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None

    @classmethod
    def since(cls, started_at: float) -> Self:
        return cls(round(started_at, 4), round(max(time.time() - started_at, 0.0), 4))


_SPAN_LIMITS = tuple(zip(Span._fields, (_YEAR_3000, _YEAR_3000, _YEAR_3000, 1 << 63), strict=True))


class Origin(NamedTuple):
    """The attempt that wrote a record. A reader that expects another attempt refuses the record."""

    uid: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    attempt: int


@frozen
class Commit:
    outputs: dict[str, Any]
    """The outputs, with paths relative to the attempt's prefix, so that a moved folder can still be read."""
    span: Span | None = field(default=None, eq=False, kw_only=True)
    stdout: str | None = field(default=None, eq=False, kw_only=True)
    """All that the task printed, if no file holds that. A batch saves requests this way."""
    files: Mapping[str, Checksum] = field(factory=dict, eq=False, kw_only=True)
    """The committed files, by their paths in the attempt's folder. An empty folder is listed as its mark."""
    made_from: MadeFrom | None = field(default=None, eq=False, kw_only=True)
    """The sources that the host cannot foresee: those that a function's resident saw, or a cache stored."""
    home: tuple[int, int] | None = field(default=None, eq=False, kw_only=True)
    """For a result that was kept from another index: the index and attempt that have its files and logs."""

    def folder(self, prefix: str, index: int, attempt: int) -> str:
        """Return the folder with this commit's files, given where the commit itself was found."""
        return layout.attempt_prefix(prefix, *(self.home or (index, attempt)))

    def with_stdout(self, checksum: Checksum) -> Self:
        """Commit the stdout too, which is the result of a task that declares no output."""
        return evolve(self, files={**self.files, layout.STDOUT_FILE: checksum})


@frozen
class ErrorRecord:
    verdict: Verdict
    cause: str
    """A few words that many items may share, with no value or log text in them."""
    message: str
    span: Span | None = field(default=None, eq=False, kw_only=True)
    ends_job: bool = field(default=False, kw_only=True)
    """The job died in this attempt, so the later attempts of the batch never began."""

    @property
    def is_last_of_job(self) -> bool:
        """Whether no later attempt of the batch runs in the same job."""
        return self.ends_job or self.verdict in ("fatal", "stopped")


Record = Commit | ErrorRecord


def encode(record: Record, origin: Origin | None = None) -> bytes:
    """Return one line of JSON, without a line end."""
    document: dict[str, Any] = {"version": VERSION}
    if isinstance(record, ErrorRecord):
        document |= asdict(record, filter=lambda field, _: field.name != "span")
    else:
        document["outputs"] = record.outputs
        if record.stdout is not None:
            document["stdout"] = record.stdout
        if record.files:
            document["files"] = record.files
        if record.made_from:
            document["made_from"] = record.made_from
        if record.home:
            document |= {"version": MOVED_VERSION, "home": record.home}
    for extra in (record.span, origin):
        if extra:
            document |= {name: value for name, value in extra._asdict().items() if value is not None}
    return with_checksum(compact_json(document)).encode()


def decode(data: bytes, what: str = "the record", origin: Origin | None = None) -> Record:
    """Read a record. Raises ValueError if it is damaged, or says that it comes from another `origin`."""
    document = parse_document(data, what, MOVED_VERSION, VERSION)
    if is_altered(data, document):
        raise ValueError(f"{what} is damaged: its checksum differs")
    if origin and "uid" in document and tuple(map(document.get, Origin._fields)) != origin:
        raise ValueError(f"{what} is damaged: it belongs to another map, item or attempt")
    match document if "outputs" in document or "verdict" in document else with_verdict(document):
        case {"outputs": dict(outputs)}:
            if isinstance(stdout := document.get("stdout"), str | None):
                with suppress(AttributeError, TypeError, ValueError):
                    return _commit_of(document, outputs, stdout)
        case {"verdict": verdict, "cause": str(cause), "message": str(message), "ends_job": bool(ends_job)}:
            if verdict in get_args(Verdict):
                return ErrorRecord(verdict, cause, message, span=_span_of(document), ends_job=ends_job)
    raise ValueError(f"{what} is damaged: it has neither outputs nor an error")


def _commit_of(document: Mapping[str, Any], outputs: dict[str, Any], stdout: str | None) -> Commit:
    files = {name: Checksum(*each) for name, each in document.get("files", {}).items()}
    made_from = MadeFrom.from_json(document["made_from"]) if "made_from" in document else None
    home = None
    if "home" in document:
        index, attempt = map(int, document["home"])
        home = index, attempt
    return Commit(
        outputs, span=_span_of(document), stdout=stdout, files=files, made_from=made_from, home=home
    )


def _span_of(document: Mapping[str, Any]) -> Span | None:
    """Return a record's times and usage. Bad figures are dropped, so that they cost no result."""
    figures = [
        figure if isinstance(figure := document.get(name), int | float) and 0 <= figure < limit else None
        for name, limit in _SPAN_LIMITS
    ]
    return None if None in figures[:2] else Span._make(figures)


def origin_of(uid: str | None, index: int, attempt: int) -> Origin | None:
    return None if uid is None else Origin(uid, index, attempt)


def write_record(prefix: str, index: int, attempt: int, record: Record, uid: str | None = None) -> None:
    url_of = layout.commit_url if isinstance(record, Commit) else layout.error_url
    storage.write_bytes(
        url_of(prefix, index, attempt), encode(record, origin_of(uid, index, attempt)) + b"\n"
    )


def read_record(prefix: str, index: int, attempt: int, uid: str | None = None) -> Record | None:
    """Return the attempt's commit, else its error, else None. A damaged record raises ValueError."""
    for url_of, expected in ((layout.commit_url, Commit), (layout.error_url, ErrorRecord)):
        url = url_of(prefix, index, attempt)
        try:
            record = decode(storage.read_bytes(url), url, origin_of(uid, index, attempt))
        except FileNotFoundError:
            continue
        if not isinstance(record, expected):
            raise ValueError(f"{url} is damaged: it holds the other kind of record")
        return record
    return None


def resolve_outputs(
    commit: Commit, output_types: Mapping[str, ValueType], prefix: str, index: int, attempt: int
) -> dict[str, Any]:
    """Return the outputs with full paths or URLs. A missing or mistyped output raises ValueError."""

    def resolve(path: str, _kind: str) -> str:
        if {"", ".", ".."} & set(path.split("/")):
            raise ValueError(f"{path!r} is not a path inside the attempt's folder")
        return storage.join(commit.folder(prefix, index, attempt), path)

    outputs = dict(commit.outputs)
    for name, type in output_types.items():
        try:
            if name not in outputs:
                raise ValueError("it is missing")
            outputs[name] = map_files(checked(outputs[name], type), type, resolve)
        except ValueError as error:
            raise ValueError(f"the record of item {index} is damaged: output {name!r}: {error}") from None
    return outputs
