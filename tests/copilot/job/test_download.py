from pathlib import Path

import pytest

from copilot import storage
from copilot.formats.types import Signature
from copilot.job.download import download_inputs


def download(folder, type, value, **options):
    return download_inputs({"x": value}, Signature.parse({"x": type}, {}).inputs, folder, **options)["x"]


def files(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("type", "value", "expected"),
    [
        ("bool", True, {"x": "true"}),
        ("str", "é\r\n", {"x": "é\n"}),
        ("duration", 90.0, {"x": "90"}),
        ("json", {"a": 1}, {"x": '{"a": 1}'}),
        ("optional[file]", None, {}),
        ("map[list[optional[int]]]", {"a b": [1, None, 3]}, {"x/a b/0": "1", "x/a b/2": "3"}),
    ],
)
def test_values_become_files(type, value, expected, tmp_path):
    assert download(tmp_path, type, value) == value
    assert files(tmp_path) == expected


def test_a_file_is_found_by_the_inputs_name_and_keeps_its_own(prefix, tmp_path):
    storage.write_bytes(url := storage.join(prefix, "a [1]*.fq.gz"), b"reads")
    local = Path(download(tmp_path / "in", "file", url))
    assert (local.name, local.read_text(), (tmp_path / "in/x").read_text()) == (
        "a [1]*.fq.gz",
        "reads",
        "reads",
    )


def test_files_in_collections_keep_their_extensions(prefix, tmp_path):
    storage.write_bytes(url := storage.join(prefix, "a.fq.gz"), b"r")
    assert download(tmp_path / "l", "list[file]", [url, url]) == str(tmp_path / "l/x")
    download(tmp_path / "m", "list[map[file]]", [{"k": url, "b.gz": url}, {"k": url, "k.fq.gz": url}])
    assert set(files(tmp_path / "l/x")) == {"0.fq.gz", "1.fq.gz"}
    assert set(files(tmp_path / "m/x")) == {"0/k.fq.gz", "0/b.gz", "1/k", "1/k.fq.gz"}


def test_a_linked_file_keeps_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cwd").mkdir()
    Path("cwd/a.txt").write_text("a")
    assert download("in", "file", "a.txt", link_from=str(tmp_path / "cwd")) == "a.txt"
    assert Path("in/x").samefile("cwd/a.txt")


@pytest.mark.parametrize("link_from", [None, "/"])
@pytest.mark.parametrize("type", ["file", "dir"])
def test_a_missing_input_is_named(type, link_from, prefix, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        download(tmp_path / "in", type, storage.join(prefix, "absent"), link_from=link_from)
