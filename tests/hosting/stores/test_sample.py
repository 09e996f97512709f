"""Run folders that were left in mid-map. Their tasks add their item to the file $RAN."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import MapPhase, Run
from arraynode.hosting.stores.folder import FolderStore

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


@pytest.mark.parametrize("sample", ["v1-killed", "v2-stream", "v2-chained", "v3-slurm"])
def test_an_earlier_format_is_kept_whole_when_a_change_rewrites_it(tmp_path, sample):
    path = shutil.copy(SAMPLES / sample / "run.db", tmp_path)
    before = (store := FolderStore(Path(path))).saved()
    store.write(after := evolve(before, spec=evolve(before.spec, parallelism=7)), replacing=before)
    assert FolderStore(Path(path)).saved() == after
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (4,)


def test_a_retried_map_of_format_4_goes_on_with_its_variables(cli, tmp_path):
    shutil.copytree(SAMPLES / "v4-retried", tmp_path / "run")
    assert "since generation 1" in cli("status run").stdout
    assert cli("retry run --env LIMIT=3").stdout == "0 first\n1 second\n2 second\n"
