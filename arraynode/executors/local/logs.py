"""An attempt's stdout and stderr: in memory while they are small, then in a file."""

import os
import time
from pathlib import Path

from arraynode.core.jobs import Attempt
from arraynode.storage.archive import Archive, Stream
from copilot import storage
from copilot.formats import layout
from copilot.storage import sync as fsync

SMALL_BYTES = 16 << 10
_TAIL_BYTES = 2 << 10
_PUBLISH_SECONDS = 0.2


class Log:
    def __init__(self, archive: Archive, attempt: Attempt, stream: Stream, scratch: Path) -> None:
        self._archive, self._attempt, self._stream, self._scratch = archive, attempt, stream, scratch
        self._recent = b""
        self._file: int | None = None
        self.is_big = False
        self.changed = False

    @property
    def small(self) -> bytes | None:
        """All of it, or None if it has a file."""
        return None if self.is_big else self._recent

    @property
    def tail(self) -> str:
        return self._recent[-_TAIL_BYTES:].decode(errors="replace").strip()

    def write(self, data: bytes) -> None:
        self._recent += data
        self.changed |= not self.is_big
        if not self.is_big and len(self._recent) > SMALL_BYTES:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            self.is_big, data = True, self._recent
        if self._file is not None:
            while data:
                data = data[os.write(self._file, data) :]
            self._recent = self._recent[-_TAIL_BYTES:]

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def store(self) -> None:
        """Make a big log durable in its place under the prefix."""
        if not self.is_big:
            return
        if self._archive.is_local:
            for path in (self._path, *self._path.parents[:3]):  # Up to the prefix, all may be new.
                fsync(path)
        else:
            storage.put(str(self._path), self._url)

    @property
    def _url(self) -> str:
        return layout.log_url(self._archive.prefix, *self._attempt, self._stream)

    @property
    def _path(self) -> Path:
        return Path(storage.local_path(self._url)) if self._archive.is_local else self._scratch / self._stream


class Logs:
    def __init__(self, archive: Archive, attempt: Attempt, scratch: Path) -> None:
        self._archive, self._attempt = archive, attempt
        self._due = time.monotonic() + _PUBLISH_SECONDS
        self.stdout = Log(archive, attempt, "stdout", scratch)
        self.stderr = Log(archive, attempt, "stderr", scratch)

    def publish_when_due(self) -> float | None:
        """Let readers follow a running task. Return the seconds after which to ask again, if any."""
        if not (self._archive.is_local and (self.stdout.changed or self.stderr.changed)):
            return None
        if (left := self._due - time.monotonic()) > 0:
            return left
        self._archive.save(*self._attempt, self.stdout.small, self.stderr.small)
        self.stdout.changed = self.stderr.changed = False
        self._due = time.monotonic() + _PUBLISH_SECONDS
        return None

    def close(self) -> None:
        self.stdout.close()
        self.stderr.close()
