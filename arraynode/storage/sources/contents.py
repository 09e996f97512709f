"""What files and folders hold, on a disk or in a bucket, and whether that has changed."""

import hashlib
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any, NamedTuple

from arraynode.background import overlapped
from arraynode.storage.inputs import uploads
from copilot import storage
from copilot.sources.stamps import ABSENT, Sighting, await_tick
from copilot.storage import chunks_of, http_files, remote

_REMEMBERED = 100_000
_READS_AT_ONCE = 8
# The names that fsspec's file systems give to what changes when an object is written.
_REVISIONS = ("ETag", "etag", "VersionId", "generation", "LastModified", "Last-Modified", "mtime", "created")


class Leaf(NamedTuple):
    """A file or an empty folder."""

    name: str
    """The path from the root of the listing, which is empty for the root itself."""
    url: str
    is_folder: bool
    stamp: str = ""
    """A text that differs after any write, even a write that puts the old content back."""
    executable: bool = False
    facts: os.stat_result | None = None
    """The result of `stat`, for a local leaf."""
    etag: str = ""


def leaves(url: str, kind: str) -> Iterator[Leaf]:
    """List a `file` or `dir`, in the same order wherever it is kept."""
    if storage.is_local(url):
        root = storage.local_path(url)
        for parts, facts in uploads.leaves(root):
            yield _local_leaf("/".join(parts), os.path.join(root, *parts), facts)
        return
    if kind == "file" and storage.is_http(url):
        yield _remote_leaf("", url, http_files.facts_of(url))
        return
    with remote.file_system(url) as (fs, path):
        below = fs._strip_protocol(path).rstrip("/") + "/"
        found = fs.find(path, detail=True) if kind == "dir" else {below: fs.info(path)}
    names = [name.removeprefix(below) for name in found if name.startswith(below)]
    if not names:
        raise FileNotFoundError(f"no such folder: {storage.without_secrets(url)}")
    for name in sorted(names, key=lambda name: name.split("/")):
        folder, _, last = name.rpartition("/")
        if kind == "dir" and last in ("", storage.EMPTY_FOLDER_MARK):
            yield Leaf(folder, storage.join(url, folder), is_folder=True)
        else:
            yield _remote_leaf(name, storage.join(url, name) if name else url, found[below + name])


def _local_leaf(name: str, path: str, facts: os.stat_result) -> Leaf:
    stamp = f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    return Leaf(name, path, stat.S_ISDIR(facts.st_mode), stamp, bool(facts.st_mode & stat.S_IXUSR), facts)


def _remote_leaf(name: str, url: str, info: dict[str, Any]) -> Leaf:
    # S3 gives whole seconds for one object and finer times in a listing. Stamps still match, since a URL is
    # always asked about in the same way.
    revisions = [str(info[each]) for each in _REVISIONS if info.get(each)]
    if not revisions:
        raise ValueError(f"{storage.without_secrets(url)} has no ETag or time of change")
    etag = str(info.get("ETag") or info.get("etag") or "")
    return Leaf(name, url, is_folder=False, stamp=f"{info.get('size')} {revisions}", etag=etag)


def sighting_of(url: str, kind: str) -> Sighting:
    """Look at a URL in a bucket or on a web server. What is refused, or has no version, counts as absent."""
    try:
        found = list(leaves(url, kind))
    except storage.StorageUnavailable:
        raise
    except (OSError, ValueError):
        return Sighting(ABSENT.mark)
    content = digest_of(ascii((each.name, each.etag or each.stamp)).encode() for each in found)
    return Sighting(digest_of(map(_stamp_line, found))[:32], content=content[:32])


def digest_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def stamp_of(url: str, kind: str) -> str:
    return digest_of(map(_stamp_line, leaves(url, kind)))


def _stamp_line(leaf: Leaf) -> bytes:
    return ascii((leaf.name, leaf.stamp)).encode()


class Hasher:
    """Reads each of the most recent files and folders once, however many threads ask for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reads = threading.Semaphore(_READS_AT_ONCE)
        self._answer = lru_cache(_REMEMBERED)(lambda _url, _kind: Future[tuple[str, str]]())

    def hash(self, url: str, kind: str) -> tuple[str, str]:
        """Return the digest of the content, and its `stamp_of` from before it was read."""
        with self._lock:
            answer = self._answer(url, kind)
            is_ours = not (answer.running() or answer.done()) and answer.set_running_or_notify_cancel()
        if is_ours:
            try:
                answer.set_result(self._hash(url, kind))
            except Exception as error:
                answer.set_exception(error)
        return answer.result()

    def _hash(self, url: str, kind: str) -> tuple[str, str]:
        content, stamps = hashlib.sha256(), hashlib.sha256()
        reads = (partial(self._read, leaf) for leaf in leaves(url, kind))
        for leaf, digest in overlapped(reads, _READS_AT_ONCE) if kind == "dir" else (r() for r in reads):
            content.update(ascii((leaf.name, digest)).encode())
            stamps.update(_stamp_line(leaf))
        return content.hexdigest(), stamps.hexdigest()

    def _read(self, leaf: Leaf) -> tuple[Leaf, str]:
        if leaf.is_folder:
            return leaf, "folder"
        if leaf.facts:
            await_tick(leaf.facts)
        with self._reads:
            return leaf, digest_of(chunks_of(leaf.url))
