"""`run` with a document."""

import json
import shutil
from pathlib import Path

import pytest

from arraynode.cli import commands
from arraynode.cli.planning import RunFlags, plan_run
from arraynode.document.file import opened
from arraynode.document.mapping import items_of
from arraynode.items.yaml_file import read_document, to_yaml
from tests.cli.test_pod_flags import use_context

ROOT = Path(__file__).parents[2]
HEAD = "apiVersion: arraynode.dev/v1alpha1\nkind: ArrayNode\nmetadata: {name: m}\n"
ECHO = "command: [echo, '{{item}}']"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*lines, path="map.yaml", head=HEAD):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(head + "spec:\n" + "".join(f"  {line}\n" for line in lines))
    return path


def read(*lines):
    with opened(save(*lines)) as document:
        return document.spec, list(items_of(document.spec, document.folder).rows())


def plan(flags):
    return plan_run(RunFlags.of(commands.run.make_context("run", flags.split())), Path("run"))[0]


def test_the_example_runs_locally_from_another_folder_and_resumes(cli):
    shutil.copytree(ROOT / "docs/examples", "examples")
    cli("run examples/map.yaml --dir run -j 1")
    assert [result["outputs"] for result in cli.results()] == [{"hits": 1}, {"hits": 1}]
    assert cli.status()["parallelism"] == 1
    assert "succeeded already" in cli("run --dir run examples/map.yaml").stderr


def test_a_glob_a_constant_and_the_prefix_are_relative_to_the_document(cli):
    path = save(
        "items: {glob: '*.txt'}",
        "constants: {extra: b.dat}",
        "inputs: {extra: file}",
        "command: [cat, '{{item}}', '{{extra}}']",
        "outputPrefix: out",
        path="in[1]/map.yaml",
    )
    Path("in[1]/a.txt").write_text("a")
    Path("in[1]/b.dat").write_text("b")
    assert cli(f"run --dir run {path}").stdout.strip() == "ab"
    assert Path("in[1]/out/results.jsonl").exists()


def test_with_keep_going_the_other_items_run(cli):
    save("items: {range: 3}", "command: [test, '{{item}}', -gt, 0]", "parallelism: 1", "keepGoing: yes")
    cli("run --dir run map.yaml", code=1)
    assert cli.results()[-1]["phase"] == "succeeded"


def test_a_document_fails_fast(cli):
    save("items: {range: 3}", "command: [sh, -c, 'test {{item}} -gt 0 && sleep 600']", "parallelism: 1")
    cli("run --dir run map.yaml", code=1)
    assert cli.status()["counts"]["failed"] == 1


def test_local_batches_get_the_environment_and_another_batch_is_another_run(cli):
    lines = "items: {range: 5}", "command: [sh, -c, 'echo $CODE{{item}}']", "env: {CODE: 007}"
    text = Path(save(*lines, "batch: 2")).read_text()
    assert cli("run --dir run -", input=text).stdout.split() == [f"007{n}" for n in range(5)]
    assert "another batch" in cli.refused(f"run --dir run {save(*lines)}")


def test_flags_override_the_document_and_the_rest_stays(monkeypatch):
    save(
        *("items: {range: 2}", ECHO, "retries: 2", "systemRetries: 5", "minSuccesses: 1", "keepGoing: true"),
        *("timeoutSeconds: 9", "image: a", "resources: {cpu: 1, memory: 1Gi}", "env: {A: a, B: b}"),
        "outputPrefix: memory://b/p",
        "copilotImage: copilot",
        head=HEAD.replace("name: m", "name: m, namespace: ours"),
    )
    spec = plan("map.yaml --retries 0 --fail-fast --min-success-ratio 1 --timeout off --output-prefix run/o")
    assert (spec.retries, spec.system_retries, spec.keep_going, spec.threshold) == (0, 5, False, 2)
    assert (spec.timeout_seconds, spec.output_prefix, spec.pod) == (None, str(Path("run/o").absolute()), None)

    use_context("one")
    monkeypatch.setenv("KUBECONFIG", "kubeconfig")
    spec = plan("--executor kubernetes --cpu 2 --env B=c map.yaml")
    assert (spec.retries, spec.timeout_seconds, spec.pod.image, spec.pod.namespace) == (2, 9, "a", "ours")
    assert (spec.pod.resources, spec.pod.env) == ({"cpu": "2", "memory": "1Gi"}, {"A": "a", "B": "c"})


