"""The cache's own files.

    entries/<2 digits>/<key>     a line of JSON, then a line with the checksum of the key and that JSON
    entries/<2 digits>/<key>.before    the entry that a look-up last found stale, in case the edit is undone
    blobs/<2 digits>/<sha256>    an output file or a large log, named by its content

An entry is written after its blobs, and each file appears whole. Two writers of one key therefore leave the
entry of one of them, and never a mix. Whatever is not as it was written raises Miss.
"""

import base64
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, get_args

from attrs import evolve, frozen

from arraynode.core.jobs import Attempt
from arraynode.core.task import Task
from arraynode.storage.records.archive import Archive, Stream, verified
from arraynode.storage.records.committed import checked_outputs
from arraynode.storage.sources.contents import Leaf, digest_of, leaves
from arraynode.storage.sources.named import UNCHECKED
from copilot import storage
from copilot.formats import layout
from copilot.formats.checksums import Checksum, checksum_of
from copilot.formats.documents import compact_json, parse_document
from copilot.formats.records import Commit, resolve_outputs
from copilot.formats.values import map_files
from copilot.sources.observer import MadeFrom
from copilot.sources.stamps import UNKNOWN

VERSION = 2
BEFORE = ".before"

_OF_VERSION_1 = MadeFrom({UNCHECKED: UNKNOWN}, {})
_INLINE_BYTES = 16 << 10
_MAX_ENTRY_BYTES = 256 << 20
_STREAMS: tuple[Stream, ...] = get_args(Stream)


class Miss(Exception):
    """The entry is absent, damaged or too new."""


class UnreadableEntry(Miss):
    """The cache could not be read, so it may or may not have the entry."""


@frozen
class StoredResult:
    commit: Commit
    logs: dict[str, bytes]
    """The logs that are small enough to be kept in the entry."""
    files: list[tuple[str, str, bool]]
    """For each file: its path in the attempt's folder, its blob, and whether it is executable."""
    folders: list[str]
    """The paths of the empty folders."""


