import urllib.request
from http.client import IncompleteRead

import pytest
from s3fs import S3FileSystem

from arraynode.kube.client import ApiError, Client, api_path, parse
from tests.cluster.http_faults import Cut, api_refusal, s3_refusal


def test_signed_requests_pass_unless_a_rule_refuses_or_cuts_them(cluster, s3_faults):
    s3, path, data = S3FileSystem(), f"{cluster.bucket}/a b", bytes(range(256)) * 1000
    s3.pipe(path, data)
    with s3_faults.rule(s3_refusal(403, "AccessDenied"), "GET", "/a%20b"), pytest.raises(PermissionError):
        s3.cat_file(path)
    assert s3.cat_file(path) == data
    s3_faults.rule(Cut(100_000), "GET", times=1)
    with pytest.raises(IncompleteRead) as cut:
        urllib.request.urlopen(s3.url(path)).read()
    assert cut.value.partial == data[:100_000]


def test_tokens_and_watches_pass(cluster, api_faults):
    client, path = Client(), api_path("v1", "configmaps", cluster.namespace)
    api_faults.rule(api_refusal(409, "Conflict", "made up"), "POST", times=1)
    with client.stream(path, {"watch": 1, "fieldSelector": "metadata.name=a"}, 30) as watch:
        with pytest.raises(ApiError, match="made up"):
            client.request("POST", path, {"metadata": {"name": "a"}})
        client.request("POST", path, {"metadata": {"name": "a"}})
        assert parse(next(watch.lines()))["type"] == "ADDED"
    assert [each.status for each in api_faults.requests] == [200, 409, 201]
