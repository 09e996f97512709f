"""Items from a file that is still being written.

The usual readers settle the format and the types from its first line. Wherever they would have read the
whole file in another way, the stream is refused or stopped.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from arraynode.items.item_files import JSON_LINES, SHEETS, Lines, Reader, json_lines, open_reader
from arraynode.items.limits import TITLE_ROWS
from arraynode.items.names import LONE_INPUT, same_name
from arraynode.items.sheet_layout import SEPARATOR_LINE, Layout, find_layout
from arraynode.items.sheets import Sheet
from arraynode.items.sources import Items
from arraynode.items.text_file import USUAL, ReadingOptions
from arraynode.items.text_stream import TextStream

_WHOLE = "or leave out --stream"


def from_stream(
    path: str | os.PathLike[str],
    types: Mapping[str, str],
    wanted: Iterable[str] = (),
    reading: ReadingOptions = USUAL,
) -> Items:
    """Return items as `from_file` does, but as soon as the first line is there. They can be read once."""
    file, names = TextStream(path, reading), list(dict.fromkeys([*wanted, *types]))
    if reading.null_separated:
        file.rest = file.arriving
        return Items.of(Lines(file, types))
    if file.suffix == ".json":
        raise _document_refusal(file)
    for line in file.arriving:
        file.head.append(line)
        if _is_enough(file, has_names=bool(set(names) - {LONE_INPUT})):
            break
    reader, rest = _reader(file, types, names)
    file.rest = rest
    return Items.of(reader)


def _is_enough(file: TextStream, *, has_names: bool) -> bool:
    if not file.plain(file.head[-1]).strip():
        return False
    text = file.read().lstrip("\n")
    if file.suffix in JSON_LINES or not (
        file.suffix in SHEETS or (has_names and text.lstrip()[0] not in "[{")
    ):
        return True
    rows = [line for line in file.lines() if line.strip(' \n",;\t|') and not SEPARATOR_LINE.fullmatch(line)]
    is_inside_quotes = re.search(r'(^|[,;\t|\n]) ?"[^"]*\Z', text) and text.count('"') % 2
    # Only the first row tells whether a first column with no header holds labels.
    return bool(rows) and not is_inside_quotes and len(rows) > bool(re.match(r'("")? *[,;\t|]', rows[0]))


def _reader(
    file: TextStream, types: Mapping[str, str], names: Collection[str]
) -> tuple[Reader, Iterator[str]]:
    """Return the reader, and the lines after the head, which are checked against the assumed format."""
    text, first = file.read().strip(), None
    if file.suffix not in SHEETS and text.startswith(("[", "{")):
        try:
            with suppress(RecursionError):
                first = json.loads(text)
        except json.JSONDecodeError as error:
            if error.pos == len(text):
                raise _document_refusal(file) from None
    if file.suffix not in JSON_LINES:
        if isinstance(first, list):
            raise _document_refusal(file)
        has_only_lists = first and all(isinstance(each, list) for each in first.values())
        if first and has_only_lists and (LONE_INPUT not in names or LONE_INPUT in first):
            return json_lines(file, types, names), _not_alone(file)
    untyped = open_reader(file, {}, names)
    # The placeholder {{slot}} needs no input of that name.
    missing = [name for name in names if name != "slot" and not same_name(name, untyped.inputs)]
    if missing and isinstance(untyped, Lines | Sheet):
        raise ValueError(
            f"{file.name}, line {len(file.head)}: this line has the inputs {', '.join(untyped.inputs):.200} "
            f"and no {missing[0]!r}; start with a header that has it, {_WHOLE}"
        )
    reader = open_reader(file, types, names)
    return reader, _same_layout(file, reader.layout, names) if isinstance(reader, Sheet) else file.arriving


def _not_alone(file: TextStream) -> Iterator[str]:
    """Yield the later lines, and refuse the stream if none has text: a lone object of lists is a document."""
    is_alone = True
    for line in file.arriving:
        is_alone = is_alone and not file.plain(line).strip()
        yield line
    if is_alone:
        raise _document_refusal(file)


def _same_layout(file: TextStream, layout: Layout, names: Collection[str]) -> Iterator[str]:
    """Yield the later lines, and refuse the stream if they show that the assumed header is a title."""
    sample = TextStream(file.name, file.reading)
    sample.suffix, sample.head = file.suffix, list(file.head)
    for line in file.arriving:
        if len(sample.head) < len(file.head) + TITLE_ROWS + 2:
            sample.head.append(line)
            found = find_layout(sample, names)
            if found and (found.line, found.header) != (layout.line, layout.header):
                raise ValueError(
                    f"{file.name}, line {len(sample.head)}: this does not fit line {layout.line} as the "
                    f"header, with {layout.separator!r} between cells; start with the header, {_WHOLE}"
                )
        yield line


def _document_refusal(file: TextStream) -> ValueError:
    return ValueError(
        f"{file.name}, line {len(file.head) or 1}: a JSON document cannot be streamed; "
        f"give JSON Lines, with one object a line, {_WHOLE}"
    )
