"""Writes a map's items under its prefix, once, as the table that subtasks read.

Pods cannot read this machine's files. For them `inputs/` holds copies, which the table names, and a second
table with the paths as they were given. That one tells whether items are the same, and goes into the results.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.items.sources import Items, from_lists
from arraynode.storage.uploads import Uploads
from copilot import storage
from copilot.formats import layout
from copilot.formats.table import ItemTable, table_digest, write_table
from copilot.formats.task import TaskFile
from copilot.formats.types import ValueType, parse_type
from copilot.formats.values import map_files

_INPUTS = "inputs"


class OtherItems(ValueError):
    """The prefix belongs to a map over other items, whose results must not be taken for ours."""


def stage_items(prefix: str, items: Items, task: Task, *, for_pods: bool = False) -> ItemTable:
    """Write the item table, or make sure that the one there holds the same items. Returns them as given."""
    _check_fit(items, task)
    if _has_table(prefix):
        return _same(given_table(prefix, task), prefix, items, task)
    inputs, place = task.signature.inputs, storage.join(prefix, _INPUTS)
    if not (for_pods and _may_have_copies(prefix, task)):
        return write_table(prefix, inputs, task.constants, items.rows())
    if resuming := _has_table(place):
        given = _same(ItemTable(place), prefix, items, task)
    else:
        given = write_table(place, inputs, task.constants, items.rows())
    with Uploads(place, resuming=resuming) as uploads:
        _write_with_copies(prefix, given, uploads)
    return given


def given_table(prefix: str, task: Task) -> ItemTable:
    """The items as the user gave them. Raises FileNotFoundError if there is no table."""
    if _may_have_copies(prefix, task):
        with suppress(FileNotFoundError):
            return ItemTable(storage.join(prefix, _INPUTS))
    return ItemTable(prefix)


def stage(spec: ArraySpec) -> None:
    """Make sure that the spec's items are under its prefix. A map with no task has nothing to stage."""
    task, prefix = spec.task, spec.output_prefix
    if task is None or prefix is None:
        return
    if spec.items is not None:
        types = {name: text for name, text in task.inputs.items() if name in spec.items}
        stage_items(prefix, from_lists(spec.items, types), task, for_pods=spec.pod is not None)
        return
    try:
        size = ItemTable(prefix).size
    except FileNotFoundError:
        raise ValueError(f"the map has no items, and there is no item table under {prefix}") from None
    if size != spec.size:
        raise OtherItems(f"{prefix} holds {size:,} items, but the map's size is {spec.size:,}")


def task_file_of(spec: ArraySpec, task: Task) -> TaskFile:
    return TaskFile(spec.uid, task.command, task.outputs, spec.timeout_seconds)


def write_task_file(prefix: str, task_file: TaskFile) -> None:
    """Keep under the prefix what `arraynode-copilot run` needs beside the item table."""
    url, data = layout.task_url(prefix), task_file.encode().encode() + b"\n"
    with suppress(FileNotFoundError):
        if storage.read_bytes(url) == data:
            return
    storage.write_bytes(url, data)


def _may_have_copies(prefix: str, task: Task) -> bool:
    return any(kind.has_files for kind in task.signature.inputs.values()) and not storage.is_local(prefix)


def _has_table(prefix: str) -> bool:
    try:
        ItemTable(prefix)
    except FileNotFoundError:
        return False
    return True


def _same(table: ItemTable, prefix: str, items: Items, task: Task) -> ItemTable:
    if table.digest != table_digest(task.signature.inputs, task.constants, items.rows()):
        raise OtherItems(f"{prefix} holds a map over other items, types or constants")
    return table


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


def _check_fit(items: Items, task: Task) -> None:
    declared = task.signature.inputs
    for name, text in items.inputs.items():
        if name in task.constants:
            raise ValueError(f"{name!r} is both a constant and an input of the items")
        if name not in declared:
            raise ValueError(f"the items have {name!r}, which is not among the task's inputs")
        if parse_type(text) != declared[name]:
            raise ValueError(f"the items have {name!r} as {text}, but the task takes {declared[name]}")
    for name in declared:
        if name not in items.inputs and name not in task.constants:
            raise ValueError(f"the task's input {name!r} is neither in the items nor a constant")
