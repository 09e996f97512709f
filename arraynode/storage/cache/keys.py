"""An item's key, and the note that says later whether the key still holds.

The look-up leaves one note an item under the prefix: the key, and a seal over the stamps that its files had
before they were read. A success is stored only if the stamps give the same seal then. So content that changed
meanwhile is never stored under its old key, by this host or the next. A damaged note fails its seal too.
"""

import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.storage.sources.contents import Hasher
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.command.placeholders import placeholders_in
from copilot.formats import layout
from copilot.formats.table import ItemTable
from copilot.formats.values import map_files

VERSION = 1
PAGE = 4096
KEY_BYTES = 32
_NOTE_BYTES = KEY_BYTES + 16
NO_NOTE = bytes(_NOTE_BYTES)

_Row = Mapping[str, Any]


def notes_url(prefix: str) -> str:
    return storage.join(prefix, f"cache-keys.v{VERSION}")


def read_notes(prefix: str, first: int, last: int, generation: int | None = None) -> Callable[[int], bytes]:
    """Return a function that gives the note of any item from `first` to `last`.

    Raises FileNotFoundError before any look-up. An open or chained map has a file for each `generation` and
    page, so its items must lie within one page.
    """
    url, start = (
        (notes_url(prefix), first)
        if generation is None
        else (_page_url(prefix, generation, first), first % PAGE)
    )
    notes = storage.read_bytes(url, start * _NOTE_BYTES, (start + last + 1 - first) * _NOTE_BYTES)
    return lambda index: notes[(index - first) * _NOTE_BYTES : (index - first + 1) * _NOTE_BYTES] or NO_NOTE


def add_notes(prefix: str, generation: int, notes: Mapping[int, bytes]) -> None:
    """Store the notes of an open or chained map, which must be in ascending order of index."""
    for number, indexes in groupby(notes, lambda index: index // PAGE):
        url, page = _page_url(prefix, generation, number * PAGE), io.BytesIO()
        with suppress(FileNotFoundError):
            page.write(storage.read_bytes(url))
        for index in indexes:
            page.seek(index % PAGE * _NOTE_BYTES)
            page.write(notes[index])
        storage.write_bytes(url, page.getvalue())


def _page_url(prefix: str, generation: int, index: int) -> str:
    return storage.join(layout.segments_folder(prefix), f"{index // PAGE}.{generation}.cache-keys.v{VERSION}")


class Keys:
    """Computes items' keys from the table that tasks read, so a pod's files are the staged copies."""

    def __init__(self, spec: ArraySpec, task: Task, table: ItemTable, surroundings: Surroundings) -> None:
        self._cwd = surroundings.cwd
        self._mapped = {name: kind for name, kind in table.inputs.items() if name not in table.constants}
        self._with_files = {name: kind for name, kind in table.inputs.items() if kind.has_files}
        setting = setting_of(spec, task, surroundings)
        used = placeholders_in(task.command, task.signature)
        # Items with no input of their own differ in nothing but the index.
        self._by_index = not self._mapped or "ARRAYNODE_INDEX" in setting or ("{{index}}", ()) in used
        self._by_folder = {name for name, parts in used if "parent" in parts}
        types = [
            {name: str(kind) for name, kind in each.items()}
            for each in (table.inputs, task.signature.outputs)
        ]
        plain = {name: value for name, value in table.constants.items() if name not in self._with_files}
        self._shared = _digest([VERSION, setting, _text(types), sorted(plain.items())]).hex()

    @property
    def has_files(self) -> bool:
        return bool(self._with_files)

    def note(self, index: int, row: _Row, hasher: Hasher) -> bytes:
        """Return the item's key followed by its seal. An unreadable input raises OSError or ValueError."""
        stamps: dict[tuple[str, str], str] = {}

        def described(name: str) -> Callable[[str, str], list[str]]:
            def describe(path: str, kind: str) -> list[str]:
                url = self._located(path)
                content, stamps[url, kind] = hasher.hash(url, kind)
                own_name = PurePosixPath(storage.without_secrets(path)).name
                return [content, *((path, url) if name in self._by_folder else [own_name])]

            return describe

        types = self._mapped | self._with_files
        values = [(name, map_files(row[name], types[name], described(name))) for name in sorted(types)]
        key = _digest([self._shared, index if self._by_index else None, values])
        return self.sealed(index, row, key, lambda url, kind: stamps[url, kind])

    def sealed(self, index: int, row: _Row, key: bytes, stamp_of: Callable[[str, str], str]) -> bytes:
        stamps = [
            map_files(row[name], value_type, lambda path, kind: stamp_of(self._located(path), kind))
            for name, value_type in self._with_files.items()
        ]
        return (key + _digest([self._shared, index, key.hex(), stamps]))[:_NOTE_BYTES]

    def _located(self, path: str) -> str:
        if not storage.is_local(path):
            return path
        return os.path.join(os.path.abspath(self._cwd), storage.local_path(path))


def setting_of(spec: ArraySpec, task: Task, surroundings: Surroundings) -> str:
    """Return as text the command, and all else in the spec that could change the task's result."""
    return _text([task.identity, _environment(spec, surroundings)])


def _environment(spec: ArraySpec, surroundings: Surroundings) -> object:
    if surroundings.env is not None:
        return ["process", surroundings.added_variables(spec)]
    if agent := spec.agent:
        template = agent.template and agent.template.decode("latin-1")
        env = [dict(agent.env)] if agent.env else []
        return ["agent", agent.task_type, agent.version, dict(agent.custom), template, *env]
    if pod := spec.pod:
        # A Secret's name means another thing in another namespace.
        secrets = [pod.namespace, *pod.secrets] if pod.secrets else []
        return ["pod", pod.image, dict(pod.env), secrets, (pod.template or {}).get("spec")]
    return None


def _text(settings: object) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def _digest(values: object) -> bytes:
    """Hash the values as JSON. Keys are not sorted, since a task can see the order of a mapping."""
    return hashlib.sha256(json.dumps(values).encode()).digest()
