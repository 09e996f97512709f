"""Results as a sheet, in which no text can turn into a formula."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, TextIO

from attrs import asdict, fields_dict

from arraynode.core.task import Task
from arraynode.storage.results.reading import Printed, Result, Usage

MAX_OUTPUT_COLUMNS = 1000

_SPOOL_BYTES = 1 << 20
_PLAIN_TITLE = re.compile(r"[\w. -]+")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms


def write_csv(
    task: Task, results: Iterable[Result], stream: TextIO, origins: Sequence[str] = (), *, usage: bool = False
) -> None:
    """Write a header and a row an item: index, phase, attempts, inputs, outputs, error, origins, usage."""
    extras = [*origins, *(fields_dict(Usage) if usage else ())]
    inputs, results = list(task.inputs), iter(results)
    if task.outputs:
        _write(inputs, list(task.outputs), extras, map(_row, results), stream)
        return
    # An agent names its outputs item by item, so the rows wait in a file until the header is known.
    with SpooledTemporaryFile(_SPOOL_BYTES, "w+", encoding="ascii") as waiting:
        names: dict[str, None] = {}
        for result in results:
            row = _row(result)
            waiting.write(json.dumps(row) + "\n")
            names.update(dict.fromkeys(row["outputs"]))
            if len(names) > MAX_OUTPUT_COLUMNS:
                raise ValueError(f"the outputs have over {MAX_OUTPUT_COLUMNS:,} names: use --format jsonl")
            if isinstance(result.outputs, Printed):
                break
        waiting.seek(0)
        rows = chain(map(json.loads, waiting), map(_row, results))
        _write(inputs, list(names) or ["stdout"], extras, rows, stream)


def _row(result: Result) -> dict[str, Any]:
    made = result.outputs or {}
    if isinstance(made, Printed) and "omitted" in made:
        made = {"stdout": f"({made['omitted']})"}
    origins = {"generation": result.generation, "cached": result.cached}
    return result.to_dict() | {"outputs": made} | origins | asdict(result.usage, recurse=False)


def _write(
    inputs: list[str],
    outputs: list[str],
    extras: Sequence[str],
    rows: Iterable[dict[str, Any]],
    stream: TextIO,
) -> None:
    plain = ["index", "phase", "attempts", *inputs, *outputs, "error"]

    def titles(group: str, names: list[str]) -> list[str]:
        return [name if plain.count(name) == 1 else f"{group}.{name}" for name in names]

    # All text is quoted, because some spreadsheets also split at a bare semicolon or tab.
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    header = ["index", "phase", "attempts", *titles("inputs", inputs), *titles("outputs", outputs), "error"]
    header += [f"result.{name}" if name in plain else name for name in extras]
    is_plain = all(map(_PLAIN_TITLE.fullmatch, header))
    (csv.writer(stream, lineterminator="\n") if is_plain else writer).writerow(map(_cell, header))
    for row in rows:
        values = [*map(row["inputs"].get, inputs), *map(row["outputs"].get, outputs)]
        values += [row[name] for name in ("error", *extras)]
        writer.writerow(map(_cell, [row["index"], row["phase"], row["attempts"], *values]))


def _cell(value: Any) -> str | int | float:
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return "'" + text if risky else text
