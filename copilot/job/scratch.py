"""The folders that tasks work in. Each attempt has paths of its own, which no earlier task ever knew."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from copilot.job import orphans


class Scratch:
    def __init__(self, folder: str, spare: "Scratch | None") -> None:
        """Make an attempt's folders, or rename an earlier attempt's `spare` folders, which is quicker."""
        self.folder, self.inputs, self.outputs = folder, f"{folder}/inputs", f"{folder}/outputs"
        self.has_outputs: bool = bool(spare and spare.has_outputs)
        """Whether the outputs folder may hold something."""
        if spare and os.path.isdir(spare.folder):
            os.rename(spare.folder, folder)
        else:
            for each in (self.inputs, self.outputs):
                os.makedirs(each)
        self.variables = {
            b"ARRAYNODE_INPUTS": os.fsencode(self.inputs),
            b"ARRAYNODE_OUTPUTS": os.fsencode(self.outputs),
        }

    def reset(self) -> None:
        """Leave two empty folders, whatever the last task did to them."""
        try:
            if not _is_usable(self.inputs):
                raise NotADirectoryError(self.inputs)
            for name in os.listdir(self.inputs):
                os.unlink(f"{self.inputs}/{name}")
        except OSError:
            remove(self.inputs)
            os.makedirs(self.inputs)
        if self.has_outputs:
            # A process of the last task may be inside the folder, so a new name would not shut it out.
            remove(self.outputs)
            os.mkdir(self.outputs)

    def note_session(self, pid: int) -> None:
        note = os.open(f"{self.folder}/{orphans.NOTE_NAME}", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(note, orphans.note(pid))
        finally:
            os.close(note)


def write_all(descriptor: int, data: bytes) -> None:
    """Write all the data to a descriptor. Making a file object would cost more than the write."""
    while data:
        data = data[os.write(descriptor, data) :]


def is_empty(folder: str) -> bool:
    """Whether the folder is empty, and the next task could use it as it is."""
    try:
        return _is_usable(folder) and not os.listdir(folder)
    except OSError:
        return False


def _is_usable(folder: str) -> bool:
    """Whether the path is still a folder that we may write in, and not a link."""
    mode = os.lstat(folder).st_mode
    return stat.S_ISDIR(mode) and mode & stat.S_IRWXU == stat.S_IRWXU


def remove(path: str | Path) -> None:
    """Remove whatever is there, read-only folders too, and follow no link."""
    if os.path.islink(path) or not os.path.isdir(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        return
    os.chmod(path, stat.S_IRWXU)
    for parent, names, _ in os.walk(path):
        for name in names:
            if not os.path.islink(inner := os.path.join(parent, name)):
                os.chmod(inner, stat.S_IRWXU)
    shutil.rmtree(path)
