"""Copies the local files and folders that items name to where pods and agents can fetch them.

A copy is `<place>/<hash>/<its own name>`. The hash covers the path and each file's size and time of change,
and a file is stored whole or not at all. So a copy that is there is the right one, and staging can resume.
"""

import hashlib
import os
import stat
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import nullcontext
from functools import partial
from typing import Self

from arraynode.background import in_background
from copilot import storage

_AT_ONCE = 16
# An upload holds a small file whole, and a few parts of a large one.
_LARGE_BYTES = 4 << 20
_LARGE_AT_ONCE = 2
_REMEMBERED = 100_000


class Uploads:
    """Uploads inputs, whose paths start in `cwd`. With `resuming`, a copy that exists is not made again."""

    def __init__(self, place: str, *, resuming: bool, cwd: str = "") -> None:
        self._place, self._cwd = place, os.path.abspath(cwd)
        self._look_first = resuming
        self._urls: dict[tuple[str, str], str] = {}
        self._pending: deque[Future[None]] = deque()
        self._large = threading.Semaphore(_LARGE_AT_ONCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        # Whoever tries again or tidies up must not race with the uploads. After Ctrl-C nobody does either.
        if isinstance(error, Exception):
            wait(self._pending)

    def add(self, path: str, kind: str) -> str:
        """Start to copy a `file` or `dir`, unless that was done, and return its URL. A URL stays as it is."""
        if not storage.is_local(path):
            return path
        if (key := self._source(path)) not in self._urls:
            if len(self._urls) >= _REMEMBERED:
                self.finish()
                self._urls, self._look_first = {}, True
            self._urls[key] = self._copy(*key, kind)
        return self._urls[key]

    def url_of(self, path: str, _kind: str) -> str:
        """Return the URL that `add` would return now, but copy nothing."""
        return self._url(*self._source(path)) if storage.is_local(path) else path

    def finish(self) -> None:
        """Return once every copy is stored."""
        while self._pending:
            self._pending.popleft().result()

    def _source(self, path: str) -> tuple[str, str]:
        """Return the file's real path, and the name under which it was given."""
        path = os.path.join(self._cwd, storage.local_path(path))
        return os.path.realpath(path), os.path.basename(os.path.abspath(path)) or "root"

    def _url(self, path: str, name: str) -> str:
        digest = hashlib.sha256(os.fsencode(path))
        for names, facts in leaves(path):
            digest.update(ascii((names, facts.st_size, facts.st_mtime_ns)).encode())
        return storage.join(self._place, digest.hexdigest()[:32], name)

    def _copy(self, path: str, name: str, kind: str) -> str:
        if os.path.isdir(path) != (kind == "dir") and os.path.exists(path):
            raise ValueError(f"the input {path} is not a {'folder' if kind == 'dir' else 'file'}")
        url = self._url(path, name)
        for names, facts in leaves(path):
            if len(self._pending) >= _AT_ONCE:
                self._pending.popleft().result()
            store = partial(self._store, os.path.join(path, *names), storage.join(url, *names), facts)
            self._pending.append(in_background(store))
        return url

    def _store(self, path: str, url: str, facts: os.stat_result) -> None:
        if any("\ud800" <= character <= "\udfff" for character in url):
            raise ValueError(f"the input {path!r} cannot be stored: its name is not UTF-8")
        if self._look_first and storage.exists(url):
            return
        if stat.S_ISDIR(facts.st_mode):
            storage.make_folder(url)
            return
        # Opening the file first makes the error for an unreadable file name its path, and not the URL.
        open(path, "rb").close()
        with self._large if facts.st_size > _LARGE_BYTES else nullcontext():
            storage.put(path, url)


def leaves(
    root: str, names: tuple[str, ...] = (), above: tuple[os.stat_result, ...] = ()
) -> Iterator[tuple[tuple[str, ...], os.stat_result]]:
    """Yield each file and empty folder at or below `root`. Links are followed, as a local task would."""
    path = os.path.join(root, *names)
    facts = os.stat(path)
    if stat.S_ISREG(facts.st_mode):
        yield names, facts
    elif not stat.S_ISDIR(facts.st_mode):
        raise ValueError(f"the input {path} is neither a file nor a folder")
    elif any(os.path.samestat(facts, outer) for outer in above):
        raise ValueError(f"the input {path} is a link to a folder that holds it")
    elif children := sorted(os.listdir(path)):
        for child in children:
            yield from leaves(root, (*names, child), (*above, facts))
    else:
        yield names, facts
