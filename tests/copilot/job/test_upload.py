import subprocess

import pytest

from copilot import storage
from copilot.command.placeholders import Command
from copilot.formats.records import decode, encode, resolve_outputs
from copilot.formats.types import Signature
from copilot.job import outputs
from copilot.job.download import download_inputs
from copilot.job.outputs import BadOutput
from copilot.job.upload import expected_folders, upload_outputs


@pytest.fixture
def task(tmp_path):
    """Runs a script in the outputs folder of a task with one output, x, and gives that output."""

    def run(type, script, prefix=str(tmp_path / "prefix"), folder=tmp_path / "out", move=False):
        signature, argv = Signature.parse({}, {"x": type}), ["sh", "-ec", script]
        for name in ("", *expected_folders(signature.outputs, argv)):
            (folder / name).mkdir(parents=True, exist_ok=True)
        rendered = Command(argv, signature).render({}, index=3, outputs_dir=str(folder))
        subprocess.run(rendered, cwd=folder, check=True)
        commit = upload_outputs(folder, signature.outputs, prefix, 3, 1, move=move)
        return resolve_outputs(decode(encode(commit)), signature.outputs, prefix, 3, 1)["x"]

    return run


@pytest.mark.parametrize(
    ("type", "script", "value"),
    [
        ("int", r"printf '\357\273\277   42\r\n' > x", 42),
        ("int", r"printf '\377\3767\000' > x.txt", 7),
        ("int", "echo 1 > x; echo 2 > x.bak", 1),
        ("str", r"printf ' a\n\r\n' > x", " a\n"),
        ("optional[int]", ":", None),
        ("optional[dir]", ":", None),
        ("list[file]", ":", []),
        ("list[int]", "echo [1, 2] > {{outputs.x}}", [1, 2]),
        ("list[int]", "for i in $(seq 0 10); do echo $i > {{outputs.x}}/$i; done", list(range(11))),
        ("list[optional[int]]", "mkdir x; echo 5 > x/2.txt", [None, None, 5]),
        ("map[list[bool]]", "mkdir -p x/a; echo true > x/a/0; echo [] > x/b.c", {"a": [True], "b.c": []}),
    ],
)
def test_values_are_read_from_files(task, type, script, value):
    assert task(type, script) == value


@pytest.mark.parametrize("move", [False, True])
def test_files_keep_their_names_in_natural_order(task, prefix, move):
    script = "cd x; echo a > 'p[2]*.txt'; echo b > 'p[10]*.gz'; ln -s 'p[2]*.txt' é"
    urls = task("list[file]", script, prefix, move=move)
    assert urls == [f"{prefix}/3/1/outputs/x/{name}" for name in ("p[2]*.txt", "p[10]*.gz", "é")]
    assert [storage.read_bytes(url) for url in urls] == [b"a\n", b"b\n", b"a\n"]


@pytest.mark.parametrize("making", ["", "mkdir {{outputs.x}};", 'mkdir -p "{{outputs.x}}"/ &&'])
def test_a_folder_can_be_written_into_with_or_without_mkdir(task, making):
    assert list(task("map[file]", making + " touch {{outputs.x}}/a.txt")) == ["a.txt"]


def test_a_dir_comes_back_whole_and_without_an_interrupted_uploads_files(task, prefix, tmp_path):
    task("dir", "touch x/stale", prefix, tmp_path / "first")
    url = task("dir", "mkdir -p x/a/empty; touch x/a/.f; ln -s a x/b", prefix, move=True)
    download_inputs({"d": url}, Signature.parse({"d": "dir"}, {}).inputs, tmp_path / "in")
    found = {str(path.relative_to(tmp_path / "in/d")) for path in (tmp_path / "in/d").rglob("*")}
    assert found == {"a", "a/empty", "a/.f", "b", "b/empty", "b/.f"}


def test_a_name_that_is_not_utf8_survives_the_record(task):
    [url] = task("list[file]", r"""echo a > "x/$(printf '\377')" """)
    assert storage.read_bytes(url) == b"a\n"


def test_a_moved_file_is_not_shared_with_its_hard_link(task, tmp_path):
    url = task("file", "echo a > ../input; ln ../input x.txt", move=True)
    (tmp_path / "input").write_text("changed")
    assert storage.read_bytes(url) == b"a\n"


@pytest.mark.parametrize(
    ("type", "script", "fault"),
    [
        ("file", "touch xy", "is missing"),
        ("file", "touch x.a x.b", "is ambiguous"),
        ("file", "mkdir x", "is not a file"),
        ("dir", "touch x.txt", "is not a dir"),
        ("int", "echo many > x", "is not an int"),
        ("float", "echo nan > x", "is not a float"),
        ("str", r"printf '\377' > x", "is not a str"),
        ("list[int]", "mkdir x; echo 1 | tee x/0 > x/2", "is not a list[int]"),
        ("list[int]", "mkdir x; echo 1 | tee x/0 > x/a", "is not a list[int]"),
        ("list[file]", "echo '[\"a\"]' > x.json", "is not a list[file]"),
        ("file", "touch ../outside; ln -s ../outside x", "leads out of the outputs folder"),
        ("dir", "touch x/a; ln -s ../.. x/up", "leads out of the outputs folder"),
        ("file", "cd ..; mv out other; ln -s other out; touch out/x", "leads out of the outputs folder"),
        ("dir", "ln -s . x/self", "has a broken link"),
        ("file", "ln -s x x", "has a broken link"),
        ("int", "mkfifo x", "is not a regular file"),
        ("str", "truncate -s 17M x", "is too large"),
        ("dir", "mkdir -p x/$(seq -s / 70)", "is nested too deeply"),
        ("dir", "cd x; touch $(seq 101)", "has too many files"),
        ("list[optional[int]]", "mkdir x; echo 1 > x/99999999999", "has too many files"),
    ],
)
def test_a_bad_output_is_named_and_nothing_is_stored(task, type, script, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_ENTRIES", 100)
    with pytest.raises(BadOutput) as refusal:
        task(type, script)
    assert refusal.value.record.cause == f"output 'x' {fault}"
    assert not (tmp_path / "prefix").exists()
