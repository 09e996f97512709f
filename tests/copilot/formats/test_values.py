from datetime import datetime, timedelta
from pathlib import Path

import pytest

from copilot.formats.types import Signature, parse_type
from copilot.formats.values import checked, from_text, map_files, to_text


@pytest.mark.parametrize(
    ("type", "text", "value"),
    [
        ("int", "\ufeff   42\r\n", 42),
        ("float", "1e3\n", 1000.0),
        ("bool", "TRUE", True),
        ("str", " 007 ", " 007 "),
        ("datetime", "2025-03-04 12:00", "2025-03-04T12:00:00Z"),
        ("datetime", "2025-03-04T12:00:00.5+02:00", "2025-03-04T12:00:00.500000+02:00"),
        ("duration", "1m30s", 90.0),
        ("duration", "100ns", 1e-7),
        ("duration", "100", 100.0),
        ("json", '{"a": [null, "é"]}', {"a": [None, "é"]}),
        ("json", "null", None),
        ("optional[int]", " ", None),
        ("optional[str]", "null", "null"),
        ("map[ list[optional[float]] ]", '{"a": [1, null]}', {"a": [1.0, None]}),
    ],
)
def test_text_gives_a_value_that_survives_being_written(type, text, value):
    type = parse_type(type)
    assert repr(from_text(text, type)) == repr(value)
    assert from_text(to_text(value, type), type) == value


@pytest.mark.parametrize(
    ("type", "text"),
    [
        *(("int", text) for text in ("", "1.0", "1_000", "1 2", "٣")),
        *(("float", text) for text in ("nan", "inf", "1e999", "1,5")),
        *(("json", text) for text in ("NaN", "[1e999]", "{", "[" * 65 + "1" + "]" * 65)),
        pytest.param("json", "[" * 100_000, id="deep"),
        *(("map[int]", text) for text in ('{"../a": 1}', '{"..": 1}', '{"": 1}', "[1]")),
        *(
            ("bool", "2"),
            ("datetime", "03/04/2025"),
            ("duration", "1x"),
            ("file", ""),
            ("list[int]", "[true]"),
        ),
    ],
)
def test_text_of_another_type_is_refused_in_one_short_line(type, text):
    with pytest.raises(ValueError, match=r"\A.{10,200}\Z"):
        from_text(text, parse_type(type))


def test_python_values_become_plain_json():
    assert checked((Path("a"),), parse_type("list[file]")) == ["a"]
    assert checked(timedelta(minutes=1), parse_type("duration")) == 60.0
    assert checked(datetime(2025, 3, 4), parse_type("datetime")) == "2025-03-04T00:00:00Z"


def test_map_files_reaches_every_path():
    type = parse_type("map[list[optional[dir]]]")
    assert map_files({"k": ["a", None]}, type, lambda path, kind: f"{kind} {path}") == {"k": ["dir a", None]}


@pytest.mark.parametrize("text", ["", "integer", "list", "list[]", "int[str]", "list[" * 9 + "int" + "]" * 9])
def test_a_bad_type_is_refused_with_its_name(text):
    with pytest.raises(ValueError, match="output 'n'"):
        Signature.parse({}, {"n": text})


@pytest.mark.parametrize("name", ["", "a.b", "a/b", "-a", "a ", "a\n", "{a}", "é" * 51])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="cannot be"):
        Signature.parse({name: "int"}, {})


def test_numpys_values_are_taken_as_plain_ones():
    import numpy

    assert checked(numpy.True_, parse_type("bool")) is True
    assert checked(numpy.arange(2, dtype="f4"), parse_type("list[float]")) == [0.0, 1.0]
