"""The journal of a map that runs on workers under a bucket, where no file can be added to.

A group of entries is stored as *pieces*, one for each page of items that it touches. A piece never changes.
Its name says which indexes it spans, so a reader lists one page and fetches only the pieces that may serve.
"""

import hashlib
import math
import re
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from functools import partial

from arraynode.background import overlapped
from arraynode.storage.records.journal import Part
from copilot import storage
from copilot.formats import layout
from copilot.formats.entries import Entry, read_entries
from copilot.storage import remote

PAGE_LENGTH = 1000
_NAME = re.compile(r"([0-9]+)-([0-9]+)-[0-9a-f]{16}")
PATH = f"[0-9]+/{_NAME.pattern}"
"""The pattern of a piece's path in its folder."""
_PAGES_KEPT = 4
_PROBE_SECONDS = 1.0


def write_pieces(prefix: str, entries: Iterable[Entry]) -> None:
    pages = defaultdict(list)
    for entry in entries:
        pages[entry.index // PAGE_LENGTH].append(entry)
    list(overlapped(partial(_write_piece, prefix, *page) for page in pages.items()))


def _write_piece(prefix: str, page: int, entries: list[Entry]) -> None:
    data, indexes = b"".join(map(Entry.encode, entries)), [entry.index for entry in entries]
    name = f"{min(indexes)}-{max(indexes)}-{hashlib.sha256(data).hexdigest()[:16]}"
    storage.write_bytes(storage.join(layout.pieces_folder(prefix), str(page), name), data)


def remove_pieces(prefix: str) -> None:
    folder = layout.pieces_folder(prefix)
    urls = [storage.join(folder, name) for name in remote.names_below(folder) if re.fullmatch(PATH, name)]
    list(overlapped(partial(storage.remove_file, url) for url in urls))


class Pieces:
    """A reader of pieces that threads may share. While a map has no pieces, it looks only once a second."""

    def __init__(self, prefix: str) -> None:
        self._folder = layout.pieces_folder(prefix)
        self._lock, self._listing = threading.Lock(), threading.Lock()
        self._last_listing: tuple[str, float, list[str]] = "", -math.inf, []
        self._exists, self._probed_at = False, -math.inf
        self._pages: OrderedDict[int, dict[str, _Piece]] = OrderedDict()

    def get(self, index: int, attempt: int, part: Part) -> bytes | None:
        entry = self._find(index, attempt, lists=False) or self._find(index, attempt, lists=True)
        data: bytes | None = entry and getattr(entry, part)
        return data

    def exists(self, *, is_fresh: bool = False) -> bool:
        with self._lock:
            if not self._exists and (is_fresh or time.monotonic() >= self._probed_at + _PROBE_SECONDS):
                self._exists, self._probed_at = storage.has_folder(self._folder), time.monotonic()
            return self._exists

    def _find(self, index: int, attempt: int, *, lists: bool) -> Entry | None:
        """Find an attempt's entry. An attempt that was cut short may run again, so a real verdict wins."""
        damage = cut_short = None
        for piece in self._page(index // PAGE_LENGTH, lists=lists):
            try:
                entry = piece.entries().get((index, attempt)) if index in piece.span else None
            except ValueError as error:
                damage, entry = error, None
            if entry and entry.verdict not in ("", "stopped"):
                return entry
            cut_short = entry or cut_short
        if damage and lists:
            raise damage
        return cut_short if lists else None

    def _page(self, number: int, *, lists: bool) -> "list[_Piece]":
        folder = storage.join(self._folder, str(number))
        names = self._list(folder) if lists and self.exists() else []
        with self._lock:
            page = self._pages[number] = self._pages.pop(number, {})
            for name in names:
                if name not in page and (parts := _NAME.fullmatch(name)):
                    page[name] = _Piece(storage.join(folder, name), range(int(parts[1]), int(parts[2]) + 1))
            if len(self._pages) > _PAGES_KEPT:
                self._pages.popitem(last=False)
            return list(page.values())

    def _list(self, folder: str) -> list[str]:
        """List a page. Threads that miss together share a listing, if it began after each of them asked."""
        asked_at = time.monotonic()
        with self._listing:
            listed, began_at, names = self._last_listing
            if listed != folder or began_at <= asked_at:
                began_at, names = time.monotonic(), remote.names_below(folder)
                self._last_listing = folder, began_at, names
            return names


class _Piece:
    def __init__(self, url: str, span: range) -> None:
        self.span, self._url, self._lock = span, url, threading.Lock()
        self._entries: dict[tuple[int, int], Entry] = {}

    def entries(self) -> dict[tuple[int, int], Entry]:
        with self._lock:
            if not self._entries:
                found = read_entries(storage.read_bytes(self._url), self._url)
                self._entries = {(entry.index, entry.number): entry for entry in found}
            return self._entries
