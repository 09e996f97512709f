"""Converts a workbook to lines of CSV, so that the reader of sheets does the rest.

Errors of the libraries are passed on unchanged.
"""

import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from datetime import time, timedelta
from typing import IO, Any, BinaryIO, NamedTuple
from xml.parsers import expat

from arraynode.items.limits import MAX_COLUMNS, MAX_LINE_CHARS, TITLE_ROWS
from arraynode.items.names import same_name
from arraynode.items.table_cells import cell_text, check_unpacked

MAX_WORKBOOK_BYTES = 128 << 20
MAX_WORKBOOK_ROWS = 1 << 20
UNREADABLE = "\uffff"
"""The first character of an unreadable cell's text, which the reason follows. XML cannot hold it."""

_XLSXWRITER_CALC_ID = "124519"
_ZEROS = (0, time(), timedelta())
"""The number 0, as it reads under each kind of display format."""


class _Block(NamedTuple):
    """Several cells that are merged, or that one array formula fills. All bounds count from 1."""

    left: int
    top: int
    right: int
    bottom: int
    is_merged: bool


def workbook_lines(
    file: BinaryIO, wanted: Collection[str], comment: str | None, note: Callable[[str], None]
) -> Iterator[str]:
    archive = zipfile.ZipFile(file)
    check_unpacked(sum(part.file_size for part in archive.infolist()), MAX_WORKBOOK_BYTES, "bytes")
    sheets = _sheets(file, computed=False)
    name = max(
        sheets, key=lambda name: (sheets[name].sheet_state == "visible", _matches(sheets[name], wanted))
    )
    if len(sheets) > 1:
        note(f"only the sheet {name!r} is read, of {len(sheets)}; to read another, move it first")
    grid = _Grid(sheets[name], zeros_are_stand_ins=_was_never_computed(archive))
    for cells in grid.rows(_sheets(file, computed=True)[name]):
        check_unpacked(sum(map(len, cells)), MAX_LINE_CHARS, "characters in a row")
        is_comment = comment and cells and cells[0].startswith(comment)
        yield "\n" if is_comment else ",".join(map(_quoted, cells)) + "\n"


class _Grid:
    """A sheet's width, formulas and blocks, which must be known before its first row can be given."""

    def __init__(self, sheet: Any, *, zeros_are_stand_ins: bool) -> None:
        self._zeros_are_stand_ins = zeros_are_stand_ins
        self._width = 0
        self._formulas: set[tuple[int, int]] = set()
        self._blocks_by_top: dict[int, list[_Block]] = defaultdict(list)
        for number, row in enumerate(sheet.iter_rows(), 1):
            check_unpacked(number, MAX_WORKBOOK_ROWS, "rows")
            self._width = max([self._width, *(cell.column for cell in row if cell.value is not None)])
            for cell in (cell for cell in row if cell.data_type == "f"):
                self._formulas.add((number, cell.column))
                if cells := getattr(cell.value, "ref", None):
                    self._add_block(cells, is_merged=False)
        check_unpacked(self._width, MAX_COLUMNS, "columns")
        # openpyxl tells of merged cells only if it holds the whole sheet in memory.
        with sheet._get_source() as xml:
            for merge in _attributes_of("mergeCell", xml):
                self._add_block(merge["ref"], is_merged=True)

    def rows(self, computed_sheet: Any) -> Iterator[list[str]]:
        blocks: list[tuple[_Block, str]] = []
        begun: set[int] = set()
        for number, row in enumerate(computed_sheet.iter_rows(), 1):
            cells = [self._text(cell, number, column) for column, cell in enumerate(row[: self._width], 1)]
            cells += [""] * (self._width - len(cells))
            blocks = [(block, text) for block, text in blocks if block.bottom >= number]
            for block in self._blocks_by_top.get(number, ()):
                text = "".join(cells[block.left - 1 : block.left])
                if block.is_merged or text.startswith(UNREADABLE):
                    blocks.append((block, text))
            check_unpacked(len(blocks), MAX_COLUMNS, "merged cells in a row")
            # A row that only makes the cells above it taller stays empty.
            for block, text in blocks if any(cells) else ():
                for at in range(block.left - 1, min(block.right, self._width)):
                    # A title spans columns that have not begun, and must not pass for their header.
                    if at == block.left - 1 or at in begun:
                        cells[at] = text
            begun.update(at for at, cell in enumerate(cells) if cell)
            yield cells

    def _add_block(self, cells: str, *, is_merged: bool) -> None:
        from openpyxl.utils import range_boundaries

        left, top, right, bottom = range_boundaries(cells)
        self._blocks_by_top[top].append(_Block(left, top, right, bottom, is_merged))

    def _text(self, cell: Any, row: int, column: int) -> str:
        if cell.data_type == "e" and cell.value:
            return f"{UNREADABLE}the cell {cell.coordinate} holds the error {cell.value}"
        if (row, column) in self._formulas and self._lacks_result(cell):
            return (
                f"{UNREADABLE}the formula in {cell.coordinate} has no value: "
                "recalculate the workbook in a spreadsheet, and save it"
            )
        # openpyxl leaves Excel's escape of a carriage return in the text.
        return "" if cell.value is None else cell_text(cell.value).replace("_x000D_", "\r")

    def _lacks_result(self, cell: Any) -> bool:
        if cell.value is None:  # A result that is empty text is stored with the type of text.
            return cell.data_type == "n" or self._zeros_are_stand_ins
        return self._zeros_are_stand_ins and cell.value in _ZEROS and cell.value is not False


