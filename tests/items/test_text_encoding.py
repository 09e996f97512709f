import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraynode.items.sources import from_file
from arraynode.items.streamed import from_stream


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("encodings") / "items.txt"

    def lines(data, source=from_file):
        path.write_bytes(data)
        return [row["item"] for row in source(path, {}, ["item"]).rows()]

    return lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["é\n", "a\nb\n", "id\ncafé", "5 € ± ½\nx\n", "Größe\nÅsa\n", "“q”\nµ°\n"])
def test_a_short_file_is_read_in_each_encoding(read, caplog, text, encoding):
    assert read(text.encode(encoding)) == text.splitlines()
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252" and not text.isascii())


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n")))
def test_valid_utf_8_is_never_read_as_anything_else(read, text):
    for source in (from_file, from_stream):
        assert read(f"x{text}\n".encode(), source) == [f"x{text}"]


@pytest.mark.parametrize("offset", [2**20 - 1, 2**21])
def test_a_long_plain_start_does_not_settle_the_encoding(read, offset):
    for encoding in ("utf-8", "cp1252"):
        assert read(f"{'a' * offset}é\nb".encode(encoding))[0][-2:] == "aé"


@pytest.mark.parametrize("start", ["x\n", "xy\n"])
def test_utf_16_may_have_a_pair_of_surrogates_where_its_sample_ends(read, start):
    text = start + "😀" * 2000
    assert read(text.encode("utf-16")) == read(text.encode("utf-16"), from_stream) == text.split()


@pytest.mark.parametrize(
    "data",
    [
        b"./a.txt\0./b.txt\0",
        b"ab\n\0cdefg\n",
        "Привет имя".replace(" ", "\n").encode("cp1251"),
        b"\xef\xbb\xbfcaf\xe9\n",
        "é\n".encode() + b"a" * 2**21 + b"\xe9\n",
        "abc\n".encode("utf-16")[:-1],
        "abc\n".encode("utf-32"),
    ],
    ids=range(7),
)
def test_other_bytes_are_refused_and_not_read_as_other_letters(read, data):
    with pytest.raises(ValueError, match=r"line \d: .*(NUL|encoding)"):
        read(data)


def test_utf_8_needs_no_detector(tmp_path):
    (tmp_path / "i.txt").write_text("é\n", encoding="utf-8-sig")
    code = "import sys; from arraynode.items.sources import from_file; from_file('i.txt', {})\n"
    code += "sys.exit('charset_normalizer' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
