"""The one door to storage: local paths, and URLs through fsspec.

A name is never a pattern, so this avoids fsspec's get, put, cat and rm, which glob, and its URL parser, which
reads `::` as a chain of file systems. Every write is whole or absent, and durable once it returns.
"""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, cast

from copilot.errors import Error
from copilot.storage import fence, remote
from copilot.storage.errors import MissingDriver as MissingDriver
from copilot.storage.errors import NoSuchBucket as NoSuchBucket
from copilot.storage.errors import StorageRefused as StorageRefused
from copilot.storage.errors import StorageUnavailable as StorageUnavailable
from copilot.storage.errors import note_login_has_worked as note_login_has_worked
from copilot.urls import is_http as is_http
from copilot.urls import without_secrets as without_secrets

EMPTY_FOLDER_MARK = ".arraynode-empty"
"""The file that stands for an empty folder, since object stores have no folders."""
PARTIAL_PREFIX = ".partial-"
DRAFT = re.escape(PARTIAL_PREFIX) + "[0-9a-f]{16}"
"""The pattern of the name that a file has while it is being written."""
LOCK_FILE = f"{PARTIAL_PREFIX}lock"
"""The file that is in a folder while a runner has it. A folder that holds nothing else counts as empty."""
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_PIECE_BYTES = 1 << 20
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


class DiskError(OSError, Error):
    """A local disk failed, perhaps because it is full. Such a failure spends no retry."""


def is_full_or_failing(error: Exception) -> bool:
    """Whether a person has to see to a disk or a store before a map can go on."""
    return isinstance(error, OSError) and error.errno in (*NO_SPACE, errno.EIO)


def is_local(url: str) -> bool:
    return url.startswith("file://") or not _URL.match(url)


def local_path(url: str) -> str:
    """Return the path of a local URL. As in fsspec, `%` is an ordinary character."""
    return url.removeprefix("file://")


def absolute(url: str, cwd: str = "") -> str:
    """Return a name that holds from any folder: the full path of a local place, or a remote URL unchanged."""
    return os.path.abspath(os.path.join(cwd, local_path(url))) if is_local(url) else url


def join(prefix: str, *names: str) -> str:
    return "/".join((prefix.removesuffix("/"), *names))


def exists(url: str) -> bool:
    """Return whether a file or folder is there. If storage cannot tell, this raises and never answers no."""
    try:
        if is_local(url):
            os.stat(local_path(url))
        elif is_http(url):
            from copilot.storage.http_files import facts_of

            facts_of(url)
        else:
            with remote.file_system(url) as (fs, target):
                fs.info(target)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def has_folder(url: str) -> bool:
    """Return whether a folder is there. This costs S3 one request, where `exists` costs two."""
    return remote.has_keys_below(url) if remote.is_s3(url) else exists(url)


def names_in(folder: str) -> list[str]:
    """List the files and folders directly in a local or remote folder, which need not exist."""
    try:
        if is_local(folder):
            return os.listdir(local_path(folder))
        with remote.file_system(folder) as (fs, path):
            return [name.rpartition("/")[2] for name in fs.ls(path, detail=False) if name[-1] != "/"]
    except (FileNotFoundError, NotADirectoryError):
        return []


def refresh(folder: str) -> None:
    """Open a local folder, so that NFS forgets what it has cached of the names there."""
    if is_local(folder):
        with suppress(OSError):
            os.close(os.open(local_path(folder), os.O_RDONLY))


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    """Return a file's bytes, or those from `start` up to `end`, which are fewer if the file ends first."""
    if not is_local(url):
        return remote.read_range(url, start or 0, end)
    with open(local_path(url), "rb", buffering=0) as file:
        if end is not None:
            return os.pread(file.fileno(), max(0, end - (start or 0)), start or 0)
        file.seek(start or 0)
        return file.readall()


@contextmanager
def reading(url: str) -> Iterator[BinaryIO]:
    if is_local(url):
        with open(local_path(url), "rb") as file:
            yield file
    else:
        with remote.open_file(url) as file:
            yield file


def chunks_of(url: str, start: int = 0) -> Iterator[bytes]:
    with reading(url) as file:
        if start:  # A pipe cannot seek.
            file.seek(start)
        while chunk := file.read(_PIECE_BYTES):
            yield chunk


def write_bytes(url: str, data: bytes) -> None:
    if is_local(url):
        with writing(url) as file:
            file.write(data)
    else:
        fence.check()
        with remote.file_system(url) as (fs, target):
            fs.pipe_file(target, data)


