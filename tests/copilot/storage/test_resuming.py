"""Large transfers to and from a real S3 server that fails on the way."""

import os
import re

import pytest

from copilot import storage
from copilot.storage import resuming
from tests.cluster.http_faults import Cut, s3_refusal

DATA = os.urandom(1000) * 20_000


def test_an_upload_repeats_only_the_part_that_failed(cluster, s3_faults, tmp_path, monkeypatch):
    (source := tmp_path / "large").write_bytes(DATA)
    s3_faults.rule(s3_refusal(400, "ExpiredToken"), "PUT", "partNumber=2", times=1)
    s3_faults.rule(s3_refusal(503, "ServiceUnavailable"), "PUT", "partNumber=3", times=2)
    storage.put(str(source), url := f"{cluster.prefix}/large")
    parts = [
        re.search(r"partNumber=(\d)", each.path)[1] for each in s3_faults.requests if each.method == "PUT"
    ]
    assert (sorted(parts), storage.read_bytes(url) == DATA) == (list("122333"), True)

    monkeypatch.setattr(resuming, "STALL_SECONDS", 0)
    s3_faults.rule(s3_refusal(507, "Full"), "PUT", "partNumber=3")
    with pytest.raises(storage.StorageUnavailable) as raised:
        storage.put(str(source), f"{url}2")
    assert (raised.value.bytes_moved, s3_faults.requests[-1].method) == (len(DATA), "DELETE")


def test_a_download_goes_on_from_its_offset_unless_the_object_has_changed(cluster, s3_faults):
    storage.write_bytes(url := f"{cluster.prefix}/large", DATA)
    with storage.reading(url) as file:
        start = file.read(1)
        s3_faults.requests.clear()
        faults = [
            s3_faults.rule(each, "GET", times=1) for each in (Cut(1000), s3_refusal(400, "ExpiredToken"))
        ]
        assert start + file.read() == DATA
    assert [each.hits for each in faults] == [1, 1]
    assert not any(each.headers["Range"].startswith("bytes=0-") for each in s3_faults.requests)

    with storage.reading(url) as file:
        file.read(1)
        storage.write_bytes(url, DATA[::-1])
        with pytest.raises(storage.StorageUnavailable, match="has changed"):
            file.read()
