import json

import pytest

from arraynode.document.pod_template import read_pod_template

TEMPLATE = {"metadata": {"labels": {"team": "a"}}, "spec": {"containers": [{"name": "main", "image": "i"}]}}
BARE = "metadata:\n  labels: {team: a}\nspec:\n  containers:\n  - {name: main, image: i}\n"
SAVED = {
    "kind": "Pod",
    "metadata": {"name": "p", "uid": "1", "resourceVersion": "7", **TEMPLATE["metadata"]},
    "spec": {"nodeName": "n1", **TEMPLATE["spec"]},
    "status": {"phase": "Running"},
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "pod.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_pod_template(str(path))

    return read


@pytest.mark.parametrize(
    "content",
    [
        BARE,
        f"# ours\n---\napiVersion: v1\nkind: Pod\n{BARE}---\n",
        BARE.replace("\n", "\r\n").encode("utf-8-sig"),
        BARE.encode("utf-16"),
        json.dumps(TEMPLATE, indent="\t"),
        json.dumps({"kind": "PodTemplate", "metadata": {"name": "t"}, "template": TEMPLATE}),
        json.dumps(SAVED),
    ],
)
def test_each_form_reads_the_same(read, content):
    assert read(content) == TEMPLATE


def test_values_are_what_kubernetes_would_read(read):
    text = "spec:\n  a: &a {day: 2025-01-02, at: 12:30, 80: =}\n  b: {<<: *a, at: 0644, cpu: 0.5}\n"
    a = {"day": "2025-01-02", "at": "12:30", "80": "="}
    assert read(text)["spec"] == {"a": a, "b": {**a, "at": 0o644, "cpu": 0.5}}
    awkward = {"a": "\N{ROCKET} \\ud83d\\ude80"}
    assert read(json.dumps({"spec": awkward}))["spec"] == awkward


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "neither metadata nor spec"),
        ("- a\n", "must hold keys"),
        ("kind: Deployment\n", "holds a Deployment"),
        ("containers: []\n", "'containers' is not a field"),
        ("spec:\n  a: 1\n b: 2\n", "line 3"),
        ("spec:\n\ta: 1\n", "line 2"),
        ('{"spec": {\n"a": [1}}', "line 2"),
        ("spec:\n  a: 1\n  a: 2\n", "line 3: the key 'a' is given twice"),
        ("spec:\n  a: {{item}}\n", "line 2: a key must be text"),
        ("spec: {a: \x01}", "line 1: .* control character"),
        ("spec: !!python/name:len\n", "line 1"),
        (f"{BARE}---\n{BARE}", "line 7: a second document"),
        ("spec: &s {a: *s}", "inside itself"),
        pytest.param(BOMB, "aliases expand", id="aliases"),
        pytest.param("[" * 5000, "nested", id="deep"),
        pytest.param("#" * 2_000_000, "1,048,576 bytes", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=rf"pod\.yaml.*{message}"):
        read(content)
