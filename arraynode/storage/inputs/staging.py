"""Writes a map's items under its prefix, once, as the table that subtasks read.

Pods and agents cannot read this machine's files. For them `inputs/` holds copies, which the table names, and
a second table with the paths as they were given. The second table tells whether items are the same, and goes
into the results.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import repeat
from typing import Any

from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.items.sources import Items, from_lists, from_values
from arraynode.storage.inputs.uploads import Uploads
from copilot import storage
from copilot.errors import Error
from copilot.formats import layout
from copilot.formats.segments import BLOCK
from copilot.formats.table import ItemTable, growing_digest, start_table, table_digest, write_table
from copilot.formats.types import ValueType, parse_type
from copilot.formats.values import map_files

_INPUTS, _MENDED = "inputs", "mended"
_OF_SEGMENTS = re.compile(r"[0-9a-f]{16}\.rows|\d+\.index|\d+\.\d+\.cache-keys\.v\d+")
_OF_A_COPY = re.compile(r"[0-9a-f]{32}")


class OtherRun(ValueError, Error):
    """A folder or a prefix is taken by a different map, whose results must not pass for ours."""


def task_and_prefix(spec: ArraySpec) -> tuple[Task, str]:
    """Return a map's task and prefix. Raises ValueError if the map has no task."""
    if spec.task is None or spec.output_prefix is None:
        raise ValueError("the map has no task")
    return spec.task, spec.output_prefix


def listed_items(lists: Mapping[str, Any], task: Task, cwd: str | None = "") -> Items:
    """Return a spec's lists as items. Unless `cwd` is None, their local files must exist there."""
    types = {name: text for name, text in task.inputs.items() if name in lists}
    if not (lists and _has_files(task)) or (cwd is not None and os.path.abspath(cwd) == os.getcwd()):
        return from_lists(lists, types)
    if cwd is not None:
        from_values(lists, types, source="the lists", folder=cwd)
    # With a folder, the paths would be joined to it. The table keeps them as they were given.
    return from_values(lists, types, source="the lists", folder=None)


def items_of(spec: ArraySpec, cwd: str | None = "") -> Items | None:
    """The rows that are known from the start, as `listed_items` gives them."""
    task, _ = task_and_prefix(spec)
    if spec.lists is None or spec.has_late_rows:
        return None
    if spec.lists or spec.size:
        return listed_items(spec.lists, task, cwd)
    # An empty list of rows names no input.
    return Items(
        {name: kind for name, kind in task.inputs.items() if name not in task.constants}, lambda: iter(())
    )


def rows_of_constants(spec: ArraySpec) -> Items | None:
    """Empty rows, for a map that needs no items and has no table: each of its inputs is a constant."""
    task, prefix = task_and_prefix(spec)
    if spec.open or task.inputs.keys() - task.constants.keys():
        return None
    return None if storage.exists(layout.table_urls(prefix)[0]) else Items({}, lambda: repeat({}, spec.size))


def digest_of_spec(spec: ArraySpec, cwd: str | None = "") -> str:
    """Return the digest of a spec's table, or "" with no items. Raises ValueError if the items do not fit."""
    task, _ = task_and_prefix(spec)
    if spec.items is not None and spec.has_late_rows:
        return growing_digest(task.signature.inputs, task.constants, _upstream_digest(spec, cwd))
    items = items_of(spec, cwd)
    return digest_of_items(items, task) if items else ""


def _upstream_digest(spec: ArraySpec, cwd: str | None = None) -> str:
    """Return a digest of the outputs that a chained map takes, and of the lists beside them."""
    if not spec.upstreams:
        return ""
    task, _ = task_and_prefix(spec)
    lists = {name: each for name, each in (spec.lists or {}).items() if isinstance(each, Sequence)}
    items = listed_items(lists, task, cwd) if lists else Items({}, lambda: iter(()))
    _check_fit(items.inputs | {name: task.inputs[name] for name in spec.upstreams}, task)
    taken = sorted((name, each.uid, each.name) for name, each in spec.upstreams.items())
    beside = table_digest({name: parse_type(kind) for name, kind in items.inputs.items()}, {}, items.rows())
    return hashlib.sha256(json.dumps([taken, beside]).encode()).hexdigest()


def digest_of_items(items: Items, task: Task) -> str:
    """Return the digest of the items' table. Raises ValueError if the items do not fit the task."""
    _check_fit(items.inputs, task)
    return table_digest(task.signature.inputs, task.constants, items.rows())


