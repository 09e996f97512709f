"""Finds a sheet's separator and its header, which may stand below a title."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice

from attrs import frozen

from arraynode.items.limits import MAX_COLUMNS, MAX_LINE_CHARS, TITLE_ROWS
from arraynode.items.names import same_name
from arraynode.items.text_file import Text

SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 200


@frozen
class Layout:
    separator: str
    line: int
    """The line on which the header starts, counted from 1."""
    header: list[str]
    matches: int
    """How many of the wanted names the header has."""
    regular: bool
    """Whether most of the first rows are as wide as the header."""

    @property
    def merit(self) -> tuple[int, bool, bool, bool]:
        return self.matches, _filled(self.header) > 1, self.regular, not self.has_hash

    @property
    def has_hash(self) -> bool:
        return self.header[0].startswith("#")


def find_layout(file: Text, wanted: Collection[str]) -> Layout | None:
    """Return the layout whose header has the most `wanted` names, or None for an empty file."""
    if csv.field_size_limit() < MAX_LINE_CHARS:
        csv.field_size_limit(MAX_LINE_CHARS)
    lines, no_header = _first_lines(file), file.reading.no_header
    separators = file.separator or _SEPARATORS
    if lines and (declared := SEPARATOR_LINE.fullmatch(lines[0])):
        separators, lines[0] = declared[1], "\n"
    if not re.search(f'[^\\s"{re.escape(separators)}]', "".join(lines)):
        return None
    layouts = [layout for separator in separators if (layout := _layout(lines, separator, wanted, no_header))]
    best = max((layout.merit for layout in layouts), default=None)
    tied = [layout for layout in layouts if layout.merit == best]
    if not tied:
        raise ValueError(f"{file.name}: cannot find a header in the first {_SAMPLE_LINES} lines")
    if len(tied) == 1 or _filled(tied[0].header) == 1:
        is_open = not (no_header or tied[0].matches) and len(tied[0].header) == 1
        if is_open and _is_table(lines[tied[0].line :], separators):
            raise ValueError(
                f"{file.name}, line {tied[0].line}: this may be a title or the only column's header; "
                "name a column in a placeholder or in --input"
            )
        usual = "\t" if file.suffix in (".tsv", ".tab") else ","
        return next((layout for layout in tied if layout.separator == usual), tied[0])
    if tabs := [layout for layout in tied if layout.separator == "\t"]:
        return tabs[0]
    one, other = tied[0].separator, tied[1].separator
    raise ValueError(
        f"{file.name}, line {tied[0].line}: cells may be separated by {one!r} or by {other!r}; "
        f"say which with a first line such as sep={other}"
    )


def _first_lines(file: Text) -> list[str]:
    """Return a sample of the file's first lines. Blank lines and comments do not count toward its size."""
    lines, filled, size = [], 0, 0
    for line in file.lines():
        lines.append(line)
        filled, size = filled + (line != "\n"), size + len(line)
        if filled == _SAMPLE_LINES or size > MAX_LINE_CHARS:
            break
    return lines


def _layout(lines: list[str], separator: str, wanted: Collection[str], no_header: bool) -> Layout | None:
    rows = list(islice(_sample(lines, separator), _SAMPLE_LINES))
    layouts: list[Layout] = []
    widest, after_gap, title_set_off = 0, False, True
    for position, (line, cells) in enumerate(rows):
        if not (filled := _filled(cells)):
            after_gap = True
            continue
        below = [row for _, row in rows[position + 1 :] if _filled(row)]
        fitting = sum(_extent(row) <= len(cells) and _extent(cells) <= len(row) for row in below)
        if no_header:
            header = [f"column_{at}" for at in range(1, len(cells) + 1)]
            return Layout(separator, line, header, 0, 2 * fitting >= len(below))
        matches = len({same_name(cell, wanted) for cell in cells} - {None})
        most = max((layout.matches for layout in layouts if not layout.has_hash), default=0)
        is_named = matches > most and not any(cell.strip().isdigit() for cell in cells)
        # A later row can be the header only if it has more wanted names, or is wider and clearly set apart.
        wider, apart = filled > widest, after_gap or title_set_off
        stands_out = (matches and (wider or after_gap)) or (wider and apart and fitting and widest == 1)
        if not layouts or is_named or stands_out:
            layouts.append(Layout(separator, line, cells, matches, 2 * fitting >= len(below)))
        title_set_off = _extent(cells) == 1 and (len(cells) > 1 or cells[0].startswith("#"))
        widest, after_gap = max(widest, filled), False
        if line > rows[0][0] + TITLE_ROWS:
            break
    return max(layouts, key=lambda layout: layout.merit, default=None)


def _is_table(lines: list[str], separators: str) -> bool:
    for separator in separators:
        widths = [len(cells) for _, cells in _sample(lines, separator) if _filled(cells)]
        if len(widths) > 1 and widths[0] > 1 and widths[0] == widths[1]:
            return True
    return False


def _sample(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator)
    line, started = 1, False
    try:
        for cells in reader:
            del cells[MAX_COLUMNS + 1 :]
            if started := started or bool(_filled(cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        return  # Reading the rows will meet the same fault, and say where it is.


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _extent(cells: list[str]) -> int:
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)
