from pathlib import Path

import pytest

from copilot.formats.records import (
    Commit,
    ErrorRecord,
    Span,
    decode,
    encode,
    read_record,
    resolve_outputs,
    write_record,
)
from copilot.formats.types import Signature

SAMPLE = str(Path(__file__).parents[2] / "samples" / "records")
TYPES = Signature.parse({}, {"n": "int", "gz": "file"}).outputs
ERROR = ErrorRecord("user", "exit code 3", "exit code 3")


def test_a_commit_wins_over_an_error(prefix):
    assert read_record(prefix, 0, 0) is None
    write_record(prefix, 0, 0, ERROR)
    assert read_record(prefix, 0, 0) == ERROR
    write_record(prefix, 0, 0, commit := Commit({"name": "\udcff"}))
    assert read_record(prefix, 0, 0) == commit


def test_the_samples_open_wherever_they_are():
    assert read_record(SAMPLE, 0, 0) == ERROR
    outputs = resolve_outputs(read_record(SAMPLE, 0, 1), TYPES, SAMPLE, 0, 1)
    assert outputs == {"n": 42, "gz": f"{SAMPLE}/0/1/outputs/gz.gz"}


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b'{"outputs":{}}', b'{"version":1,"outputs":[]}'])
def test_a_damaged_record_is_refused(data):
    with pytest.raises(ValueError, match="damaged"):
        decode(data)


def test_a_newer_record_is_refused():
    with pytest.raises(ValueError, match="has version 3"):
        decode(b'{"version":3,"outputs":{}}')


@pytest.mark.parametrize("outputs", [{}, {"gz": 1}, {"gz": "../1/a"}, {"gz": "/a"}, {"gz": "memory://a"}])
def test_an_output_that_is_absent_mistyped_or_outside_the_attempt_is_refused(outputs):
    with pytest.raises(ValueError, match="output 'gz'"):
        resolve_outputs(Commit({"n": 1, **outputs}), TYPES, "prefix", 0, 0)


def test_usage_is_stored_only_where_it_is_known_and_a_bad_figure_costs_no_other():
    span = Span(1.7e9, 2.5, 0.0, 3 << 40)
    assert decode(encode(ErrorRecord("user", "exit code 1", "", span=span))).span == span
    assert b"cpu_seconds" not in encode(Commit({}, span=Span(1.7e9, 2.5)))
    assert decode(encode(Commit({}, span=span._replace(cpu_seconds="x")))).span == (1.7e9, 2.5, None, 3 << 40)
