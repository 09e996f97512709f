"""Compares the files that a success's outputs name with what its record committed."""

import math
import os
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from arraynode.storage.records.archive import Archive, reading_result
from copilot import storage
from copilot.formats.checksums import Checksum, check, checksum_of_file
from copilot.formats.records import Commit, resolve_outputs
from copilot.formats.types import ValueType
from copilot.formats.values import map_files
from copilot.storage import remote

_CHEAP_BYTES = 1 << 20
"""On a disk, a file up to this size has its checksum verified even if only its path is wanted."""


def checked_outputs(
    archive: Archive,
    index: int,
    attempt: int,
    commit: Commit,
    types: Mapping[str, ValueType],
    *,
    reads_all: bool = False,
) -> dict[str, Any]:
    """Return the outputs with full paths or URLs, after checking the files' sizes. Raises LostResult."""
    with reading_result(index):
        outputs = resolve_outputs(commit, types, archive.prefix, index, attempt)
        if not (roots := set(paths_in(commit.outputs, types))):
            return outputs
        folder = commit.folder(archive.prefix, index, attempt)
        if commit.files:
            limit = math.inf if reads_all else _CHEAP_BYTES if archive.is_local else 0
            _compare(folder, _below(roots, commit.files), stored_files(folder, roots, limit))
        elif archive.is_local:  # A record of an earlier release has no checksums.
            for path in paths_in(outputs, types):
                check(path, Checksum(), Checksum() if storage.exists(path) else None)
        return outputs


def check_copies(folder: str, commit: Commit, copies: Mapping[str, str]) -> None:
    """Check local copies against a commit. `copies` maps URLs in the attempt's `folder` to local paths."""
    if commit.files:
        copies = {url.removeprefix(f"{folder}/"): copy for url, copy in copies.items()}
        found = {
            root + name: checksum_of_file(copy + name) if size else Checksum()
            for root, copy in copies.items()
            for name, size in _sizes(copy).items()
        }
        _compare(folder, _below(set(copies), commit.files), found)


def stored_files(folder: str, roots: set[str], read_up_to: float) -> dict[str, Checksum]:
    """Return the checksums of the files at or below `roots`. A file over `read_up_to` gives only its size."""
    sizes = {name[1:]: Checksum(size, None) for name, size in _sizes(folder).items()}
    return {
        name: checksum_of_file(storage.join(folder, name)) if 0 < found.size <= read_up_to else found
        for name, found in _below(roots, sizes).items()
    }


def paths_in(outputs: Mapping[str, Any], types: Mapping[str, ValueType]) -> list[str]:
    paths: list[str] = []
    for name, kind in types.items():
        map_files(outputs[name], kind, lambda path, _kind: paths.append(path))
    return paths


def _compare(folder: str, committed: Mapping[str, Checksum], found: Mapping[str, Checksum]) -> None:
    for name in {**committed, **found}:
        url = storage.join(folder, name).removesuffix(storage.EMPTY_FOLDER_MARK)
        check(url, committed.get(name), found.get(name))


def _below(roots: set[str], files: Mapping[str, Checksum]) -> dict[str, Checksum]:
    return {
        name: checksum
        for name, checksum in files.items()
        if not roots.isdisjoint(accumulate(name.split("/"), "{}/{}".format))
    }


def _sizes(url: str) -> dict[str, int]:
    """Return the size of each file at or below a URL, by the rest of its URL. An empty folder has a mark."""
    if not storage.is_local(url):
        with remote.file_system(url) as (fs, path):
            root, found = fs._strip_protocol(path), fs.find(path, detail=True)
        return {name.removeprefix(root): each["size"] for name, each in found.items() if name[-1] != "/"}
    sizes = {"": os.path.getsize(root)} if os.path.isfile(root := storage.local_path(url)) else {}
    for folder, folders, names in os.walk(root):
        below = folder.removeprefix(root)
        sizes |= {f"{below}/{name}": os.path.getsize(f"{folder}/{name}") for name in names}
        if not (folders or names):
            sizes[f"{below}/{storage.EMPTY_FOLDER_MARK}"] = 0
    return sizes
