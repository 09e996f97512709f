"""What open and chained maps have in common: the cache, and stored formats."""

import json
import shutil
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import Status
from arraynode.items.source import RowSource
from arraynode.storage.arrivals import stream
from tests.storage.rounds import DOUBLE, Map, rows


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW", 2)
    return str(tmp_path / "cache")


def test_lists_streams_and_chains_share_a_cache(tmp_path, cache, caplog):
    Map(tmp_path, {"x": [2]}, "list", cache=cache).finish()
    a = Map(tmp_path, rows(1, 2, 3, 4, 5), cache=cache, parallelism=1).finish()
    b = Map(tmp_path, {"x": a.outputs()}, "b", cache=cache).finish()
    assert (a.ran, b.ran, b.values) == ([0, 2, 3, 4], [2, 3, 4], [4, 8, 12, 16, 20])
    assert Map(tmp_path, {"x": [5, 10]}, "again", cache=cache).finish().ran == []
    assert not caplog.records


def test_hits_and_failures_outlast_lost_saves(tmp_path, cache):
    a = Map(tmp_path, {"x": [1, 2, 3]}, cache=cache, fates={2: "fail"}, keep_going=True).finish()
    b = Map(tmp_path, {"x": a.outputs()}, "b", cache=cache, keep_going=True)
    b.until(lambda status: b.node.reconcile(status) and status.done)
    assert (b.values, b.ran, [each.attempts for each in b.results]) == ([4, 8, None], [1], [1, 1, 1])


def test_a_hit_that_no_status_shows_does_not_pass_for_another_tasks_result(tmp_path, cache):
    Map(tmp_path, {"x": [1]}, "list", cache=cache).finish()
    a = Map(tmp_path, rows(1), cache=cache, run=lambda *_: {"y": 7})
    a.until(lambda _: (tmp_path / "a/0/0/outputs.json").exists())
    assert a.status.subtask(0).phase.name == "PENDING"
    a.restart(cache=None).until(lambda status: status.live)
    assert not (tmp_path / "a/0/0/outputs.json").exists()
    assert a.finish().values == [7]


def test_a_map_of_constants_alone_needs_no_items(tmp_path):
    assert Map(tmp_path, None, task=evolve(DOUBLE, constants={"x": 4}), size=1).finish().values == [8]


def test_an_open_map_in_format_2_goes_on(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "samples/embedded/v2-open", tmp_path, dirs_exist_ok=True)
    a = Map(tmp_path, rows(1, 2, 3, 4))
    a.status = Status.from_dict(json.loads((tmp_path / "status.json").read_text()))
    assert (a.status.open, a.status.size) == (True, 3)
    assert (a.finish().values, a.ran) == ([2, 4, 6, 8], [1, 2, 3])


@pytest.mark.parametrize("is_chained", [False, True])
def test_no_row_is_written_to_a_prefix_that_was_taken_over(tmp_path, is_chained):
    up, items = Map(tmp_path, {"x": [1]}, "up"), RowSource()
    a = Map(tmp_path, {"x": up.outputs()} if is_chained else items)
    for _ in range(8):
        a.round()
    (tmp_path / "a/owner.json").write_text('{"version": 1, "uid": "other"}')
    up.finish()
    items.give(rows(1))
    assert "another run's" in a.finish().status.reason
    assert not (tmp_path / "a/items").exists()


def test_a_stream_feeds_a_chain_in_a_bucket(cluster, tmp_path):
    a = Map(tmp_path, rows(1, 2, 3), output_prefix=f"{cluster.prefix}/a", fates={1: "fail"}, keep_going=True)
    b = Map(tmp_path, {"x": a.finish().outputs()}, "b", output_prefix=f"{cluster.prefix}/b", keep_going=True)
    assert b.finish().values == [4, None, 12]
    a.retry().finish()
    assert b.retry().finish().values == [4, 8, 12]
