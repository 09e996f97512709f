"""Lays one item's inputs out as files."""

import errno
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from copilot import storage
from copilot.formats.types import COLLECTIONS, PATHS, ValueType
from copilot.formats.values import checked, to_text
from copilot.job.scratch import write_all

_ORIGINALS = ".files"
"""The folder that holds each download under its own name. No input's name starts with a dot."""
_MAX_SUFFIX_BYTES = 50


def download_inputs(
    values: Mapping[str, Any],
    input_types: Mapping[str, ValueType],
    folder: str | os.PathLike[str],
    *,
    link_from: str | None = None,
    copies: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Put each input at `folder/<name>`, which must be new, and return the values for `Command.render`.

    In those values a file or dir is a local path that ends in its original name, and a collection of them is
    its folder. With `link_from`, the folder where relative paths start, what is on this machine is linked,
    not copied, and keeps its path. `copies` is given the path of each copy, by its source.
    """
    if not os.path.isdir(folder := os.fspath(folder)):
        os.makedirs(folder)
    folder = folder if folder.startswith("/") else os.path.abspath(folder)
    local, fetch = {}, partial(_fetch, link_from, {} if copies is None else copies)
    for name, type in input_types.items():
        value, path = checked(values[name], type), f"{folder}/{name}"
        if value is not None and type.required.kind in PATHS and not (link_from and storage.is_local(value)):
            original = os.path.join(_ORIGINALS, name, own_name(value) or name)
            os.makedirs(os.path.join(folder, _ORIGINALS, name))
            local[name] = os.path.join(folder, original)
            _write(value, type, local[name], fetch)
            os.symlink(original, path)
            continue
        _write(value, type, path, fetch)
        if value is not None and type.has_files:
            value = storage.local_path(value) if type.required.kind in PATHS else path
        local[name] = value
    return local


def _write(value: Any, type: ValueType, path: str, fetch: Callable[[str, str, str], None]) -> None:
    if type.kind == "optional":
        if value is not None:
            _write(value, type.element, path, fetch)
    elif type.kind in COLLECTIONS:
        os.mkdir(path)
        elements = value if type.kind == "map" else {str(at): element for at, element in enumerate(value)}
        for name, element in _named(elements, type.element).items():
            _write(element, type.element, os.path.join(path, name), fetch)
    elif type.kind in PATHS:
        fetch(value, type.kind, path)
    else:
        data = to_text(value, type).encode(errors="surrogateescape")
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            write_all(file, data)
        finally:
            os.close(file)


def _fetch(link_from: str | None, copies: dict[str, str], url: str, kind: str, path: str) -> None:
    if not (link_from and storage.is_local(url)):
        (storage.get if kind == "file" else storage.get_folder)(url, path)
        copies[url] = path
    elif storage.exists(target := os.path.join(link_from, storage.local_path(url))):
        os.symlink(target, path)
    else:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)


def _named(elements: Mapping[str, Any], type: ValueType) -> Mapping[str, Any]:
    """The elements by file name: the key and the file's extensions, unless two would then share a name."""
    if type.required.kind != "file":
        return elements
    named = {}
    for key, url in elements.items():
        suffixes = PurePosixPath(storage.without_secrets(url or "")).suffixes
        while len(os.fsencode("".join(suffixes))) > _MAX_SUFFIX_BYTES:
            del suffixes[0]
        named[key if suffixes and key.endswith(suffixes[-1]) else key + "".join(suffixes)] = url
    return named if len(named) == len(elements) else elements


def own_name(url: str) -> str:
    name = PurePosixPath(storage.without_secrets(url)).name
    return "" if name == ".." else name
