"""The document's classes, what they accept, and what a spec becomes."""

import json
import os
import re
from pathlib import Path

import pytest

from arraynode import Status
from arraynode.controller.allowlist import Allowlist
from arraynode.document.checking import checked
from arraynode.document.fields import (
    MapDocumentSpec,
    MapDocumentStatus,
    PoolSpec,
    PoolStatus,
    check_controller,
    parse_spec,
    spec_in_force,
    to_json,
)
from arraynode.document.mapping import resolve, spec_of, urls_of
from arraynode.document.schema import schema_of
from copilot import storage

ROOT = Path(__file__).parents[2]
BASE = {"items": {"range": 2}, "command": ["true"], "outputPrefix": "memory://results/out"}


@pytest.fixture
def bucket(tmp_path):
    url = f"memory://{os.urandom(6).hex()}"
    yield url
    storage.remove(url)


def resolved(check_url=None, **fields):
    return resolve(parse_spec(BASE | fields), name="m", uid="u", check_url=check_url)


def undescribed(schema, above=""):
    for name, field in schema.get("properties", {}).items():
        if not field.get("description"):
            yield above + name
        yield from undescribed(field.get("items", field), f"{above}{name}.")


@pytest.mark.parametrize("cls", [MapDocumentSpec, MapDocumentStatus, PoolSpec, PoolStatus])
def test_the_crds_describe_every_field(cls):
    assert list(undescribed(schema_of(cls))) == []


@pytest.mark.parametrize(("heading", "cls"), [("spec", MapDocumentSpec), ("status", MapDocumentStatus)])
def test_the_manual_names_every_field_and_no_other(heading, cls):
    section = (
        (ROOT / "docs/reference/documents.md").read_text().split(f"\n### {heading}\n")[1].split("\n#")[0]
    )
    table = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", table)) == set(schema_of(cls)["properties"])


def test_the_sample_resource_opens():
    resource = json.loads((ROOT / "tests/samples/resource/v1alpha1.json").read_text())
    doc = parse_spec(resource["spec"])
    assert parse_spec(to_json(doc)) == doc
    status = checked(resource["status"], schema_of(MapDocumentStatus), "status")
    spec = spec_of(doc, name="squares", uid=resource["metadata"]["uid"], size=3, input_types={"item": "int"})
    assert Status.from_dict(status["state"]) == Status.initial(spec)


