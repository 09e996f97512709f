import base64
import json
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from arraynode import MapPhase, Status
from arraynode.core import stored
from tests.host import Host, fates

FOLDER = Path(__file__).parents[1] / "samples/status"
SAMPLES = {path.stem: json.loads(path.read_text()) for path in FOLDER.iterdir()}
SAMPLE = SAMPLES["v5"]
FIELDS = st.sampled_from(
    [(SAMPLES[name], key) for name in ("v1", "v4", "v5") for key in sorted(SAMPLES[name])]
)


@pytest.mark.parametrize("name", ["v1", "v3", "v4", "v5"])
def test_a_sample_opens_and_runs_to_its_end(name):
    host = Host(size=8, parallelism=2, retries=1, keep_going=True)
    host.status = Status.from_dict(SAMPLES[name])
    assert host.phases() == "succeeded failed retrying running queued pending pending pending"
    assert list(map(str, host.status.errors())) == ["its input is gone: item 1"]
    assert (host.finish().phase, host.attempts()) == (MapPhase.FAILED, [0, 0, 1, 1, 0, 0, 0, 0])


def test_a_status_with_hits_and_a_second_generation_opens_whole():
    saved = SAMPLES["v1-origins"]
    status = Status.from_dict(saved)
    assert (status.successes_by("generation"), status.successes_by("cached")) == ([2, 1], [1, 2])
    assert status.to_dict()["columns"].keys() == saved["columns"].keys()


def test_a_status_on_workers_opens_whole():
    status = Status.from_dict(SAMPLES["v4-workers"])
    assert (status.batch, status.live, list(status.in_flight)) == ("auto", 1, [(3, 0), (4, 0)])


def test_the_starts_of_the_oldest_attempts_are_stored():
    assert Status.from_dict(SAMPLE).running_since == ((3, 0, 1_700_000_000_000),)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="version 6"):
        Status.from_dict(SAMPLE | {"version": 6})


def test_no_key_comes_or_goes_and_none_is_null():
    host = Host(fates(fail=[0]), size=3, retries=1)
    while not host.status.done:
        saved = host.run().status.to_dict()
        assert (saved.keys(), saved["columns"].keys()) == (SAMPLE.keys(), SAMPLE["columns"].keys())
        assert "null" not in json.dumps(saved)


@st.composite
def statuses(draw):
    troubled = st.lists(st.integers(0, 20), max_size=4)
    host = Host(
        fates(fail=draw(troubled), evict=draw(troubled), hang=draw(troubled)),
        size=draw(st.integers(0, 70)),
        batch=draw(st.integers(1, 3)),
        parallelism=draw(st.integers(1, 9)),
        retries=draw(st.integers(0, 5)),
        keep_going=draw(st.booleans()),
        interruptible=draw(st.booleans()),
        timeout_seconds=2,
    )
    for _ in range(draw(st.integers(0, 20))):
        host.status = host.node.reconcile(host.status).status
        host.pods.tick()
    return host.status


@given(statuses())
def test_a_status_survives_json_with_its_keys_in_any_order(status):
    saved = json.loads(json.dumps(status.to_dict() | {"conditions": []}, sort_keys=True))
    assert Status.from_dict(saved) == status


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def with_checksum(saved):
    return saved | {"checksum": stored.checksum(saved)}


@given(FIELDS, JUNK)
def test_a_changed_or_missing_field_is_refused(field, junk):
    sample, key = field
    assume(json.dumps(junk) != json.dumps(sample[key]))
    assume((sample["version"], key, junk) != (1, "version", 2))  # Those two formats read alike.
    for damaged in (sample | {key: junk}, {name: sample[name] for name in sample if name != key}, junk):
        with pytest.raises(ValueError, match="status"):
            Status.from_dict(damaged)


@given(FIELDS, JUNK)
def test_junk_under_a_right_checksum_is_refused_or_makes_a_usable_status(field, junk):
    sample, key = field
    try:
        status = Status.from_dict(with_checksum(sample | {key: junk}))
    except ValueError:
        return
    assert sum(status.counts().values()) == len(list(status.subtasks())) == status.size


@pytest.mark.parametrize("column", ["phase", "due", "held"])
def test_a_page_that_was_cut_anywhere_is_refused(column):
    [page] = SAMPLE["columns"][column]
    for length in range(1, len(page)):
        with pytest.raises(ValueError, match="page"):
            Status.from_dict(
                with_checksum(SAMPLE | {"columns": SAMPLE["columns"] | {column: [page[:length]]}})
            )


def test_an_oversized_status_is_refused_in_little_memory():
    bomb = base64.b64encode(zlib.compress(bytes(200_000_000))).decode()
    oversized = [
        SAMPLE | {"size": 10**12},
        SAMPLE | {"size": 10**7},
        SAMPLE | {"columns": SAMPLE["columns"] | {"attempt": [bomb]}},
        SAMPLE | {"backoffs": [[0, 10**12]]},
        SAMPLE | {"causes": ["x"] * 1000},
    ]
    oversized = list(map(with_checksum, oversized))
    tracemalloc.start()
    try:
        for saved in oversized:
            with pytest.raises(ValueError, match="damaged status"):
                Status.from_dict(saved)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5_000_000


@pytest.mark.parametrize("change", [{"claim": "x"}, {"abandoned": []}, {"source": "open"}, {"version": 2}])
def test_the_checksum_covers_every_field(change):
    with pytest.raises(ValueError, match="checksum"):
        Status.from_dict(SAMPLE | change)


def test_an_older_status_keeps_the_fields_that_its_checksum_left_out():
    saved = SAMPLES["v1"] | {"claim": "abc", "abandoned": ["pod test-0"]}
    assert Status.from_dict(saved) == Status.from_dict(SAMPLES["v4"])


@pytest.mark.parametrize("name", ["v1", "v1-origins", "v2", "v3"])
def test_a_status_survives_as_a_merge_patch_over_an_older_one(name):
    old = SAMPLES[name]
    new = (status := Status.from_dict(old)).to_dict()
    assert Status.from_dict(old | new | {"columns": old["columns"] | new["columns"]}) == status
