import io
import os
import sys
import threading

import pytest

from arraynode.items import text_file
from arraynode.items.sources import from_file
from arraynode.items.streamed import from_stream
from tests.waiting import until


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(reader))
        yield writer


@pytest.mark.parametrize(
    ("name", "data", "types", "wanted"),
    [
        ("a.txt", b"\none\r\n\n two \n[INFO] x", {}, ["item"]),
        ("a.txt", b"[INFO] x\n[1]\n", {}, []),
        ("a.txt", b"one\ntwo\n", {}, ["item", "slot"]),
        ("a.txt", "é\nü\n".encode("utf-16"), {}, []),
        ("a.csv", b'\xef\xbb\xbfName;N\n"a\nb";1\nc;2\n', {"n": "int"}, ["name"]),
        ("a.csv", b'sep=|\n"a\nb"|c\n1|2\n', {}, []),
        ("a.csv", b",x\n0,a\n1,b\n", {}, ["x"]),
        ("a", b"x\ty\n1\t2\n", {}, ["x"]),
        ("a", b'{"x": 1, "y": [1]}\n{"x": 2, "y": 3}\n', {}, ["x"]),
        ("a", b'{"x": [1]}\n{"x": [2]}\n', {}, ["x"]),
        ("a", b'{"x": 1}\n{"x": 2.5, "y": 3}\n', {"x": "float", "y": "optional[int]"}, ["x"]),
        ("a.jsonl", b"[1]\n[2, 3]\n", {}, []),
        ("a.csv", b"", {"x": "int"}, ["x"]),
        ("a", b"\n", {}, ["item"]),
    ],
)
def test_a_stream_gives_what_the_whole_file_gives(tmp_path, name, data, types, wanted):
    (tmp_path / name).write_bytes(data)
    whole, stream = (read(tmp_path / name, types, wanted) for read in (from_file, from_stream))
    assert (stream.inputs, repr(list(stream.rows()))) == (whole.inputs, repr(list(whole.rows())))


@pytest.mark.parametrize(
    ("name", "data", "wanted", "taken", "message"),
    [
        ("a", b'{"x": 1}\n{"x": "2"}\n', ["x"], 1, "line 2, input 'x'.*--input x:json"),
        ("a", b'{"x": 1.5}\n{"x": 2}\n', ["x"], 1, "line 2, input 'x'.*--input x:"),
        ("a", b'{"x": 1}\n{"x": null}\n', ["x"], 1, r"line 2.*--input x:optional\[int\]"),
        ("a", b'{"x": 1}\n{"x": 2, "y": 3}\n', ["x"], 1, "line 2, input 'y': the first item lacks it"),
        ("a", b'{"x": 1}\n5\n', ["x"], 1, "line 2: either every item"),
        ("a", b'{"x": [1, 2]}\n', ["x"], 1, "line 1: a JSON document"),
        ("a", b"one\ntwo\ncaf\xe9\n", [], 2, "line 3: the text is not UTF-8"),
        ("a.csv", b"x,y\n1,2\n3\n", ["x"], 1, "line 3.*1 of 2 cells"),
        ("a.csv", b"Title\n\nx,y\n1,2\n", [], 0, "line 3"),
        ("a.csv", b"Title\n\nx,y\n1,2\n", ["x"], 0, "line 1: .* no 'x'; start with a header"),
        ("a.json", b"[1]", [], 0, "cannot be streamed"),
        ("a", b"[1, 2]\n", [], 0, "cannot be streamed"),
        ("a", b'[{"x": 1},\n{"x": 2}]\n', [], 0, "cannot be streamed"),
        ("a", b'{\n"x": [1]}\n', [], 0, "cannot be streamed"),
        ("a", b"\x1f\x8b\x08\n", [], 0, "Compressed file ended"),
    ],
)
def test_what_the_first_line_did_not_settle_is_named(tmp_path, name, data, wanted, taken, message):
    (tmp_path / name).write_bytes(data)
    rows = []
    with pytest.raises(ValueError, match=message):
        rows.extend(from_stream(tmp_path / name, {}, wanted).rows())
    assert len(rows) == taken


@pytest.mark.parametrize(
    ("head", "line", "name"),
    [(b"a\n", b"b\n", "item"), (b"x,y\n", b"b,2\n", "x"), (b'{"x":"a"}\n', b'{"x":"b"}\n', "x")],
)
def test_no_row_waits_for_the_next_line(pipe, head, line, name):
    pipe.write(head)
    rows = from_stream("-", {}, [name]).rows()
    if b"a" in head:
        assert next(rows)[name] == "a"
    pipe.write(line)
    assert next(rows)[name] == "b"


def test_a_title_is_named_before_the_types_that_it_lacks(pipe):
    pipe.write(b"Title\n")
    with pytest.raises(ValueError, match="no 'x'; start with a header"):
        from_stream("-", {"x": "int"})


def test_a_silent_pipe_that_does_not_block_has_not_ended(pipe):
    os.set_blocking(sys.stdin.fileno(), False)
    threading.Timer(0.05, pipe.write, [b"late\n"]).start()
    assert next(from_stream("-", {}).rows()) == {"item": "late"}


def test_a_pipe_that_stays_open_gets_one_line_that_names_the_flag(pipe, monkeypatch, caplog):
    monkeypatch.setattr(text_file, "SLOW_PIPE_SECONDS", 0)
    pipe.write(b"a\n")
    threading.Thread(target=lambda: (until(lambda: caplog.messages), pipe.close())).start()
    assert list(from_file("-", {}).rows()) == [{"item": "a"}]
    (message,) = caplog.messages
    assert "--stream" in message
