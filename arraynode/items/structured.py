"""Items that are values already: lists from Python, JSON and JSON Lines."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from arraynode.core.spec import MAX_ITEMS
from arraynode.items.columns import Column
from arraynode.items.limits import MAX_COLUMNS, MAX_JSON_BYTES
from arraynode.items.names import LONE_INPUT, declared_types, refuse_results, same_name, usable_name
from arraynode.items.text_file import Text
from copilot.formats.types import ValueType, check_name, parse_type

Records = Callable[[], Iterable[tuple[int, Any]]]
"""A function that yields pairs: the number by which messages name an item, and its object or lone value."""


class _RespeltNumber(float):
    """A number whose `text` in a JSON file, such as `1.10`, is not how it would be written again."""

    text: str


_KINDS = {bool: "bool", int: "int", float: "float", str: "str", datetime: "datetime", timedelta: "duration"}
_KINDS[_RespeltNumber] = "float"


class Structured:
    """Items whose inputs have the types of their values, unless `types` says otherwise.

    If `file` is a stream, more records arrive while the rows are read. They must fit the first record.
    """

    def __init__(
        self,
        records: Records,
        keys: Iterable[str],
        types: Mapping[str, str],
        wanted: Collection[str],
        *,
        source: str,
        unit: str = "item",
        folder: str | None = "",
        file: Text | None = None,
    ) -> None:
        self._records = records
        self._place = f"{source}, {unit}"
        self._folder = folder
        self._file = file
        self._is_whole = is_whole = file is None or file.is_whole
        self._are_objects: bool | None = None
        self._classes = classes = {key: set[type]() for key in keys}
        for number, record in records():
            self._survey(number, record)
        refuse_results(classes, source)
        if not is_whole:
            optional = [name for name, text in types.items() if text.startswith("optional")]
            classes |= {name: set() for name in optional if not same_name(name, classes)}
        free = [name for name in wanted if name not in classes]
        self._keys: dict[str, str] = {}
        for key in classes:
            name = key if key in wanted else same_name(key, free) or usable_name(key)
            try:
                check_name(name)
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from None
            if self._keys.setdefault(name, key) != key:
                raise ValueError(
                    f"{source}: the keys {self._keys[name]!r} and {key!r} both name the input {name!r}"
                )
        self._declared = declared_types(self._keys, types)
        self.inputs = {
            name: self._declared.get(name) or type_of(classes[key]) for name, key in self._keys.items()
        }

    def rows(self) -> Iterator[dict[str, Any]]:
        columns = [
            (name, key, Column(self.inputs[name], self._folder).value) for name, key in self._keys.items()
        ]
        may_lack = {name for name, declared in self._declared.items() if declared.kind == "optional"}
        as_text = {
            name for name, kind in self._declared.items() if self._file and kind.required.kind == "str"
        }
        for number, record in self._records():
            if not self._is_whole and self._survey(number, record):
                self._check_unchanged(number)
            values = record if isinstance(record, dict) else {LONE_INPUT: record}
            row = {}
            for name, key, read in columns:
                value = values.get(key)
                try:
                    if key not in values and name not in may_lack:
                        raise ValueError("it is missing; if it may be, give it a type such as optional[str]")
                    row[name] = read(_as_text(value) if name in as_text else value)
                except ValueError as error:
                    raise ValueError(f"{self._place} {number}, input {key!r}: {error}") from None
                if self._file and name not in self._declared and _is_respelt(value):
                    cure = f"--input {name}:str keeps" if isinstance(value, float) else "quotes keep"
                    self._file.note(
                        f"the numbers of {key!r} lose their spelling, as 1.10 becomes 1.1; {cure} it"
                    )
            yield row

    def _survey(self, number: int, record: Any) -> bool:
        """Note the record's keys and the classes of its values. Returns whether any is new."""
        if self._are_objects is not None and self._are_objects != isinstance(record, dict):
            raise ValueError(f"{self._place} {number}: either every item is an object or none is")
        self._are_objects, is_new = isinstance(record, dict), False
        for key, value in record.items() if self._are_objects else [(LONE_INPUT, record)]:
            if type(value) not in (seen := self._classes.setdefault(key, set())):
                seen.add(type(value))
                is_new = True
        if len(self._classes) > MAX_COLUMNS:
            raise ValueError(f"{self._place} {number}: more than the limit of {MAX_COLUMNS:,} keys")
        return is_new

    def _check_unchanged(self, number: int) -> None:
        names = {key: name for name, key in self._keys.items()}
        for key, classes in self._classes.items():
            place, kind = f"{self._place} {number}, input {key!r}", type_of(classes)
            if (name := names.get(key)) is None:
                raise ValueError(
                    f"{place}: the first item lacks it; if it may, type it optional[{kind.required}]"
                )
            if name not in self._declared and kind != self.inputs[name]:
                raise ValueError(
                    f"{place}: the first item made it {self.inputs[name]}, which this value is not; "
                    f"give it a type, as in --input {name}:{kind}"
                )


