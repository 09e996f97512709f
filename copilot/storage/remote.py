"""Remote URLs through fsspec: file systems, streams, uploads and listings."""

import io
import logging
import mimetypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

from copilot.limits.refusals import RefusalKind
from copilot.storage.errors import (
    OUTAGE,
    MissingDriver,
    note_login_has_worked,
    refusal_of,
    store_code,
    translated,
)
from copilot.storage.resuming import next_piece
from copilot.urls import azure_account, is_http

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
        # botocore would build a user agent anew for each request, at an eighth of the request's CPU time.
        "user_agent": "arraynode",
    },
}
_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict", "BlobAlreadyExists", "409", "412")
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
BORROWED: dict[str, Any] = {}
"""By protocol: the file systems that a local worker reaches through its host, and not through fsspec."""

# gcsfs logs a traceback for an error that it also raises, which Python prints if no handler takes it.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class RemoteStream(io.RawIOBase):
    """Translates the errors of its own reads, and leaves those of the code that reads it alone."""

    def __init__(self, url: str) -> None:
        self._url = url
        with file_system(url) as (fs, path):
            self._file = fs.open(path, "rb")
        self._position = self._bytes_read = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = next_piece(lambda: self._read(len(buffer)), self._bytes_read)
        buffer[: len(data)] = data
        self._position += len(data)
        self._bytes_read += len(data)
        return len(data)

    def _read(self, size: int) -> bytes:
        # The file keeps the ETag that s3fs checks each read against, and takes the newest login.
        with file_system(self._url) as (self._file.fs, _):
            # Readers of one memory:// file share a stream, so each keeps its own position.
            self._file.seek(self._position)
            return bytes(self._file.read(size))


def is_s3(url: str) -> bool:
    return url.partition("://")[0] in _S3


