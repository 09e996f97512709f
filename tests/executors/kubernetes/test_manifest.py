import copy

import pytest
from attrs import evolve

from arraynode.core.jobs import Attempt, Job
from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.executors.kubernetes import manifest
from arraynode.executors.kubernetes.manifest import Defaults, build_pod, check, needs_copilot
from copilot.pod.plan import decode_plan

DEFAULTS = Defaults("copilot:1", "keys", ({"key": "spot", "operator": "Exists"},), {"pool": "spot"})
PLAIN = Task(command=["echo", "{{item}}"], inputs={"item": "str"})
WITH_OUTPUT = Task(command=["true"], outputs={"n": "int"})
PROXY = {"name": "proxy", "image": "proxy:1", "command": ["serve", "$(PORT)"]}


def spec_of(task=PLAIN, *, batch=1, prefix="s3://bucket/run", image="task:1", **options):
    pod = PodOptions(image=image, **options)
    return ArraySpec(name="m", size=9, task=task, batch=batch, output_prefix=prefix, pod=pod)


def pod_of(spec, item="x", *, spot=False, defaults=DEFAULTS):
    row = None if needs_copilot(spec) else {"item": item}
    return build_pod(spec, Job((Attempt(7, 2),), spot=spot), defaults, row)


def containers(pod):
    return {each["name"]: each for each in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]}


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container.get("env", ())}


def template(*containers, primary=None, **spec):
    annotations = {"primary_container_name": primary} if primary else None
    return {"metadata": {"annotations": annotations}, "spec": {"containers": list(containers), **spec}}


@pytest.mark.parametrize(
    ("spec", "needed"),
    [
        (spec_of(), False),
        (spec_of(batch=2), True),
        (spec_of(Task(command=["sh", "-c", "train $ARRAYNODE_CHECKPOINT"])), True),
        (spec_of(WITH_OUTPUT), True),
        (spec_of(Task(command=["true"], inputs={"f": "list[optional[file]]"})), True),
        (spec_of(Task(command=["true"], inputs={"c": "list[int]"}, constants={"c": [1, 2]})), False),
        (spec_of(Task(command=["true"], inputs={"c": "str"}, constants={"c": "x" * 40_000})), True),
    ],
)
def test_a_copilot_is_needed_only_to_move_data(spec, needed):
    assert needs_copilot(spec) is needed


def test_with_nothing_to_move_the_pod_is_the_users_container_and_text_stays_text():
    pod = pod_of(spec_of(env={"A": "$(HOME)"}, prefix="local"), "$(A) $$", defaults=Defaults())
    assert list(containers(pod)) == ["task"]
    shell, flag, _, *arguments = containers(pod)["task"]["command"]
    assert (shell, flag, arguments) == ("/bin/sh", "-c", ["/bin/sh", "echo", "$$(A) $$$$"])
    assert variables(containers(pod)["task"])["A"] == "$$(HOME)"
    assert (pod["spec"]["restartPolicy"], manifest.has_copilot(pod)) == ("Never", False)


@pytest.mark.parametrize(("type", "item"), [("str", "x" * 40_000), ("str", "a\0"), ("list[int]", [])])
def test_values_that_cannot_travel_in_a_pod_get_a_copilot(type, item):
    spec = spec_of(Task(command=["true"], inputs={"item": type}))
    assert manifest.has_copilot(pod_of(spec, item))
    with pytest.raises(ValueError, match="--copilot-image"):
        pod_of(spec, item, defaults=Defaults())


def test_the_template_is_kept_and_only_the_copilot_gets_the_storage_secret():
    main = {"name": "main", "args": ["old"], "volumeMounts": [{"name": "ref", "mountPath": "/ref"}]}
    ours = {"name": "arraynode-copilot", "resources": {"limits": {"cpu": 1}}}
    given = template(PROXY, main, ours, primary="main", volumes=[{"name": "ref"}], restartPolicy="Always")
    given["spec"]["initContainers"] = [{"name": "warm", "image": "warm:1"}]
    given["metadata"]["labels"] = {"team": "a"}
    before = copy.deepcopy(given)
    pod = pod_of(spec_of(WITH_OUTPUT, template=given, secrets=["all", "TOKEN=api/key"]))
    found = containers(pod)

    assert given == before
    assert (manifest.task_container(pod), manifest.deciding_containers(pod)) == ("main", ["main"])
    assert (pod["metadata"]["labels"]["team"], pod["spec"]["restartPolicy"]) == ("a", "Never")
    assert [each["name"] for each in pod["spec"]["volumes"]] == ["ref", "arraynode"]
    assert (found["proxy"]["command"], "args" in found["main"]) == (PROXY["command"], False)
    assert found["arraynode-copilot"]["resources"] == ours["resources"]
    indexed = {name for name in found if variables(found[name]).get("FLYTE_K8S_ARRAY_INDEX") == "7"}
    assert indexed == {"warm", "proxy", "main"}
    secrets = {
        name: each["envFrom"][0]["secretRef"]["name"] for name, each in found.items() if "envFrom" in each
    }
    assert secrets == {"main": "all", "arraynode-copilot": "keys"}
    assert "env" not in found["arraynode-copilot"]
    assert decode_plan(found["arraynode-copilot"]["command"][2]).uid == spec_of().uid
    assert variables(found["main"])["TOKEN"] == {"secretKeyRef": {"name": "api", "key": "key"}}


