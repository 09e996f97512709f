"""A field that is declared in Policy reaches every place that has a policy."""

import json

import pytest
from attrs import fields, fields_dict

from arraynode import ArraySpec
from arraynode.cli import flags
from arraynode.controller.crds import crds
from arraynode.core.spec import Policy
from arraynode.document.changes import changed, overridden
from arraynode.document.fields import parse_spec, to_json
from arraynode.document.mapping import resolve
from arraynode.document.schema import json_name

BASE = {"items": {"range": 200}, "command": ["true"], "outputPrefix": "memory://results/out"}


def spec_of(**fields):
    return resolve(parse_spec(BASE | fields), name="m", uid="u")[0]


def other_value(field):
    """One that is within the field's bounds, and is not its default."""
    if given := {"rate": "50/s", "no_retry_on": (2, 64), "abort_items": "3,7-9"}.get(field.name):
        return given
    if field.type is bool:
        return not field.default
    return (field.default or 0) + 1 if "minimum" in field.metadata else "other"


@pytest.mark.parametrize("field", fields(Policy), ids=lambda field: field.name)
def test_a_field_is_in_the_crd_the_document_the_overrides_and_the_stored_spec(field):
    name, value = json_name(field.name), other_value(field)
    schema = crds()[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    assert schema["properties"][name]["description"] == field.metadata["description"]
    assert getattr(spec_of(), field.name) == field.default

    spec = spec_of(**{name: value})
    assert getattr(spec, field.name) == value
    assert to_json(parse_spec(BASE | {name: value}))[name] == json.loads(json.dumps(value))
    assert overridden(spec_of(), **{field.name: value}) == spec
    assert ArraySpec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec


def test_every_field_has_a_flag_or_a_command():
    without_flag = fields_dict(Policy).keys() - {flag.name for flag in flags.RUN}
    assert without_flag == {"min_successes", "suspend", "abort_items"}


def test_a_document_lifts_a_default_limit_with_zero():
    given = BASE | {"startTimeoutSeconds": 0, "agent": {"taskType": "t", "routeTimeoutSeconds": 0}}
    spec, written = spec_of(**given), to_json(parse_spec(given))
    assert (spec.start_timeout_seconds, spec.agent.route_timeout_seconds) == (None, None)
    assert (written["startTimeoutSeconds"], written["agent"]["routeTimeoutSeconds"]) == (0, 0)
    assert written["command"] == ["true"]


def test_a_document_runs_on_workers_by_its_batch_or_its_slots():
    assert spec_of(batch="auto").batch == spec_of(slots=4).batch == "auto"
    with pytest.raises(ValueError, match="slots is fixed"):
        changed(spec_of(), slots=4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"batch": "5"}, "spec.batch must be a whole number or auto, not '5'"),
        ({"batch": True}, "spec.batch must be a whole number or auto"),
        ({"batch": 0}, "spec.batch must be at least 1"),
        ({"batch": 5, "slots": 2}, "batch must be auto"),
    ],
)
def test_a_wrong_batch_or_number_of_slots_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        spec_of(**fields)
