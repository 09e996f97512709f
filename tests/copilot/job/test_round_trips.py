"""A value of any type is the same after a trip through text, and through a task that copies its input."""

import shutil
import tempfile
from datetime import UTC
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from copilot.formats.records import decode, encode
from copilot.formats.types import parse_type
from copilot.formats.values import checked, from_text, to_text
from copilot.job.download import download_inputs
from copilot.job.upload import upload_outputs

WORDS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufeff"), max_size=12)
SCALARS = {
    "int": st.integers(),
    "float": st.floats(allow_nan=False, allow_infinity=False),
    "bool": st.booleans(),
    # A text output loses its last line break, as it does in a shell's $(...).
    "str": WORDS.filter(lambda text: not text.endswith(("\n", "\r"))),
    "datetime": st.datetimes(timezones=st.just(UTC)),
    "duration": st.integers(-(10**9), 10**9).map(lambda milliseconds: milliseconds / 1000),
    "json": st.lists(st.integers() | WORDS | st.none(), max_size=3),
}
KEYS = st.text("ab é*[]-.", min_size=1, max_size=5).filter(lambda key: key[0] != ".")


def collections_of(elements):
    def wrap(kind, element):
        name, values = element
        many = st.lists(values, max_size=3) if kind == "list" else st.dictionaries(KEYS, values, max_size=3)
        return f"{kind}[{name}]", many

    return st.builds(wrap, st.sampled_from(["list", "map"]), elements)


@st.composite
def typed_values(draw):
    scalars = st.sampled_from(sorted(SCALARS)).map(lambda name: (name, SCALARS[name]))
    name, values = draw(scalars | collections_of(scalars) | collections_of(collections_of(scalars)))
    type = parse_type(name)
    return type, checked(draw(values), type)


@given(typed_values())
def test_through_text(typed):
    type, value = typed
    assert from_text(to_text(value, type), type) == value


@given(typed_values())
def test_through_a_task_that_copies_its_input(typed):
    type, value = typed
    with tempfile.TemporaryDirectory() as scratch:
        download_inputs({"x": value}, {"x": type}, Path(scratch, "in"))
        shutil.copytree(Path(scratch, "in"), Path(scratch, "out"))
        commit = upload_outputs(Path(scratch, "out"), {"x": type}, f"{scratch}/prefix", 0, 0)
    assert decode(encode(commit)).outputs == {"x": value}