@pytest.mark.parametrize(
    ("lines", "rows"),
    [
        (["items: {values: [007, 10, 1e3, 1.10]}"], [("007",), ("10",), ("1e3",), ("1.10",)]),
        (["items: {values: [NO, SE, 1, true]}"], [("NO",), ("SE",), ("1",), ("true",)]),
        (["items: {values: [1, 2]}"], [(1,), (2,)]),
        (["items: {values: [1, 2]}", "inputs: {item: str}"], [("1",), ("2",)]),
        (["items: {values: [010, 3]}", "inputs: {item: int}"], [(10,), (3,)]),
        (["items: {values: [1e-3, 1]}", "inputs: {item: float}"], [(0.001,), (1.0,)]),
        (["items: {values: [no, true]}", "inputs: {item: bool}"], [(False,), (True,)]),
        (["items: {values: [[1e3, 2]]}", "inputs: {item: 'list[float]'}"], [([1000.0, 2.0],)]),
        (["items: {values: [{n: 1, y: 01}, {n: 2, y: 12}]}"], [(1, "01"), (2, "12")]),
        (["items: {values: {a: [1, 2], b: [on, x]}}"], [(1, "on"), (2, "x")]),
        (["items: {values: []}"], []),
        (["items: {product: {b: [1, 2], a: [x, y]}}"], [("x", 1), ("x", 2), ("y", 1), ("y", 2)]),
        (["items: {range: 2e0}"], [(0,), (1,)]),
    ],
)
def test_values_keep_what_was_written(lines, rows):
    found = [tuple(row.values()) for row in read(*lines, ECHO)[1]]
    assert json.dumps(found) == json.dumps(rows)


def test_a_command_is_text_as_written_and_a_pod_template_is_yaml():
    spec, _ = read(
        "items: {range: 1}",
        "command: [true, 1, 007, no, 1e3, 0.50, 2025-01-01]",
        "minSuccessRatio: 0.50",
        "resources: {cpu: 0.5}",
        "podTemplate: {spec: {mode: 0644, hostPID: no}}",
    )
    assert spec.command == ("true", "1", "007", "no", "1e3", "0.50", "2025-01-01")
    assert (spec.min_success_ratio, spec.resources) == (0.5, {"cpu": "0.5"})
    assert spec.pod_template == {"spec": {"mode": 0o644, "hostPID": False}}


def test_printed_yaml_quotes_what_kubernetes_would_retype():
    words = ["n", "Y", "no", "1e3", "0o7", "007", "null", "", "a: b", "a\nb", "é"]
    Path("out.yaml").write_text(text := to_yaml([words]))
    assert all(line[2] in "\"'" for line in text.splitlines())
    assert read_document("out.yaml", "words", spellings=True) == words


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("retries", "retires", "spec.retires is not a field; the nearest is 'retries'"),
        ("range", "rnage", "spec.items.rnage is not a field; the nearest is 'range'"),
        ("name:", "nmae:", "metadata.nmae is not a field; the nearest is 'name'"),
        ("  retries", "retries", "retries is not a field; did you mean spec.retries?"),
        ("v1alpha1", "v2", "upgrade arraynode"),
        ("kind: ArrayNode", "kind: SlotPool", "kind must be ArrayNode"),
        ("range: 1", "values: 3", "spec.items.values must be a list"),
        ("range: 1", "product: {item: 3}", "spec.items.product: 'item' must be a list"),
        ("retries: 1", "inputs: {item: flie}", "spec.inputs.item: unknown type 'flie'"),
        ("retries: 1", "constants: {item: 1}", "spec.constants.item: the items have"),
    ],
)
def test_a_bad_document_is_refused_with_the_path(old, new, message):
    path = Path(save("items: {range: 1}", ECHO, "retries: 1"))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"^map\.yaml: ") as refusal:
        plan("map.yaml")
    assert message in str(refusal.value)


def test_a_refusal_exits_2_and_leaves_nothing(cli):
    save("items: {range: 1}", ECHO, "paralelism: 1")
    assert "the nearest is 'parallelism'" in cli.refused("run --dir run map.yaml")
    assert "--range cannot be given with a document" in cli.refused("run --dir run --range 0 map.yaml")
    assert not Path("run").exists()


def test_a_resource_with_a_status_and_a_uid_is_a_document():
    with opened(str(ROOT / "tests/samples/resource/v1alpha1.json")) as document:
        assert (document.metadata["name"], document.spec.items.range) == ("squares", 3)
