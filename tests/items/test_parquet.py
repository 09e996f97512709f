import struct
import subprocess
import sys
from datetime import UTC, date, datetime
from functools import partial
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from arraynode.items.sources import from_file
from arraynode.items.text_file import ReadingOptions


@pytest.fixture
def read(tmp_path):
    def rows(table, used=("v",), **options):
        parquet.write_table(pa.table(table), tmp_path / "i.parquet", **options)
        return list(from_file(tmp_path / "i.parquet", {}, used, ReadingOptions(used=used)).rows())

    return rows


def values(rows):
    return [row["v"] for row in rows]


def test_spark_s_timestamps_keep_far_dates_and_nanoseconds(read):
    as_int96 = partial(read, use_deprecated_int96_timestamps=True)
    far = [datetime(9999, 12, 31), datetime(1, 1, 1, 2), datetime(1500, 1, 1, 2), None]
    texts = ["9999-12-31", "0001-01-01T02:00:00", "1500-01-01T02:00:00", None]
    assert values(as_int96({"v": far})) == texts
    assert values(as_int96({"v": far[:2]}, store_schema=False)) == texts[:2]
    assert values(as_int96({"v": [{"at": far}]})) == [{"at": texts}]
    exact = ["1970-01-01T00:00:00.000000616", "1969-12-31T23:59:59.999999999"]
    assert values(as_int96({"v": pa.array([616, -1], "timestamp[ns]")})) == exact
    assert values(as_int96({"v": pa.array([[616, -1]], pa.list_(pa.timestamp("ns")))})) == [exact]


@pytest.mark.parametrize("year", [1965, 1500, 1])
def test_the_negative_time_of_day_that_older_versions_of_arrow_wrote_is_understood(tmp_path, year):
    path, hour = tmp_path / "i.parquet", 3600 * 10**9
    options = {"use_deprecated_int96_timestamps": True, "compression": None, "use_dictionary": False}
    parquet.write_table(pa.table({"v": [datetime(year, 3, 4)]}), path, **options)
    julian_day = date(year, 3, 4).toordinal() + 1_721_425
    midnight, an_hour_before = (struct.pack("<qI", time, julian_day) for time in (0, -hour))
    path.write_bytes(path.read_bytes().replace(midnight, an_hour_before))
    assert values(from_file(path, {}).rows()) == [f"{year:04}-03-03T23:00:00"]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY", "PLAIN"])
def test_each_encoding_gives_the_same_values(read, encoding, version):
    table = pa.table({"v": ["ab", None, "abc"] * 20, "l": [["x"], [], None] * 20, "n": range(60)})
    encodings = {"v": encoding, "l.list.element": encoding, "n": "DELTA_BINARY_PACKED"}
    options = {"use_dictionary": False, "data_page_version": version, "row_group_size": 25}
    assert read(table, column_encoding=encodings, **options) == table.to_pylist()


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (pa.array([UUID(int=1).bytes], pa.uuid()), str(UUID(int=1))),
        (pa.array([1], pa.bool8()), True),
        (pa.array([1.5], "float32").cast("float16"), 1.5),
        (pa.array([date(1, 1, 1)]), "0001-01-01"),
        (pa.array([datetime(2025, 3, 4, tzinfo=UTC)]), "2025-03-04T00:00:00+00:00"),
        (pa.array([1001], pa.timestamp("ns", "+01:00")), "1970-01-01T01:00:00.000001001+01:00"),
        (pa.array([1], "time64[ns]"), "00:00:00.000000001"),
        (pa.array([1], "duration[ns]"), "0.000000001"),
        (pa.array([90_000], "duration[ms]"), "90"),
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), [["k", 1]]),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), [1, 2]),
        (pa.array([["a"]], pa.large_list(pa.large_string())), ["a"]),
        (pa.array([b"text"]), "text"),
    ],
)
def test_a_value_of_each_type_is_read_as_it_was_meant(read, column, value):
    assert repr(values(read({"v": column}))) == repr([value])


READ = """
import sys
from arraynode.items.sources import from_file
print(list(from_file("i.parquet", {}).rows()))
"""


def test_the_types_of_pandas_are_read_whether_or_not_it_has_been_imported(tmp_path):
    frame = {
        "m": pd.PeriodIndex(["2024-03", None], freq="M"),
        "q": pd.PeriodIndex(["2024Q1", "2024Q2"], freq="Q-NOV"),
        "i": pd.interval_range(0, 2, closed="left"),
        "c": pd.Categorical(["b", "a"]),
    }
    pd.DataFrame(frame).to_parquet(tmp_path / "i.parquet")
    rows = [
        {"m": "2024-03", "q": "2024Q1", "i": {"left": 0, "right": 1, "closed": "left"}, "c": "b"},
        {"m": None, "q": "2024Q2", "i": {"left": 1, "right": 2, "closed": "left"}, "c": "a"},
    ]
    assert list(from_file(tmp_path / "i.parquet", {}).rows()) == rows
    fresh = subprocess.run([sys.executable, "-c", READ], cwd=tmp_path, capture_output=True, text=True)
    assert fresh.stdout.strip() == str(rows), fresh.stderr


def with_column(column, name="odd", metadata=None):
    column = pa.array(column)
    schema = pa.schema(
        [pa.field("v", "string"), pa.field(name, column.type, metadata=metadata), ("n", "int8")]
    )
    return pa.table([["a", "b"], column, [1, 2]], schema=schema)


ODD = {
    "nan": lambda: with_column([1.0, float("nan")]),
    "nested infinity": lambda: with_column([[], [float("inf")]]),
    "bytes": lambda: with_column([b"", b"\x89PNG"]),
    "nul": lambda: with_column(["", "a\0"]),
    "far date": lambda: with_column(pa.array([0, 2**62], "timestamp[us]")),
    "long": lambda: with_column(["", "x" * (2**24 + 1)]),
    "unknown type": lambda: with_column([None, 7], metadata={"ARROW:extension:name": "lab.code"}),
}


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_value_is_refused_in_a_used_column_and_costs_only_an_unused_one(read, caplog, kind):
    assert read(ODD[kind]()) == [{"v": "a", "n": 1}, {"v": "b", "n": 2}]
    (note,) = caplog.messages
    assert "the column 'odd' is left out" in note
    with pytest.raises(ValueError, match=r"(row|line) 2"):
        read(ODD[kind](), used=["v", "odd"])


@pytest.mark.parametrize(
    ("name", "kept"), [("%", "vn"), ("v!", "vn"), ("x" * 300, "vn"), ("n", "v")], ids=range(4)
)
def test_an_unused_column_may_have_any_name(read, name, kept):
    assert "".join(read(with_column([1, 2], name))[0]) == kept


def test_a_name_with_a_dot_is_not_taken_for_a_part_of_a_struct(read):
    assert read({"v": [{"b": 1, "c": 2}], "v.b": [3]}) == [{"v": {"b": 1, "c": 2}, "v_b": 3}]
