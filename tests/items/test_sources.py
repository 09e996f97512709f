import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest

from arraynode.items import item_files, structured, text_file
from arraynode.items.sources import from_file, from_glob, from_lists, from_range, read_constants


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def lone(items):
    return [row["item"] for row in items.rows()]


def test_a_range_counts_from_zero_in_the_type_asked_for():
    assert lone(from_range(3, {})) == [0, 1, 2]
    assert lone(from_range(2, {"item": "str"})) == ["0", "1"]
    assert lone(from_range(0, {})) == []


@pytest.mark.parametrize(
    ("size", "types", "message"),
    [
        (10_000_001, {}, "more than 10,000,000 items"),
        (-1, {}, "cannot have -1"),
        (1, {"item": "file"}, "cannot be file"),
        (1, {"itme": "int"}, "'itme' has a type, but is not an input; the nearest is 'item'"),
    ],
)
def test_a_bad_range_is_refused(size, types, message):
    with pytest.raises(ValueError, match=message):
        from_range(size, types)


def test_a_glob_gives_sorted_files_or_folders_as_the_pattern_spells_them():
    for name in ("b.txt", "a [1].txt", "sub/deep/c.txt", "folder.txt/x"):
        save(name)
    assert lone(from_glob("**/*.txt", {})) == ["a [1].txt", "b.txt", "sub/deep/c.txt"]
    assert lone(from_glob("./*", {"item": "dir"})) == ["./folder.txt", "./sub"]
    with pytest.raises(ValueError, match=r"no file matches '\*\.gz'"):
        from_glob("*.gz", {})


def test_lists_are_zipped_and_must_be_equally_long():
    items = from_lists({"a": [1, 2], "b": ["x", None]}, {})
    assert items.inputs == {"a": "int", "b": "optional[str]"}
    assert list(items.rows()) == [{"a": 1, "b": "x"}, {"a": 2, "b": None}]
    with pytest.raises(ValueError, match="'a' has 2 values and 'b' has 1"):
        from_lists({"a": [1, 2], "b": [1]}, {})


AWKWARD = ["a,b", "{{index}}", "[x]", " a b ", "it's", '"q"', "$(touch x)", "-rf", "007", "a\tb", "x\u2028y"]


@pytest.mark.parametrize("wanted", [[], ["item"]])
@pytest.mark.parametrize("first", AWKWARD)
def test_plain_lines_stay_as_they_are(first, wanted):
    lines = [first, *AWKWARD]
    assert lone(from_file(save("list", "\r\n".join(lines) + "\n\n"), {}, wanted)) == lines
    assert lone(from_file(save("one", first), {}, wanted)) == [first]


@pytest.mark.parametrize("text", ["a,b\n1,2\n", '{"a": "1", "b": "2"}\n', '[\n{"a": "1", "b": "2"}\n]'])
def test_with_no_extension_the_names_in_use_decide_the_format(text):
    assert list(from_file(save("list", text), {}, ["a"]).rows()) == [{"a": "1", "b": "2"}]


def test_lines_of_json_stay_text_for_a_task_that_uses_item():
    assert lone(from_file(save("list", '{"a": 1}\n{"a": 2}\n'), {}, ["item"])) == ['{"a": 1}', '{"a": 2}']


@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
def test_standard_input_can_be_read_twice_and_its_paths_are_relative_to_here(path):
    save("a.txt")
    code = (
        "from arraynode.items.sources import from_file\n"
        f"items = from_file({path!r}, {{'item': 'file'}})\n"
        "print([*items.rows(), *items.rows()])"
    )
    ran = subprocess.run([sys.executable, "-c", code], input=b"a.txt\n", capture_output=True, check=True)
    assert ran.stdout.decode().strip() == str([{"item": "a.txt"}] * 2)


def test_a_pipe_that_never_ends_is_refused():
    with (
        subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless,
        pytest.raises(ValueError, match="the limit is 10,000,000 items"),
    ):
        from_file(f"/dev/fd/{endless.stdout.fileno()}", {})


def test_a_named_pipe_is_read_once():
    os.mkfifo("pipe.csv")
    writer = threading.Thread(target=save, args=("pipe.csv", "a\n1\n"))
    writer.start()
    items = from_file("pipe.csv", {})
    writer.join()
    assert list(items.rows()) == list(items.rows()) == [{"a": "1"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("i.json", '[{"n": 1, "s": "007", "x": [1]}, {"s": "b", "n": 2, "x": 2.5}]'),
        ("i.json", '\ufeff{"n": [1, 2], "s": ["007", "b"], "x": [[1], 2.5]}'),
        ("i.json", '{"n": 1, "s": "007", "x": [1]}\n{"n": 2, "s": "b", "x": 2.5}'),
        ("i.jsonl", '{"n": 1, "s": "007", "x": [1]}\r\n\r\n{"n": 2, "s": "b", "x": 2.5}'),
        ("i.jsonl", '[\n{"n": 1, "s": "007", "x": [1]},\n{"n": 2, "s": "b", "x": 2.5}]'),
    ],
)
def test_json_values_keep_their_types(name, text):
    items = from_file(save(name, text), {})
    assert items.inputs == {"n": "int", "s": "str", "x": "json"}
    assert list(items.rows()) == [{"n": 1, "s": "007", "x": [1]}, {"n": 2, "s": "b", "x": 2.5}]


def test_json_values_take_a_declared_type():
    assert lone(from_file(save("i.json", '[1, "2", 3.0]'), {"item": "int"})) == [1, 2, 3]
    items = from_file(save("i.json", '[{"a": 1}, {}]'), {"a": "optional[int]"})
    assert list(items.rows()) == [{"a": 1}, {"a": None}]


