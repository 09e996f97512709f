import shutil
from pathlib import Path

import pytest

from copilot import storage
from copilot.formats.table import MAX_ROW_BYTES, ItemTable, table_digest, write_table
from copilot.formats.types import Signature

SAMPLE = Path(__file__).parents[2] / "samples" / "item-table"
INPUTS = Signature.parse({"word": "str", "ks": "list[int]"}, {}).inputs
CONSTANTS = {"ks": [1, 2]}
ROWS = [{"word": word} for word in ("a\nb", "é", "\udcff")]
ITEMS = [row | CONSTANTS for row in ROWS]


def test_rows_come_back_with_the_constants(prefix):
    write_table(prefix, INPUTS, CONSTANTS, iter(ROWS))
    table = ItemTable(prefix)
    assert [table.row(index) for index in range(table.size)] == list(table.rows()) == ITEMS
    assert table.digest == table_digest(dict(reversed(INPUTS.items())), CONSTANTS, ROWS)
    with pytest.raises(ValueError, match="no item 3"):
        table.row(3)


def test_a_table_may_be_empty(prefix):
    assert list(write_table(prefix, INPUTS, CONSTANTS, []).rows()) == []


def test_the_digest_covers_types_constants_and_order():
    retyped = Signature.parse({"word": "file", "ks": "list[int]"}, {}).inputs
    tables = [(INPUTS, CONSTANTS, ROWS), (retyped, CONSTANTS, ROWS), (INPUTS, {"ks": []}, ROWS)]
    assert len({table_digest(*table) for table in [*tables, (INPUTS, CONSTANTS, ROWS[::-1])]}) == 4


def test_one_row_costs_the_same_bytes_in_a_thousand_and_a_million(tmp_path, monkeypatch):
    read_bytes, costs = storage.read_bytes, []

    def counting(*args):
        costs.append(len(data := read_bytes(*args)))
        return data

    for size in (1000, 1_000_000):
        write_table(f"{tmp_path}/{size}", INPUTS, CONSTANTS, ({"word": f"{i:07}"} for i in range(size)))
    monkeypatch.setattr(storage, "read_bytes", counting)
    for size in (1000, 1_000_000):
        assert ItemTable(f"{tmp_path}/{size}").row(size - 1)["word"] == f"{size - 1:07}"
    assert costs[:3] == costs[3:]


def test_a_table_that_was_not_finished_is_absent(prefix):
    with pytest.raises(ValueError, match="item 3 is over 16 MiB"):
        write_table(prefix, INPUTS, CONSTANTS, [*ROWS, {"word": "a" * MAX_ROW_BYTES}])
    with pytest.raises(FileNotFoundError):
        ItemTable(prefix)


@pytest.mark.parametrize("name", ["items.json", "items.rows", "items.index"])
def test_any_flipped_bit_or_lost_end_is_noticed(name, tmp_path):
    write_table(str(tmp_path), INPUTS, CONSTANTS, ROWS)
    data = (tmp_path / name).read_bytes()
    for at in range(len(data) - 1):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            (tmp_path / name).write_bytes(damaged)
            with pytest.raises(ValueError, match="item table"):
                [ItemTable(str(tmp_path)).row(index) for index in range(3)]


def test_an_intact_row_of_another_item_or_table_is_refused(tmp_path):
    table = write_table(str(tmp_path), INPUTS, CONSTANTS, ROWS)
    index = tmp_path / "items.index"
    index.write_bytes(index.read_bytes()[:16] * 3)
    with pytest.raises(ValueError, match="item 1 fails its checksum"):
        table.row(1)
    write_table(str(tmp_path), INPUTS, CONSTANTS, ROWS[::-1])
    with pytest.raises(ValueError, match="item 0 fails its checksum"):
        list(table.rows())


def test_the_sample_opens_and_a_newer_one_is_refused(tmp_path):
    assert list(ItemTable(str(SAMPLE)).rows()) == ITEMS
    header = shutil.copytree(SAMPLE, tmp_path / "newer") / "items.json"
    header.write_text(header.read_text().replace('"version":1', '"version":3'))
    with pytest.raises(ValueError, match="has version 3"):
        ItemTable(str(header.parent))


def test_a_run_of_rows_is_cut_short_where_the_rows_are_large(prefix):
    rows = [{"text": letter * 400_000} for letter in "abcd"] + [{"text": "e" * 2_000_000}]
    table = write_table(prefix, Signature.parse({"text": "str"}, {}).inputs, {}, rows)
    assert table.run_of_rows(1, 4) == rows[1:3]
    assert table.run_of_rows(4, 4) == rows[4:]
