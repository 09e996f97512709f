"""One host at a time drives a map: the host that holds the lease under its prefix.

Each term is a file `<n>.lease`, which only one host can create. Its holder rewrites that file from time to
time. Another host starts the next term once it has seen the file stay the same for the lease's length, by its
own clock, so no two clocks are ever compared. The holder's own fence closes a little before that.
"""

import functools
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from copilot import storage
from copilot.formats import layout
from copilot.formats.documents import parse_document
from copilot.storage.fence import NO_FENCE, Fence

VERSION = 1
LEASE = "lease"
_TRUSTED_SHARE = 0.8
"""The share of the lease for which the holder acts. The rest covers writes under way and clock drift."""


class Lease:
    """One host's side of one map's lease. `renew` may be called on another thread than the rest."""

    def __init__(self, prefix: str, seconds: float, clock: Callable[[], float]) -> None:
        self._folder, self._seconds, self._clock = layout.host_folder(prefix), seconds, clock
        self.number = 0
        """The number of this host's latest term."""
        self.fence = Fence(-1)
        self._mark = os.urandom(8).hex()
        """A random mark that is in each file that this host writes."""
        self._seen, self._seen_at = (0, b""), clock()

    def try_to_take(self) -> bool:
        """Start a term unless another host's term may still last, and return whether one was started."""
        number, data, length, has_lapsed = self._look()
        if not has_lapsed:
            return False
        began, ours = self._clock(), self._encoded(max(self._seconds, length))
        if not storage.create(self._url(number + 1), ours):
            return False
        # Other terms may have come and gone since the look, and their files with them.
        if self._read(number) != data or self.latest_term() != number + 1:
            return False
        self.number = number + 1
        self.fence = Fence(began + self._seconds * _TRUSTED_SHARE, clock=self._clock)
        return True

    def is_vacant(self) -> bool:
        *_, has_lapsed = self._look()
        return has_lapsed

    def renew(self) -> list[str]:
        """Renew the lease and return the names in its folder. The fence closes if another term has begun."""
        fence, began = self.fence, self._clock()
        with fence.applied():
            storage.write_bytes(self._url(self.number), self._encoded(self._seconds))
        if max(numbers_among(names := storage.names_in(self._folder), LEASE), default=0) != self.number:
            fence.close()
        elif fence.is_open:
            fence.until = began + self._seconds * _TRUSTED_SHARE
        return names

    def vacate(self) -> None:
        """Let the next host start at once. The caller ensures that none of this host's writes is pending."""
        with NO_FENCE.applied():
            storage.write_bytes(self._url(self.number), self._encoded(0))

    def _look(self) -> tuple[int, bytes, float, bool]:
        """Return the latest term's number, file and length, and whether the term is over."""
        # The clock is read first, or a pause of this host's would count as the holder's silence.
        asked_at = self._clock()
        data = self._read(number := self.latest_term())
        if (number, data) != self._seen:
            self._seen, self._seen_at = (number, data), self._clock()
        length = self._length_of(number, data)
        return number, data, length, not length or asked_at - self._seen_at >= length

    def _length_of(self, number: int, data: bytes) -> float:
        """Return the seconds of silence that end a term, or 0 if the term has ended or is this host's."""
        if not number or (number == self.number and self._mark.encode() in data):
            return 0
        try:
            holder = parse_document(data, self._url(number), VERSION)
            return 0 if _has_died(holder["process"]) else float(holder["seconds"])
        except (ValueError, KeyError, TypeError):
            return self._seconds

    def latest_term(self) -> int:
        storage.refresh(self._folder)
        return max(numbers_among(storage.names_in(self._folder), LEASE), default=0)

    def _read(self, number: int) -> bytes:
        with suppress(FileNotFoundError):
            return storage.read_bytes(self._url(number), 0, 1 << 16) if number else b""
        return b""

    def _url(self, number: int) -> str:
        return storage.join(self._folder, f"{number}.{LEASE}")

    def _encoded(self, seconds: float) -> bytes:
        document = {"version": VERSION, "seconds": seconds, "process": [_machine(), os.getpid()]}
        return json.dumps(document | {"beat": self._mark + os.urandom(8).hex()}).encode()


def numbers_among(names: list[str], kind: str) -> list[int]:
    """Return the numbers of the terms that have a file of that kind."""
    parts = (name.partition(".") for name in names)
    return [int(number) for number, _, suffix in parts if suffix == kind and number.isdecimal()]


@functools.cache
def _machine() -> str:
    """Return a name for this machine's table of processes, or "" where the system cannot tell."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _has_died(process: list[Any]) -> bool:
    """Return whether the holder was a process on this machine that has died, and need not be waited for."""
    machine, pid = process
    if not machine or machine != _machine():
        return False
    try:
        os.kill(pid, 0)
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except ProcessLookupError:
        return True
    except (OSError, psutil.Error):
        return False
