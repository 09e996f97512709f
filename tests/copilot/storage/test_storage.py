import errno
import subprocess
import sys
import tracemalloc

import botocore.exceptions as boto
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from s3fs.errors import translate_boto_error

from copilot import storage
from tests.cluster.plugin import forget_s3_clients

NAMES = ["a b", "a[1]", "a1", "a*", "a?", "a#b", "a::b", "é", "a%20b"]


def test_names_are_never_patterns(prefix, tmp_path):
    for name in NAMES:
        storage.write_bytes(storage.join(prefix, name, name), name.encode())
    storage.remove(storage.join(prefix, "a*"))
    storage.get_folder(prefix, str(tmp_path / "copy"))
    copied = {path.name: path.read_text() for path in (tmp_path / "copy").glob("*/*")}
    assert copied == {name: name for name in NAMES if name != "a*"}
    assert [name for name in NAMES if not storage.exists(storage.join(prefix, name, name))] == ["a*"]


def test_part_of_a_file_can_be_read(prefix):
    storage.write_bytes(url := storage.join(prefix, "f"), b"0123456789")
    assert [storage.read_bytes(url, *span) for span in [(2, 4), (8,), (8, 20)]] == [b"23", b"89", b"89"]
    with storage.reading(url) as stream:
        stream.seek(7)
        assert stream.read() == b"789"


def test_a_write_that_fails_leaves_what_was_there(prefix, tmp_path):
    def fill_the_disk():
        with storage.writing(url) as stream:
            stream.write(b"new")
            raise OSError(errno.ENOSPC, "full")

    storage.write_bytes(url := storage.join(prefix, "f"), b"old")
    with pytest.raises(OSError, match="full"):
        fill_the_disk()
    storage.get_folder(prefix, str(tmp_path / "copy"))
    assert [path.read_bytes() for path in (tmp_path / "copy").iterdir()] == [b"old"]


def test_a_large_file_is_copied_in_bounded_memory(tmp_path):
    with open(tmp_path / "big", "wb") as big:
        big.truncate(32 << 20)
    tracemalloc.start()
    storage.put(str(tmp_path / "big"), str(tmp_path / "stored"))
    storage.get(str(tmp_path / "stored"), str(tmp_path / "back"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (tmp_path / "back").stat().st_size == 32 << 20
    assert peak < 4 << 20


def s3_error(code):
    status = int(code) if code.isdigit() else 400
    answer = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(boto.ClientError(answer, "GetObject"))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        *(
            (s3_error(code), storage.StorageUnavailable)
            for code in ("SlowDown", "500", "502", "RequestTimeout")
        ),
        (boto.EndpointConnectionError(endpoint_url="http://127.0.0.1:9"), storage.StorageUnavailable),
        (boto.ReadTimeoutError(endpoint_url="http://127.0.0.1:9"), storage.StorageUnavailable),
        (boto.NoCredentialsError(), storage.StorageRefused),
        (s3_error("AccessDenied"), storage.StorageRefused),
        (s3_error("NoSuchKey"), FileNotFoundError),
        (s3_error("NoSuchBucket"), storage.NoSuchBucket),
        (s3_error("EntityTooLarge"), storage.StorageRefused),
    ],
)
def test_the_errors_of_s3fs_are_told_apart(error, expected, monkeypatch):
    def fail(*_args, **_kwargs):
        raise error

    forget_s3_clients()
    monkeypatch.setattr(MemoryFileSystem, "cat_file", fail)
    with pytest.raises(OSError, match="memory://f") as raised:
        storage.read_bytes("memory://f")
    assert type(raised.value) is expected


def test_an_unknown_protocol_is_named():
    with pytest.raises(ValueError, match="s4:// cannot be used"):
        storage.exists("s4://bucket")


def test_local_paths_do_not_import_fsspec(tmp_path):
    code = "import sys, copilot.cli; copilot.storage.write_bytes('f', b''); sys.exit('fsspec' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
