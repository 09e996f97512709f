"""The stored record of sources. It is in the folder that `layout.sources_folder` gives for the map's claim.

    shared.json     the sources that all items have, as they were before the generation's first attempt
    <n>.json        a page of items: the marks of each one's files, or what its success was made from

Each file has a version and a checksum, and is replaced whole.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from attrs import Factory, define

from arraynode.storage.sources.named import NamedPath
from copilot import storage
from copilot.formats.documents import compact_json, is_altered, parse_document, with_checksum
from copilot.sources.observer import MadeFrom, Stamps, stamps_from_json

VERSION = 1
PAGE_LENGTH = 4096
DAMAGE = (ValueError, TypeError, KeyError, IndexError, AttributeError)
"""What the reading of a damaged file may raise."""

OwnMarks = dict[str, tuple[NamedPath, str]]
"""By label, each file that an item named before its attempt, with the mark that the file had."""


class Success(NamedTuple):
    attempt: int
    made_from: MadeFrom


@define
class SourcePage:
    marks: dict[int, OwnMarks] = Factory(dict)
    successes: dict[int, Success] = Factory(dict)
    is_damaged: bool = False
    is_changed: bool = False


@define
class Opening:
    """The content of shared.json."""

    generation: int
    cwd: str
    stamps: Stamps
    written: set[str] = Factory(set)
    """The labels of the files that tasks turned out to write, such as a log."""


class SourcePages:
    """Stored pages, for any thread. As their only writer, it caches the last page and any unwritten page."""

    def __init__(self, folder: str, *, is_read_only: bool = False) -> None:
        self._folder, self._is_read_only, self._lock = folder, is_read_only, threading.Lock()
        self._kept: dict[int, SourcePage] = {}

    @contextmanager
    def editing(self, number: int) -> Iterator[SourcePage]:
        """Yield a page, and store it afterwards if it `is_changed`."""
        url = storage.join(self._folder, f"{number}.json")
        with self._lock:
            page = self._kept.pop(number, None) or _read_page(url)
            yield page
            if page.is_changed and not self._is_read_only:
                write_sealed(url, _encoded(page))
                page.is_changed = False
            self._kept = {at: each for at, each in self._kept.items() if each.is_changed} | {number: page}

    def read_opening(self) -> Opening | None:
        """Return shared.json, or None if it is absent. A damaged file gives an opening of no generation."""
        try:
            stored = read_sealed(storage.join(self._folder, "shared.json"))
            stamps = stamps_from_json(stored["stamps"])
            return Opening(stored["generation"], stored["cwd"], stamps, set(stored["written"]))
        except FileNotFoundError:
            return None
        except DAMAGE:
            return Opening(-1, "", {})

    def write_opening(self, opening: Opening) -> None:
        document = {"generation": opening.generation, "cwd": opening.cwd, "stamps": opening.stamps}
        if not self._is_read_only:
            url = storage.join(self._folder, "shared.json")
            write_sealed(url, document | {"written": sorted(opening.written)})


class SharedStamps:
    """Numbers the sets of shared stamps, so that a file holds each set once."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Stamps, int]] = {}
        self._by_text: dict[str, tuple[Stamps, int]] = {}

    def number_of(self, stamps: Stamps) -> int:
        if id(stamps) not in self._by_id:
            _, number = self._by_text.setdefault(compact_json(stamps), (stamps, len(self._by_text)))
            self._by_id[id(stamps)] = stamps, number  # Holding the set keeps its id from being reused.
        return self._by_id[id(stamps)][1]

    @property
    def sets(self) -> list[Stamps]:
        return [stamps for stamps, _ in self._by_text.values()]


def by_page(indexes: Iterable[int]) -> Iterator[list[int]]:
    """Cut ascending indexes at the ends of pages."""
    page: list[int] = []
    for index in indexes:
        if page and index // PAGE_LENGTH != page[0] // PAGE_LENGTH:
            yield page
            page = []
        page.append(index)
    yield from filter(None, [page])


def write_sealed(url: str, document: dict[str, Any]) -> None:
    storage.write_bytes(url, with_checksum(compact_json({"version": VERSION, **document})).encode())


def read_sealed(url: str) -> dict[str, Any]:
    document = parse_document(data := storage.read_bytes(url), url, VERSION)
    if "checksum" not in document or is_altered(data, document):
        raise ValueError(f"{url} is damaged: its checksum differs")
    return document


def _encoded(page: SourcePage) -> dict[str, Any]:
    shared = SharedStamps()
    successes = [
        (index, attempt, shared.number_of(made_from.shared), made_from.own)
        for index, (attempt, made_from) in page.successes.items()
    ]
    return {"shared": shared.sets, "successes": successes, "marks": list(page.marks.items())}


def _read_page(url: str) -> SourcePage:
    try:
        with suppress(FileNotFoundError):
            stored = read_sealed(url)
            shared = list(map(stamps_from_json, stored["shared"]))
            marks = {
                index: {label: (NamedPath(*path), mark) for label, (path, mark) in own.items()}
                for index, own in stored["marks"]
            }
            successes = {
                index: Success(attempt, MadeFrom(shared[number], stamps_from_json(own)))
                for index, attempt, number, own in stored["successes"]
            }
            return SourcePage(marks, successes)
    except DAMAGE:
        return SourcePage(is_damaged=True)
    return SourcePage()
