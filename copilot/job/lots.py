"""What a host and its local workers say to each other. Both run the same code, so nothing has a version.

A *lot* is some attempts of one map, which one slot runs in order.
"""

import contextlib
import json
import marshal
import socket
import struct
from collections.abc import Mapping, Sequence
from errno import ENOENT
from typing import Any, NamedTuple

from copilot.formats.entries import Entry
from copilot.storage import DiskError, StorageUnavailable

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 18


class SiteOpened(NamedTuple):
    """Opens a map's workplace in a worker."""

    key: int
    prefix: str
    uid: str
    scratch_root: str
    logs_folder: str | None
    """Where each lot has its log of entries. None if every record is a file in a bucket."""
    checkpoints: tuple[str, str]
    """The root and the owner of the `CheckpointFolders`."""
    cwd: str
    env: Mapping[str, str]
    hosts_env: Mapping[str, str]
    mark: str


class SiteRules(NamedTuple):
    """What may change while a map's lots run."""

    key: int
    timeout_seconds: float | str | None
    is_paced: bool
    """Each start must be allowed by the host."""
    may_start: bool
    until: float
    """When the host's lease ends, on the machine's monotonic clock. No task of the map may run after it."""


class SiteClosed(NamedTuple):
    key: int


class LotTask(NamedTuple):
    command: Sequence[str]
    outputs: Mapping[str, str]
    has_file_inputs: bool
    function: str | None


class Lot(NamedTuple):
    number: int
    site: int
    slot: int
    task: LotTask
    attempts: Sequence[tuple[int, int]]
    """A lot with no attempts dismisses the slot's resident."""
    may_have_begun: bool
    follows_success: bool
    is_divisible: bool
    """The slot gives back what has not begun, once the lot has taken long or an attempt has failed."""
    is_alone: bool
    """No other lot runs, so a shortage is waited out. Otherwise the slot gives the lot back."""


class LotOrder(NamedTuple):
    lot: int
    verb: str


STOP, ABANDON, GIVE_BACK, START = "stop", "abandon", "give back", "start"


class LotNews(NamedTuple):
    """What has happened in a lot since its last news."""

    lot: int
    ended: int = 0
    """How many more attempts have ended, from the front. Each has committed unless it is in `failed`."""
    failed: Mapping[int, tuple[str, str]] = {}
    """A verdict and a cause, by index."""
    entries: Sequence[Entry] = ()
    given_back: int = 0
    """How many attempts the slot will not run, from the back."""
    running_since: float | None = None
    """When the task of the next attempt started, if it runs."""
    waiting: str = ""
    is_last: bool = False
    was_short: bool = False
    """The lot ended since the system had no process or descriptor to spare."""
    error: Exception | None = None
    """What ended the lot through no fault of an attempt, such as a full disk."""
    seconds: float = 0


class WorkerReady(NamedTuple):
    """A worker's first message."""


class StartRequest(NamedTuple):
    lot: int


class MemoryCall(NamedTuple):
    """A call on the host's memory:// file system, which no other process can see."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class MemoryAnswer(NamedTuple):
    result: Any
    error: Exception | None = None


_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(SiteOpened, SiteRules, SiteClosed, Lot, LotOrder, LotNews),
        *(WorkerReady, StartRequest, MemoryCall, MemoryAnswer),
    )
}
_ERRORS = (StorageUnavailable, DiskError, OSError, ValueError, Exception)
"""An error travels as the first of these classes that fits. An OSError's number restores its subclass."""


def _flattened(message: Any) -> tuple[str, dict[str, Any]]:
    """Return a message as plain values, so that no host has to unpickle it."""
    fields = message._asdict()
    if isinstance(message, SiteOpened | SiteRules | Lot):
        # A user's spec may hold a subclass of str or a Fraction, which marshal refuses.
        fields = json.loads(json.dumps(fields, default=float))
    if "entries" in fields:
        fields["entries"] = list(map(tuple, message.entries))
    if error := fields.get("error"):
        kind = next(at for at, each in enumerate(_ERRORS) if isinstance(error, each))
        # fsspec raises a FileNotFoundError that has no number.
        number = ENOENT if isinstance(error, FileNotFoundError) else getattr(error, "errno", None)
        arguments: list[object] = [str(error)]
        if number:
            arguments = [number, error.strerror or str(error), error.filename and str(error.filename)]
        fields["error"] = kind, arguments, str(getattr(error, "reason", ""))
    return type(message).__name__, fields


def _rebuilt(name: str, fields: dict[str, Any]) -> Any:
    if "task" in fields:
        fields["task"] = LotTask(*fields["task"])
    if "entries" in fields:
        fields["entries"] = list(map(Entry._make, fields["entries"]))
    if fields.get("error"):
        kind, arguments, reason = fields["error"]
        fields["error"] = error = _ERRORS[kind](*arguments)
        if isinstance(error, StorageUnavailable):
            error.reason = reason
    return _KINDS[name](**fields)


def lot_log(folder: str, lot: int) -> str:
    return f"{folder}/{lot}.log"


class Wire:
    """Messages over a socket, which may block or not. One thread at a time sends, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent = bytearray()
        self._received = bytearray()

    def send(self, message: object) -> None:
        data = marshal.dumps(_flattened(message))
        self.unsent += _LENGTH.pack(len(data)) + data
        self.flush()

    def flush(self) -> None:
        """Send what the socket has room for. A peer that has gone is noticed by `receive`."""
        with contextlib.suppress(OSError):
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]

    def receive(self) -> list[Any]:
        """Read once, and return the messages that are now whole. Raise EOFError if the peer has hung up."""
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self.socket.recv(_READ_BYTES)
        if not data:
            raise EOFError
        received, messages = self._received, []
        received += data
        while len(received) >= _LENGTH.size:
            if len(received) < (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
                break
            messages.append(_rebuilt(*marshal.loads(received[_LENGTH.size : end])))
            del received[:end]
        return messages
