"""The generated manifests, and what a real API server makes of them."""

import json
import subprocess

import pytest
import yaml

from arraynode.controller.manifests import crds, manifests
from arraynode.document.fields import API_VERSION, MapDocumentSpec
from arraynode.document.schema import schema_of
from arraynode.executors.agents.config_file import read_config
from tests.cli.shell import ARRAYNODE

LEAST = {"items": {"range": 1}, "command": ["true"]}
FULL = {
    "items": {"values": [{"a": 1}]},
    "command": ["echo"],
    "inputs": {"a": "int"},
    "outputs": {"b": "int"},
    "constants": {"c": [1], "d": None},
    "outputPrefix": "s3://b/p",
    "parallelism": 2,
    "batch": 2,
    "retries": 1,
    "systemRetries": 1,
    "minSuccesses": 1,
    "keepGoing": True,
    "timeoutSeconds": 1.5,
    "image": "i",
    "resources": {"cpu": 1, "memory": "1Gi"},
    "env": {"A": "a"},
    "secrets": ["s"],
    "podTemplate": {"spec": {"priority": 1}},
    "copilotImage": "c",
    "storageSecret": "s",
    "interruptible": True,
    "unschedulableTimeoutSeconds": 1,
    "startTimeoutSeconds": 1,
    "suspend": True,
    "rate": "50/s",
    "pool": "p",
    "maxMemory": "2Gi",
    "cache": "s3://b/c",
    "agent": {"taskType": "t"},
    "abort": True,
    "abortItems": "0,2-3",
    "noRetryOn": [2],
    "retry": 1,
    "retryOnly": "1",
    "retryForce": True,
    "activeDeadlineSeconds": 1,
    "ttlSecondsAfterFinished": 0,
}


def resource(name, spec):
    return {"apiVersion": API_VERSION, "kind": "ArrayNode", "metadata": {"name": name}, "spec": spec}


@pytest.fixture
def server(cluster):
    cluster.apply(*crds())
    cluster.kubectl(
        "wait", "--for=condition=Established", *(f"crd/{crd['metadata']['name']}" for crd in crds())
    )
    return cluster


def refusals(server, verb, specs):
    """What the API server says against each spec, by name, with one run of kubectl."""
    text = "\n".join(json.dumps(resource(name, spec)) for name, spec in specs)
    try:
        server.kubectl(verb, "--dry-run=server", "--validate=strict", "--filename=-", input=text)
    except RuntimeError as error:
        return str(error)
    return ""


def test_the_command_needs_no_flag():
    done = subprocess.run([*ARRAYNODE, "manifests"], capture_output=True, text=True, check=True)
    printed = list(yaml.safe_load_all(done.stdout))
    assert printed[:2] == crds()
    assert printed[-1]["kind"] == "Deployment"
    assert "--allow-prefix" in done.stderr


@pytest.mark.parametrize("watched", [None, "work"])
def test_the_rights_are_few(watched):
    objects = manifests(namespace="n", image="i", allow_prefixes=["s3://b"], watch_namespace=watched)
    roles = [each for each in objects if "rules" in each and "controller" in each["metadata"]["name"]]
    assert [role["metadata"].get("namespace") for role in roles] == [watched, "n"]
    assert [role["kind"] for role in roles] == ["Role" if watched else "ClusterRole", "Role"]
    words = {word for role in roles for rule in role["rules"] for values in rule.values() for word in values}
    assert not words & {"*", "secrets", "pods/exec"}


def test_two_controllers_share_only_the_crds_and_the_users_roles():
    def objects(name):
        found = manifests(namespace="n", image="i", allow_prefixes=["s3://b"], name=name)
        return {(each["kind"], each["metadata"]["name"]): each for each in found}

    first, second = objects("arraynode-controller"), objects("admin")
    shared = sorted(first.keys() & second.keys())
    assert [name for _, name in shared[:2]] == ["arraynode:edit", "arraynode:view"]
    assert [first[key] for key in shared[2:]] == crds()
    assert all(first[key] == second[key] for key in shared)
    own = [each for key, each in second.items() if key not in shared]
    assert "arraynode-controller" not in json.dumps(own)
    assert ("ClusterRole", "admin") not in second
    assert '"--lease-name", "admin"' in json.dumps(second["Deployment", "admin"])
    with pytest.raises(ValueError, match="cannot name a controller"):
        objects("Team A")


