"""A prefix alone, read through the status that its map left there."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from arraynode import ArraySpec, Host, Run, Task
from arraynode.hosting.loop import rounds
from arraynode.report.html.facts import gather_facts
from arraynode.report.html.page import render
from arraynode.testing import SimulatedPods
from copilot.storage import StorageUnavailable
from tests.cli.shell import WAIT
from tests.waiting import until

SAMPLES = Path(__file__).parents[2] / "samples" / "final-status"
SCRIPT = "echo out {{index}}; [ {{index}} != 1 ] || { echo no luck >&2; exit 3; }"


@pytest.fixture
def ended(cli):
    cli("run --range 3 --dir run --output-prefix out --env TOKEN=hunter2", "sh", "-c", SCRIPT, code=1)


def doubling(prefix, uid="double"):
    task = Task(command=["double", "{{x}}"], inputs={"x": "int"}, outputs={"y": "int"})
    return ArraySpec(name="double", uid=uid, task=task, items={"x": [1, 2]}, output_prefix=str(prefix))


@pytest.fixture
def host():
    with Host(SimulatedPods(run=lambda spec, index, inputs: {"y": inputs["x"] * 2})) as host:
        yield host


def test_a_prefix_reads_as_its_run_folder_did(cli, ended):
    commands = ["status {}", "results {}", "results {} --format csv", "results {} --failed", "logs {} 1"]
    before = [cli(each.format("run")).stdout for each in commands]
    cli("rm run")

    assert [cli(each.format("out")).stdout for each in commands] == before
    assert "no luck" in cli("report out -o -").stdout
    assert cli("run --items-from out --dir next", "echo", "{{item}}", code=1).stdout == "out 0\nout 2\n"
    assert "hunter2" not in (cli.cwd / "out" / "final-status.json").read_text()
    assert "add --data" in cli.refused("rm out")
    cli("rm out --data")
    assert not (cli.cwd / "out").exists()


def test_a_prefix_cannot_be_steered(cli, ended):
    for command in ("retry out", "abort out", "scale out 2", "suspend out", "resume out"):
        assert "is a prefix, which is read-only" in cli.refused(command)
    with pytest.raises(ValueError, match="read-only"):
        Run.open(cli.cwd / "out").abort()


def test_a_prefix_shows_a_later_generation_while_that_runs(cli, ended):
    retry = cli.start("retry run", "sh", "-c", WAIT)
    cli.started(1)
    until(lambda: cli.status("out")["phase"] == "running")

    cli.go()
    assert retry.wait() == 0
    assert (cli.status("out")["phase"], cli.status("out")["generation"]) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [('"version": 2', '"version": 3', "upgrade"), ("no luck", "luck", "damaged"), ("{", "", "damaged")],
)
def test_a_changed_final_status_is_refused(cli, ended, old, new, words):
    path = cli.cwd / "out" / "final-status.json"
    path.write_text(path.read_text().replace(old, new, 1))
    assert words in cli.refused("results out")


def test_a_folder_that_exists_wins_over_a_resource(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "arraynode.hosting.places.resource", None)
    cli("run --range 1 --dir arraynode/mine", "true")
    assert cli.status("arraynode/mine")["phase"] == "succeeded"


def test_a_map_that_is_refused_a_prefix_leaves_the_owners_status(host, tmp_path):
    run = host.submit(doubling(tmp_path))
    status = run.wait()
    assert host.submit(doubling(tmp_path, uid="other")).wait().phase.name == "FAILED"

    assert Run.open(tmp_path).status == status
    assert list(Run.open(tmp_path).outputs("y")) == [2, 4]
    assert json.loads((tmp_path / "final-status.json").read_text())["executor"] == "simulated"
    assert "double" in render(gather_facts(run._place))


@pytest.mark.parametrize("aborts", [False, True])
def test_storage_that_is_down_holds_up_the_end_but_not_an_abort(host, tmp_path, monkeypatch, aborts):
    def down(*_):
        raise StorageUnavailable("storage is down")

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "write_final_status", down)
        run = host.submit(doubling(tmp_path))
        until(lambda: "storage is down" in run.status.waiting)
        assert not run.status.done
        if aborts:
            run.abort()
            run.wait()
    assert run.wait().phase.name == "SUCCEEDED"
    assert (tmp_path / "final-status.json").exists() != aborts


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_sample_opens(cli, version):
    shutil.copytree(SAMPLES / version, cli.cwd / "out")
    assert cli.status("out")["executor"] == "local"
    found = [(each["phase"], each["outputs"]) for each in cli.results("out")]
    assert found == [("succeeded", {"n": 0}), ("failed", None), ("succeeded", {"n": 2})]