def listed(
    values: list[Any] | Mapping[str, Any],
    types: Mapping[str, str],
    wanted: Collection[str],
    *,
    source: str,
    folder: str | None,
    file: Text | None = None,
) -> Structured:
    """Return a reader for a list of values or of objects, or for an object of equally long lists."""
    if isinstance(values, list):
        check_size(len(values), source)
        # With no items there is nothing to contradict the names that the task uses.
        names = [] if values else list(wanted) or [LONE_INPUT]
        return Structured(
            lambda: enumerate(values), names, types, wanted, source=source, folder=folder, file=file
        )
    try:
        records = list_records(values)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    return Structured(records, values, types, wanted, source=source, folder=folder, file=file)


def _is_respelt(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_respelt, value.values() if isinstance(value, dict) else value))
    return type(value) is _RespeltNumber


def _as_text(value: Any) -> Any:
    if type(value) is _RespeltNumber:
        return value.text
    return repr(value) if type(value) in (int, float) else value


def type_of(classes: set[type]) -> ValueType:
    kinds = {_KINDS.get(each, "json") for each in classes - {type(None)}}
    if len(kinds) != 1 or kinds == {"json"}:
        return parse_type("json" if classes else "str")
    return parse_type(f"optional[{kinds.pop()}]" if type(None) in classes else kinds.pop())


def check_size(size: int, source: str, limit: int | None = None) -> None:
    if size > (limit or MAX_ITEMS):
        raise ValueError(f"{source} has more than {limit or MAX_ITEMS:,} items, which is the limit of a map")


def list_records(lists: Mapping[str, Sequence[Any]]) -> Records:
    first = next(iter(lists), "")
    for name, column in lists.items():
        if not isinstance(column, Sequence) or isinstance(column, str | bytes):
            raise ValueError(f"{name!r} must be a list with a value for each item, not {column!r:.60}")
        check_size(len(column), repr(name))
        if len(column) != len(lists[first]):
            raise ValueError(
                f"mapped lists must be equally long: {first!r} has {len(lists[first]):,} values "
                f"and {name!r} has {len(column):,}"
            )
    return lambda: enumerate(dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))


def line_records(file: Text) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield number, parse_json(line.rstrip(), file.name, number)


def read_document(file: Text) -> Any:
    if file.size > MAX_JSON_BYTES:
        raise ValueError(
            f"{file.name}: past the limit of {MAX_JSON_BYTES >> 20} MiB for JSON; use JSON Lines"
        )
    return parse_json(file.read(), file.name)


def parse_json(text: str, source: str, line: int | None = None) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {line or error.lineno}, column {error.colno}"
        raise ValueError(f"{source}, {place}: not valid JSON ({error.msg})") from None
    except MemoryError:
        raise ValueError(f"{source} does not fit in memory; use JSON Lines") from None
    except (ValueError, RecursionError) as error:
        problem = "the JSON is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"{source}, line {line}: {problem}" if line else f"{source}: {problem}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} is repeated in one object")
        found[key] = value
    return found


def _number(text: str) -> float:
    if repr(number := float(text)) != text:
        number = _RespeltNumber(text)
        number.text = text
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number)
