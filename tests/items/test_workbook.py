import zipfile

import openpyxl
import pytest
import xlsxwriter

from arraynode.items.sources import from_file
from arraynode.items.text_file import ReadingOptions


@pytest.fixture
def path(tmp_path):
    return tmp_path / "i.xlsx"


def read(path, *used):
    return list(from_file(path, {}, used, ReadingOptions(used=used)).rows())


def write(path, fill, header=("id", "v")):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row("A2", header)
        sheet.write_column("A3", ["a", "b"])
        fill(book, sheet)


def by_hand(book, sheet):
    book.set_calc_mode("manual")
    sheet.write("B4", "=1+1")


NO_VALUE = {
    "formula": lambda book, sheet: sheet.write("B4", "=1+1"),
    "date": lambda book, sheet: sheet.write("B4", "=TODAY()", book.add_format({"num_format": "yyyy-mm-dd"})),
    "blank": lambda book, sheet: sheet.write_formula("B4", "=1+1", None, ""),
    "array": lambda book, sheet: sheet.write_array_formula("B4:B5", "{=A3:A4}"),
    "by hand": by_hand,
    "error": lambda book, sheet: sheet.write_formula("B4", "=1/0", None, "#DIV/0!"),
}


@pytest.mark.parametrize("kind", NO_VALUE)
def test_a_cell_with_no_value_is_refused_in_a_used_column_and_costs_only_an_unused_one(path, caplog, kind):
    write(path, NO_VALUE[kind])
    with pytest.raises(
        ValueError, match=r"column 'v': the (formula in B4 has no value|cell B4 holds the error)"
    ):
        read(path, "id", "V")
    assert read(path, "id") == [{"id": "a"}, {"id": "b"}]
    assert "the column 'v' is left out" in caplog.text


def test_an_array_formula_that_was_never_computed_leaves_no_zero_in_the_next_column(path):
    write(path, lambda book, sheet: sheet.write_array_formula("B3:C3", "{=A3:A4}"), ["id", "v", "w"])
    with pytest.raises(ValueError, match="column 'w': the formula in B3"):
        read(path, "w")


def test_what_openpyxl_saves_has_no_results_either(path):
    book = openpyxl.Workbook()
    for row in (["id", "v", "w"], ["a", "=1+1", "#N/A"]):
        book.active.append(row)
    book.save(path)
    assert read(path, "id") == [{"id": "a"}]
    for name, cell in (("v", "B2"), ("w", "C2")):
        with pytest.raises(ValueError, match=cell):
            read(path, name)


def test_a_title_may_be_a_formula_and_text_may_look_like_an_error(path):
    def fill(book, sheet):
        sheet.write("A1", "=TODAY()")
        sheet.write_string("B3", "#N/A")
        sheet.write("B4", 0)

    write(path, fill)
    assert read(path, "id", "v") == [{"id": "a", "v": "#N/A"}, {"id": "b", "v": "0"}]


AS_EXCEL = b'<calcPr calcId="191029"/>'
AS_LIBREOFFICE = b'<calcPr iterateCount="100" refMode="A1" iterate="false" iterateDelta="0.0001"/>'


@pytest.mark.parametrize("settings", [AS_EXCEL, AS_LIBREOFFICE, b""])
def test_a_formula_that_a_spreadsheet_computed_to_zero_is_read(path, tmp_path, settings):
    write(tmp_path / "new.xlsx", lambda book, sheet: sheet.write_column("B3", ["=1-1", "=2-2"]))
    with zipfile.ZipFile(tmp_path / "new.xlsx") as new, zipfile.ZipFile(path, "w") as saved:
        for name in new.namelist():
            saved.writestr(
                name, new.read(name).replace(b'<calcPr calcId="124519" fullCalcOnLoad="1"/>', settings)
            )
    assert [row["v"] for row in read(path, "v")] == ["0", "0"]


def test_a_merged_cell_gives_its_value_to_each_row_and_column_but_a_title_stays_one(path):
    def fill(book, sheet):
        sheet.merge_range("A1:C1", "Samples")
        sheet.merge_range("B3:B4", "control")
        sheet.write_column("A5", ["c", "d"])
        sheet.merge_range("B5:C6", 7)
        for column, text in zip("ABC", "efg", strict=True):
            sheet.merge_range(f"{column}7:{column}8", text)

    write(path, fill, ["id", "v", "w"])
    found = [list(row.values()) for row in read(path, "v")]
    assert found == [
        ["a", "control", ""],
        ["b", "control", ""],
        ["c", "7", "7"],
        ["d", "7", "7"],
        ["e", "f", "g"],
    ]