def stage_items(
    prefix: str, items: Items, task: Task, digest: str = "", *, uploads: bool = False, cwd: str = ""
) -> ItemTable:
    """Write the item table, or make sure that the one there holds the same items. Returns them as given."""
    digest = digest or digest_of_items(items, task)
    place = storage.join(prefix, _INPUTS)
    needs_copies = uploads and _may_have_copies(prefix, task)
    found = same_table(prefix, task, digest)
    if found and storage.exists(layout.table_urls(prefix)[0]):
        return found
    may_have_some = found is not None or (needs_copies and storage.has_folder(place))
    given = write_table(
        place if needs_copies else prefix, task.signature.inputs, task.constants, items.rows()
    )
    if given.digest != digest:
        raise ValueError("the items changed while they were being read")
    if needs_copies:
        with Uploads(place, resuming=may_have_some, cwd=cwd) as copies:
            _write_with_copies(prefix, given, copies)
    return given


def stage_header(spec: ArraySpec, *, uploads: bool = False, cwd: str = "") -> ItemTable:
    """Start the table of an open or chained map, unless it is there. Returns it as given."""
    (task, prefix), upstream = task_and_prefix(spec), _upstream_digest(spec, cwd)
    inputs, constants, place = task.signature.inputs, task.constants, storage.join(prefix, _INPUTS)
    if not storage.exists(layout.table_urls(prefix)[0]):
        if uploads and _may_have_copies(prefix, task):
            given = start_table(place, inputs, constants, upstream)
            with Uploads(place, resuming=True, cwd=cwd) as copies:
                constants = with_copies(inputs, copies)(given.constants)
                copies.finish()
        start_table(prefix, inputs, constants, upstream)
    return given_table(prefix, task)


def stage_function(spec: ArraySpec, *, replace: bool) -> None:
    """Store the files of a task that is a function. `replace` is for a map that has no job running."""
    task, prefix = task_and_prefix(spec)
    if function := task.function:
        folder = layout.function_folder(prefix, function.digest)
        if replace or not storage.exists(storage.join(folder, layout.PROGRAM_FILE)):
            # The program goes last, so a folder that has it is whole.
            for name in sorted(function.files, key=lambda name: name == layout.PROGRAM_FILE):
                storage.write_bytes(storage.join(folder, name), function.files[name])


