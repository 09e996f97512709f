"""The sources that a task names, and where the host finds them.

Beside the labels of `copilot.sources.observer`, these kinds are found through the values of the map's inputs:

    input:NAME      an input of the type `file` or `dir`. `NAME#2` is the third path in a list or a map
    text:NAME       a text input that is the path of a file
    item:WORD       a word of the command that has placeholders

Any other label is a *fact*, which is compared as it stands.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from arraynode.core.spec import ArraySpec
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.sources.contents import sighting_of
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.command.placeholders import placeholders_in
from copilot.command.words import CommandWord, named_by
from copilot.formats.types import ValueType
from copilot.formats.values import map_files
from copilot.sources.ignored import is_credential_file, is_ignored_variable
from copilot.sources.observer import Observer
from copilot.sources.stamps import Sighting

FUNCTION, INDEX, UNCHECKED = "function:the function", "index:the order of the items", "unchecked"
"""The labels of facts. `UNCHECKED` marks a result that is older than the record of its sources."""
BY_VALUE = ("input:", "text:", "item:")

Row = Mapping[str, Any]


class NamedPath(NamedTuple):
    path: str
    kind: str = ""
    """`file` or `dir` for an input that has that type, and so may be a URL."""


class HostObserver(Observer):
    """An observer that also sees buckets and web servers, and raises StorageUnavailable in an outage."""

    def __init__(self, spec: ArraySpec, surroundings: Surroundings) -> None:
        prefix = task_and_prefix(spec)[1]
        places = [storage.absolute(each) for each in (prefix, spec.cache) if each and storage.is_local(each)]
        above = os.path.dirname(storage.absolute(prefix))
        is_in_run_folder = storage.is_local(prefix) and os.path.exists(os.path.join(above, "run.db"))
        super().__init__(surroundings.cwd, surroundings.variables(spec), [above] * is_in_run_folder)
        # A prefix may share its folder with the user's files, so it is skipped only in the walk of a folder.
        self._skipped.update(places)

    def look_at(self, path: str, may_be_folder: bool) -> Sighting:
        if may_be_folder and not storage.is_local(path):
            return sighting_of(path, "dir" if storage.has_folder(path) else "file")
        return super().look_at(storage.local_path(path), may_be_folder)

    def look_at_named(self, named: NamedPath) -> Sighting:
        if named.kind and not storage.is_local(named.path):
            return sighting_of(*named)
        return super().look_at(storage.local_path(named.path), named.kind == "dir")


class NamedSources:
    """The sources that a task names. If tasks run elsewhere, only typed inputs and `depends_on` count."""

    def __init__(self, spec: ArraySpec, surroundings: Surroundings) -> None:
        task, _ = task_and_prefix(spec)
        self._task, self._depends_on, self._env = task, spec.depends_on, surroundings.variables(spec)
        self._is_wanted = surroundings.serves_requests or bool(spec.cache and surroundings.shares_machine)
        sees_all = self._is_wanted and surroundings.shares_machine
        self._named = named = named_by(task.command if sees_all else (), task.signature)
        types = {
            name: kind
            for name, kind in task.signature.inputs.items()
            if (surroundings.serves_requests if kind.has_files else sees_all and _has_text(kind))
            if kind.has_files or name not in named.targets
        }
        self._constants = {name: kind for name, kind in types.items() if name in task.constants}
        self._mapped = {name: kind for name, kind in types.items() if name not in task.constants}
        words = [word for word in named.words if not word.is_path_input]
        self._own_words = [word for word in words if not word.names <= task.constants.keys()]
        self._own_targets = [word for word in named.written if not word.names <= task.constants.keys()]
        self._shared_words = [word for word in words if word.names <= task.constants.keys()]
        self.is_reported = bool(task.function) and surroundings.shares_machine
        """Whether each commit brings more sources, which its resident saw."""

    @property
    def has_own(self) -> bool:
        return bool(self._mapped or self._own_words)

    @property
    def is_empty(self) -> bool:
        """Whether the task names no source, so that there is nothing to record."""
        has_function = self._is_wanted and self._task.function
        return not (
            self.has_own
            or self._constants
            or self._depends_on
            or self._named.words
            or self._named.programs
            or has_function
        )

    def own(self, index: int, row: Row, *, with_targets: bool = False) -> dict[str, NamedPath]:
        """Return the paths that an item names, by label. The files need not exist."""
        words = self._own_words + self._own_targets if with_targets else self._own_words
        return self._paths(self._mapped, words, index, row)

    def shared(self, constants: Row) -> dict[str, NamedPath]:
        """Return the paths that all items name through their constants, by label."""
        return self._paths(self._constants, [each for each in self._shared_words if each.names], 0, constants)

    def declared(self, observer: Observer) -> list[str]:
        return [observer.label_of(path, "tree") for path in self._depends_on]

    def literal(self, observer: Observer) -> Iterator[str]:
        """Yield labels for the programs, files and variables that the command names, present or not."""
        yield from (f"program:{name}" for name in self._named.programs)
        for word in self._shared_words:
            label = f"{'word' if word.is_expanded else 'file'}:{word.spelling}"
            path = os.path.join(observer.cwd, observer.path_of(label))
            if not (word.names or word.spelling in self._named.programs or is_credential_file(path)):
                yield label
        yield from (f"variable:{name}" for name in self._named.variables if not is_ignored_variable(name))

    def _paths(
        self, types: Mapping[str, ValueType], words: list[CommandWord], index: int, values: Row
    ) -> dict[str, NamedPath]:
        found = {}
        for name, kind in types.items():
            if kind.kind in ("file", "dir"):
                found[f"input:{name}"] = NamedPath(values[name], kind.kind)
            elif kind.kind == "str":
                found[f"text:{name}"] = NamedPath(values[name])
            else:
                prefix = "input" if kind.has_files else "text"
                paths = enumerate(_paths_in(values[name], kind))
                found |= {f"{prefix}:{name}#{at}": path for at, path in paths}
        for word in words:
            found[f"item:{word.spelling}"] = NamedPath(word.text(values, index, self._env))
        return found


def depends_on_index(spec: ArraySpec, surroundings: Surroundings) -> bool:
    """Whether the command gets the index, or the items differ in nothing else."""
    task, _ = task_and_prefix(spec)
    options = spec.pod or spec.agent
    texts = [
        *task.command,
        *surroundings.added_variables(spec).values(),
        *((options and options.env) or {}).values(),
    ]
    if task.inputs.keys() <= task.constants.keys() or any("ARRAYNODE_INDEX" in text for text in texts):
        return True
    return ("{{index}}", ()) in placeholders_in(task.command, task.signature)


def _has_text(kind: ValueType) -> bool:
    return _has_text(kind.inner) if kind.inner else kind.kind in ("str", "json")


def _paths_in(value: Any, kind: ValueType) -> list[NamedPath]:
    if not kind.has_files:
        return list(map(NamedPath, _texts_in(value)))
    found: list[NamedPath] = []
    map_files(value, kind, lambda path, its_kind: found.append(NamedPath(path, its_kind)))
    return found


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)
