"""Measures one call after another from inside the process that makes them.

This module needs only the standard library, since residents and functions' workers import it.
"""

import os
import re
import resource
import time
from contextlib import suppress

SHORTEST_CALL_SECONDS = 0.005
"""A quicker call is not measured, since storing its figures would slow it down."""
USAGE_FILE = "usage"
"""Where a resident leaves the figures of a call, beside its pipes."""

Figures = tuple[float | None, int | None]
"""CPU seconds, and the peak of memory in bytes."""


class CallMeter:
    """Measures calls. A call's peak includes what the process already held, such as what `setup` made."""

    def __init__(self) -> None:
        # These stay open, so that the watcher of a function's sources never sees them being opened.
        self._reset = self._status = -1
        with suppress(OSError):
            self._status = os.open("/proc/self/status", os.O_RDONLY)
            self._reset = os.open("/proc/self/clear_refs", os.O_WRONLY)
        self.begin()

    def begin(self) -> None:
        try:
            self._is_reset = bool(os.write(self._reset, b"5"))  # Linux sets the peak to the present size.
        except OSError:
            self._is_reset = False
        self._began, self._cpu_seconds = time.monotonic(), time.process_time()
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN)

    def end(self, seconds: float) -> Figures | None:
        """Return the figures of a call that took `seconds`. Very quick calls may have run since `begin`."""
        if seconds < SHORTEST_CALL_SECONDS:
            return None
        before, now = self._children, resource.getrusage(resource.RUSAGE_CHILDREN)
        of_children = now.ru_utime + now.ru_stime - before.ru_utime - before.ru_stime
        cpu_seconds = round(max(time.process_time() - self._cpu_seconds + of_children, 0), 4)
        was_alone = time.monotonic() - self._began < 1.05 * seconds + SHORTEST_CALL_SECONDS
        peak = 0
        with suppress(OSError):
            peak = bytes_in(os.pread(self._status, 1 << 16, 0), b"VmHWM") if self._is_reset else 0
        if peak and now != before and now.ru_maxrss << 10 > peak:
            # The peak of the children cannot be reset, so it is this call's only if it has risen.
            peak = now.ru_maxrss << 10 if now.ru_maxrss > before.ru_maxrss else 0
        return cpu_seconds if was_alone else None, peak or None


def bytes_in(text: bytes, name: bytes) -> int:
    """Return a size from a file under /proc, or 0 if the file lacks it."""
    found = re.search(rb"(?m)^%b:\s*(\d+) kB" % name, text)
    return int(found[1]) << 10 if found else 0
