"""Each limit that the docs state for items files and documents: the most that is read, and one more."""

import json

import pytest

from arraynode.items import structured, text_file
from arraynode.items.sources import from_file
from arraynode.items.yaml_file import read_document


@pytest.fixture
def save(tmp_path):
    def save(name, text):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return save


def nested(levels, core="1"):
    return "[" * levels + core + "]" * levels


def wide_sheet(width):
    return ",".join(f"c{n}" for n in range(width)) + "\n" + ",".join("1" * width)


def wide_object(width):
    return json.dumps({f"c{n}": 1 for n in range(width)})


@pytest.mark.parametrize(("name", "wide"), [("i.csv", wide_sheet), ("i.jsonl", wide_object)])
def test_an_item_has_at_most_16384_inputs(save, name, wide):
    assert len(next(from_file(save(name, wide(16_384)), {}).rows())) == 16_384
    with pytest.raises(ValueError, match="line 1: more than the limit of 16,384"):
        from_file(save(name, wide(16_385)), {})


def test_a_value_is_nested_at_most_64_deep(save):
    assert list(from_file(save("i.jsonl", nested(64)), {}).rows()) == [{"item": json.loads(nested(64))}]
    with pytest.raises(ValueError, match=r"line 1, .* nested at most 64 deep"):
        from_file(save("i.jsonl", nested(65)), {})


def test_json_that_is_too_large_to_hold_is_pointed_to_json_lines(save, monkeypatch):
    monkeypatch.setattr(structured, "MAX_JSON_BYTES", 5)
    assert list(from_file(save("i.json", "[1,2]"), {}).rows()) == [{"item": 1}, {"item": 2}]
    with pytest.raises(ValueError, match="use JSON Lines"):
        from_file(save("i.json", "[1, 2]"), {})


def test_blank_lines_count_toward_the_limit_on_lines(save, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_LINES", 3)
    assert list(from_file(save("i.txt", "\n\na\n"), {}).rows()) == [{"item": "a"}]
    with pytest.raises(ValueError, match="lines"):
        from_file(save("i.txt", "\n\n\n\na\n"), {})


def test_a_document_has_at_most_a_mebibyte(save):
    with pytest.raises(ValueError, match="limit"):
        read_document(save("d.yaml", "#" * (1 << 20) + "\n"), "a document")


def test_the_nesting_of_a_document_counts_what_its_aliases_stand_for(save):
    def chained(levels):
        return save("d.yaml", f"a: &a {nested(32)}\nb: {nested(levels - 33, '*a')}\n")

    assert read_document(chained(64), "a document")["b"] == json.loads(nested(63))
    with pytest.raises(ValueError, match="line 1: nested more than 64 deep"):
        read_document(chained(65), "a document")