class Entries:
    """Reads and writes the cache. `tick` is called for each piece copied, and may raise to stop the copy."""

    def __init__(self, url: str, task: Task, archive: Archive, tick: Callable[[], None]) -> None:
        self._url, self._archive, self._tick = url, archive, tick
        self._outputs = task.signature.outputs

    def read(self, key: bytes, suffix: str = "") -> StoredResult:
        url = self._place("entries", key.hex() + suffix)
        with _reading():
            body, _, checksum = storage.read_bytes(url, *_whole(url)).partition(b"\n")
        if checksum != _checksum(key, body):
            raise Miss
        try:
            entry = _decoded(parse_document(body, url, VERSION, 1))
            resolve_outputs(entry.commit, self._outputs, "", 0, 0)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Miss from error
        return entry

    def set_aside(self, key: bytes) -> None:
        """Copy an entry that is about to be replaced. If the cache cannot be written, no copy is kept."""
        with suppress(OSError):
            url = self._place("entries", key.hex())
            storage.write_bytes(url + BEFORE, storage.read_bytes(url, *_whole(url)))

    def discard(self, key: bytes) -> None:
        """Remove the key's entries. A cache that cannot be written keeps them."""
        for suffix in "", BEFORE:
            with suppress(OSError):
                storage.remove_file(self._place("entries", key.hex() + suffix))

    def holds(self, key: bytes, made_from: MadeFrom) -> bool:
        try:
            if (entry := self.read(key)).commit.made_from != made_from:
                return False
            for _, blob, _ in entry.files:
                digest_of(self._blob(blob))
        except Miss:
            return False
        return True

    def restore(self, entry: StoredResult, attempt: Attempt) -> None:
        """Give the attempt its files, its logs and, last, its commit. The next sync makes them durable."""
        folder = layout.attempt_prefix(self._archive.prefix, *attempt)
        files = {storage.join(name, storage.EMPTY_FOLDER_MARK): Checksum() for name in entry.folders}
        for name in entry.folders:
            storage.make_folder(storage.join(folder, name))
        for name, blob, executable in entry.files:
            files[name] = _write(storage.join(folder, name), self._blob(blob), executable=executable)
        stdout, stderr = map(entry.logs.get, _STREAMS)
        printed = files.pop(layout.STDOUT_FILE, checksum_of([stdout or b""]))
        commit = evolve(entry.commit, files=files) if self._outputs else entry.commit.with_stdout(printed)
        self._archive.save(*attempt, stdout, stderr, commit, has_outputs=bool(self._outputs))

    def store(self, key: bytes, attempt: Attempt, made_from: MadeFrom) -> None:
        """Store a success under the key. Any entry there is replaced, which is how damage is repaired."""
        commit = self._archive.commit(*attempt)
        logs, files, folders = {}, [], []
        for name, leaf in self._output_leaves(commit, attempt):
            if leaf.is_folder:
                folders.append(name)
            else:
                read = partial(_committed_file, leaf.url, commit.files.get(name))
                files.append((name, self._store_blob(read), leaf.executable))
        for stream in _STREAMS:
            head = self._archive.log_head(*attempt, stream, _INLINE_BYTES + 1)
            if len(head) <= _INLINE_BYTES:
                logs[stream] = base64.b64encode(head).decode()
            else:
                name = layout.log_url("", *attempt, stream).rpartition("/")[2]
                files.append((name, self._store_blob(partial(self._archive.log, *attempt, stream)), False))
        document = {"outputs": commit.outputs, "logs": logs, "files": files, "folders": folders}
        document["made_from"] = made_from
        body = compact_json({"version": VERSION, **document}).encode()
        storage.write_bytes(self._place("entries", key.hex()), body + b"\n" + _checksum(key, body))

    def _output_leaves(self, commit: Commit, attempt: Attempt) -> Iterator[tuple[str, Leaf]]:
        checked_outputs(self._archive, *attempt, commit, self._outputs)
        roots: list[tuple[str, str]] = []
        for name, value_type in self._outputs.items():
            map_files(commit.outputs[name], value_type, lambda path, kind: roots.append((path, kind)))
        folder = commit.folder(self._archive.prefix, *attempt)
        for root, kind in roots:
            for leaf in leaves(storage.join(folder, root), kind):
                yield f"{root}/{leaf.name}" if leaf.name else root, leaf

    def _store_blob(self, read: Callable[[], Iterator[bytes]]) -> str:
        blob = digest_of(self._ticking(read()))
        changed = ValueError("an output changed while it was being stored")
        _write(self._place("blobs", blob), _verified(self._ticking(read()), blob, changed))
        return blob

    def _blob(self, blob: str) -> Iterator[bytes]:
        # Only errors of the reads become a Miss. An error of whoever takes the pieces is not the cache's.
        with _reading():
            yield from _verified(self._ticking(storage.chunks_of(self._place("blobs", blob))), blob, Miss())

    def _ticking(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._tick()
            yield chunk

    def _place(self, kind: str, name: str) -> str:
        return storage.join(self._url, kind, name[:2], name)


def _committed_file(url: str, committed: Checksum | None) -> Iterator[bytes]:
    return verified(storage.chunks_of(url), url, committed)


def _whole(url: str) -> tuple[int, int | None]:
    """Return the byte range for a whole entry. With a range, a read from a bucket is a single request."""
    return 0, None if storage.is_local(url) else _MAX_ENTRY_BYTES


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise Miss from error
    except (OSError, ValueError) as error:
        raise UnreadableEntry(error) from error


def _checksum(key: bytes, body: bytes) -> bytes:
    return digest_of([key, body]).encode() + b"\n"


def _decoded(document: dict[str, Any]) -> StoredResult:
    files = [(name, bytes.fromhex(blob).hex(), bool(flag)) for name, blob, flag in document["files"]]
    folders = list(document["folders"])
    for name in [*folders, *(name for name, _, _ in files)]:
        if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
            raise ValueError(f"{name!r} is not a path inside an attempt's folder")
    logs = {stream: base64.b64decode(text) for stream, text in document["logs"].items()}
    made_from = MadeFrom.from_json(document["made_from"]) if document["version"] > 1 else _OF_VERSION_1
    return StoredResult(Commit(dict(document["outputs"]), made_from=made_from), logs, files, folders)


def _verified(chunks: Iterable[bytes], expected: str, error: Exception) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != expected:
        raise error


def _write(url: str, chunks: Iterable[bytes], *, executable: bool = False) -> Checksum:
    written = Checksum()
    with storage.writing(url) as file:
        for chunk in chunks:
            file.write(chunk)
            written = written.after(chunk)
        if executable:
            mode = os.fstat(file.fileno()).st_mode & 0o777
            os.fchmod(file.fileno(), mode | (mode & 0o444) >> 2)
    return written
