import os
import uuid
from pathlib import Path

import pytest

from arraynode import ArraySpec, PodOptions, Task
from arraynode.storage.inputs import uploads
from arraynode.storage.inputs.staging import OtherRun, given_table, outdated_copies
from copilot import storage
from copilot.formats.table import ItemTable
from tests.storage.driving import stage

TASK = Task(
    command=["true"], inputs={"reads": "list[file]", "genome": "dir"}, constants={"genome": "genome/"}
)
READS = [["a/x [1].txt", "b/x [1].txt"], ["./a/x [1].txt", "s3://elsewhere/y.txt"], ["c.txt"]]
FILES = ["a/x [1].txt", "b/x [1].txt", "c.txt", "genome/one.fa", "genome/more/two.fa"]


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    Path("genome/empty").mkdir()
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def copied(monkeypatch):
    """The input files that were stored, once for each time."""
    paths, put = [], storage.put

    def spy(path, url, **options):
        put(path, url, **options)
        if (name := os.path.relpath(path)) in FILES:
            paths.append(name)

    monkeypatch.setattr(storage, "put", spy)
    return paths


def spec(prefix, reads=READS, pod=PodOptions(image="i")):  # noqa: B008
    return ArraySpec(name="m", task=TASK, items={"reads": reads}, output_prefix=prefix, pod=pod)


@pytest.mark.parametrize("remembered", [1, 100])
def test_each_file_is_copied_once_under_its_own_name(prefix, copied, tmp_path, monkeypatch, remembered):
    monkeypatch.setattr(uploads, "_REMEMBERED", remembered)
    stage(spec(prefix))
    assert sorted(copied) == sorted(FILES)
    first, second, _ = ItemTable(prefix).rows()
    assert [storage.read_bytes(url) for url in first["reads"]] == [b"a/x [1].txt", b"b/x [1].txt"]
    assert all(url.startswith(prefix) and url.endswith("/x [1].txt") for url in first["reads"])
    assert second["reads"] == [first["reads"][0], "s3://elsewhere/y.txt"]
    assert first["genome"].endswith("/genome")
    storage.get_folder(first["genome"], "back")
    assert Path("back/more/two.fa").read_text() == "genome/more/two.fa"
    assert sorted(os.listdir("back")) == ["empty", "more", "one.fa"]


def test_the_same_items_are_known_by_the_paths_that_were_given(prefix, copied):
    stage(spec(prefix))
    copied.clear()
    Path("c.txt").write_text("edited")
    stage(spec(prefix))
    assert copied == []
    assert given_table(prefix, TASK).row(2) == {"reads": ["c.txt"], "genome": "genome/"}
    with pytest.raises(OtherRun):
        stage(spec(prefix, READS[::-1]))


def test_staging_goes_on_where_it_stopped_and_copies_an_edited_file_again(prefix, copied, monkeypatch):
    put = storage.put

    def flaky(path, url, **options):
        if path.endswith("c.txt"):
            raise storage.StorageUnavailable("out of reach")
        put(path, url, **options)

    monkeypatch.setattr(storage, "put", flaky)
    with pytest.raises(storage.StorageUnavailable):
        stage(spec(prefix))
    with pytest.raises(FileNotFoundError):
        ItemTable(prefix)
    with pytest.raises(OtherRun):
        stage(spec(prefix, READS[::-1]))
    monkeypatch.setattr(storage, "put", put)
    copied.clear()
    Path("b/x [1].txt").write_text("edited")
    stage(spec(prefix))
    assert sorted(copied) == ["b/x [1].txt", "c.txt"]
    assert storage.read_bytes(ItemTable(prefix).row(0)["reads"][1]) == b"edited"


def test_local_processes_need_no_copies(prefix, copied):
    stage(spec(prefix, pod=None))
    assert (copied, ItemTable(prefix).row(2)["reads"]) == ([], ["c.txt"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: os.symlink("..", "genome/more/up"), "up is a link"),
        (lambda: os.mkfifo("genome/p"), "neither"),
    ],
)
def test_a_folder_that_cannot_be_copied_is_refused(prefix, make, message):
    make()
    with pytest.raises(ValueError, match=message):
        stage(spec(prefix))


def test_the_copy_of_a_file_that_is_not_here_is_not_outdated(prefix):
    stage(staged := spec(prefix))
    Path("a/x [1].txt").unlink()
    Path("c.txt").write_text("mended")
    assert list(outdated_copies(staged, range(staged.size))) == [2]
