from datetime import UTC, datetime, timedelta

import pytest

from arraynode.storage.results.flyte_literals import from_literal, literal_type, to_literal, value_type
from copilot.formats.types import parse_type
from copilot.formats.values import checked
from tests.flyte.serialising import literals, python_value


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("int", int, -(2**63)),
        ("float", float, 0.1),
        ("bool", bool, False),
        ("str", str, ""),
        ("datetime", datetime, datetime(1970, 1, 1, tzinfo=UTC)),
        ("duration", timedelta, timedelta(seconds=-1.5)),
        ("json", dict, {"a": [2**60, 1.0, None]}),
        ("list[str]", list[str], []),
        ("map[list[int]]", dict[str, list[int]], {"a": [1], "b": []}),
        ("list[optional[int]]", list[int | None], [0, None]),
        ("optional[duration]", timedelta | None, timedelta(0)),
        ("optional[list[int]]", list[int] | None, [1]),
    ],
)
def test_flytekit_reads_our_literals_and_we_read_its(text, kind, value):
    ours = parse_type(text)
    assert value_type(literal_type(ours)) == ours
    assert python_value(to_literal(value, ours), kind) == value
    assert from_literal(literals(x=(value, kind)).literals["x"], ours) == checked(value, ours)


def test_values_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="Flyte cannot hold"):
        to_literal(2**63, parse_type("int"))
    with pytest.raises(ValueError, match="none is not an int"):
        from_literal(to_literal(None, parse_type("optional[int]")), parse_type("int"))
