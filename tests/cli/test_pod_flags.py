"""What `run` makes of the pod flags. No cluster is needed: the kubeconfig's server is a closed port."""

import json
from pathlib import Path

import pytest

from arraynode import OtherRun
from arraynode.cli import commands
from arraynode.cli.planning import RunFlags, plan_run
from arraynode.hosting.places.setup import start
from tests.cli.shell import snapshot

PODS = "--executor kubernetes --image i"


def use_context(current):
    places = {name: {"cluster": "c", "user": "u", "namespace": f"{name}-ns"} for name in ("one", "two")}
    config = {
        "current-context": current,
        "contexts": [{"name": name, "context": place} for name, place in places.items()],
        "clusters": [{"name": "c", "cluster": {"server": "http://127.0.0.1:9"}}],
        "users": [{"name": "u", "user": {"token": "unused"}}],
    }
    Path("kubeconfig").write_text(json.dumps(config))


@pytest.fixture(autouse=True)
def kubeconfig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("ARRAYNODE_COPILOT_IMAGE", raising=False)
    use_context("one")


def set_up(flags):
    """Do all that `run` does before it starts a task, and return the map as the folder keeps it."""
    ctx = commands.run.make_context("run", [*f"--range 2 {flags}".split(), "--", "true"])
    with start(Path("run"), *plan_run(RunFlags.of(ctx), Path("run"))) as folder:
        return folder.saved


def test_every_flag_is_kept_in_the_run_folder(monkeypatch):
    monkeypatch.setenv("ARRAYNODE_COPILOT_IMAGE", "copilot")
    monkeypatch.setenv("ARRAYNODE_STORAGE_SECRET", "overridden")
    Path("pod.yaml").write_text("spec: {priority: 3}")
    plan = set_up(
        f"{PODS} --context two --cpu 500m --memory 1Gi --gpu 2 --env A=b=c --secret s --pod-template pod.yaml"
        " --storage-secret keys --interruptible --spot-selector pool=spot --spot-toleration spot"
        " --spot-toleration a.io/b=c:NoSchedule --unschedulable-timeout off --start-timeout 2m"
    )
    spec, pod = plan.spec, plan.spec.pod
    assert (plan.settings.context, pod.namespace) == ("two", "two-ns")
    assert pod.resources == {"cpu": "500m", "memory": "1Gi", "nvidia.com/gpu": "2"}
    assert (pod.env, pod.secrets, pod.template["spec"]) == ({"A": "b=c"}, ("s",), {"priority": 3})
    assert (pod.image, pod.copilot_image, pod.storage_secret) == ("i", "copilot", "keys")
    assert spec.interruptible
    assert (spec.unschedulable_timeout_seconds, spec.start_timeout_seconds) == (None, 120)
    assert plan.settings.spot_node_selector == {"pool": "spot"}
    assert plan.settings.spot_tolerations == (
        {"key": "spot", "operator": "Exists"},
        {"key": "a.io/b", "operator": "Equal", "value": "c", "effect": "NoSchedule"},
    )


def test_a_run_stays_where_it_began_when_the_current_context_changes():
    first = set_up(PODS)
    use_context("two")
    again = set_up(f"{PODS} --memory 2Gi")
    assert (again.settings.context, again.spec.pod.namespace, again.spec.uid) == (
        "one",
        "one-ns",
        first.spec.uid,
    )
    assert again.spec.pod.resources == {"memory": "2Gi"}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "the kubernetes executor"),
        ("--executor kubernetes --image other", "another image"),
        (f"{PODS} --env A=1", "another --env"),
        (f"{PODS} --context two", "the context one"),
        (f"{PODS} --namespace other", "the namespace one-ns"),
    ],
)
def test_another_map_or_place_is_refused(flags, named):
    set_up(PODS)
    with pytest.raises(OtherRun, match=named):
        set_up(flags)


def test_the_environment_does_not_trouble_a_local_run(monkeypatch):
    monkeypatch.setenv("ARRAYNODE_COPILOT_IMAGE", "copilot")
    monkeypatch.setenv("ARRAYNODE_STORAGE_SECRET", "keys")
    assert set_up("").spec.pod is None


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--image i", "--image is for pods"),
        ("--gpu 0", "--gpu is for pods"),
        ("--env 1A=1", "cannot be the name of an environment variable"),
        ("--interruptible", "--interruptible is for pods"),
        ("--start-timeout off", "--start-timeout is for pods"),
        ("--executor kubernetes", "needs --image"),
        (f"{PODS} --context three", "three"),
        (f"{PODS} --memory 1GB", "memory must be a quantity"),
        (f"{PODS} --env A", "NAME=VALUE"),
        (f"{PODS} --spot-toleration a:Never", "--spot-toleration"),
        (f"{PODS} --start-timeout 0", "--start-timeout"),
        (f"{PODS} --pod-template absent.yaml", "pod template from absent.yaml"),
        (f"{PODS} --output n:int --output-prefix s3://b/p", "docker build"),
        (f"{PODS} --output n:int --copilot-image copilot", "s3://"),
    ],
)
def test_a_map_that_cannot_run_is_refused_and_leaves_nothing(tmp_path, flags, named):
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=named):
        set_up(flags)
    assert snapshot(tmp_path) == before