def test_the_sample_of_a_retried_chain_keeps_its_task_and_prefix_whatever_its_spec_says():
    resource = json.loads((ROOT / "tests/samples/resource/v1alpha1-retried.json").read_text())
    status = checked(resource["status"], schema_of(MapDocumentStatus), "status")
    assert (Status.from_dict(status["state"]).generation, status["upstream"]["outputs"]) == (1, {"n": "int"})
    resource["spec"] |= {"command": ["false"], "resources": {}, "env": {"A": "a"}}
    doc = spec_in_force(resource)
    assert (doc.command, doc.resources, doc.env) == (("echo", "{{n}}", "{{k}}"), {"memory": "64Mi"}, {})
    assert (doc.items.from_, doc.output_prefix) == ("b", status["outputPrefix"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"output_prefix": "x"}, "spec.output_prefix is not a field; the nearest is 'outputPrefix'"),
        ({"range": 1}, "did you mean spec.items.range?"),
        ({"items": {}}, "spec.items must have exactly one of"),
        ({"items": {"range": 1, "glob": "*"}}, "spec.items must have exactly one of"),
        ({"items": {"from": "other"}}, "spec.items.from is for the controller"),
        ({"command": None}, "spec.command is missing"),
        ({"command": "ls -l"}, "spec.command must be a list"),
        ({"command": ["sleep", 1]}, "spec.command[1] must be text"),
        ({"retries": True}, "spec.retries must be a whole number"),
        ({"parallelism": 0}, "spec.parallelism must be at least 1"),
        ({"timeoutSeconds": 0}, "spec.timeoutSeconds must be above 0"),
        ({"resources": {"memory": "1 GB"}}, "spec.resources.memory must be a quantity"),
        ({"outputPrefix": None}, "spec.outputPrefix is missing"),
        ({"items": {"values": [False, "SE"]}}, "put every value in quotes"),
        ({"items": {"range": 1_000_001}}, "more than 1,000,000 items"),
        ({"items": {"product": {name: list(range(1000)) for name in "abcd"}}}, "more than 1,000,000 items"),
        ({"items": {"glob": "s3://bu*/a"}}, "must name its bucket in full"),
    ],
)
def test_a_bad_spec_is_refused(fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        resolved(**fields)


def test_paths_in_a_stored_items_file_are_relative_to_it_and_each_is_checked(bucket):
    storage.write_bytes(f"{bucket}/in/i.csv", b"id,f\n007,a.txt\n008,../b.txt\n")
    seen = []
    spec, items = resolved(seen.append, items={"file": f"{bucket}/in/i.csv"}, inputs={"f": "file"})
    files = [f"{bucket}/in/a.txt", f"{bucket}/b.txt"]
    assert list(items.rows()) == [{"id": "007", "f": files[0]}, {"id": "008", "f": files[1]}]
    assert (spec.size, spec.parallelism) == (2, 100)
    assert seen == [BASE["outputPrefix"], f"{bucket}/in/i.csv", *files]


@pytest.mark.parametrize(
    ("pattern", "kind", "found"),
    [
        ("*.txt", "file", "a.txt"),
        ("**/*.txt", "file", "a.txt d/b.txt d/e/c.txt"),
        ("d/*", "dir", "d/e"),
        (".*", "file", ".h.txt"),
    ],
)
def test_a_glob_of_urls_matches_as_a_local_one_does(bucket, pattern, kind, found):
    for name in ("a.txt", ".h.txt", "d/b.txt", "d/e/c.txt", ".git/x.txt"):
        storage.write_bytes(f"{bucket}/{name}", b"")
    _, items = resolved(items={"glob": f"{bucket}/{pattern}"}, inputs={"item": kind})
    assert [row["item"] for row in items.rows()] == [f"{bucket}/{name}" for name in found.split()]


def test_a_location_is_checked_before_it_is_read(bucket):
    def check(url):
        if url.startswith(bucket):
            raise ValueError(f"not {url}")

    for source, first in [
        ({"file": f"{bucket}/no.csv"}, f"{bucket}/no.csv"),
        ({"glob": f"{bucket}/a*/b"}, bucket),
    ]:
        with pytest.raises(ValueError, match=f"^not {first}$"):
            resolved(check, items=source)


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("name", ["there", "missing"])
def test_a_resource_cannot_name_the_local_disk_or_learn_what_is_on_it(bucket, tmp_path, scheme, name):
    (tmp_path / "there").write_text("1\n")
    path = f"{scheme}{tmp_path / name}"
    storage.write_bytes(f"{bucket}/list.txt", path.encode())
    typed = {"inputs": {"item": "file"}}
    named = [
        {"outputPrefix": path},
        {"items": {"file": path}},
        {"items": {"glob": path}},
        {"items": {"values": [path]}, **typed},
        {"items": {"product": {"item": [path], "n": [1]}}, **typed},
        {"constants": {"c": [path]}, "inputs": {"c": "list[file]"}},
    ]
    assert all(path in urls_of(parse_spec(BASE | fields)) for fields in named)
    for fields in [*named, {"items": {"file": f"{bucket}/list.txt"}, **typed}]:
        with pytest.raises(ValueError, match="is on a local disk"):
            resolved(**fields)


def test_a_cache_must_be_under_an_allowed_prefix():
    def spec_with(cache):
        doc = parse_spec(BASE | {"cache": cache})
        return resolve(
            doc, name="m", uid="m", check_url=lambda url: Allowlist(["memory://results"]).check(url, "n")
        )[0]

    assert spec_with("memory://results/cache/").cache == "memory://results/cache"
    with pytest.raises(ValueError, match="under no --allow-prefix"):
        spec_with("memory://other/cache")
    with pytest.raises(ValueError, match="on a local disk"):
        spec_with("cache")


def test_max_memory_caps_the_doublings():
    doc = parse_spec(BASE | {"resources": {"memory": "64Mi"}, "maxMemory": "200Mi"})
    assert resolve(doc, name="m", uid="m")[0].pod.memory_steps() == ("128Mi", "200Mi")


def test_a_controller_that_finds_the_state_too_new_is_named():
    def stalled(message):
        condition = {"type": "Stalled", "status": "True", "reason": "UnreadableState", "message": message}
        return {"metadata": {"name": "m"}, "status": {"conditions": [condition]}}

    check_controller({"metadata": {"name": "m"}})
    check_controller(stalled("damaged status: its checksum does not match"))
    # These are the words of release 0aaa3b5.
    with pytest.raises(ValueError, match="the controller is too old for arraynode/m: install"):
        check_controller(
            stalled("the status has version 3, and this release reads up to 2: upgrade arraynode")
        )
