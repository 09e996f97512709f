"""Google's and Azure's stores, through their real drivers."""

import fsspec
import pytest

from copilot import storage
from copilot.storage import errors as storage_errors
from copilot.storage import remote
from tests.cli.shell import Shell
from tests.copilot.storage.other_stores import RefusingStore

CALLS = [
    storage.exists,
    storage.read_bytes,
    lambda url: list(storage.chunks_of(url)),
    lambda url: storage.write_bytes(url, b"x"),
    lambda url: storage.put(__file__, url),
    remote.names_below,
    storage.remove_file,
]


@pytest.fixture
def store(monkeypatch):
    with RefusingStore() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.address)
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        monkeypatch.setenv("FSSPEC_GCS_TOKEN", "anon")
        monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", server.azure_connection("staging"))
        yield server
    for protocol in ("gs", "az"):
        fsspec.get_filesystem_class(protocol).clear_instance_cache()
    storage_errors._histories.clear()


@pytest.mark.parametrize(
    ("protocol", "answer", "named"),
    [
        ("gs", (403, "Permission denied"), "HTTP 403"),
        ("gs", (400, "The name is invalid"), "HTTP 400"),
        ("gs", (409, "Conflict"), "HTTP 409"),
        ("gs", (412, "Precondition failed"), "HTTP 412"),
        ("az", (403, "AuthorizationPermissionMismatch"), "AuthorizationPermissionMismatch"),
        ("az", (409, "BlobArchived"), "BlobArchived"),
        ("az", (400, "NeverHeardOf"), "NeverHeardOf"),
    ],
)
def test_a_lasting_answer_is_a_refusal_and_is_named(store, protocol, answer, named):
    store.answer = answer
    storage.note_login_has_worked(url := f"{protocol}://data/file")
    for call in CALLS:
        with pytest.raises(storage.StorageRefused) as refused:
            call(url)
        assert refused.value.reason == named


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        ("gs", (401, "Anonymous caller has no access")),
        ("az", (401, "InvalidAuthenticationInfo")),
        ("az", (403, "AuthenticationFailed")),
    ],
)
def test_a_refused_login_is_a_mistake_at_first_and_is_later_waited_for(store, protocol, answer):
    store.answer, url = answer, f"{protocol}://data/file"
    with pytest.raises(storage.StorageRefused, match="credentials are absent or not valid"):
        storage.exists(url)
    storage.note_login_has_worked(url)
    for call in CALLS:
        with pytest.raises(storage.StorageUnavailable, match="waits for a new login"):
            call(url)


@pytest.mark.parametrize("protocol", ["gs", "az"])
def test_a_range_past_the_end_is_empty(store, protocol):
    store.answer = 416, "InvalidRange"
    assert storage.read_bytes(f"{protocol}://data/file", 5, 9) == b""


def test_a_missing_container_is_not_a_missing_file(store):
    store.answer = 404, "ContainerNotFound"
    with pytest.raises(storage.NoSuchBucket):
        storage.read_bytes("az://data/file")


def test_a_refused_login_gets_one_line(store, tmp_path):
    store.answer = 401, "Anonymous caller has no access"
    assert "credentials" in Shell(tmp_path).refused("run --range 1 --output-prefix gs://data/run", "true")


@pytest.mark.parametrize(
    ("place", "account"),
    [
        ("abfss://data@production.dfs.core.windows.net", "production"),
        ("abfs://data@production.blob.core.windows.net", "production"),
        ("az://data@production.dfs.core.windows.net", "production"),
        ("az://data", "staging"),
    ],
)
def test_an_azure_urls_account_is_used(store, monkeypatch, place, account):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "staging")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "bW9jaw==")
    with remote.file_system(f"{place}/x@other.dfs.core.windows.net/a") as (fs, path):  # This sends nothing.
        assert fs.service_client.url == f"https://{account}.blob.core.windows.net/"
        assert fs.split_path(path)[0] == "data"


def test_a_connection_string_serves_only_its_own_account(store):
    assert not storage.exists("abfss://data@staging.dfs.core.windows.net/file")
    with pytest.raises(ValueError, match="is for the account staging") as refused:
        storage.exists("abfss://data@production.dfs.core.windows.net/file")
    assert "bW9jaw" not in str(refused.value)
