"""Keeps `--publish` from removing what the run did not write."""

import filecmp
import os
import posixpath
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from arraynode.core.task import Task
from arraynode.storage.results.publish_names import Namer, Publication, folders_of, namers
from copilot import storage
from copilot.command.placeholders import placeholders_in
from copilot.formats.checksums import Checksum, checksum_of_file
from copilot.formats.values import map_files

Contents = Mapping[str, Checksum | None]
"""A folder's files by their paths in it. An empty folder is its mark, and a link or device is None."""


def check_existing(
    publication: Publication,
    task: Task,
    rows: Callable[[], Iterable[Mapping[str, Any]]],
    *,
    sources: Iterable[str],
    earlier: Mapping[str, str] | None,
) -> None:
    """Before anything starts, refuse the names that are taken by an input or by a folder of other files.

    `sources` are the files that the run was read from. `earlier` has the templates that the run had until
    now, and is None for a new run, which has written nothing.
    """
    all_namers = namers(publication, task)
    taken = [
        (namer, index, name)
        for index, row in enumerate(rows())
        for namer in all_namers
        if not storage.is_local(name := namer.name(index, {**task.constants, **row})) or os.path.lexists(name)
    ]
    if not taken:
        return
    inputs = _InputPlaces(publication.cwd, task, rows(), sources)
    for namer, index, name in taken:
        is_repeat = earlier is not None and earlier.get(namer.output) == publication.templates[namer.output]
        why = inputs.harm(name, may_be_ours=is_repeat) or _occupant(name, namer, is_new=earlier is None)
        if why:
            raise namer.refusal(index, name, why)


def _occupant(name: str, namer: Namer, *, is_new: bool) -> str | None:
    if not storage.is_local(name):
        return None
    if namer.is_folder and os.path.islink(name):
        return "is a link already"
    if os.path.exists(name) and os.path.isdir(name) != namer.is_folder:
        return f"is a {'file' if namer.is_folder else 'folder'} already"
    if namer.is_folder and is_new and (entries := os.listdir(name)):
        return f"holds files that this run did not write, such as {min(entries)!r}; move the folder away"
    return None


class _InputPlaces:
    """The places of a map's inputs. A local input is known by its inode, whatever path leads to it."""

    def __init__(
        self, cwd: str, task: Task, rows: Iterable[Mapping[str, Any]], sources: Iterable[str]
    ) -> None:
        self._cwd = cwd
        self._folder_identity = lru_cache(maxsize=1024)(_identity)
        self._inputs: dict[Hashable, str] = {}
        self._holders: dict[Hashable, str] = {}
        self._named_by_text: dict[Hashable, str] = {}
        for path in sources:
            self._add(path, "file")
        types = task.signature.inputs
        named = {name for name, _ in placeholders_in(task.command, task.signature)}
        texts = [name for name in types if name in named and types[name].required.kind == "str"]
        for row in rows:
            values = {**task.constants, **row}
            for name, kind in types.items():
                map_files(values[name], kind, self._add)
            # The lines that `find` prints are text to the map, and files to the command.
            for text in filter(None, (values[name] for name in texts)):
                if identity := _identity(self._full(text)):
                    self._named_by_text[identity] = text

    def harm(self, name: str, *, may_be_ours: bool) -> str | None:
        """Return how publishing under this name would change an input, or None if it would not."""
        identity = _identity(name)
        for places, relation in ((self._inputs, "is"), (self._holders, "holds")):
            if identity in places:
                return f"{relation} the input {storage.without_secrets(places[identity])!r}"
        if may_be_ours:
            return None
        if identity in self._named_by_text and storage.exists(name):
            return f"is the input {storage.without_secrets(self._named_by_text[identity])!r}"
        for folder in self._folders_above(name):
            if folder in self._inputs and storage.exists(name) and not _is_empty_folder(name):
                return f"is a part of the input {storage.without_secrets(self._inputs[folder])!r}"
        return None

    def _add(self, path: str, _kind: str) -> None:
        full = self._full(path)
        if identity := _identity(full):
            self._inputs[identity] = path
            self._holders.update(dict.fromkeys(self._folders_above(full), path))

    def _folders_above(self, name: str) -> Iterator[Hashable]:
        """Yield the folders above a name, both as it is spelled and after its links are resolved."""
        for spelling in {name, os.path.realpath(name)} if storage.is_local(name) else [name]:
            yield from filter(None, map(self._folder_identity, folders_of(spelling)))

    def _full(self, path: str) -> str:
        return os.path.join(self._cwd, storage.local_path(path)) if storage.is_local(path) else path


def _identity(name: str) -> Hashable:
    """Return a value that all names of one file or folder share, or None if a local name has no file."""
    if not storage.is_local(name):
        return posixpath.normpath(name)
    try:
        found = os.stat(name)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _is_empty_folder(name: str) -> bool:
    return os.path.isdir(name) and not os.listdir(name)


def is_same(copy: Path, name: str) -> bool:
    """Return whether a local name holds exactly what the copy does."""
    if copy.is_dir():
        return os.path.isdir(name) and not os.path.islink(name) and _contents(Path(name)) == _contents(copy)
    return os.path.isfile(name) and filecmp.cmp(copy, name, shallow=False)


def must_replace(name: str, copy: Path, written_before: Iterable[Contents]) -> bool:
    """Return whether the folder at `name` must give way to `copy`. Raises FileExistsError if it may not.

    `written_before` has what the item's earlier attempts committed. A file is the run's own if one of
    those, or the copy, has the same bytes at the same path.
    """
    if os.path.islink(name):
        raise FileExistsError(f"--publish does not replace the link {name}: remove it")
    old, new = _contents(Path(name)), _contents(copy)
    if old == new:
        return False
    ours = {entry for contents in (new, *written_before) for entry in contents.items()}
    foreign = [path for path, checksum in old.items() if (path, checksum) not in ours]
    if not foreign or _is_empty_folder(name):
        return True
    # The folder is up to date, and someone has added files to it.
    if {path: checksum for path, checksum in old.items() if path not in foreign} == new:
        return False
    stranger = min(foreign).removesuffix(storage.EMPTY_FOLDER_MARK)
    raise FileExistsError(
        f"--publish does not replace {name}, as this run did not write its {stranger!r}: move that away"
    )


def _contents(folder: Path, above: str = "") -> dict[str, Checksum | None]:
    found: dict[str, Checksum | None] = {}
    for path in folder.iterdir():
        is_link = path.is_symlink()
        if path.is_dir() and not is_link:
            found |= _contents(path, f"{above}{path.name}/")
        else:
            found[above + path.name] = checksum_of_file(str(path)) if path.is_file() and not is_link else None
    return found or {above + storage.EMPTY_FOLDER_MARK: Checksum()}
