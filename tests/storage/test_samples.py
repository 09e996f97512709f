"""Prefixes, statuses and a cache that the first release's ArrayNode wrote open and go on."""

import json
import shutil
from pathlib import Path

import pytest

from arraynode import ArrayNode, ArraySpec, MapPhase, Status, Task
from tests.storage.driving import drive, values

SAMPLES = Path(__file__).parents[1] / "samples/embedded/v1"
SCRIPT = "echo {{n}} >> ran; [ {{n}} != 3 ] || [ -e go ] || exit 1; echo $(( {{n}} * 2 )) > {{outputs.v}}"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("go").touch()
    Path("ran").touch()


def spec_of(name, script=SCRIPT, **fields):
    task = Task(command=["sh", "-c", script], inputs={"n": "int"}, outputs={"v": "int"})
    return ArraySpec(name="m", task=task, items={"n": [1, 2, 3]}, output_prefix=f"{name}/prefix", **fields)


def status_of(name):
    return Status.from_dict(json.loads(Path(name, "status.json").read_text()))


def ran():
    return "".join(sorted(Path("ran").read_text().split()))


@pytest.mark.parametrize(
    ("name", "cache", "left"),
    [("pending", None, "123"), ("pending-with-hits", "cache", "3"), ("running", None, "23")],
)
def test_a_map_goes_on_and_runs_only_what_is_left(name, cache, left):
    node, status = drive(spec_of(name, cache=cache), status_of(name))
    assert (status.phase, values(node, status), ran()) == (MapPhase.SUCCEEDED, [2, 4, 6], left)
    assert all(Path(name, "prefix", file).exists() for file in ("owner.json", "task.json", "results.jsonl"))


def test_a_finished_map_is_read_and_a_failed_one_is_retried():
    assert values(ArrayNode(spec_of("finished"), executor=None), status_of("finished")) == [2, 4, 6]
    retry = ArrayNode(spec_of("failed"), executor=None).retry(status_of("failed")).status
    assert (values(*drive(spec_of("failed"), retry)), ran()) == ([2, 4, 6], "3")


def test_a_new_map_has_hits_in_the_cache():
    assert (values(*drive(spec_of("new", cache="cache"))), ran()) == ([2, 4, 6], "3")


@pytest.mark.parametrize("name", ["running", "failed", "finished"])
def test_a_new_map_does_not_take_a_prefix_with_results(name):
    assert f"{name}/prefix holds" in drive(spec_of(name, "echo 0 > {{outputs.v}}"))[1].reason
