"""The names that outputs are published under, and the checks that they pass before anything starts."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from attrs import frozen

from arraynode.core.task import Task
from copilot import storage
from copilot.command.placeholders import Command
from copilot.formats.types import Signature, ValueType

STDOUT = "stdout"
_MAX_NAME_BYTES = 255


@frozen
class Publication:
    templates: Mapping[str, str]
    """The template of each output, by the output's name."""
    cwd: str
    """The folder that a relative template starts from."""


class Namer:
    """Gives one output its name for each item. Raises ValueError if the template cannot serve."""

    def __init__(self, output: str, template: str, cwd: str, task: Task) -> None:
        types = task.signature.outputs or {STDOUT: ValueType("str")}
        if output not in types:
            raise ValueError(f"--publish {output}: there is no such output, only {', '.join(types)}")
        self.output, self.type, self._cwd = output, types[output], cwd
        self.is_folder = self.type.has_files and self.type.required.kind != "file"
        if self.is_folder and not storage.is_local(template):
            raise ValueError(f"--publish {output}: a folder cannot appear in a bucket in one step")
        self._is_local = storage.is_local(template)
        template = os.path.expanduser(storage.local_path(template))
        try:
            self._template = Command(["publish", template], Signature.parse(task.inputs, {}))
        except ValueError as error:
            raise ValueError(f"--publish {output}: {error}") from None
        self._folder = self._full("".join(template.partition("{{")[0].rpartition("/")[:2]))

    def name(self, index: int, inputs: Mapping[str, Any]) -> str:
        _, text = self._template.render(inputs, index=index, outputs_dir="")
        name = self._full(text)
        if name == self._folder or not name.startswith(storage.join(self._folder, "")):
            raise self.refusal(index, text, f"is not inside {self._folder}")
        if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in name.split("/")):
            raise self.refusal(index, text, "is too long for a file's name")
        return name

    def refusal(self, index: int, name: str, why: str) -> ValueError:
        return ValueError(f"--publish {self.output}: item {index} would be {name!r:.300}, which {why}")

    def _full(self, text: str) -> str:
        if self._is_local:
            return os.path.abspath(os.path.join(self._cwd, text))
        scheme, _, rest = text.partition("://")
        return f"{scheme}://{posixpath.normpath(rest)}"


def namers(publication: Publication, task: Task) -> list[Namer]:
    return [Namer(*pair, publication.cwd, task) for pair in publication.templates.items()]


def check_names(
    publication: Publication, task: Task, rows: Iterable[Mapping[str, Any]], reserved: Iterable[str]
) -> None:
    """Refuse names that would overwrite each other, or the `reserved` places that the run itself needs."""
    real_folder = lru_cache(maxsize=1024)(_real)
    owners: dict[str, int | None] = dict.fromkeys(map(_real, reserved))
    needed = (*owners, storage.join(_real(publication.cwd), ""))
    holders: dict[str, int | None] = {folder: None for place in needed for folder in folders_of(place)}
    all_namers = namers(publication, task)
    for index, row in enumerate(rows):
        for namer in all_namers:
            name = namer.name(index, {**task.constants, **row})
            folder, _, last = name.rpartition("/")
            place = storage.join(real_folder(folder or "/"), last)
            if why := _clash(place, owners, holders):
                raise namer.refusal(index, name, why)
            owners[place] = index
            holders.update(dict.fromkeys(folders_of(place), index))


def _real(name: str) -> str:
    """Resolve a local name's links, since names that differ may lead to one place."""
    return os.path.realpath(name) if storage.is_local(name) else name


def _clash(name: str, owners: Mapping[str, int | None], holders: Mapping[str, int | None]) -> str | None:
    def whose(index: int | None) -> str:
        return "the run's own files" if index is None else f"an output of item {index}"

    if name in owners:
        return f"is also the name of {whose(owners[name])}"
    if name in holders:
        return f"holds {whose(holders[name])}"
    return next((f"is inside {whose(owners[each])}" for each in folders_of(name) if each in owners), None)


def folders_of(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name