@pytest.mark.parametrize("name", ["e.csv", "e.json", "e.jsonl", "e.txt"])
def test_an_empty_file_has_no_items_and_the_inputs_in_use(name):
    items = from_file(save(name, "\n"), {"n": "int"}, ["a"])
    assert (items.inputs, list(items.rows())) == ({"a": "str", "n": "int"}, [])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("i.json", "[1,\n2 3]", "i.json, line 2, column 3: not valid JSON"),
        ("i.json", '{"a": [1], "b": []}', "'a' has 1 values and 'b' has 0"),
        ("i.json", "3", "must hold an array"),
        ("i.json", '[{"a": 1, "a": 2}]', "'a' is repeated"),
        ("i.json", '[{"a": 1}, 2]', "item 1: either every item is an object"),
        ("i.json", "[NaN]", "item 0, input 'item': nan is not a float"),
        ("i.json", '["a\\u0000"]', "item 0, input 'item': text cannot hold a NUL"),
        ("i.json", '["\\ud800"]', "surrogate"),
        pytest.param("i.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("i.jsonl", '{"a": 1}\n\n{"b": 1}', "line 1, input 'b': it is missing"),
        ("i.txt", "a\0b\0", "line 1: text cannot hold a NUL"),
        ("i.txt", b"a\n" + "Привет".encode("cp1251"), "line 2: .* unknown encoding"),
        ("i.txt", "é\n".encode() + "é\n".encode("cp1252"), "line 2: .* mixed"),
        ("i.xlsx", b"PK\x03\x04", "cannot read i.xlsx as an .xlsx workbook"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(name, text, message):
    with pytest.raises(ValueError, match=message):
        from_file(save(name, text), {})


def test_a_missing_items_file_is_named():
    with pytest.raises(ValueError, match=r"cannot read items from no\.csv: No such file"):
        from_file("no.csv", {})


def test_paths_are_relative_to_the_items_file_and_urls_are_left_alone(tmp_path):
    save("in/sub/a.txt")
    sheet = save("in/i.csv", f"f\nsub/a.txt\nsub\\a.txt\n{tmp_path}/in/sub/a.txt\ns3://bucket/k\n")
    paths = [row["f"] for row in from_file(sheet, {"f": "file"}).rows()]
    assert paths == ["in/sub/a.txt", "in/sub/a.txt", f"{tmp_path}/in/sub/a.txt", "s3://bucket/k"]


def test_paths_are_checked_before_the_items_are_returned():
    save("in/a")
    with pytest.raises(ValueError, match=r"line 1, input 'f': no such file: 'in/b'"):
        from_file(save("in/i.jsonl", '{"f": ["a", "b"]}'), {"f": "list[file]"})
    with pytest.raises(ValueError, match="line 1: 'in/a' is not a folder"):
        from_file(save("in/i.txt", "a"), {"item": "dir"})


@pytest.mark.parametrize(("name", "header"), [("i.txt", ""), ("i.csv", "item\n"), ("i.jsonl", "")])
def test_too_many_items_are_refused_before_their_values_are_checked(name, header, monkeypatch):
    monkeypatch.setattr(item_files, "MAX_ITEMS", 3)
    monkeypatch.setattr(structured, "MAX_ITEMS", 3)
    assert lone(from_file(save(name, header + "1\n\n" * 3), {"item": "int"})) == [1, 1, 1]
    with pytest.raises(ValueError, match="more than 3 items"):
        from_file(save(name, header + "x\n" * 4), {"item": "int"})


def test_a_line_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="line 2: longer than the limit"):
        from_file(save("i.txt", "a\n" + "x" * (text_file.MAX_LINE_CHARS + 1)), {})


def test_a_large_sheet_is_never_held_whole():
    save("i.csv", "a,b\n" + f"{'x' * 1000},1\n" * 20_000)
    tracemalloc.start()
    try:
        assert sum(row["b"] for row in from_file("i.csv", {"b": "int"}).rows()) == 20_000
        assert tracemalloc.get_traced_memory()[1] < os.path.getsize("i.csv") / 3
    finally:
        tracemalloc.stop()


def test_constants_are_text_unless_typed():
    inputs, values = read_constants({"a": "007", "b": "[1, 2]"}, {"b": "list[int]"})
    assert (inputs, values) == ({"a": "str", "b": "list[int]"}, {"a": "007", "b": [1, 2]})
    with pytest.raises(ValueError, match="constant 'f': no such file: 'gone'"):
        read_constants({"f": "gone"}, {"f": "file"})


@pytest.mark.parametrize(
    ("link", "pattern", "types"),
    [
        ("in/a/b.fq", "in/a/*.fq", {}),
        ("in/a/b.fq", "**/*.fq", {"item": "str"}),
        ("in/a/b.fq", "in/**", {}),
        ("in/b", "in/*/*.fq", {}),
        ("in/b", "in/*/", {"item": "dir"}),
        ("in/b", "in/b/*.fq", {}),
    ],
)
@pytest.mark.parametrize("is_loop", [False, True])
def test_a_glob_that_matches_a_broken_link_names_it(link, pattern, types, is_loop):
    save("in/a/a.fq")
    Path(link).symlink_to(Path(link).name if is_loop else "gone")
    with pytest.raises(ValueError, match=f"'{link}' is a broken link"):
        from_glob(pattern, types)


def test_a_broken_link_that_only_a_double_star_fits_gets_a_note(caplog):
    save("in/a.fq")
    Path("in/b.fq").symlink_to("a.fq")
    Path("in/run2").symlink_to("gone")
    assert (lone(from_glob("in/*.fq", {})), caplog.messages) == (["in/a.fq", "in/b.fq"], [])
    assert lone(from_glob("in/**/*.fq", {})) == ["in/a.fq", "in/b.fq"]
    assert "'in/run2' is a broken link" in caplog.text
