"""URLs through fsspec, for storage.py: file systems, streams, listings and what their errors mean."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

CHUNK_BYTES = 1 << 20
_S3 = ("s3", "s3a")
_MAX_PARTS = 10_000
_SHORT_BYTES = 64 << 10
# By default s3fs holds ten parts of 50 MiB at once.
_PART_BYTES = 8 << 20
_S3_OPTIONS = {
    "default_block_size": _PART_BYTES,
    "max_concurrency": 2,
    "config_kwargs": {
        "connect_timeout": 5,
        "read_timeout": 15,
        "retries": {"total_max_attempts": 2},
        # botocore would build its own anew for each request, at an eighth of that request's CPU time.
        "user_agent": "arraynode",
    },
}
# s3fs gives these to SlowDown and 503, to 500, and to codes it does not know, such as a proxy's 502.
_PASSING_ERRNOS = {
    errno.EBUSY,
    getattr(errno, "EREMOTEIO", errno.EIO),
    errno.EIO,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
}
# These are botocore's and aiohttp's, known by name so that neither has to be imported.
_PASSING_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "TimeoutError",
}
_CREDENTIAL_ERRORS = {"NoCredentialsError", "PartialCredentialsError"}


class StorageUnavailable(OSError):
    """Storage is out of reach or overloaded: worth waiting for."""


class NoSuchBucket(PermissionError):
    """Like a refused key, it holds for every name. It must never pass for a file that is not there yet."""


class Stream(io.RawIOBase):
    """Translates the errors of its own reads, and leaves those of the code that reads it alone."""

    def __init__(self, url: str) -> None:
        self._url = url
        with file_system(url) as (fs, path):
            self._file = fs.open(path, "rb")
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with file_system(self._url):
            # Readers of one memory:// file share a stream, so each keeps its own position.
            self._file.seek(self._position)
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def is_s3(url: str) -> bool:
    return url.partition("://")[0] in _S3


def has_keys_below(url: str) -> bool:
    with file_system(url) as (fs, path):
        bucket, key, _ = fs.split_path(path)
        return bool(fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{key}/", MaxKeys=1).get("Contents"))


def open_file(url: str) -> BinaryIO:
    """A stream costs S3 a request before its first read. Most files are short, and come whole in one."""
    if is_s3(url) and len(head := read_range(url, 0, _SHORT_BYTES)) < _SHORT_BYTES:
        return io.BytesIO(head)
    return io.BufferedReader(Stream(url), CHUNK_BYTES)


def read_range(url: str, start: int, end: int | None) -> bytes:
    # Asked for a range, s3fs makes one request. Otherwise it makes up to three.
    if end is not None and end <= start:
        return b""
    with file_system(url) as (fs, path):
        try:
            return bytes(fs.cat_file(path, start=start, end=end))
        except OSError as error:
            if _s3_code(error) != "InvalidRange":
                raise
            return b""


def put_file(source: str, url: str) -> None:
    part_bytes = max(_PART_BYTES, -(-os.path.getsize(source) // _MAX_PARTS))
    # Parts are held in memory, so the larger ones of a huge file go one at a time.
    parts = {"chunksize": part_bytes, "max_concurrency": 1 if part_bytes > _PART_BYTES else None}
    with file_system(url) as (fs, path):
        fs.put_file(source, path, **(parts if is_s3(url) else {}))


def names_below(url: str) -> list[str]:
    """The files below a folder, relative to it."""
    with file_system(url) as (fs, path):
        root = fs._strip_protocol(path).rstrip("/") + "/"
        return [name.removeprefix(root) for name in fs.find(path) if name.startswith(root)]


@contextmanager
def file_system(url: str) -> Iterator[tuple[Any, str]]:
    """The file system of a URL and the path to give it, with its errors turned into this module's."""
    import fsspec

    protocol, _, rest = url.partition("://")
    options = _S3_OPTIONS if protocol in _S3 else {}
    if options and "?versionId=" in url:
        raise ValueError(f"{url} cannot be used: s3fs would drop the name from '?versionId=' on")
    try:
        fs = fsspec.filesystem(protocol, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        raise ValueError(f"{protocol}:// cannot be used: {error}") from None
    # s3fs repeats each of botocore's rounds five times. Callers wait out a longer outage, and can be stopped.
    fs.retries = 1
    try:
        # memory:// files a name that holds `::` outside its tree, unless the path starts with a slash.
        yield fs, "/" + rest.lstrip("/") if protocol == "memory" else url
    except Exception as error:
        raise _translated(error, url) from error


def _s3_code(error: BaseException | None) -> str | None:
    """The code in S3's answer, which s3fs keeps only in the error's cause."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), dict):
            return str(response.get("Error", {}).get("Code"))
        error = error.__cause__
    return None


def _translated(error: Exception, url: str) -> OSError:
    families = {family.__name__ for family in type(error).__mro__}
    code = getattr(error, "errno", None)
    if _s3_code(error) == "NoSuchBucket":
        return NoSuchBucket(errno.ENOENT, f"no such bucket: {url.split('/')[2]}", url)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such file or folder", url)
    if isinstance(error, PermissionError) or families & _CREDENTIAL_ERRORS:
        return PermissionError(errno.EACCES, str(error), url)
    if families & _PASSING_ERRORS or code in _PASSING_ERRNOS:
        return StorageUnavailable(f"{url} is out of reach: {error}")
    return OSError(code or errno.EIO, str(error), url)
