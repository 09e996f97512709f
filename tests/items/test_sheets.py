import csv
import io

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from arraynode.items.sources import from_file

CLEAN = "name,read_count\nZoë,1\n007,2\n"
ROWS = [{"name": "Zoë", "read_count": "1"}, {"name": "007", "read_count": "2"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheets") / "items.csv"

    def rows(content, types=None, wanted=()):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(from_file(path, types or {}, wanted).rows())

    return rows


@pytest.mark.parametrize("wanted", [[], ["name"]])
@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",,\n", "\n,\n")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        *(title + CLEAN for title in ("\n\n", "Samples\n\n", "Samples,\n", "# from the lab\n", "sep=,\n")),
        CLEAN.replace("name,read_count", " NAME ,Read Count"),
        CLEAN.rstrip(),
        ",name,read_count\n,Zoë,1\n,007,2\n",
    ],
)
def test_a_sheet_as_people_save_it_reads_like_a_clean_one(read, content, wanted):
    assert read(content, wanted=wanted) == ROWS


@pytest.mark.parametrize("title", ["Samples\n", "Samples, run 3\n\n", "Made:,today\nBy:,lab\n\n"])
@pytest.mark.parametrize("separator", ",;")
def test_a_name_in_use_finds_the_header_below_any_title(read, title, separator):
    assert read(title + CLEAN.replace(",", separator), wanted=["name"]) == ROWS


def test_a_header_takes_the_spelling_in_use(read):
    rows = read("Sample,Read Count,Ort/Größe\na,1,x\n", {"sample": "str", "readCount": "int"}, ["Sample"])
    assert rows == [{"Sample": "a", "readCount": 1, "ort_größe": "x"}]


def test_a_row_that_happens_to_hold_a_name_in_use_is_not_the_header(read):
    assert read("id,kind\n1,sample\n2,x\n", wanted=["sample"])[0] == {"id": "1", "kind": "sample"}


def test_row_labels_without_a_header_are_kept(read):
    assert read(",name\n0,a\n1,b\n") == [{"column_1": "0", "name": "a"}, {"column_1": "1", "name": "b"}]


def test_one_column_may_hold_other_separators(read):
    assert read("run\na;b\nc;d\n", wanted=["run"]) == [{"run": "a;b"}, {"run": "c;d"}]


cells = st.text(st.sampled_from('ab ,;\t|"\né{'), max_size=6)


@given(st.lists(st.tuples(cells, cells).filter(lambda row: "".join(row).strip())), st.sampled_from(",;\t"))
def test_any_text_that_a_csv_writer_saves_comes_back(read, rows, separator):
    # In TSV, lines that each look like a row are refused.
    assume(separator != "\t" or not any("\t" in x + y and "\n" in x + y for x, y in rows))
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("x", "y"), *rows])
    assert read(text.getvalue(), wanted=["x"]) == [{"x": x, "y": y} for x, y in rows]


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        ("int", " 12 ", 12),
        ("int", "12,0", 12),
        ("int", "1,234,567", 1234567),
        ("int", "1\xa0234", 1234),
        ("int", "\uff11\uff12", 12),
        ("float", "1,5", 1.5),
        ("float", "0,125", 0.125),
        ("float", "1.234", 1.234),
        ("float", "\u22121.234,5", -1234.5),
        ("float", "1,234.5", 1234.5),
        ("float", "1,5E+03", 1500.0),
        ("bool", "WAHR", True),
        ("bool", "n", False),
        ("datetime", "24/03/2025", "2025-03-24T00:00:00Z"),
        ("datetime", "3/24/2025 12:05 AM", "2025-03-24T00:05:00Z"),
        ("datetime", "4.3.2025 13:05", "2025-03-04T13:05:00Z"),
        ("datetime", "04-Mar-2025", "2025-03-04T00:00:00Z"),
        ("datetime", "March 4, 2025", "2025-03-04T00:00:00Z"),
        ("datetime", "2025-03-04T01:02:03.5+02:00", "2025-03-04T01:02:03.500000+02:00"),
        ("duration", "1:30:00", 5400.0),
        ("duration", "1m30s", 90.0),
        ("optional[int]", "", None),
        ("list[int]", "[1, 2]", [1, 2]),
        ("str", " 1,234 ", " 1,234 "),
    ],
)
def test_a_typed_cell_may_have_other_spellings(read, kind, cell, value):
    assert read(f"id;v\n1;{cell}\n", {"v": kind}) == [{"id": "1", "v": value}]


