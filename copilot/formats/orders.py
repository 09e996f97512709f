"""What a host and a worker tell each other through the prefix.

The host keeps one file of *orders* for each worker, and replaces it only once the worker has confirmed it.
The worker writes numbered *reports*. Each says all that the worker holds, and logs what has ended since the
report before. So a worker's orders and its latest report are enough to tell which attempts are its own.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

from attrs import asdict, field, fields, frozen

from copilot import storage
from copilot.formats import layout
from copilot.formats.attempts import NO_ATTEMPTS, Attempts
from copilot.formats.documents import compact_json, is_altered, parse_document, with_checksum
from copilot.formats.entries import Entry, read_entries

VERSION = 2
"""Only orders with sizes by item have this version, since an earlier release's workers may still run."""
SHARED_A_KILL = "a program in its job was killed for memory"
"""The cause of an attempt that was stopped as a suspect. Its next attempt runs alone."""
OUT_OF_TIME = "its job's time ran out"
"""The cause of an attempt that was stopped late in a worker's life. Its next attempt gets a whole job."""

_REPORT_NAME = re.compile(r"([0-9]+)-([0-9]+)")


@frozen(kw_only=True)
class Orders:
    uid: str
    number: int = 0
    """The first orders, which hand over nothing, have the number 0."""
    add: Attempts = NO_ATTEMPTS
    alone: Attempts = NO_ATTEMPTS
    """Those of `add` that must have the worker to themselves, and be reported before they start."""
    may_have_begun: Attempts = NO_ATTEMPTS
    stop: Attempts = NO_ATTEMPTS
    """The worker stops these attempts, or gives them back if they have not started."""
    keep: int | None = None
    """The worker gives back what has not started, beyond this many attempts in all."""
    is_last: bool = False
    """The worker ends once it holds nothing."""
    is_for_one: bool = False
    """The job was made for one attempt, which needs more memory or time than a worker can promise."""
    interval_seconds: float = 1.0
    """The time between the worker's looks at its orders, and between its reports."""
    slot_size: Mapping[str, float] = field(factory=dict)
    """What the job has for each slot, of the sizes that go by item. Only a later host reads this."""
    timeout_seconds: float | str | None = None
    starts_per_second: float | None = None

    def encode(self) -> bytes:
        return _encode(self)

    @classmethod
    def decode(cls, data: bytes, what: str) -> Self:
        return _decode(cls, data, what)


@frozen(kw_only=True)
class WorkerReport:
    uid: str
    slots: int
    confirms: int = 0
    """The number of the latest orders that the worker has followed."""
    running: Attempts = NO_ATTEMPTS
    queued: Attempts = NO_ATTEMPTS
    is_binding: bool = True
    """No other attempt starts before the next report, so only those `running` can have killed the worker."""
    seconds_each: float | None = None
    """About how long an attempt takes a slot. None until an attempt has started."""
    state: Literal["open", "leaving", "left", "stopped"] = "open"
    """Only an open worker takes attempts. A stopped worker lists those that it cut short as running."""
    entries: tuple[Entry, ...] = ()

    def encode(self) -> bytes:
        return b"".join([_encode(self), *map(Entry.encode, self.entries)])

    @classmethod
    def decode(cls, data: bytes, what: str) -> Self:
        header, _, log = data.partition(b"\n")
        return _decode(cls, header, what, entries=tuple(read_entries(log, what)))


_T = TypeVar("_T", bound=Orders | WorkerReport)


def _encode(message: Orders | WorkerReport) -> bytes:
    values = asdict(message, recurse=False)
    values |= {name: value.runs() for name, value in values.items() if isinstance(value, Attempts)}
    if isinstance(message, WorkerReport):
        values["entries"] = len(message.entries)
    version = VERSION if values.get("slot_size") or isinstance(values.get("timeout_seconds"), str) else 1
    return with_checksum(compact_json({"version": version, **values})).encode() + b"\n"


def _decode(cls: type[_T], data: bytes, what: str, **attached: tuple[Entry, ...]) -> _T:
    document = parse_document(data, what, VERSION, oldest=1)
    is_whole = all(document.get(name) == len(each) for name, each in attached.items())
    if "checksum" not in document or is_altered(data, document) or not is_whole:
        raise ValueError(f"{what} is damaged: its checksum differs")
    values: dict[str, Any] = {
        each.name: Attempts.of_runs(document[each.name]) if each.type is Attempts else document[each.name]
        for each in fields(cls)
        if each.name in document
    }
    values |= attached
    return cls(**values)


def listed_reports(prefix: str) -> Iterator[tuple[int, int]]:
    """Yield the worker and the number of each report under the prefix."""
    for name in storage.names_in(layout.reports_folder(prefix)):
        if parts := _REPORT_NAME.fullmatch(name):
            yield int(parts[1]), int(parts[2])


def read_report(prefix: str, worker: int, number: int) -> WorkerReport:
    url = layout.report_url(prefix, worker, number)
    return WorkerReport.decode(storage.read_bytes(url), url)


def read_orders(prefix: str, worker: int) -> Orders:
    url = layout.orders_url(prefix, worker)
    storage.refresh(layout.orders_folder(prefix))
    return Orders.decode(storage.read_bytes(url), url)
