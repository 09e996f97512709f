"""Decides what format an items file has, and opens it with that format's reader."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from arraynode.core.spec import MAX_ITEMS
from arraynode.items.columns import Column
from arraynode.items.names import LONE_INPUT, declared_types, same_name
from arraynode.items.sheet_layout import find_layout
from arraynode.items.sheets import Sheet
from arraynode.items.structured import Structured, check_size, line_records, listed, read_document
from arraynode.items.text_file import Text
from copilot.formats.types import parse_type

SHEETS = (".csv", ".tsv", ".tab")
JSON_LINES = (".jsonl", ".ndjson")


class Lines:
    """Each line that is not blank is one item, exactly as written."""

    def __init__(self, file: Text, types: Mapping[str, str]) -> None:
        self._file = file
        self.inputs = {LONE_INPUT: parse_type("str")} | declared_types([LONE_INPUT], types)

    def rows(self) -> Iterator[dict[str, Any]]:
        column = Column(self.inputs[LONE_INPUT], self._file.folder)
        file, exact = self._file, self._file.reading.null_separated
        keeps_spaces = not exact and self.inputs[LONE_INPUT].required.kind == "str"
        for number, line in enumerate(file.written_lines() if exact else file.lines(), 1):
            if line if exact else line.strip():
                if line[0] == "#" and not exact:
                    file.note_hash(number)
                if keeps_spaces and line.removesuffix("\n")[-1].isspace():
                    file.note("the space at the end of a line is a part of its item", number)
                try:
                    yield {LONE_INPUT: column.cell(line if exact else line.removesuffix("\n"))}
                except ValueError as error:
                    raise ValueError(f"{self._file.name}, line {number}: {error}") from None


Reader = Lines | Sheet | Structured


def open_reader(file: Text, types: Mapping[str, str], wanted: Collection[str]) -> Reader:
    """Return a reader for the file. If the extension does not settle the format, `wanted` names do."""
    if file.reading.null_separated:
        return Lines(file, types)
    if not any(piece.strip() for piece in _pieces(file)):
        return _document(file, [], types, wanted)
    if file.suffix in SHEETS:
        return _sheet(file, types, wanted) or _document(file, [], types, wanted)
    if file.suffix in JSON_LINES:
        is_array = file.read(4096).lstrip().partition("\n")[0].strip() == "["
        return (_json if is_array else json_lines)(file, types, wanted)
    if file.suffix == ".json":
        return _json(file, types, wanted)
    if reader := _unlabelled_json(file, types, wanted) or _unlabelled_sheet(file, types, wanted):
        return reader
    _refuse_too_many(file, (line for line in file.lines() if line.strip()))
    return Lines(file, types)


def _pieces(file: Text) -> Iterator[str]:
    """Yield the file's text, beginning with a short piece in case a JSON document is one long line."""
    yield file.read(4096)
    yield from file.lines()


def _refuse_too_many(file: Text, records: Iterator[object]) -> None:
    """Refuse a file with too many records. Counting is much quicker than checking values, so it is first."""
    if file.line_breaks >= MAX_ITEMS:
        check_size(sum(1 for _ in islice(records, MAX_ITEMS + 1)), file.name)


def _sheet(file: Text, types: Mapping[str, str], wanted: Collection[str]) -> Sheet | None:
    if (layout := find_layout(file, wanted)) is None:
        return None
    sheet = Sheet(file, layout, types, wanted)
    _refuse_too_many(file, sheet.records())
    return sheet


def json_lines(file: Text, types: Mapping[str, str], wanted: Collection[str]) -> Structured:
    _refuse_too_many(file, (line for line in file.lines() if line.strip()))
    records = partial(line_records, file)
    return Structured(
        records, [], types, wanted, source=file.name, unit="line", folder=file.folder, file=file
    )


def _json(file: Text, types: Mapping[str, str], wanted: Collection[str]) -> Structured:
    try:
        document = read_document(file)
    except ValueError:
        if _starts_with_objects(file, 2):
            return json_lines(file, types, wanted)
        raise
    return _document(file, document, types, wanted)


def _document(file: Text, document: Any, types: Mapping[str, str], wanted: Collection[str]) -> Structured:
    if not (isinstance(document, list) or (isinstance(document, dict) and document)):
        raise ValueError(f"{file.name} must hold an array of items, or an object of equally long lists")
    return listed(document, types, wanted, source=file.name, folder=file.folder, file=file)


def _starts_with_objects(file: Text, count: int) -> list[dict[str, Any]]:
    """Return the first `count` lines, parsed, if each is a JSON object. Otherwise return an empty list."""
    try:
        first = [record for _, record in islice(line_records(file), count)]
    except ValueError:
        return []
    return first if len(first) == count and all(isinstance(each, dict) and each for each in first) else []


def _unlabelled_json(file: Text, types: Mapping[str, str], wanted: Collection[str]) -> Structured | None:
    if not file.read(4096).lstrip().startswith(("[", "{")):
        return None
    try:
        document = read_document(file)
    except ValueError:
        document = None
    if isinstance(document, list):
        return _document(file, document, types, wanted)
    if isinstance(document, dict) and document and all(isinstance(each, list) for each in document.values()):
        return None if _lacks_item(document, wanted) else _document(file, document, types, wanted)
    if first := _starts_with_objects(file, 1):
        return None if _lacks_item(first[0], wanted) else json_lines(file, types, wanted)
    if wanted and LONE_INPUT not in wanted and not _has_header(file, wanted):
        # Plain lines cannot give the wanted names, so the JSON reader is left to say what is wrong.
        return _json(file, types, wanted)
    return None


def _unlabelled_sheet(file: Text, types: Mapping[str, str], wanted: Collection[str]) -> Sheet | None:
    return _sheet(file, types, wanted) if _has_header(file, wanted) else None


def _has_header(file: Text, wanted: Collection[str]) -> bool:
    if file.reading.no_header:
        return LONE_INPUT not in wanted
    others = [name for name in wanted if name != LONE_INPUT]
    layout = find_layout(file, wanted) if others else None
    if layout is None or _lacks_item(layout.header, wanted):
        return False
    return any(same_name(cell, others) for cell in layout.header)


def _lacks_item(names: Collection[str], wanted: Collection[str]) -> bool:
    """Return whether the task uses `item` and `names` lack it, so that only plain lines could give it."""
    return LONE_INPUT in wanted and same_name(LONE_INPUT, names) is None