def has_keys_below(url: str) -> bool:
    with file_system(url) as (fs, path):
        bucket, key, _ = fs.split_path(path)
        return bool(fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{key}/", MaxKeys=1).get("Contents"))


def open_file(url: str) -> BinaryIO:
    """Open a remote file. A short file on S3 is fetched whole, since a stream costs an extra request."""
    if is_s3(url) and len(head := read_range(url, 0, _SHORT_BYTES)) < _SHORT_BYTES:
        return io.BytesIO(head)
    if not is_http(url):
        return io.BufferedReader(RemoteStream(url), CHUNK_BYTES)
    # Importing Python's HTTP client would take a third of a local worker's start.
    from copilot.storage.http_files import HttpStream

    return io.BufferedReader(HttpStream(url), CHUNK_BYTES)


def read_range(url: str, start: int, end: int | None) -> bytes:
    # Asked for a range, s3fs makes one request. Otherwise it makes up to three.
    if end is not None and end <= start:
        return b""
    if is_http(url):
        with open_file(url) as file:
            return file.read(-1 if end is None else end)[start:]
    with file_system(url) as (fs, path):
        try:
            return bytes(fs.cat_file(path, start=start, end=end))
        except Exception as error:
            if store_code(error) != "InvalidRange":
                raise
            return b""


def create_file(url: str, data: bytes) -> None:
    """Write a small file, unless it is there already."""
    with file_system(url) as (fs, path):
        try:
            fs.pipe_file(path, data, mode="create")
        except Exception as error:
            if store_code(error) == "NotImplemented":  # Some stores that speak S3 lack conditional writes.
                if not fs.exists(path):
                    fs.pipe_file(path, data)
            elif not (isinstance(error, FileExistsError) or store_code(error) in _TAKEN):
                raise


def put_file(source: str, url: str) -> None:
    if is_s3(url) and (size := os.path.getsize(source)) >= 2 * _PART_BYTES:
        _put_in_parts(source, url, size)
        return
    with file_system(url) as (fs, path):
        fs.put_file(source, path)


def _put_in_parts(source: str, url: str, size: int) -> None:
    """Upload a large file to S3, and retry each part. s3fs would drop all the parts at the first error."""
    # Unlike a ThreadPoolExecutor, a ThreadPool does not hold up the exit of a process that is told to stop.
    from multiprocessing.pool import ThreadPool

    part_bytes = max(_PART_BYTES, -(-size // _MAX_PARTS))

    def call(method: str, **arguments: object) -> Any:
        with file_system(url) as (fs, path):
            bucket, key, _ = fs.split_path(path)
            return fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def put_part(start: int) -> dict[str, object]:
        with open(source, "rb") as file:
            file.seek(start)
            data, number = file.read(part_bytes), start // part_bytes + 1
        send = partial(call, "upload_part", UploadId=upload, PartNumber=number, Body=data)
        return {"PartNumber": number, "ETag": next_piece(send, start + len(data))["ETag"]}

    content_type = mimetypes.guess_type(source)[0] or "binary/octet-stream"
    upload = call("create_multipart_upload", ContentType=content_type)["UploadId"]
    try:
        # Parts are held in memory, so the larger ones of a huge file go one at a time.
        with ThreadPool(1 if part_bytes > _PART_BYTES else 2) as threads:
            parts = {"Parts": list(threads.imap(put_part, range(0, size, part_bytes)))}
        next_piece(partial(call, "complete_multipart_upload", UploadId=upload, MultipartUpload=parts), size)
    except Exception:
        with suppress(OSError):
            call("abort_multipart_upload", UploadId=upload)
        raise


def names_below(url: str) -> list[str]:
    """Return the paths of the files below a folder, relative to the folder."""
    with file_system(url) as (fs, path):
        root = fs._strip_protocol(path).rstrip("/") + "/"
        # Left to itself, fsspec leaves out a web page of links that it cannot fetch.
        found = fs.find(path, on_error="raise") if is_http(url) else fs.find(path)
        return [name.removeprefix(root) for name in found if name.startswith(root)]


@contextmanager
def file_system(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system of a URL and the path to give it, and turn its errors into our own."""
    protocol, _, rest = url.partition("://")
    fs = BORROWED.get(protocol) or _driver_for(url)
    try:
        # memory:// files a name that holds `::` outside its tree, unless the path starts with a slash.
        yield fs, "/" + rest.lstrip("/") if protocol == "memory" else url
    except Exception as error:
        cause = _explained(error, fs, url)
        if (refusal := refusal_of(cause)) and refusal.kind is RefusalKind.LOGIN:
            # The next file system reads the credentials anew.
            fs.clear_instance_cache()
        elif not refusal and isinstance(cause, FileNotFoundError) and store_code(cause):
            note_login_has_worked(url)
        raise translated(cause, url) from (None if is_http(url) else cause)
    note_login_has_worked(url)


def _driver_for(url: str) -> Any:
    import fsspec

    protocol, account = url.partition("://")[0], azure_account(url)
    if is_s3(url) and "?versionId=" in url:
        raise ValueError(f"{url} cannot be used: s3fs would drop the name from '?versionId=' on")
    options = _S3_OPTIONS if is_s3(url) else {"account_name": account} if account else {}
    try:
        fs = fsspec.filesystem(protocol, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        if isinstance(error, ImportError) and (extra := _EXTRAS.get(protocol)):
            raise MissingDriver(
                f"{protocol}:// needs the extra {extra}: pip install 'arraynode[{extra}]', "
                f"and build the copilot's image with --build-arg EXTRAS={extra}"
            ) from None
        raise ValueError(f"{protocol}:// cannot be used: {error}") from None
    # adlfs prefers a connection string to the account that it is given, and would use the wrong account.
    if account and fs.connection_string and (other := fs.service_client.account_name) != account:
        raise ValueError(f"{url} cannot be used: Azure's connection string is for the account {other}")
    # s3fs repeats each of botocore's rounds five times. Callers wait out a longer outage, and can be stopped.
    fs.retries = 1
    return fs


def _explained(error: Exception, fs: Any, url: str) -> Exception:
    """Return a more telling error for a refused HEAD, which has no code, by trying a GET of the same key."""
    if getattr(error.__cause__, "operation_name", "") != "HeadObject" or refusal_of(error) in (None, OUTAGE):
        return error
    try:
        fs.cat_file(url, start=0, end=1)
    except Exception as explained:
        if store_code(explained) not in ("NoSuchKey", "InvalidRange"):
            return explained
    return error
