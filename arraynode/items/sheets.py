"""Reads CSV and TSV files as spreadsheets and people save them."""

import csv
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from arraynode.items.columns import Column
from arraynode.items.limits import MAX_COLUMNS
from arraynode.items.names import declared_types, plain, refuse_results, same_name
from arraynode.items.sheet_layout import SEPARATOR_LINE, Layout
from arraynode.items.table_cells import left_out
from arraynode.items.text_file import Text
from arraynode.items.workbook import UNREADABLE
from copilot.formats.types import check_name, parse_type


class Sheet:
    """A header that names the inputs, and a row of cells for each item."""

    def __init__(self, file: Text, layout: Layout, types: Mapping[str, str], wanted: Collection[str]) -> None:
        self._file = file
        self.layout = layout
        # Someone who types a space after each separator of the header does so in the rows too.
        self._spaced = len(layout.header) > 1 and all(cell[:1] == " " for cell in layout.header[1:])
        self._has_header = not file.reading.no_header
        self._header = next(self._rows())[1] if self._has_header else layout.header
        refuse_results(self._header, file.name)
        self._left_out = self._unreadable_columns() if file.is_workbook else set()
        self._header = self._without_left_out(self._header)
        self._positions = self._name_columns(wanted)
        declared = declared_types(self._positions, types)
        self.inputs = {name: declared.get(name, parse_type("str")) for name in self._positions}

    def records(self) -> Iterator[tuple[int, list[str]]]:
        records = islice(self._rows(), self._has_header, None)
        if not self._left_out:
            return records
        rest = ((line, self._without_left_out(cells)) for line, cells in records)
        return ((line, cells) for line, cells in rest if "".join(cells).strip())

    def rows(self) -> Iterator[dict[str, Any]]:
        self._note_guesses()
        columns = [
            (name, position, Column(self.inputs[name], self._file.folder).cell)
            for name, position in self._positions.items()
        ]
        named = set(self._positions.values())
        if not named:
            raise ValueError(f"{self._file.name} has no column that can be read")
        gaps = len(named) <= max(named)
        for line, cells in self.records():
            if gaps or len(cells) != len(named):
                self._check_width(line, cells, named)
            if cells[0].lstrip("\ufeff") == self._header[0] and cells[1:] == self._header[1:] and cells[1:]:
                raise self._refusal(line, 0, "this row repeats the header")
            if cells[0].startswith("#"):
                self._file.note_hash(line)
            row = {}
            for name, position, read in columns:
                try:
                    row[name] = read(cells[position])
                except ValueError as error:
                    raise self._refusal(line, position, str(error)) from None
            yield row

    def _unreadable_columns(self) -> set[int]:
        """Return the unused columns of a workbook that have an unreadable cell. A used column is refused."""
        positions = set()
        for _, cells in self._rows():
            for position, cell in enumerate(cells):
                if cell.startswith(UNREADABLE) and position not in positions:
                    header = self._header[position].strip()
                    column = f"column_{position + 1}" if header[:1] in ("", UNREADABLE) else header
                    if self._file.reading.uses(column):
                        raise ValueError(f"{self._file.name}, column {column!r:.60}: {cell[1:]}")
                    self._file.note(left_out(column, cell[1:]))
                    positions.add(position)
        return positions

    def _without_left_out(self, cells: list[str]) -> list[str]:
        return ["" if position in self._left_out else cell for position, cell in enumerate(cells)]

    def _note_guesses(self) -> None:
        file, line = self._file, self.layout.line
        above = islice(file.lines(), line - 1)
        has_title = any(each.strip(' \n",;\t|') and not SEPARATOR_LINE.fullmatch(each) for each in above)
        if self._has_header and (not self.layout.matches or (has_title and file.reading.tells_title)):
            guess = f"{self.layout.separator.join(self._header)!r:.60} is taken for the header"
            if has_title:
                guess += ", and what is above it for a title (--comment CHAR skips one with no note)"
            if not self.layout.matches:
                guess += "; a placeholder or --input that names a column confirms it"
            file.note(f"{guess}; if every line is an item, give --no-header", line)
        if self._spaced:
            file.note("spaces after separators are dropped, as the header has them; quotes keep them", line)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the header and the rows that are not empty, each with the line that it starts on."""
        line = first = self.layout.line
        lines: Iterator[str] = islice(self._file.written_lines(), first - 1, None)
        if comment := self._file.reading.comment:
            # Only a line that begins a row can be a comment. A line inside a quoted cell cannot.
            lines = (
                "" if at == line and each.startswith(comment) else each
                for at, each in enumerate(lines, first)
            )
        reader = csv.reader(
            lines, delimiter=self.layout.separator, skipinitialspace=self._spaced, strict=True
        )
        try:
            for cells in reader:
                if self.layout.separator == "\t" and (last := first + reader.line_num - 1) > line:
                    self._check_quotes(line, last, cells)
                if "".join(cells).strip():
                    yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            raise ValueError(
                f"{self._file.name}, line {line}: a quoted cell does not end where it should ({error}); "
                'a quote inside one is written ""'
            ) from None

    def _check_quotes(self, line: int, last: int, cells: list[str]) -> None:
        """Refuse a quoted TSV cell whose lines look like rows, since many programs write TSV unquoted."""
        lines = re.split(r"[\r\n]+", "\t".join(cells))
        if len(cells) > 1 and all(each.count("\t") == len(cells) - 1 for each in lines):
            raise ValueError(
                f"{self._file.name}, line {line}: a quote joins lines {line} to {last} into one row, though "
                'each looks like a row; to keep a quote as text, write it "" and put quotes round its cell; '
                "to keep the lines in one cell, save the file as CSV"
            )
        self._file.note("quotes join this line and later ones into one row; in CSV that gets no note", line)

    def _name_columns(self, wanted: Collection[str]) -> dict[str, int]:
        line = self.layout.line
        if len(self._header) > MAX_COLUMNS:
            raise ValueError(
                f"{self._file.name}, line {line}: more than the limit of {MAX_COLUMNS:,} columns"
            )
        positions: dict[str, int] = {}
        # pandas and R save their row labels in a first column that has no header.
        labelled = any(cells[0].strip() for _, cells in islice(self.records(), 1))
        for position, header in enumerate(self._header):
            if not header.strip() and not (labelled and position == 0):
                continue
            name = same_name(header.strip(), wanted) or plain(header) or f"column_{position + 1}"
            if name in positions:
                raise self._refusal(
                    line, position, f"the header repeats that of column {positions[name] + 1}"
                )
            try:
                check_name(name)
            except ValueError as error:
                advice = f"call it {plain(header)}" if name in wanted else "rename the column"
                raise self._refusal(line, position, f"{error}; {advice}") from None
            positions[name] = position
        return positions

    def _check_width(self, line: int, cells: list[str], named: set[int]) -> None:
        if len(cells) <= max(named):
            raise self._refusal(line, len(cells), f"the row has {len(cells)} of {max(named) + 1} cells")
        for position, cell in enumerate(cells):
            if position not in named and cell.strip():
                problem = f"{cell!r:.60} has no header on line {self.layout.line}"
                if position >= len(self._header):
                    problem += f"; put quotes round a cell that holds {self.layout.separator!r}"
                raise self._refusal(line, position, problem)

    def _refusal(self, line: int, position: int, problem: str) -> ValueError:
        header = " ".join(self._header[position].split()) if position < len(self._header) else ""
        column = f"column {position + 1} ({header:.60})" if header else f"column {position + 1}"
        return ValueError(f"{self._file.name}, line {line}, {column}: {problem}")
