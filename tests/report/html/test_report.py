import re
import shutil
import time
from pathlib import Path

import pytest

from arraynode.cli.reading import write_report
from arraynode.hosting.places.refs import Ref
from arraynode.report.html import facts
from arraynode.storage.records.archive import Archive
from copilot.formats.records import Commit, Span, decode, encode
from copilot.storage import StorageUnavailable
from tests.cli.shell import WAIT, sh
from tests.waiting import until

SAMPLE = Path(__file__).parents[2] / "samples" / "run-folder" / "v1"


def report(tmp_path):
    write_report(Ref(str(tmp_path / "run")), tmp_path / "report.html")
    return re.sub(r"<[^>]*>", " ", (tmp_path / "report.html").read_text())


def test_a_running_map_shows_its_rate_and_backlog_and_has_a_report(cli):
    cli.start("run --dir run --range 8 -j 1", *sh(f"[ {{{{index}}}} -lt 3 ] || {{ {WAIT}; }}"))
    cli.started(3)
    until(lambda: cli.status()["counts"]["running"] == 1 and cli.status()["items_per_second"])
    status = cli.status()
    assert status["seconds_left"] == pytest.approx(5 / status["items_per_second"], abs=0.1)
    assert status["backlog"] == "4 waiting for a slot (1 at once)"
    assert re.search(r"^rate: [\d.,]+/\w+, [\d:]+ left\nbacklog: 4 ", cli("status run").stdout, re.M)
    text = report(cli.cwd)
    assert all(part in text for part in ("had not finished", "3 succeeded", "1 running", "From 3 attempts"))


def test_times_are_real_and_a_sample_is_owned_up_to(cli, monkeypatch):
    before = time.time()
    cli("run --dir run --range 6 -j 6 --output n:int", *sh("sleep 0.2; echo 1 > {{outputs.n}}"))
    with Archive(str(cli.cwd / "run/data")) as archive:
        started_at, seconds, *_ = archive.record(5, 0).span
    assert before < started_at < started_at + seconds < time.time()
    assert "sample" not in report(cli.cwd)

    (cli.cwd / "run/data/2/0/outputs.json").write_text("{")
    assert "Times are missing for 1 attempt." in report(cli.cwd)
    monkeypatch.setattr(facts, "LOCAL_SAMPLE", 4)
    assert "a random sample of 4 of the 6 items" in report(cli.cwd)


def test_a_run_from_before_times_were_kept_says_so(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    assert "No times were found. Times are missing for 2 attempts." in report(tmp_path)


def test_storage_out_of_reach_costs_only_the_detail(tmp_path, monkeypatch):
    def fail(*_):
        raise StorageUnavailable("the bucket does not answer")

    shutil.copytree(SAMPLE, tmp_path / "run")
    monkeypatch.setattr(Archive, "record", fail)
    text = report(tmp_path)
    assert "are missing: the bucket does not answer" in text
    assert "2 succeeded" in text


def test_an_empty_map_has_a_report_which_cannot_replace_its_files(cli):
    cli("run --dir run --range 0", "true")
    assert "belongs to the run" in cli.refused("report run -o run/run.db")
    assert "The map has no items." in cli("report run -o -").stdout


def test_times_survive_a_record_and_bad_ones_cost_no_result():
    assert decode(encode(Commit({}, span=Span(1.7e9, 0.25)))).span == Span(1.7e9, 0.25)
    for bad in (b'"soon"', b"-1", b"1e300", b"null"):
        record = decode(b'{"version":1,"outputs":{"n":1},"started_at":5,"seconds":%s}' % bad)
        assert (record.outputs, record.span) == ({"n": 1}, None)
