"""Run folders that were left in mid-map. Their tasks add their item to the file $RAN."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from arraynode import MapPhase, Run

SAMPLES = Path(__file__).parents[2] / "samples/run-folder"
PRINTED = [{"stdout": f"item {n}\n"} for n in range(4)]
NUMBERS = [{"n": n} for n in range(4)]


def test_a_stopped_run_folder_of_format_1_opens_and_resumes(cli, tmp_path):
    shutil.copytree(SAMPLES / "v1", tmp_path / "run")
    assert cli.status()["counts"]["succeeded"] == 2
    assert cli("resume run").stdout == "item 0\nitem 1\nitem 2\n"
    assert [result["outputs"] for result in cli.results()] == [{"square": n} for n in (0, 1, 4)]


@pytest.mark.parametrize(
    ("sample", "way", "ran", "attempts", "outputs"),
    [
        *(("v1-killed", way, ["2", "3"], [1, 1, 1, 1], PRINTED) for way in ("resume", "wait")),
        *(("v1-stopped-in-retry", way, ["2"], [1, 2, 2, 1], NUMBERS) for way in ("resume", "retry", "wait")),
    ],
)
def test_only_what_had_not_committed_runs(cli, tmp_path, monkeypatch, sample, way, ran, attempts, outputs):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "run")
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    assert cli("status run").stdout.startswith(f"stopped: 4 items, {4 - len(ran)} succeeded")
    assert Run.open(folder).log(1) == "item 1\n"
    if way == "wait":
        assert Run.open(folder).wait().phase is MapPhase.SUCCEEDED
    else:
        assert cli(f"{way} run").stdout == "item 0\nitem 1\nitem 2\nitem 3\n"
    assert (tmp_path / "ran").read_text().split() == ran
    results = [result.to_dict() for result in Run.open(folder).results()]
    assert [(each["attempts"], each["outputs"]) for each in results] == list(
        zip(attempts, outputs, strict=True)
    )
    assert list(map(json.loads, (folder / "data/results.jsonl").read_text().splitlines())) == results


@pytest.mark.parametrize("sample", ["v1-killed", "v1-stopped-in-retry"])
def test_it_can_be_aborted_and_then_retried(cli, tmp_path, sample):
    run = Run.open(shutil.copytree(SAMPLES / sample, tmp_path / "run"))
    cli("abort run")
    assert run.status.phase is MapPhase.ABORTED
    run.retry()
    assert run.wait().phase is MapPhase.SUCCEEDED


def test_a_stream_and_a_chained_map_of_format_2_go_on(cli, tmp_path, monkeypatch):
    shutil.copytree(SAMPLES / "v2-stream", tmp_path / "a")
    shutil.copytree(SAMPLES / "v2-chained", tmp_path / "b")
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    command = ["sh", "-c", 'echo {{item}} >> "${RAN:-/dev/null}"; echo {{item}}+']
    assert cli("status b").stdout.startswith("stopped: 2 items so far, 2 succeeded")
    assert cli("run --items - --stream --dir a", *command, input="x\ny\nz\n").stdout == "x+\ny+\nz+\n"
    assert cli("run --items-from a --dir b", *command).stdout == "x++\ny++\nz++\n"
    assert (tmp_path / "ran").read_text().split() == ["z", "z+"]


def test_a_map_on_slurm_of_format_3_is_retried_with_its_options(cli, tmp_path, monkeypatch, slurm):
    shutil.copytree(SAMPLES / "v3-slurm", tmp_path / "run")
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    assert cli("retry run").stdout == "0 main n2 200 w\n1 main n2 200 w\n"
    assert (tmp_path / "ran").read_text().split() == ["1"]


def test_only_a_map_that_is_not_a_list_needs_format_2(cli, tmp_path):
    for name, flags, version in [
        ("a", "--range 0", 1),
        ("b", "--items-from a", 2),
        ("c", "--items - --stream", 2),
    ]:
        cli(f"run --dir {name} {flags}", "true")
        with closing(sqlite3.connect(tmp_path / name / "run.db")) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (version,)
