import io
import re
import sys
import time
from types import SimpleNamespace

import pytest
from attrs import evolve

import arraynode
from arraynode import ArraySpec, Status
from arraynode.report.progress import Meter, ProgressLine

STATUS = Status.initial(ArraySpec(name="a", size=3))


def test_there_is_no_estimate_until_something_ends():
    assert Meter(0.0, ended=40).read(5.0, ended=40, size=100) == ""


def test_what_an_earlier_runner_did_does_not_count_for_the_rate():
    assert Meter(0.0, ended=40).read(5.0, ended=50, size=200) == "2.0/s, 1:15 left"


def test_slow_items_are_counted_by_the_hour():
    assert Meter(0.0, ended=0).read(1800.0, ended=1, size=6) == "2.0/h, 2:30:00 left"


def test_the_rate_forgets_a_fast_start():
    meter = Meter(0.0, ended=0)
    readings = [meter.read(second, ended=5000 + second, size=5160) for second in range(1, 101)]
    assert readings[-1] == "1.0/s, 1:00 left"


def test_a_pipe_gets_nothing_unless_it_is_asked_for(capsys):
    with ProgressLine(stays=True) as progress:
        progress.update(STATUS)
    assert capsys.readouterr() == ("", "")


def test_a_notebook_gets_a_bar_with_no_escape_codes(monkeypatch):
    class OutStream(io.TextIOWrapper):
        __module__ = "ipykernel.iostream"

    written = []
    monkeypatch.setattr(sys, "stderr", OutStream(io.BytesIO(), encoding="utf-8"))
    with ProgressLine(stays=True, write=written.append) as progress:
        progress.update(STATUS)
        progress.make_way()
    bar, erased, last, end = written
    assert re.fullmatch(r"\r +0/3 done", bar)
    assert (erased, last, end) == (f"\r{' ' * (len(bar) - 1)}\r", bar, "\n")


def test_the_bar_is_not_redrawn_for_every_round():
    written, began = [], time.monotonic()
    progress = ProgressLine(bar=True, write=written.append)
    for _ in range(1000):
        progress.update(STATUS)
    assert 1 <= len(written) <= 1 + (time.monotonic() - began) * 10


def test_the_bar_keeps_off_a_line_that_is_not_finished():
    written = []
    with ProgressLine(bar=True, write=written.append) as progress:
        progress.make_way(ends_line=False)
        progress.update(STATUS)
    assert written == ["\n"]


def test_a_program_with_no_stderr_may_ask_for_a_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    with ProgressLine(bar=True, stays=True) as progress:
        progress.update(STATUS)


@pytest.mark.parametrize("progress", [False, None])
def test_streams_need_only_write_and_flush(monkeypatch, progress):
    written = []
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(f"sys.{name}", SimpleNamespace(write=written.append, flush=lambda: None))
    assert arraynode.map(print, ["a"], progress=progress) == [None]
    assert written == ["a\n"]


def test_an_open_map_has_a_size_so_far_and_no_time_left():
    written = []
    ProgressLine(bar=True, write=written.append).update(evolve(STATUS, source="open"))
    assert "0/3 done so far" in written[0]
    assert Meter(0, 0).read(2, 4, None) == "2.0/s"