def test_the_agents_section_alone_is_mounted_where_the_controller_looks(tmp_path):
    values = tmp_path / "values.yaml"
    values.write_text("password: hunter2\nagent-service: {defaultAgent: {endpoint: 'localhost:1'}}")
    *_, config, deployment = manifests(namespace="n", image="i", allow_prefixes=[], agents=str(values))
    [(name, text)] = config["data"].items()
    (tmp_path / name).write_text(text)
    assert read_config(tmp_path / name) == read_config(values)
    assert "hunter2" not in text
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["volumes"][-1]["configMap"]["name"] == config["metadata"]["name"]
    assert f"{container['volumeMounts'][-1]['mountPath']}/{name}" in container["args"]


def test_a_prefix_that_the_controller_would_refuse_is_refused():
    with pytest.raises(ValueError, match="not allowed"):
        manifests(namespace="n", image="i", allow_prefixes=["/data"])


def test_the_api_server_takes_the_manifests_and_the_pod_is_restricted(server):
    objects = manifests(namespace=server.namespace, image="i", allow_prefixes=["s3://b"], storage_secret="s")[
        2:
    ]
    dry_run = "apply", "--dry-run=server", "--validate=strict", "--filename=-"
    server.kubectl(*dry_run, input="\n".join(map(json.dumps, objects)))
    server.kubectl("label", "namespace", server.namespace, "pod-security.kubernetes.io/enforce=restricted")
    spec = objects[-1]["spec"]["template"]["spec"] | {"serviceAccountName": "default"}
    assert "runAsUser" not in json.dumps(spec), "OpenShift admits only the ids that it gives"
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}}
    server.kubectl(*dry_run, input=json.dumps(pod | {"spec": spec}))
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        server.kubectl(*dry_run, input=json.dumps(pod | {"spec": spec | {"securityContext": {}}}))


def test_the_api_server_refuses_a_bad_spec(server):
    bad = [
        ({"retrys": 1}, 'unknown field "spec.retrys"'),
        ({"items": {"range": 1, "glob": "*"}}, "must validate one and only one"),
        ({"items": {"range": 1, "product": {"a": [1]}}}, "must validate one and only one"),
        ({"parallelism": 0}, "spec.parallelism: Invalid"),
        ({"resources": {"memory": "1 GB"}}, "spec.resources.memory: Invalid"),
        ({"minSuccesses": 1, "minSuccessRatio": 1}, "not both"),
    ]
    said = refusals(server, "create", [("bad", LEAST | fields) for fields, _ in bad])
    assert [message for _, message in bad if message not in said] == []


def test_only_what_steers_a_map_and_what_a_retry_takes_can_change(server):
    fields = schema_of(MapDocumentSpec)["properties"].keys()
    assert fields - FULL.keys() == {"minSuccessRatio", "slots"}
    product = LEAST | {"items": {"product": {"a": [1]}}}
    server.apply(resource("least", LEAST), resource("full", FULL), resource("product", product))
    assert (
        refusals(
            server, "replace", [("least", LEAST | {"parallelism": 9}), ("full", FULL | {"parallelism": 9})]
        )
        == ""
    )

    for change in [("least", FULL), ("full", LEAST)]:
        said = refusals(server, "replace", [change])
        assert {name for name in fields if f"spec.{name}: " in said} == FULL.keys() - {
            "parallelism",
            *("suspend", "abort", "retry", "activeDeadlineSeconds", "ttlSecondsAfterFinished"),
            *("command", "image", "env", "resources", "maxMemory", "retries", "timeoutSeconds"),
            *("abortItems", "noRetryOn", "retryOnly", "retryForce"),
        }

    deep = [
        ("least", LEAST | {"minSuccessRatio": 0.5}),
        ("least", LEAST | {"slots": 2}),
        ("least", LEAST | {"batch": "auto"}),
        ("full", FULL | {"items": {"values": [{"a": 2}]}}),
        ("full", FULL | {"items": {"values": [{"renamed": 1}]}}),
        ("full", FULL | {"constants": {"c": [2], "d": None}}),
        ("full", FULL | {"constants": {"renamed": [1], "d": None}}),
        ("full", FULL | {"podTemplate": {"spec": {"priority": 2}}}),
        ("full", FULL | {"podTemplate": {"metadata": {}}}),
        ("product", LEAST | {"items": {"product": {"renamed": [1]}}}),
    ]
    assert [
        spec for name, spec in deep if "cannot change" not in refusals(server, "replace", [(name, spec)])
    ] == []
