"""What a task expects in its outputs folder, and storing what it left there."""

import os
import re
from collections.abc import Mapping, Sequence

from copilot import storage
from copilot.formats import layout
from copilot.formats.checksums import Checksum, checksum_of_file
from copilot.formats.records import Commit
from copilot.formats.types import COLLECTIONS, ValueType
from copilot.job.outputs import OutputPath, OutputReader
from copilot.job.reported import raise_reported


def expected_folders(output_types: Mapping[str, ValueType], command: Sequence[str]) -> list[str]:
    """The outputs that the task expects to find as folders.

    That is each output that can only be a folder, and any other collection that `command` writes into. An
    output that `command` names to `mkdir` is left for the command to make.
    """
    return [
        name
        for name, type in output_types.items()
        if type.required.kind in ("dir", *COLLECTIONS) and _expects_folder(name, type, " ".join(command))
    ]


def _expects_folder(name: str, type: ValueType, command: str) -> bool:
    path = (
        rf"(?:\{{\{{\s*outputs\.{re.escape(name)}\s*\}}\}}|ARRAYNODE_OUTPUTS\}}?\"?/{re.escape(name)})[\"']?"
    )
    if re.search(rf"\bmkdir\b[^;&|\n]*{path}/?[\"']?(?:[\s;&|)]|$)", command):
        return False
    return (type.has_files and type.kind != "optional") or bool(re.search(f"{path}/", command))


def upload_outputs(
    folder: str | os.PathLike[str],
    output_types: Mapping[str, ValueType],
    prefix: str,
    index: int,
    attempt: int,
    *,
    move: bool = False,
) -> Commit:
    """Check every output, then store the files. The caller writes the commit, last.

    Raises BadOutput before anything is stored. With `move`, files may be taken out of `folder`.
    """
    raise_reported(os.fspath(folder), output_types)
    reader = OutputReader(os.fspath(folder))
    outputs = {name: reader.read(name, type) for name, type in output_types.items()}
    commit = Commit(outputs, files=dict(map(_committed, reader.to_store)))
    target = storage.join(layout.attempt_prefix(prefix, index, attempt), layout.OUTPUTS_FOLDER)
    if any("/" in entry.name or entry.is_folder for entry in reader.to_store) and not _same(folder, target):
        # An interrupted upload of this attempt may have left files that would pass for part of a dir.
        storage.remove(target)
    # Links go first, since a link's target must not have been moved away yet.
    for entry in sorted(reader.to_store, key=lambda entry: not entry.linked):
        url = storage.join(target, entry.name)
        if entry.is_folder:
            storage.make_folder(url)
        else:
            storage.put(entry.real_path, url, move=move and not entry.linked)
    return commit


def _committed(entry: OutputPath) -> tuple[str, Checksum]:
    name = storage.join(layout.OUTPUTS_FOLDER, entry.name)
    if entry.is_folder:
        return storage.join(name, storage.EMPTY_FOLDER_MARK), Checksum()
    return name, checksum_of_file(entry.real_path)


def _same(folder: str | os.PathLike[str], url: str) -> bool:
    return storage.is_local(url) and os.path.realpath(folder) == os.path.realpath(storage.local_path(url))
