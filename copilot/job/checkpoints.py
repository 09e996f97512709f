"""What an item's attempts leave for each other. Trouble with that does not change how an attempt ended.

An attempt calls `restore` for a folder with what the last one left. Then it calls `discard` if it committed,
and else `save`.
"""

import contextlib
import hashlib
import os
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

from copilot import storage
from copilot.formats import layout
from copilot.job import failures, scratch
from copilot.job.failures import Failure, blame

VERSION = 1
_VERSION_HEADER, _UID_HEADER, _ATTEMPT_HEADER = "ARRAYNODE.version", "ARRAYNODE.uid", "ARRAYNODE.attempt"
_OWNER = "owner-"


class PackedCheckpoint:
    """One tar file under the prefix, so that it is stored whole or not at all."""

    def __init__(self, prefix: str, uid: str | None, index: int, attempt: int, workspace: str) -> None:
        self.folder = f"{workspace}/checkpoint"
        self.fetched = Path(workspace, "fetched.tar")
        """The downloaded archive. Whoever unpacks it removes it, but only after unpacking all of it."""
        self.is_stored = False
        self._url, self._packed = layout.checkpoint_url(prefix, index), f"{workspace}/packed.tar"
        self._uid, self._index, self._attempt = uid, index, attempt

    def fetch(self) -> None:
        self.fetched.unlink(missing_ok=True)
        with blame(failures.of_download):
            try:
                storage.get(self._url, str(self.fetched))
            except FileNotFoundError:
                return
        self.fetched.chmod(0o644)
        try:
            with tarfile.open(self.fetched, "r:") as archive:
                archive.getmembers()
                version, uid = int(archive.pax_headers[_VERSION_HEADER]), archive.pax_headers.get(_UID_HEADER)
        except (tarfile.TarError, KeyError, ValueError) as error:
            raise self._unreadable("is damaged: remove it, and the item starts afresh") from error
        if version > VERSION:
            raise self._unreadable(f"has format version {version}, which is too new: upgrade arraynode")
        self.is_stored = uid is None or self._uid in (None, uid)
        if not self.is_stored:
            self.fetched.unlink()

    def restore(self) -> None:
        scratch.remove(self.folder)
        os.mkdir(self.folder)
        self.fetch()
        if self.is_stored:
            try:
                with tarfile.open(self.fetched, "r:") as archive:
                    # Python has such filters from 3.11.4.
                    archive.extraction_filter = getattr(tarfile, "tar_filter", None)
                    archive.extractall(self.folder)
            except (tarfile.TarError, KeyError) as error:
                raise self._unreadable(f"cannot be unpacked: {error}") from error
            self.fetched.unlink()

    def save(self) -> None:
        if self.fetched.exists():
            return
        with _at_worst_saying(f"the checkpoint of item {self._index} was not saved"):
            is_folder = os.path.isdir(self.folder) and not os.path.islink(self.folder)
            if not (names := os.listdir(self.folder) if is_folder else []):
                self.discard()
                return
            headers = {_VERSION_HEADER: str(VERSION), _ATTEMPT_HEADER: str(self._attempt)}
            headers |= {_UID_HEADER: self._uid} if self._uid else {}
            with tarfile.open(self._packed, "w", pax_headers=headers) as archive:
                for name in names:
                    archive.add(f"{self.folder}/{name}", name, filter=_unless_special)
            storage.put(self._packed, self._url)

    def discard(self) -> None:
        if self.is_stored:
            with _at_worst_saying(f"the checkpoint of item {self._index} was not removed"):
                storage.remove_file(self._url)

    def _unreadable(self, fault: str) -> Failure:
        return Failure("permanent", "its checkpoint cannot be read", f"{self._url} {fault}")


class CheckpointFolders:
    """A folder for each item, in which the item's attempts work directly, so that no death can lose it.

    An empty file in `root` names the map that owns the root. Any other map gets its own root beside that.
    """

    def __init__(self, root: str, owner: str) -> None:
        digest = hashlib.sha256(owner.encode(errors="surrogatepass")).hexdigest()[:16]
        self._owner = _OWNER + digest
        os.makedirs(root, mode=0o700, exist_ok=True)
        if any(name.startswith(_OWNER) and name != self._owner for name in os.listdir(root)):
            root = f"{root}-{digest}"
            os.makedirs(root, mode=0o700, exist_ok=True)
        Path(root, self._owner).touch()
        self._root = root
        self._spares: list[str] = []
        """The empty folders of committed items, to be renamed for the next items.

        Removing one frees a disk block, which can take a quarter as long as a whole short task.
        """

    def of(self, index: int) -> "FolderCheckpoint":
        return FolderCheckpoint(f"{self._root}/{index}", self._spares)

    def remove_spares(self) -> None:
        for spare in self._spares:
            FolderCheckpoint(spare, []).save()

    def close(self) -> None:
        """Remove the folders that hold nothing. No task of the map may be running, on any machine."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self._root):
                FolderCheckpoint(f"{self._root}/{name}", []).save()
            if os.listdir(self._root) == [self._owner]:
                scratch.remove(self._root)


class FolderCheckpoint:
    def __init__(self, folder: str, spares: list[str]) -> None:
        self.folder, self._spares = folder, spares

    def restore(self) -> None:
        with contextlib.suppress(IndexError):
            spare = self._spares.pop()
            # A rename never replaces a folder that holds something.
            with contextlib.suppress(OSError):
                os.rename(spare, self.folder)
                return
            scratch.remove(spare)
        if not os.path.isdir(self.folder):
            scratch.remove(self.folder)
            os.mkdir(self.folder)

    def save(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.folder)

    def discard(self) -> None:
        if scratch.is_empty(self.folder):
            self._spares.append(self.folder)
        else:
            with contextlib.suppress(OSError):
                scratch.remove(self.folder)


def _unless_special(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.isdev() else member


@contextlib.contextmanager
def _at_worst_saying(complaint: str) -> Iterator[None]:
    try:
        yield
    except storage.StorageUnavailable:
        raise
    except (OSError, RecursionError) as error:
        print(f"{complaint}: {error}", file=sys.stderr, flush=True)
