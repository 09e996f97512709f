import shutil
from pathlib import Path

import pytest

from copilot import storage
from copilot.formats.segments import BLOCK
from copilot.formats.table import ItemTable, start_table
from copilot.formats.types import Signature

SAMPLE = Path(__file__).parents[2] / "samples/item-table-v2"
INPUTS = Signature.parse({"word": "str", "k": "int"}, {}).inputs
SAMPLE_ROWS = [{"word": "a\nb", "k": 1}, {"word": "é", "k": 1}, None, {"word": "d", "k": 1}]


def words(indexes):
    return {index: {"word": str(index), "k": 1} for index in indexes}


def test_any_row_is_two_reads_however_the_rows_came(prefix, monkeypatch):
    table = start_table(prefix, INPUTS, {"k": 1})
    assert ItemTable(prefix).size == 0
    for part in (range(1), range(1, BLOCK + 2), range(BLOCK, BLOCK + 5)):
        table.add(words(part))
    assert list(ItemTable(prefix).rows()) == list(words(range(BLOCK + 5)).values())
    reads, read = [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda *given: reads.append(given) or read(*given))
    assert (table.run_of_rows(BLOCK + 3, BLOCK + 99), len(reads)) == (
        [*words([BLOCK + 3, BLOCK + 4]).values()],
        2,
    )


def test_equal_rows_that_were_stored_twice_read_from_any_place(prefix):
    table, pair = start_table(prefix, INPUTS, {"k": 1}), list(words([0, 1]).values())
    for first in (0, 2):
        table.add(dict(enumerate(pair, first)))
    assert list(table.rows_between(1, 3)) == pair[::-1]


def test_scattered_rows_cost_no_read_of_the_segments_between_them(prefix, monkeypatch):
    table = start_table(prefix, INPUTS, {"k": 1}, "upstream")
    for index in (0, 1, 2, 3, 5):
        table.add(words([index]))
    reads, read = [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda *given: reads.append(given) or read(*given))
    assert (dict(table.rows_at([0, 4, 5])), len(reads)) == (words([0, 5]) | {4: None}, 3)


def test_a_hole_is_filled_late_and_a_row_never_changes(prefix):
    table = start_table(prefix, INPUTS, {"k": 1}, "upstream")
    table.add(words([0, 2]))
    assert table.run_of_rows(0, 2) == [words([0])[0]]
    for absent in (-1, 1, 3, BLOCK):
        with pytest.raises(ValueError, match=f"no item {absent}"):
            table.row(absent)
    with pytest.raises(ValueError, match="item 2 differs"):
        table.add({1: {"word": "other"}, 2: {"word": "other"}})
    table.add(words([1]))
    assert list(table.rows_between(0, 4)) == [*words(range(3)).values(), None]


def test_the_sample_opens():
    assert list(ItemTable(str(SAMPLE)).rows_between(0, 4)) == SAMPLE_ROWS


def test_damage_is_never_another_row_or_a_hole(tmp_path):
    table = ItemTable(str(shutil.copytree(SAMPLE, tmp_path / "copy")))
    for path in (tmp_path / "copy/items").iterdir():
        data = path.read_bytes()
        flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
        for damaged in (
            *flipped,
            data[:-1],
            bytes(len(data)),
            data[len(data) // 4 :] + data[: len(data) // 4],
        ):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                list(table.rows_between(0, 4))
        path.write_bytes(data)
