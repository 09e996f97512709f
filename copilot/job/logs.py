"""An attempt's stdout or stderr: in memory while it is small, then in a file."""

import os
from collections.abc import Callable
from pathlib import Path

from copilot import storage
from copilot.formats.checksums import Checksum
from copilot.job.failures import TAIL_BYTES
from copilot.job.scratch import write_all


class Log:
    """One stream's log. `locate` gives its file's path and the URL to store it at, which may be the same."""

    def __init__(self, small_bytes: int, locate: Callable[[], tuple[str, str]]) -> None:
        self._small_bytes, self._locate = small_bytes, locate
        self._recent = b""
        self._file: int | None = None
        self.is_big = False
        self.changed = False
        self.checksum = Checksum()

    @property
    def small(self) -> bytes | None:
        """The whole log, or None if the log has a file."""
        return None if self.is_big else self._recent

    @property
    def tail(self) -> str:
        return self._recent[-TAIL_BYTES:].decode(errors="replace").strip()

    def write(self, data: bytes) -> None:
        self._recent += data
        self.checksum = self.checksum.after(data)
        self.changed |= not self.is_big
        if not self.is_big and len(self._recent) > self._small_bytes:
            path = Path(self._locate()[0])
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            self.is_big, data = True, self._recent
        if self._file is not None:
            write_all(self._file, data)
            self._recent = self._recent[-TAIL_BYTES:]

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def store(self) -> None:
        """Make a big log durable in its place under the prefix."""
        if not self.is_big:
            return
        path, url = self._locate()
        if storage.is_local(url):
            for each in (Path(path), *Path(path).parents[:3]):  # Each folder up to the prefix may be new.
                storage.sync(each)
        else:
            storage.put(path, url)
