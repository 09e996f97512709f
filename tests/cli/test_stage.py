"""`stage`, against real object storage."""

import pytest

from arraynode import ArraySpec, Task
from arraynode.document.fields import parse_spec
from arraynode.document.mapping import resolve
from arraynode.document.staging import staged
from arraynode.storage.prefix.owner import claim_and_stage
from copilot import storage
from tests.cli.test_documents import HEAD

SPEC = """spec:
  items: {values: [{n: 007, text: a.txt}, {n: no, text: b.txt}]}
  constants: {tail: a.txt}
  inputs: {text: file, tail: file}
  outputs: {y: str}
  command: [sh, -c, "echo {{n}} | cat - {{text}} {{tail}} > {{outputs.y}}"]
"""


def test_a_staged_document_gives_the_same_results_with_the_local_files_gone(cli, cluster):
    (folder := cli.cwd / "in").mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(name)
    (folder / "map.yaml").write_text(HEAD + SPEC)
    cli("run --dir local in/map.yaml")

    text = cli(f"stage in/map.yaml --output-prefix {cluster.prefix}").stdout
    stored = cluster.s3.find(cluster.bucket, detail=True)
    assert cli(f"stage in/map.yaml --output-prefix {cluster.prefix}").stdout == text
    assert cli("stage -", input=text).stdout == text
    assert cluster.s3.find(cluster.bucket, detail=True) == stored
    folder.rename(cli.cwd / "gone")

    (cli.cwd / "staged.yaml").write_text(text)
    pods = f"--image {cluster.busybox_image} --copilot-image {cluster.copilot_image}"
    pods += f" --namespace {cluster.namespace}"
    cli(f"run --dir pods --executor kubernetes {pods} --storage-secret storage staged.yaml")
    outputs = [[result["outputs"] for result in cli.results(run)] for run in ("local", "pods")]
    assert outputs == [[{"y": "007\naa"}, {"y": "no\nba"}]] * 2


def test_a_staged_glob_suits_a_resource_and_leaves_the_prefix_free(cli, monkeypatch):
    monkeypatch.chdir(cli.cwd)
    prefix = f"memory://{cli.cwd.name}/out"
    (cli.cwd / "a.txt").write_text("a")
    (cli.cwd / "map.yaml").write_text(HEAD + "spec: {items: {glob: '*.txt'}, command: [cat, '{{item}}']}")
    _, items = resolve(parse_spec(staged("map.yaml", prefix)["spec"]), name="m", uid="u")
    (row,) = items.rows()
    assert (items.inputs, storage.read_bytes(row["item"])) == ({"item": "file"}, b"a")
    task = Task(command=["true"], inputs=items.inputs)
    claim_and_stage(ArraySpec(name="u", task=task, size=1, output_prefix=prefix), items)
    with pytest.raises(ValueError, match="another run"):
        claim_and_stage(ArraySpec(name="v", task=task, size=1, output_prefix=prefix), items)


def test_a_document_with_no_url_for_its_results_is_refused(cli):
    (cli.cwd / "map.yaml").write_text(HEAD + SPEC)
    assert "outputPrefix" in cli.refused("stage map.yaml")