class RowWriter:
    """Adds rows to the table of an open or chained map, with copies of their files if it was staged so."""

    def __init__(self, spec: ArraySpec, cwd: str = "") -> None:
        task, self.prefix = task_and_prefix(spec)
        self._cwd, self._table, self._given = cwd, ItemTable(self.prefix), given_table(self.prefix, task)

    def count(self) -> int:
        """Count the rows. Raises ValueError if some are lost, since other rows could take their place."""
        table = ItemTable(self.prefix)
        for last_of_block in range(BLOCK - 1, table.size, BLOCK):
            table.row(last_of_block)
        return table.size

    def add(self, rows: Mapping[int, Mapping[str, Any]]) -> Iterator[int]:
        """Store rows, yielding each count. If a row raises ValueError, the earlier rows are stored."""
        try:
            if self._given.prefix == self.prefix:
                self._table.add(rows)
            elif rows:
                self._add_with_copies(rows)
        except ValueError:
            if len(pairs := list(rows.items())) <= 1:
                raise
            yield from self.add(dict(pairs[: len(pairs) // 2]))
            yield from self.add(dict(pairs[len(pairs) // 2 :]))
        else:
            yield len(rows)

    def _add_with_copies(self, rows: Mapping[int, Mapping[str, Any]]) -> None:
        missing = [index for index, row in self._table.rows_at(list(rows)) if row is None]
        try:
            with Uploads(self._given.prefix, resuming=True, cwd=self._cwd) as copies:
                copied = with_copies(self._given.inputs, copies)
                with_urls = {index: copied(rows[index]) for index in missing}
                copies.finish()
        except (ValueError, FileNotFoundError, PermissionError) as error:
            raise ValueError(f"item {min(rows)}: {error}") from error
        self._given.add(rows)
        self._table.add(with_urls)


def given_table(prefix: str, task: Task) -> ItemTable:
    """The items as the user gave them. Raises FileNotFoundError if there is no table."""
    if _may_have_copies(prefix, task):
        with suppress(FileNotFoundError):
            return ItemTable(storage.join(prefix, _INPUTS))
    return ItemTable(prefix)


def outdated_copies(spec: ArraySpec, indexes: Sequence[int], cwd: str = "") -> Iterator[int]:
    """Yield those of some ascending items that have a local file which has changed since it was copied."""
    task, prefix = task_and_prefix(spec)
    if (
        not (indexes and _may_have_copies(prefix, task))
        or (given := given_table(prefix, task)).prefix == prefix
    ):
        return
    url_of = cache(Uploads(given.prefix, resuming=True, cwd=cwd).url_of)
    for (index, paths), (_, urls) in zip(
        given.rows_at(indexes), ItemTable(prefix).rows_at(indexes), strict=True
    ):
        if paths and urls and _with_copies_or_old(given.inputs, url_of, paths, urls) != urls:
            yield index


def copy_mended_files(spec: ArraySpec, due: Sequence[int], cwd: str = "") -> None:
    """Copy the due items' changed files again, and rewrite the table of a listed map that has no job.

    The new table is made aside first, so that an interrupted call can be repeated.
    """
    task, prefix = task_and_prefix(spec)
    if spec.has_late_rows or not _may_have_copies(prefix, task):
        return
    aside = storage.join(prefix, _INPUTS, _MENDED)
    if not storage.exists(layout.table_urls(aside)[0]):
        if not (outdated := set(outdated_copies(spec, due, cwd))):
            return
        given, old = given_table(prefix, task), ItemTable(prefix)
        with Uploads(given.prefix, resuming=True, cwd=cwd) as copies:
            copied = partial(_with_copies_or_old, given.inputs, copies.add)

            def rows() -> Iterator[Mapping[str, Any]]:
                for index, (paths, urls) in enumerate(zip(given.rows(), old.rows(), strict=True)):
                    yield copied(paths, urls) if index in outdated else urls
                copies.finish()

            write_table(aside, given.inputs, copied(given.constants, old.constants), rows())
    mended = ItemTable(aside)
    write_table(prefix, mended.inputs, mended.constants, mended.rows())
    for url in layout.table_urls(aside):
        storage.remove_file(url)


def remove_tables(prefix: str, task: Task) -> None:
    """Remove a map's tables, and leave the copies of its files, which the next table may name too."""
    inputs = storage.join(prefix, _INPUTS)
    for place in (prefix, inputs, storage.join(inputs, _MENDED))[
        : 3 if _may_have_copies(prefix, task) else 1
    ]:
        for url in layout.table_urls(place):
            storage.remove_file(url)
        for name in storage.names_in(folder := layout.segments_folder(place)):
            if _OF_SEGMENTS.fullmatch(name):
                storage.remove_file(storage.join(folder, name))


def remove_unused_copies(spec: ArraySpec) -> None:
    """Remove the copies of files that a listed map's newly staged table does not name."""
    task, prefix = task_and_prefix(spec)
    if spec.has_late_rows or not _may_have_copies(prefix, task):
        return
    place, table, used = storage.join(prefix, _INPUTS), ItemTable(prefix), set()
    for row in table.rows():
        for name, kind in table.inputs.items():
            map_files(
                row[name], kind, lambda url, _: used.add(url.removeprefix(f"{place}/").partition("/")[0])
            )
    for name in filter(_OF_A_COPY.fullmatch, set(storage.names_in(place)) - used):
        storage.remove(storage.join(place, name))


def _with_copies_or_old(
    types: Mapping[str, ValueType],
    url_of: Callable[[str, str], str],
    paths: Mapping[str, Any],
    old: Mapping[str, Any],
) -> dict[str, Any]:
    """Return a row with its copies' URLs. A file that is not on this machine keeps its old copy."""
    urls = dict(old)
    for name, value in paths.items():
        with suppress(FileNotFoundError):
            urls[name] = map_files(value, types[name], url_of)
    return urls


def same_table(prefix: str, task: Task, digest: str) -> ItemTable | None:
    """The given table, if there is one. Raises OtherRun if it has another digest."""
    try:
        table = given_table(prefix, task)
    except FileNotFoundError:
        return None
    if table.digest != digest:
        raise OtherRun(f"{prefix} holds a map over other items, types or constants")
    return table


def _has_files(task: Task) -> bool:
    return any(kind.has_files for kind in task.signature.inputs.values())


def _may_have_copies(prefix: str, task: Task) -> bool:
    return _has_files(task) and not storage.is_local(prefix)


def with_copies(
    types: Mapping[str, ValueType], uploads: Uploads
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function that starts to upload the local files among some inputs, and gives URLs for them."""
    return lambda values: {name: map_files(value, types[name], uploads.add) for name, value in values.items()}


def _write_with_copies(prefix: str, given: ItemTable, uploads: Uploads) -> None:
    copied = with_copies(given.inputs, uploads)

    def rows() -> Iterator[dict[str, Any]]:
        for row in given.rows():
            yield copied({name: value for name, value in row.items() if name not in given.constants})
        # The table appears only after its last row, so it never names a copy that is not there.
        uploads.finish()

    write_table(prefix, given.inputs, copied(given.constants), rows())


def _check_fit(inputs: Mapping[str, str], task: Task) -> None:
    declared = task.signature.inputs
    for name, text in inputs.items():
        if name in task.constants:
            raise ValueError(f"{name!r} is both a constant and an input of the items")
        if name not in declared:
            raise ValueError(f"the items have {name!r}, which is not among the task's inputs")
        if parse_type(text) != declared[name]:
            raise ValueError(f"the items have {name!r} as {text}, but the task takes {declared[name]}")
    for name in declared:
        if name not in inputs and name not in task.constants:
            raise ValueError(f"the task's input {name!r} is neither in the items nor a constant")
