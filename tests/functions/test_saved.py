import shutil
from pathlib import Path

import pytest

import arraynode
from arraynode.functions.saved import MARKER, open_saved

SAMPLE = Path(__file__).parents[1] / "samples/python-map/v1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "kept")


def load(folder):
    with open_saved(folder, "sample") as saved:
        return saved.load()


def test_the_sample_opens(folder):
    assert load(folder) == {2: "c", 0: "a"}


def test_a_torn_or_damaged_record_is_missing_and_can_be_added_again(folder):
    path = folder / "sample.results"
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole[:-20], whole[:-4] + b"z" + whole[-3:]):
        path.write_bytes(damaged)
        with open_saved(folder, "sample") as saved:
            assert saved.load() == {2: "c"}
            saved.add(1, b"N.")
        assert load(folder) == {2: "c", 1: None}


@pytest.mark.parametrize(("marker", "message"), [('{"version": 2}', "version 2.* upgrade"), ("{", "damaged")])
def test_an_unreadable_folder_is_refused(folder, marker, message):
    (folder / MARKER).write_text(marker)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_folder_that_is_busy_or_anothers_is_refused(folder):
    with open_saved(folder, "sample"), pytest.raises(ValueError, match="in use"):
        arraynode.map(abs, [1], dir=folder)
    with pytest.raises(ValueError, match="holds other files"):
        arraynode.map(abs, [1], dir=folder.parent)


def test_the_commands_say_what_the_folder_is(folder):
    with pytest.raises(ValueError, match=r"arraynode\.map"):
        arraynode.Run.open(folder)


def test_only_what_failed_runs_again_and_an_edit_runs_all(tmp_path):
    paths, options = [tmp_path / "a", tmp_path / "b"], {"dir": tmp_path / "kept"}
    paths[0].write_text("first")
    with pytest.raises(FileNotFoundError):
        arraynode.map(lambda path: path.read_text(), paths, parallelism=1, **options)
    for path in paths:
        path.write_text("second")
    assert arraynode.map(lambda path: path.read_text(), paths, **options) == ["first", "second"]
    assert arraynode.map(lambda path: path.read_text()[0], paths, **options) == ["s", "s"]
