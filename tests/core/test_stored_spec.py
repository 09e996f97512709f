import json
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import AgentOptions, ArraySpec, PodOptions, Task
from arraynode.core.task import PackedFunction

SAMPLE = Path(__file__).parents[1] / "samples/spec/v1.json"
SPEC = ArraySpec(
    name="sizes",
    uid="3f2a",
    task=Task(
        command=["measure", "{{path}}", "{{unit}}", "{{outputs.size}}"],
        inputs={"path": "file", "unit": "str"},
        outputs={"size": "int"},
        constants={"unit": "kB"},
    ),
    items={"path": ["s3://in/a", "s3://in/b", "s3://in/c"]},
    output_prefix="s3://results/sizes",
    cache="s3://results/cache",
    pod=PodOptions(
        image="tools:1",
        namespace="team",
        resources={"memory": "1Gi"},
        max_memory="4Gi",
        env={"LANG": "C"},
        secrets=["keys"],
        template={"spec": {"priority": 3}},
    ),
    agent=AgentOptions("sensor", 2, template=b"\x00\xff", route_timeout_seconds=None),
    parallelism=2,
    retries=1,
    min_success_ratio=Fraction(2, 3),
    timeout_seconds=1.5,
    start_timeout_seconds=None,
)


def through_json(spec):
    return ArraySpec.from_dict(json.loads(json.dumps(spec.to_dict())))


def test_the_sample_opens():
    assert ArraySpec.from_dict(json.loads(SAMPLE.read_text())) == SPEC
    on_workers = ArraySpec.from_dict(json.loads(SAMPLE.with_stem("v2").read_text()))
    assert on_workers == evolve(SPEC, batch="auto", slots=4)
    steered = ArraySpec.from_dict(json.loads(SAMPLE.with_stem("v4").read_text()))
    assert steered == evolve(SPEC, no_retry_on=[2, 64], abort_items="0,2", timeout_seconds="{{unit}}")


def test_the_sample_of_a_function_opens():
    task = ArraySpec.from_dict(json.loads(SAMPLE.with_stem("v3").read_text())).task
    assert task.function == PackedFunction("measure", "5e1f", {"unit": "kB"})
    assert task.function.files == {"program.pyz": b"\x00\xff"}


def test_a_command_is_stored_as_before_so_that_a_host_adopts_its_map():
    assert SPEC.to_dict()["task"] == json.loads(SAMPLE.with_stem("v2").read_text())["task"]


@pytest.mark.parametrize("spec", [SPEC, ArraySpec(name="bare", size=0), evolve(SPEC, items=None)])
def test_a_spec_comes_back_equal(spec):
    assert through_json(spec) == spec


def test_the_stored_form_shares_nothing_with_the_spec():
    before = json.dumps(saved := SPEC.to_dict())
    saved["items"]["path"].clear()
    saved["pod"]["template"]["spec"].clear()
    assert json.dumps(SPEC.to_dict()) == before


def test_values_are_stored_as_their_types_spell_them():
    task = Task(command=["true"], inputs={"n": "int", "at": "datetime"})
    items = {"n": range(1), "at": [datetime(2025, 1, 2, tzinfo=UTC)]}
    stored = through_json(ArraySpec(name="m", task=task, items=items, output_prefix="out")).items
    assert (stored["n"], datetime.fromisoformat(stored["at"][0])) == ([0], items["at"][0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"items": {"path": [1, 2, 3]}}, "the input 'path'"),
        ({"pod": PodOptions(template={"spec": object()})}, "cannot be written as JSON"),
    ],
)
def test_what_cannot_be_stored_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        evolve(SPEC, **changes).to_dict()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": None}, "no format version"),
        ({"version": 5}, "has version 5, and this release reads up to 4"),
        ({"retrys": 1}, "damaged spec: .*retrys"),
        ({"retries": "1"}, "retries must be a whole number"),
        ({"task": "true"}, "damaged spec"),
        ({"pod": {"resources": []}}, "damaged spec"),
        ({"agent": {"task_type": "t", "template": "?"}}, "base64"),
        ({"min_success_ratio": {"fraction": "1/0"}}, "damaged spec"),
        ({"min_success_ratio": {"fraction": float("inf")}}, "damaged spec"),
    ],
)
def test_damage_is_refused(damage, message):
    with pytest.raises(ValueError, match=message):
        ArraySpec.from_dict(SPEC.to_dict() | damage)
