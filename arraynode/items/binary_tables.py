"""A workbook as lines of CSV, and Parquet as JSON Lines, so that the readers of those do the rest.

Faults are raised as the libraries raise them.
"""

import json
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any, BinaryIO

from arraynode.core.spec import MAX_ITEMS
from arraynode.items.limits import MAX_COLUMNS, MAX_LINE_CHARS, MAX_UNPACKED_BYTES, TITLE_ROWS
from arraynode.items.names import same_name

MAX_WORKBOOK_BYTES = 128 << 20
MAX_WORKBOOK_ROWS = 1 << 20


def workbook_lines(
    file: BinaryIO, wanted: Collection[str], comment: str | None, note: Callable[[str], None]
) -> Iterator[str]:
    _check(sum(part.file_size for part in zipfile.ZipFile(file).infolist()), MAX_WORKBOOK_BYTES, "bytes")
    sheets, formulas, width = _sheets(file, computed=False), set(), 0
    name = max(
        sheets, key=lambda name: (sheets[name].sheet_state == "visible", _matches(sheets[name], wanted))
    )
    if len(sheets) > 1:
        note(f"only the sheet {name!r} is read, of {len(sheets)}; to read another, move it first")
    for number, row in enumerate(sheets[name].iter_rows(), 1):
        _check(number, MAX_WORKBOOK_ROWS, "rows")
        formulas |= {(number, cell.column) for cell in row if cell.data_type == "f"}
        width = max([width, *(cell.column for cell in row if cell.value is not None)])
    _check(width, MAX_COLUMNS, "columns")
    for number, row in enumerate(_sheets(file, computed=True)[name].iter_rows(), 1):
        cells = [""] * width
        for at, cell in enumerate(row[:width]):
            if cell.value is not None:
                # openpyxl leaves Excel's escape of a carriage return in the text.
                cells[at] = _text(cell.value).replace("_x000D_", "\r")
            elif cell.data_type == "n" and (number, at + 1) in formulas:
                raise ValueError(f"the formula in {cell.coordinate} has no value: save it from a spreadsheet")
        _check(sum(map(len, cells)), MAX_LINE_CHARS, "characters in a row")
        is_comment = comment and cells and cells[0].startswith(comment)
        yield "\n" if is_comment else ",".join(map(_quoted, cells)) + "\n"


def _sheets(file: BinaryIO, *, computed: bool) -> dict[str, Any]:
    import openpyxl

    # Its warnings are about styles and other things that would be lost if the workbook were saved.
    warnings.filterwarnings("ignore", module="openpyxl")
    book: Any = openpyxl.load_workbook(file, read_only=True, data_only=computed, keep_links=False)
    for sheet in book.worksheets:
        # Some programs state too small a size, and openpyxl would stop there.
        sheet.reset_dimensions()
    return {sheet.title: sheet for sheet in book.worksheets}


def _matches(sheet: Any, wanted: Collection[str]) -> int:
    """How many of the wanted names stand where the sheet's header may be."""
    rows = sheet.iter_rows(max_row=TITLE_ROWS + 1, values_only=True)
    texts = {cell for row in rows for cell in row if isinstance(cell, str) and len(cell) < 1000}
    return len({same_name(text, wanted) for text in texts} - {None})


def _quoted(cell: str) -> str:
    """A leading space is quoted too, as a sheet's reader may drop a bare one."""
    is_plain = cell[:1] != " " and not any(mark in cell for mark in ',"\r\n')
    return cell if is_plain else '"' + cell.replace('"', '""') + '"'


def parquet_lines(file: BinaryIO) -> Iterator[str]:
    from pyarrow import DictionaryArray, compute, parquet

    about = parquet.read_metadata(file)
    _check(about.num_rows, MAX_ITEMS, "items")
    _check(about.num_columns, MAX_COLUMNS, "columns")
    leaves = range(about.num_columns)
    chunks = (about.row_group(group).column(at) for group in range(about.num_row_groups) for at in leaves)
    _check(sum(max(c.total_uncompressed_size, 2 * c.num_values) for c in chunks), MAX_UNPACKED_BYTES, "bytes")
    # As a dictionary, a long text that many rows share is held once.
    table = parquet.ParquetFile(file, read_dictionary=[about.schema.column(at).path for at in leaves])
    names = table.schema_arrow.names
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are called {max(names, key=names.count)!r:.60}")
    size = 0
    for batch in table.iter_batches(1024, use_threads=False):
        for column in filter(lambda column: isinstance(column, DictionaryArray), batch.columns):
            if column.type.value_type in ("string", "binary"):
                size += compute.binary_length(column.dictionary).take(column.indices).sum().as_py() or 0
        _check(size, MAX_UNPACKED_BYTES, "bytes")
        # Through text, a 32-bit 0.1 stays 0.1.
        columns = [c.cast("string").cast("double") if c.type == "float" else c for c in batch.columns]
        for row in zip(*columns, strict=True):
            values = {name: value.as_py() for name, value in zip(names, row, strict=True)}
            yield json.dumps(values, default=_text, ensure_ascii=False) + "\n"


def _text(value: object) -> str:
    match value:
        case bool():
            return str(value).upper()
        case float():
            return repr(value).removesuffix(".0")
        case Decimal():
            return format(value, "f")
        case bytes():
            return value.decode()
        case timedelta():
            return _text(value.total_seconds())
        case datetime():
            is_day = value.tzinfo is None and value.time() == time()
            return (value.date() if is_day else value).isoformat()
    return str(value)


def _check(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ValueError(f"it unpacks past the limit of {limit:,} {unit}")
