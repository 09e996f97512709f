"""Reads and checks what a task left in its outputs folder. Nothing here writes."""

import os
import re
import stat
from typing import Any

from attrs import evolve, frozen

from copilot.formats.layout import OUTPUTS_FOLDER
from copilot.formats.types import COLLECTIONS, ValueType
from copilot.formats.values import MAX_DEPTH, checked_key, from_text
from copilot.job.failures import Failure

MAX_VALUE_BYTES = 16 << 20
MAX_ENTRIES = 100_000


class BadOutput(Failure):
    """An output is missing, mistyped or unsafe, or the task reported a failure in its place."""


@frozen
class OutputPath:
    """A regular file or a folder inside the outputs folder."""

    name: str
    """Its path from the outputs folder, as the task spelled it."""
    real_path: str
    is_folder: bool
    parents: tuple[str, ...] = ()
    linked: bool = False
    """Whether the path was reached through a symbolic link."""


class OutputReader:
    """Gives each output's value, and collects the files and empty folders that the values refer to."""

    def __init__(self, folder: str) -> None:
        parent, name = os.path.split(os.path.abspath(folder))
        # The last name stays unresolved, in case the task put a link in the folder's place.
        self._root = OutputPath("", os.path.join(os.path.realpath(parent), name), is_folder=True)
        self._output, self._declared = "", ValueType("str")
        self._bytes_left, self._entries_left = MAX_VALUE_BYTES, MAX_ENTRIES
        self.to_store: list[OutputPath] = []

    def read(self, name: str, type: ValueType) -> Any:
        self._output, self._declared = name, type.required
        try:
            entry = self._find(name)
            if entry is None and type.kind != "optional":
                advice = "write it to {{outputs." + name + "}}"
                raise self._bad("is missing", f"$ARRAYNODE_OUTPUTS has no {name} or {name}.*: {advice}")
            return self._value(entry, type) if entry else None
        except PermissionError as error:
            raise self._bad("cannot be read", str(error)) from None

    def _find(self, name: str) -> OutputPath | None:
        if os.path.islink(self._root.real_path):
            raise self._bad("leads out of the outputs folder", "the folder itself is a link")
        names = os.listdir(self._root.real_path) if os.path.isdir(self._root.real_path) else []
        exact = self._entry(self._root, name) if name in names else None
        others = sorted(each for each in names if each.startswith(f"{name}."))
        # An empty folder of that name may be just the one that was made for the task.
        if exact and not (others and exact.is_folder and not os.listdir(exact.real_path)):
            return exact
        if len(others) > 1:
            raise self._bad("is ambiguous", f"it could be {others[0]!r} or {others[1]!r}")
        return self._entry(self._root, others[0]) if others else None

    def _value(self, entry: OutputPath, type: ValueType) -> Any:
        kind = type.required.kind
        if kind in COLLECTIONS and entry.is_folder:
            return (self._list if kind == "list" else self._map)(entry, type.required)
        if entry.is_folder != (kind == "dir" or (kind in COLLECTIONS and type.has_files)):
            raise self._mistyped(f"{entry.name!r} is a {'folder' if entry.is_folder else 'file'}")
        if type.has_files:
            self._keep(entry)
            return f"{OUTPUTS_FOLDER}/{entry.name}"
        data = self._contents(entry)
        try:
            text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
            return from_text(text[:-2] if text.endswith("\r\n") else text.removesuffix("\n"), type)
        except ValueError as error:
            detail = "it is not UTF-8 text" if isinstance(error, UnicodeError) else str(error)
            raise self._mistyped(f"in {entry.name!r}, {detail}" if entry.parents[1:] else detail) from None

    def _list(self, folder: OutputPath, type: ValueType) -> list[Any]:
        children, element = self._children(folder), type.element
        stems = [os.path.basename(child.name).partition(".")[0] for child in children]
        places = [int(stem) for stem in stems if re.fullmatch("[0-9]+", stem)]
        if element.kind == "optional" and len(set(places)) == len(children):
            self._count(max(places, default=-1) + 1 - len(children))
            values = {at: self._value(child, element) for at, child in zip(places, children, strict=True)}
            return [values.get(at) for at in range(max(places, default=-1) + 1)]
        if not type.has_files and places != list(range(len(children))):
            raise self._mistyped(f"the names in {folder.name!r} must be 0, 1, 2 and so on, with no gap")
        return [self._value(child, element) for child in children]

    def _map(self, folder: OutputPath, type: ValueType) -> dict[str, Any]:
        children = self._children(folder)
        try:
            keys = [checked_key(os.path.basename(child.name)) for child in children]
        except ValueError as error:
            raise self._mistyped(str(error)) from None
        return {key: self._value(child, type.element) for key, child in zip(keys, children, strict=True)}

    def _keep(self, entry: OutputPath) -> None:
        if not os.access(entry.real_path, os.R_OK):
            raise self._bad("cannot be read", f"{entry.name!r} is not readable")
        children = self._children(entry) if entry.is_folder else []
        if not children:
            self.to_store.append(entry)
        for child in children:
            self._keep(child)

    def _contents(self, entry: OutputPath) -> bytes:
        self._bytes_left -= (size := os.path.getsize(entry.real_path))
        if self._bytes_left < 0:
            raise self._bad(
                "is too large", f"values may total {MAX_VALUE_BYTES >> 20} MiB; declare it as a file"
            )
        with open(entry.real_path, "rb") as file:
            return file.read(size)

    def _children(self, folder: OutputPath) -> list[OutputPath]:
        if len(folder.parents) > MAX_DEPTH:
            raise self._bad("is nested too deeply", f"the limit is {MAX_DEPTH} folders")
        names = []
        with os.scandir(folder.real_path) as listing:
            for each in listing:
                self._count(1)
                names.append(each.name)
        return [self._entry(folder, name) for name in sorted(names, key=_natural_order)]

    def _count(self, entries: int) -> None:
        self._entries_left -= entries
        if self._entries_left < 0:
            raise self._bad("has too many files", f"the limit is {MAX_ENTRIES:,}; pack them into an archive")

    def _entry(self, folder: OutputPath, name: str) -> OutputPath:
        path = os.path.join(folder.real_path, name)
        entry = OutputPath(
            os.path.join(folder.name, name), path, False, (*folder.parents, folder.real_path), folder.linked
        )
        if os.path.islink(path):
            entry = self._followed(entry)
        mode = os.lstat(entry.real_path).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise self._bad("is not a regular file", f"{entry.name!r} is a pipe, socket or device")
        return evolve(entry, is_folder=True) if stat.S_ISDIR(mode) else entry

    def _followed(self, link: OutputPath) -> OutputPath:
        target = os.path.realpath(link.real_path)
        if os.path.commonpath((target, self._root.real_path)) != self._root.real_path:
            raise self._bad(
                "leads out of the outputs folder", f"{link.name!r} is a link; copy the file instead"
            )
        if target in link.parents or not os.path.exists(link.real_path):
            raise self._bad("has a broken link", f"{link.name!r} leads nowhere, or round in a loop")
        return evolve(link, real_path=target, linked=True)

    def _mistyped(self, detail: str) -> BadOutput:
        return self._bad(f"is not {self._declared.noun}", detail)

    def _bad(self, fault: str, detail: str) -> BadOutput:
        cause = f"output {self._output!r} {fault}"
        return BadOutput("user", cause, f"{cause}: {detail}")


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a sort key by which `part2` comes before `part10`."""
    runs = re.split("([0-9]+)", name)
    return [int(run) if at % 2 else run for at, run in enumerate(runs)], name
