"""gzip, workbooks and Parquet."""

import gzip
import io
import subprocess
import sys
import zipfile
from datetime import date, datetime, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from arraynode.items.sources import from_file
from arraynode.items.text_file import ReadingOptions

TEXTS = [" a ", "007", "1.10", "NA", "12345678901234567890123", 'say "x", y', "a\nb", "TRUE", "é"]


@pytest.fixture
def read(tmp_path):
    def rows(name, data, types=None, wanted=("v",)):
        (tmp_path / name).write_bytes(data)
        return list(from_file(tmp_path / name, types or {}, wanted).rows())

    return rows


def workbook(rows, edit=lambda xml: xml, sheets=()):
    book, saved, edited = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for name in sheets:
        book.create_sheet(name, 0).append([name])
    book.save(saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith("sheet1.xml") else old.read(name))
    return edited.getvalue()


def table(**columns):
    saved = io.BytesIO()
    parquet.write_table(pa.table(columns), saved, compression="zstd", store_schema=False)
    return saved.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [("i.csv.gz", "item\né\n"), ("i.JSON.GZ", '["é"]'), ("i.jsonl.gz", '"é"\n'), ("no-extension", "é\n")],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_any_text_may_be_compressed(read, name, text, encoding):
    data = text.encode(encoding)
    assert read(name, gzip.compress(data[:2]) + gzip.compress(data[2:]), wanted=["item"]) == [{"item": "é"}]


def test_text_arrives_as_it_is_in_the_file(read):
    rows = [{"v": text} for text in TEXTS]
    assert read("i.xlsx", workbook([["v"], *([text] for text in TEXTS)])) == rows
    assert read("i.parquet", table(v=TEXTS)) == rows
    assert read("i.csv", b'v\r\n"a\r\nb\rc\nd"\r\n') == [{"v": "a\r\nb\rc\nd"}]


def test_a_workbook_gives_values_as_text_whatever_size_it_states(read, caplog):
    cells = [7, 1.5, True, date(2025, 3, 4), datetime(2025, 3, 4, 5, 6), timedelta(seconds=90), None]
    rows = [["Title"], [], ["id", "v"], *(["x", cell] for cell in cells)]
    data = workbook(rows, lambda xml: xml.replace(b'ref="A1:B10"', b'ref="A1:A2"'), sheets=["Other"])
    texts = ["7", "1.5", "TRUE", "2025-03-04", "2025-03-04T05:06:00", "90", ""]
    assert [row["v"] for row in read("i.xlsx", data)] == texts
    assert "only the sheet 'Sheet' is read, of 2" in caplog.messages[0]


def test_a_comment_in_a_workbook_may_hold_a_comma(tmp_path):
    (tmp_path / "i.xlsx").write_bytes(workbook([["v"], ["# a, b"], ["c"]]))
    assert list(from_file(tmp_path / "i.xlsx", {}, ["v"], ReadingOptions(comment="#")).rows()) == [{"v": "c"}]


def test_a_formula_gives_its_saved_result_or_is_refused(read):
    rows = [["v"], ["=1+1"]]
    saved = workbook(rows, lambda xml: xml.replace(b"<v />", b"<v>2</v>").replace(b"<v></v>", b"<v>2</v>"))
    assert read("i.xlsx", saved) == [{"v": "2"}]
    with pytest.raises(ValueError, match="the formula in A2 has no value"):
        read("i.xlsx", workbook(rows))


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ([2**63 - 1, None], [2**63 - 1, None]),
        (pa.array([0.1], "float32"), [0.1]),
        ([Decimal("1.10"), Decimal("0.00")], ["1.10", "0.00"]),
        ([Decimal("0.00000001")], ["0.00000001"]),
        ([datetime(2025, 3, 4, 5, 6)], ["2025-03-04T05:06:00"]),
        ([[{"a": "b"}]], [[{"a": "b"}]]),
    ],
)
def test_parquet_keeps_its_values(read, column, values):
    assert [row["v"] for row in read("i.parquet", table(v=column))] == values


@pytest.mark.parametrize("data", [gzip.compress(b"v\n1\n"), workbook([["v"], [1]]), table(v=[1])], ids="gxp")
def test_a_file_that_is_cut_short_is_refused(read, data):
    with pytest.raises(ValueError, match=r"cannot (read|unpack) \S*cut|cut short"):
        read("cut", data[:-3])


@pytest.mark.parametrize(
    ("module", "data"), [("openpyxl", workbook([])), ("pyarrow", table(v=[1]))], ids="xp"
)
def test_the_missing_extra_is_named(read, monkeypatch, module, data):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "arraynode.items.parquet", raising=False)
    with pytest.raises(ValueError, match=r"pip install 'arraynode\[tables\]'"):
        read("i", data)


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(pa.repeat(0, times), [text])


BOMBS = {
    "lines.txt.gz": lambda: gzip.compress(b"\r" * 2**20) * 4000,
    "line.csv.gz": lambda: gzip.compress(b"," * 2**20) * 4000,
    "large.xlsx": lambda: workbook([["v"]], lambda xml: xml + b" " * 2**27),
    "far.xlsx": lambda: workbook([["v"]], lambda xml: xml.replace(b'<row r="1"', b'<row r="4000000000"')),
    "rows.parquet": lambda: table(v=pa.nulls(10_000_001)),
    "text.parquet": lambda: table(v=repeated("x" * 2**21, 100_000)),
}
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
from arraynode.cli import main
main()
"""


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_unpacks_past_a_limit_is_refused_in_little_memory(tmp_path, name):
    (tmp_path / name).write_bytes(BOMBS[name]())
    assert (tmp_path / name).stat().st_size < 5 << 20
    command = [sys.executable, "-c", CAPPED, "run", "--dry-run", "--items", name, "--", "true"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "limit" in done.stderr