def create(url: str, data: bytes) -> bool:
    """Write a small file unless it is there, in one step. Returns whether the file holds this data now."""
    fence.check()
    if is_local(url):
        _link_new(local_path(url), data)
    else:
        remote.create_file(url, data)
    # The answer to a write that landed may have been lost, and then its repeat is refused.
    with suppress(FileNotFoundError):
        return read_bytes(url, 0, len(data) + 1) == data
    return False


def _link_new(path: str, data: bytes) -> None:
    folder = os.path.dirname(path) or "."
    write_bytes(draft := os.path.join(folder, PARTIAL_PREFIX + os.urandom(8).hex()), data)
    try:
        os.link(draft, path)
    except OSError:
        # A file system with no links can still create a file only once, though a reader may find it empty.
        with suppress(FileExistsError), open(path, "xb") as file:
            file.write(data)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    sync(folder)


@contextmanager
def writing(url: str) -> Iterator[BinaryIO]:
    """Yield a stream whose file appears at `url` only if the block ends without an exception."""
    if not is_local(url):
        with tempfile.NamedTemporaryFile() as spool:
            yield cast(BinaryIO, spool)
            spool.flush()
            put(spool.name, url)
        return
    fence.check()
    path = local_path(url)
    folder = os.path.dirname(path) or "."
    make_folder(folder)
    partial = os.path.join(folder, PARTIAL_PREFIX + os.urandom(8).hex())
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        fence.check()
        os.replace(partial, path)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and error.errno in NO_SPACE and error.filename in (None, partial):
            error.filename = path
        raise
    sync(folder)


def put(path: str, url: str, *, move: bool = False) -> None:
    """Store a local file. With `move` it may be taken away, which spares a copy on the same disk."""
    fence.check()
    if not is_local(url):
        remote.put_file(path, url)
    elif not (move and _renamed(path, local_path(url))):
        with open(path, "rb") as source, writing(url) as copy:
            shutil.copyfileobj(source, copy, remote.CHUNK_BYTES)
            os.fchmod(copy.fileno(), os.fstat(source.fileno()).st_mode & 0o777)


def get(url: str, path: str) -> None:
    """Copy a file to a local path."""
    if is_local(url):
        shutil.copy(local_path(url), path)
    else:
        with reading(url) as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target, remote.CHUNK_BYTES)


def get_folder(url: str, path: str) -> None:
    """Copy a folder to a new local path."""
    if is_local(url):
        shutil.copytree(local_path(url), path)
        return
    names = remote.names_below(url)
    if not names:
        raise FileNotFoundError(errno.ENOENT, "No such folder", without_secrets(url))
    for name in names:
        *folders, last = name.split("/")
        if ".." in (*folders, last):
            raise ValueError(f"{without_secrets(url)} holds {name!r}, a name that leads out of its folder")
        folder = os.path.join(path, *folders)
        os.makedirs(folder, exist_ok=True)
        if last not in ("", EMPTY_FOLDER_MARK):
            get(join(url, name), os.path.join(folder, last))


def make_folder(url: str) -> None:
    """Make a folder that is there even while it is empty."""
    if not is_local(url):
        write_bytes(join(url, EMPTY_FOLDER_MARK), b"")
    elif not os.path.isdir(path := os.path.abspath(local_path(url))):
        make_folder(parent := os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
        sync(parent)


def remove(url: str) -> None:
    """Remove a folder and all it holds, if it is there."""
    fence.check()
    if is_local(url):
        with suppress(FileNotFoundError):
            shutil.rmtree(local_path(url))
        return
    for name in remote.names_below(url):
        remove_file(join(url, name))


def remove_file(url: str) -> None:
    """Remove a file, if it is there."""
    fence.check()
    with suppress(FileNotFoundError):
        if is_local(url):
            os.unlink(local_path(url))
        else:
            with remote.file_system(url) as (fs, target):
                fs.rm_file(target)


def remove_if_there(url: str) -> None:
    """Remove a file only if it exists now. A delayed removal could take a file that is written later."""
    if exists(url):
        remove_file(url)


def remove_if_empty(folder: str | os.PathLike[str]) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def _renamed(source: str, target: str) -> bool:
    # A file with a second name could be changed through it after the move.
    if os.stat(source).st_nlink > 1:
        return False
    make_folder(folder := os.path.dirname(target) or ".")
    sync(source)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EACCES):
            raise
        return False
    sync(folder)
    return True


def sync(path: str | os.PathLike[str]) -> None:
    """Make a local file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
