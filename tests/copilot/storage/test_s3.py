"""Storage on a real S3 server."""

import hashlib
import os
import subprocess
import sys

import pytest

from copilot import storage
from copilot.formats.records import read_record
from copilot.storage import remote
from tests.cluster.plugin import forget_s3_clients

ODD_NAMES = ["a b", "a+b", "100%25", "[1]*", "x?y#z", "a::b", "漢字", "it's", "a&b=<c>", " edge "]


def test_names_ranges_and_folders(cluster, tmp_path):
    folder = storage.join(cluster.prefix, "dir [1]")
    for name in ODD_NAMES:
        storage.write_bytes(storage.join(folder, name), name.encode())
    storage.write_bytes(sibling := f"{folder}0/digits", b"0123456789")
    storage.write_bytes(empty := storage.join(folder, "deep/empty"), b"")
    storage.make_folder(storage.join(folder, "hollow"))

    assert [storage.read_bytes(storage.join(folder, name)).decode() for name in ODD_NAMES] == ODD_NAMES
    ranges = {(2, 5): b"234", (8, 99): b"89", (10, 12): b"", (3, 3): b"", (7, None): b"789", (None, 2): b"01"}
    assert {span: storage.read_bytes(sibling, *span) for span in ranges} == ranges
    assert storage.read_bytes(empty) == b""

    storage.get_folder(folder, str(tmp_path / "copy"))
    found = sorted(str(path.relative_to(tmp_path / "copy")) for path in (tmp_path / "copy").rglob("*"))
    assert found == sorted([*ODD_NAMES, "deep", "deep/empty", "hollow"])
    assert storage.exists(folder)
    storage.remove(folder)
    assert (storage.exists(folder), storage.exists(sibling)) == (False, True)


def calls(url, tmp_path):
    return [
        lambda: storage.read_bytes(url),
        lambda: storage.get(url, str(tmp_path / "file")),
        lambda: storage.get_folder(url, str(tmp_path / "folder")),
        lambda: storage.exists(url),
        lambda: read_record(url, 0, 0),
        lambda: storage.write_bytes(url, b"x"),
        lambda: storage.put(__file__, url),
    ]


def test_a_missing_object_a_missing_bucket_and_a_refused_key_are_told_apart(cluster, tmp_path, monkeypatch):
    absent = storage.join(cluster.prefix, "absent")
    for call in calls(absent, tmp_path)[:3]:
        with pytest.raises(FileNotFoundError):
            call()
    assert (storage.exists(absent), read_record(absent, 0, 0)) == (False, None)

    for call in calls(f"s3://{cluster.bucket}-absent/x", tmp_path):
        with pytest.raises(storage.NoSuchBucket, match=f"no such bucket: {cluster.bucket}-absent"):
            call()

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    forget_s3_clients()
    for call in calls(absent, tmp_path):
        with pytest.raises(PermissionError) as raised:
            call()
        assert type(raised.value) is storage.StorageRefused


def test_an_outage_is_never_taken_for_an_answer(cluster, s3_proxy, tmp_path):
    storage.write_bytes(url := storage.join(cluster.prefix, "there"), b"x")
    s3_proxy.cut()
    for call in calls(url, tmp_path):
        with pytest.raises(storage.StorageUnavailable):
            call()
    s3_proxy.restore()
    assert storage.read_bytes(url) == b"x"


def test_a_file_too_large_for_the_most_parts_gets_larger_ones(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_MAX_PARTS", 3)
    (tmp_path / "large").write_bytes(data := os.urandom(1000) * 26_000)
    storage.put(str(tmp_path / "large"), url := f"{cluster.prefix}/large")
    assert cluster.s3.info(url)["ETag"].strip('"').endswith("-3")
    assert storage.read_bytes(url) == data


def test_a_call_to_a_silent_server_ends(cluster, s3_proxy, monkeypatch):
    monkeypatch.setitem(remote._S3_OPTIONS["config_kwargs"], "read_timeout", 0.5)
    s3_proxy.stall()
    with pytest.raises(storage.StorageUnavailable):
        storage.read_bytes(storage.join(cluster.prefix, "x"))


def test_a_large_file_moves_in_bounded_memory(cluster, tmp_path):
    with open(tmp_path / "large", "wb") as file:
        for _ in range(300):
            file.write(os.urandom(1 << 10) * 1024)
    script = (
        "import re, sys; from copilot import storage;"
        "storage.put('large', sys.argv[1]); storage.get(sys.argv[1], 'copy');"
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    peak_kib = subprocess.check_output(
        [sys.executable, "-c", script, f"{cluster.prefix}/large"], cwd=tmp_path
    )
    assert int(peak_kib) < 200 << 10
    digests = set()
    for path in (tmp_path / "large", tmp_path / "copy"):
        with open(path, "rb") as file:
            digests.add(hashlib.file_digest(file, "sha256").digest())
        path.unlink()
    assert len(digests) == 1
