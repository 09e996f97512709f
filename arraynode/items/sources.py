"""Where a map's items come from: a range, a glob, values, their product or a file.

Each source checks all its items before it returns, so that bad input is refused before anything starts.
`types` gives the user's type for some of the inputs, by name.
"""

import itertools
import math
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from attrs import evolve, frozen

from arraynode.items import local_glob, url_glob
from arraynode.items.columns import Column
from arraynode.items.item_files import Reader, open_reader
from arraynode.items.names import LONE_INPUT, declared_types
from arraynode.items.structured import Structured, check_size, list_records, listed
from arraynode.items.text_file import USUAL, ReadingOptions, TextFile
from copilot import storage
from copilot.formats.types import ValueType, check_name, parse_type
from copilot.formats.values import checked

_NAMED_INPUT = re.compile(r"\{\{\s*(?:inputs\.|(?!index\s*\}|outputs\s*\.))([^{}.]*[^{}.\s])")


@frozen
class Items:
    inputs: dict[str, str]
    """The type of each mapped input."""
    rows: Callable[[], Iterator[dict[str, Any]]]
    """A function that streams the items in order, from the start at each call."""

    @classmethod
    def of(cls, reader: Reader) -> Self:
        return cls({name: str(kind) for name, kind in reader.inputs.items()}, reader.rows)


def from_range(size: int, types: Mapping[str, str]) -> Items:
    """Return the numbers from 0 to `size` - 1 as items."""
    if size < 0:
        raise ValueError(f"a range cannot have {size} items")
    check_size(size, "the range")
    item_type = _lone_type(types, "int", ("int", "float", "str", "json", "duration"), "a range")
    convert = {"str": str, "float": float, "duration": float}.get(item_type.kind, int)
    return Items({LONE_INPUT: str(item_type)}, lambda: ({LONE_INPUT: convert(n)} for n in range(size)))


def from_glob(pattern: str, types: Mapping[str, str]) -> Items:
    """Return the files that match, sorted. If `item` is typed dir, return the folders instead."""
    item_type = _lone_type(types, "file", ("file", "dir", "str"), "a glob")
    folders = item_type.kind == "dir"
    matches = (local_glob if storage.is_local(pattern) else url_glob).matches(pattern, folders=folders)
    found = set()
    for path in matches:
        found.add(checked(path, item_type))
        check_size(len(found), "the glob")
    if not found:
        raise ValueError(f"no {'folder' if folders else 'file'} matches {pattern!r}")
    paths = sorted(found)
    return Items({LONE_INPUT: str(item_type)}, lambda: ({LONE_INPUT: path} for path in paths))


def outside(folder: str | os.PathLike[str], matches: Items) -> Items:
    """Return a glob's matches without those that lie in `folder`."""
    inside = os.path.join(os.path.abspath(folder), "")

    def rows() -> Iterator[dict[str, Any]]:
        return (row for row in matches.rows() if not os.path.abspath(row[LONE_INPUT]).startswith(inside))

    return evolve(matches, rows=rows)


def from_lists(lists: Mapping[str, Sequence[Any]], types: Mapping[str, str]) -> Items:
    """Return items in which item i has value i of each list."""
    for name in lists:
        check_name(name)
    return _checked(
        Structured(list_records(lists), lists, types, list(lists), source="the lists"), "the lists"
    )


def from_values(values: object, types: Mapping[str, str], *, source: str, folder: str | None) -> Items:
    """Return the items in a list of values or of objects, or in an object of equally long lists."""
    if not (isinstance(values, list) or (isinstance(values, Mapping) and values)):
        raise ValueError(f"{source} must be a list, or an object of equally long lists, not {values!r:.60}")
    return _checked(listed(values, types, list(types), source=source, folder=folder), source)


def from_product(
    lists: Mapping[str, Any],
    types: Mapping[str, str],
    *,
    source: str,
    folder: str | None,
    limit: int | None = None,
) -> Items:
    """Return every combination of one value from each list. The last list varies fastest."""
    if not lists:
        raise ValueError(f"{source} needs a list for at least one name")
    declared = declared_types(lists, types)
    inputs: dict[str, str] = {}
    columns = []
    for name, values in lists.items():
        own_type = {name: str(declared[name])} if name in declared else {}
        factor = from_values({name: values}, own_type, source=source, folder=folder)
        if both := factor.inputs.keys() & inputs.keys():
            raise ValueError(f"{source} names the input {both.pop()!r} twice")
        inputs |= factor.inputs
        columns.append([value for row in factor.rows() for value in row.values()])
    check_size(math.prod(map(len, columns)), source, limit)
    return Items(inputs, lambda: (dict(zip(inputs, row, strict=True)) for row in itertools.product(*columns)))


def from_file(
    path: str | os.PathLike[str],
    types: Mapping[str, str],
    wanted: Iterable[str] = (),
    reading: ReadingOptions = USUAL,
    *,
    limit: int | None = None,
) -> Items:
    """Return the items in a file, or on standard input for `-`.

    `wanted` are the inputs that the command's placeholders name, without the constants. A header that differs
    from such a name only in letter case or spaces takes its spelling.
    """
    names = list(dict.fromkeys([*wanted, *types]))
    file = TextFile(path, reading, names)
    return _checked(open_reader(file, types, names), file.name, limit)


def wanted_by(command: Sequence[str], constants: Container[str]) -> list[str]:
    """Return the inputs that a command's placeholders name and that are not constants."""
    named = _NAMED_INPUT.findall(" ".join(command).replace("{{{{", ""))
    return [name for name in named if name not in constants]


def read_constants(
    texts: Mapping[str, str], types: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the types and values of constants given as text. Types of other names are ignored."""
    inputs, values = {}, {}
    for name, text in texts.items():
        try:
            check_name(name)
            value_type = parse_type(types.get(name, "str"))
            inputs[name], values[name] = str(value_type), Column(value_type).cell(text)
        except ValueError as error:
            raise ValueError(f"constant {name!r}: {error}") from None
    return inputs, values


def _lone_type(types: Mapping[str, str], default: str, kinds: Sequence[str], source: str) -> ValueType:
    item_type = declared_types([LONE_INPUT], types).get(LONE_INPUT) or parse_type(default)
    if item_type.kind not in kinds:
        raise ValueError(f"the item of {source} cannot be {item_type}; it can be {', '.join(kinds)}")
    return item_type


def _checked(reader: Reader, source: str, limit: int | None = None) -> Items:
    for count, _ in enumerate(reader.rows(), 1):
        check_size(count, source, limit)
    return Items.of(reader)
