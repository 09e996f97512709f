"""The folders that tasks work in. One task after another uses the same, which spares making them."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from copilot.job import orphans


class Scratch:
    def __init__(self, folder: str) -> None:
        self.folder, self.inputs, self.outputs = folder, f"{folder}/inputs", f"{folder}/outputs"
        for each in (self.inputs, self.outputs):
            os.makedirs(each, exist_ok=True)
        self.variables = {
            b"ARRAYNODE_INPUTS": os.fsencode(self.inputs),
            b"ARRAYNODE_OUTPUTS": os.fsencode(self.outputs),
        }
        self.has_outputs = False
        """Whether the outputs folder may hold something."""

    def reset(self) -> None:
        """Leave two empty folders, whatever the last task did to them."""
        for folder in (self.inputs, self.outputs) if self.has_outputs else (self.inputs,):
            try:
                if not _is_usable(folder):
                    raise NotADirectoryError(folder)
                for name in os.listdir(folder):
                    os.unlink(f"{folder}/{name}")
            except OSError:
                remove(folder)
                os.makedirs(folder)

    def note_session(self, pid: int) -> None:
        note = os.open(f"{self.folder}/{orphans.NOTE_NAME}", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(note, orphans.note(pid))
        finally:
            os.close(note)


def is_empty(folder: str) -> bool:
    """Whether it is still a folder that the next task could use as it is."""
    try:
        return _is_usable(folder) and not os.listdir(folder)
    except OSError:
        return False


def _is_usable(folder: str) -> bool:
    """Whether it is still a folder, and no link, that we may write in."""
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