@pytest.mark.parametrize(
    ("given", "task"),
    [([PROXY], "task"), ([PROXY, {"name": "work"}], "work"), ([{"name": "work"}, PROXY], "work")],
)
def test_with_no_primary_all_the_users_containers_decide(given, task):
    pod = pod_of(spec_of(WITH_OUTPUT, template=template(*given)))
    assert (manifest.task_container(pod), set(manifest.deciding_containers(pod))) == (task, {"proxy", task})
    command = containers(pod)["proxy"]["command"]
    assert (command[0], command[-2:]) == ("/arraynode/busybox", PROXY["command"])


def test_memory_and_gpus_are_limited_to_their_requests():
    amounts = {"cpu": "2", "memory": "1Gi", "nvidia.com/gpu": "1"}
    resources = containers(pod_of(spec_of(resources=amounts)))["task"]["resources"]
    assert resources == {"requests": amounts, "limits": {"memory": "1Gi", "nvidia.com/gpu": "1"}}


def test_only_a_spot_job_gets_the_spot_settings():
    spec = spec_of(template=template(nodeSelector={"zone": "a"}))
    on, off = pod_of(spec, spot=True), pod_of(spec)
    assert (on["metadata"]["labels"]["interruptible"], on["spec"]["tolerations"][0]["key"]) == (
        "true",
        "spot",
    )
    assert on["spec"]["nodeSelector"] == {"zone": "a", "pool": "spot"}
    assert "interruptible" not in off["metadata"]["labels"]
    assert (off["spec"]["nodeSelector"], off["spec"].get("tolerations")) == ({"zone": "a"}, None)


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        (spec_of(image=""), "needs an image"),
        (spec_of(WITH_OUTPUT, prefix="/data"), "--output-prefix s3://"),
        (spec_of(batch=5001), "at most 5,000"),
        (spec_of(secrets=["TOKEN=name"]), "VARIABLE=NAME/KEY"),
        (spec_of(template={"containers": []}), "'containers' at the top"),
        (spec_of(template={"spec": {"containers": {"name": "a"}}}), "spec.containers must be a list"),
        (spec_of(template=template({"name": "a", "env": {"A": "b"}})), "'a': env must be a list"),
        (spec_of(template=template({"image": "a"})), "has no name"),
        (spec_of(template=template(PROXY, PROXY)), "two containers"),
        (spec_of(template=template(PROXY, primary="mian")), "'mian', but its containers are proxy"),
        (spec_of(template=template({"name": "a"}, {"name": "b"})), "'a' or 'b'"),
        (spec_of(batch=2, template=template(PROXY)), "rules out a batch"),
        (spec_of(WITH_OUTPUT, template=template({"name": "task"}, {"name": "db"})), "must give its command"),
    ],
)
def test_a_map_that_cannot_run_is_refused(spec, named):
    with pytest.raises(ValueError, match=named):
        check(spec, DEFAULTS)


def test_a_missing_copilot_image_comes_with_the_command_that_builds_one():
    with pytest.raises(ValueError, match="docker build -f copilot/Dockerfile"):
        check(spec_of(WITH_OUTPUT), Defaults())
    check(spec_of(WITH_OUTPUT, copilot_image="own:1"), Defaults())


@pytest.mark.parametrize(
    ("of_pod", "of_ours", "expected"),
    [
        (None, None, (None, True)),
        ({"runAsUser": 1000740000}, None, (None, True)),
        ({"runAsUser": 5}, {"runAsUser": 1000740000}, (1000740000, True)),
        ({"runAsUser": 0}, None, (65532, True)),
        (None, {"runAsUser": 0}, (0, False)),
    ],
)
def test_our_containers_leave_their_user_to_the_template_or_the_cluster(of_pod, of_ours, expected):
    ours = [{"name": name, "securityContext": of_ours} for name in manifest.COPILOT_CONTAINERS]
    pod = pod_of(spec_of(WITH_OUTPUT, template=template(*ours, securityContext=of_pod)))
    for name in manifest.COPILOT_CONTAINERS:
        context = containers(pod)[name]["securityContext"]
        assert (context.get("runAsUser"), context["runAsNonRoot"]) == expected
        assert context["capabilities"] == {"drop": ["ALL"]}


def test_a_workers_pod_has_slots_and_a_time_limit_but_no_item():
    options = {"env": {"GPU": "{{slot}}", "A": "b"}, "template": template(activeDeadlineSeconds=600)}
    spec = evolve(spec_of(**options), slots=3, timeout_seconds=9)
    pod = build_pod(spec, Job((Attempt(7, 0),), is_worker=True), DEFAULTS, None)
    copilot = containers(pod)["arraynode-copilot"]
    plan = decode_plan(copilot["command"][2])
    assert (plan.worker, plan.slots, plan.life_seconds, plan.attempts) == (7, 3, 600, [])
    assert (plan.slot_variables, set(variables(containers(pod)["task"]))) == (
        {"GPU": "{{slot}}"},
        {"GPU", "A"},
    )
    assert copilot["resources"]["limits"] == {"memory": "320Mi"}
    assert "arraynode.dev/timeout-seconds" not in pod["metadata"]["annotations"]


def test_a_worker_cannot_have_a_second_container_that_decides():
    with pytest.raises(ValueError, match="'proxy' has succeeded, which rules out a batch and workers"):
        check(spec_of(batch="auto", template=template(PROXY)), DEFAULTS)