def _was_never_computed(archive: zipfile.ZipFile) -> bool:
    """Return whether the formulas' stored results are stand-ins. Libraries store 0 for each formula and ask
    for a recalculation, and a spreadsheet drops that request when it saves.

    The XML is read directly, because openpyxl reports the request even for a workbook that lacks it.
    """
    for part in (name for name in archive.namelist() if name.endswith("workbook.xml")):
        with archive.open(part) as xml:
            for settings in _attributes_of("calcPr", xml):
                # For a workbook that is to be calculated by hand, XlsxWriter makes no request.
                is_manual = (settings.get("calcId"), settings.get("calcOnSave")) == (_XLSXWRITER_CALC_ID, "0")
                return is_manual or settings.get("fullCalcOnLoad") in ("1", "true")
    return False


def _attributes_of(tag: str, xml: IO[bytes]) -> list[dict[str, str]]:
    found = []

    def note_element(name: str, attributes: dict[str, str]) -> None:
        if name.rpartition(":")[2] == tag:
            found.append(attributes)

    parser = expat.ParserCreate()
    parser.StartElementHandler = note_element
    parser.ParseFile(xml)
    return found


def _sheets(file: BinaryIO, *, computed: bool) -> dict[str, Any]:
    import openpyxl

    # openpyxl warns of styles and other things that would be lost only if the workbook were saved.
    warnings.filterwarnings("ignore", module="openpyxl")
    book: Any = openpyxl.load_workbook(file, read_only=True, data_only=computed, keep_links=False)
    for sheet in book.worksheets:
        # Some programs state too small a size, and openpyxl would stop there.
        sheet.reset_dimensions()
    return {sheet.title: sheet for sheet in book.worksheets}


def _matches(sheet: Any, wanted: Collection[str]) -> int:
    """Count the wanted names that appear in the rows where the sheet's header may be."""
    rows = sheet.iter_rows(max_row=TITLE_ROWS + 1, values_only=True)
    texts = {cell for row in rows for cell in row if isinstance(cell, str) and len(cell) < 1000}
    return len({same_name(text, wanted) for text in texts} - {None})


def _quoted(cell: str) -> str:
    """Quote a cell for CSV if need be. A leading space is quoted too, as the reader of sheets may drop it."""
    is_plain = cell[:1] != " " and not any(mark in cell for mark in ',"\r\n')
    return cell if is_plain else '"' + cell.replace('"', '""') + '"'
