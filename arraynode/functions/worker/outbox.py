"""What a worker sends to its pool: messages through one pipe, and prints through stdout and stderr."""

import io
import os
import struct
import sys
import threading
import time
from contextvars import ContextVar
from functools import partial
from typing import Any

from copilot.formats.calls import HEADER, Kind

PRINT_MARK = b"\0arraynode-call\0"
"""In stdout and stderr, this mark and a CALL say which call printed the bytes that follow."""
CALL = struct.Struct("<II")
NO_CALL = (0xFFFFFFFF, 0)

current_call: ContextVar[tuple[int, int] | None] = ContextVar("call", default=None)
"""The index and the attempt of the call that this thread or task makes."""


class OwnClock:
    """A clock that stops while a write waits for the pool, which holds up every call on the event loop."""

    def __init__(self) -> None:
        self._waited = 0.0

    def now(self) -> float:
        return time.monotonic() - self._waited

    def pause_since(self, moment: float) -> None:
        self._waited = time.monotonic() - moment


class _MarkedOutput(io.FileIO):
    def __init__(self, descriptor: int, clock: OwnClock) -> None:
        super().__init__(descriptor, "w", closefd=False)
        # A function may point the descriptor at a file of its own, where no mark belongs.
        self._pipe, self._marked, self._clock = os.dup(descriptor), current_call.get(), clock

    def mark(self) -> None:
        if (call := current_call.get()) and call != self._marked:
            self._marked = call
            os.write(self._pipe, PRINT_MARK + CALL.pack(*call))

    def write(self, data: Any) -> int:
        began = self._clock.now()
        self.mark()
        written = super().write(data)
        self._clock.pause_since(began)
        return written


class Outbox:
    """Sends a worker's messages, and replaces `sys.stdout` and `sys.stderr`. A forked child sends nothing."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._lock, self._is_fork = descriptor, threading.RLock(), False
        os.register_at_fork(after_in_child=partial(setattr, self, "_is_fork", True))
        self.clock = OwnClock()
        self._outputs = [_MarkedOutput(1, self.clock), _MarkedOutput(2, self.clock)]
        self._streams = sys.stdout, sys.stderr = [
            io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True)
            for raw in self._outputs
        ]

    def mark_prints(self) -> None:
        """Say that what follows is the current call's, even if it does not print through `sys`."""
        for output in self._outputs:
            output.mark()

    def end_call(self) -> None:
        """Send what a call has printed, which must come before its answer."""
        try:
            self._streams[0].flush()
            self._streams[1].flush()
        except (ValueError, OSError):
            pass  # The function has closed a stream.
        if self._is_fork:
            os._exit(0)  # The function forked, and returned twice.

    def forward(self, kind: Kind, body: bytes, line: str) -> None:
        if self._is_fork:
            self._streams[1].write(line)
        else:
            self.send(kind, body=body)

    def send(
        self,
        kind: int,
        index: int = 0,
        attempt: int = 0,
        started_at: float = 0,
        seconds: float = 0,
        body: bytes = b"",
        shown: bytes = b"",
    ) -> None:
        """Send a `Message`, given as its fields."""
        if self._is_fork:
            return
        data = HEADER.pack(kind, index, attempt, started_at, seconds, len(body), len(shown)) + body + shown
        began = self.clock.now()
        with self._lock:
            written = os.write(self._descriptor, data)
            while written < len(data):
                written += os.write(self._descriptor, memoryview(data)[written:])
        self.clock.pause_since(began)