@pytest.mark.parametrize(
    ("kind", "cell", "problem"),
    [
        ("int", "1,234", "ambiguous"),
        ("int", "1.000", "ambiguous"),
        ("float", "1,234", "ambiguous"),
        ("datetime", "03/04/2025", "ambiguous"),
        ("duration", "1:30", "ambiguous"),
        ("datetime", "31/02/2025", "not a datetime"),
        ("datetime", "24/03/25", "not a datetime"),
        ("int", "1,5", "not an int"),
        ("float", "1,23,4", "not a float"),
        ("int", "", "empty"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_line_and_column(read, kind, cell, problem):
    with pytest.raises(ValueError, match=rf"items.csv, line 3, column 2 \(v\): .*{problem}"):
        read(f"id;v\n\n1;{cell}\n", {"v": kind})


@pytest.mark.parametrize("column", ["1,5\nb;1.234", "1.234\nb;1,5"])
def test_a_point_before_three_digits_is_ambiguous_among_decimal_commas(read, column):
    with pytest.raises(ValueError, match=r"line 3, column 2 .*'1\.234' is ambiguous"):
        read(f"id;v\na;{column}\n", {"v": "float"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,A\n1,2,3\n", r"line 1, column 3 \(A\): the header repeats that of column 1"),
        ("a,b\n1,2\na,b\n", "line 3, column 1 .* repeats the header"),
        ('a,b\n"x\ny",2\n3\n', r"line 4, column 2 \(b\): the row has 1 of 2 cells"),
        ("a,b\n1,2,3\n", "line 2, column 3: '3' has no header"),
        ('a,b\n1,"2\n3,4\n', "line 2: a quoted cell does not end"),
        ("a,b;c\n1,5;2\n", "line 1: cells may be separated by ',' or by ';'"),
        ("Samples\na;b\n1;2\n", "line 1: this may be a title"),
    ],
)
def test_a_doubtful_sheet_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_type_for_no_column_is_refused_with_the_nearest(read):
    with pytest.raises(ValueError, match="the nearest is 'read_count'"):
        read(CLEAN, {"red_count": "int"})


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "rows", ['1\t"Untitled\n2\tplain\n3\tvinyl 12"', '"1\ta\n\n3"\tb', '1\t"\n2\tplain\n3\t"']
)
def test_quotes_that_join_what_looks_like_rows_of_tsv_are_refused(read, rows, ending):
    with pytest.raises(ValueError, match="line 2: a quote joins lines 2 to 4"):
        read(f"id\ttitle\n{rows}\n4\tlast\n".replace("\n", ending))


@pytest.mark.parametrize(("text", "cell"), [('x\ty\n1\t"a\nb"\n', "a\nb"), ('sep=\t\ny\n"a\n12"\n', "a\n12")])
def test_any_other_cell_of_several_lines_in_tsv_gets_a_note(read, caplog, text, cell):
    assert [row["y"] for row in read(text, wanted=["y"])] == [cell]
    (note,) = caplog.messages
    assert "quotes join this line and later ones into one row" in note


def test_a_header_that_cannot_be_a_name_is_offered_in_its_plain_spelling(read):
    with pytest.raises(ValueError, match=r"call it weight_g$"):
        read("ID,Weight (g)\na,1\n", wanted=["Weight (g)"])
    assert read("ID,Weight (g)\na,1\n", wanted=["weight_g"]) == [{"id": "a", "weight_g": "1"}]
