"""Manifests on a real cluster, with no executor."""

import json

import pytest

from arraynode.core.jobs import Attempt, Job
from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.executors.kubernetes.log_marks import between_marks
from arraynode.executors.kubernetes.manifest import Defaults, build_pod, needs_copilot
from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Commit, read_record
from copilot.formats.table import write_table
from copilot.pod.plan import SHARED_FOLDER
from tests.cluster.http_faults import s3_refusal
from tests.waiting import until

RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1234,
    "runAsGroup": 1234,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def create(cluster, command, items, *, type="str", outputs=None, follows_success=False, **options):
    command = ["sh", "-ec", command] if isinstance(command, str) else command
    task = Task(command=command, inputs={"item": type}, outputs=outputs or {})
    rows = [{"item": item} for item in items]
    write_table(cluster.prefix, task.signature.inputs, {}, rows)
    pod = PodOptions(image=cluster.busybox_image, **options)
    spec = ArraySpec(
        name="m", size=len(rows), batch=len(rows), task=task, output_prefix=cluster.prefix, pod=pod
    )
    job = Job(tuple(Attempt(index, 0) for index in range(len(rows))), follows_success=follows_success)
    defaults = Defaults(cluster.copilot_image, cluster.storage_secret)
    manifest = build_pod(spec, job, defaults, None if needs_copilot(spec) else rows[0])
    cluster.kubectl("create", "--validate=false", "--filename=-", input=json.dumps(manifest))
    return manifest["metadata"]["name"]


def endings(cluster):
    until(lambda: cluster.pods()[0]["status"]["phase"] in ("Succeeded", "Failed"))
    return {
        each["name"]: each["state"]["terminated"] for each in cluster.pods()[0]["status"]["containerStatuses"]
    }


def exit_codes(cluster):
    return {name: end["exitCode"] for name, end in endings(cluster).items()}


def log(cluster, name, container="task"):
    try:
        return cluster.kubectl("logs", name, "--container", container)
    except RuntimeError:
        return ""


def test_small_values_reach_a_lone_container_as_text_and_as_files(cluster):
    text = '$(HOME) $$ "é"\n'
    script = 'printf "%s|" "$A" {{item}}; cat "$ARRAYNODE_INPUTS/item/a b"; touch $ARRAYNODE_OUTPUTS/x'
    name = create(cluster, script, [{"a b": text}], type="map[str]", env={"A": "$(ARRAYNODE_INDEX)"})
    assert exit_codes(cluster) == {"task": 0}
    printed = b"".join(between_marks([log(cluster, name).encode()], name, must_be_whole=True)).decode()
    assert printed == f"$(ARRAYNODE_INDEX)|{json.dumps({'a b': text}, ensure_ascii=False)}|{text}"


@pytest.mark.parametrize(
    "command",
    [
        ["cp", "{{item}}", "{{outputs.copies}}"],
        [
            "sh",
            "-ec",
            "umask 077; cat {{item}} > {{outputs.copies}}/{{item.name}}; chmod 700 {{outputs.copies}}",
        ],
    ],
    ids=["no shell", "private files"],
)
def test_files_pass_to_and_from_a_restricted_task(cluster, command):
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    storage.write_bytes(source := f"{cluster.prefix}/in/$(HOME).txt", b"data")
    # An empty volume hides the image's programs, and the init container puts back only the command's.
    tools = {"name": "tools", "image": cluster.busybox_image, "securityContext": RESTRICTED}
    programs = "cp" if command[0] == "cp" else "sh cat chmod"
    tools["command"] = ["sh", "-c", f"for name in {programs}; do cp /bin/busybox /new/$name; done"]
    tools["volumeMounts"] = [{"name": "bin", "mountPath": "/new"}]
    task = {
        "name": "task",
        "securityContext": RESTRICTED,
        "volumeMounts": [{"name": "bin", "mountPath": "/bin"}],
    }
    spec = {"initContainers": [tools], "containers": [task], "volumes": [{"name": "bin", "emptyDir": {}}]}
    create(
        cluster, command, [source] * 2, type="file", outputs={"copies": "list[file]"}, template={"spec": spec}
    )
    assert exit_codes(cluster) == {"task": 0, "arraynode-copilot": 0}
    for index in range(2):
        assert read_record(cluster.prefix, index, 0) == Commit({"copies": ["outputs/copies/$(HOME).txt"]})
    assert storage.read_bytes(f"{cluster.prefix}/1/0/outputs/copies/$(HOME).txt") == b"data"


def test_a_task_that_lost_a_child_to_the_memory_limit_fails_though_it_exits_0(cluster):
    script = "if test {{item}} = greedy; then dd if=/dev/zero of=/dev/null bs=200M count=1 || true; fi"
    create(cluster, script, ["modest", "greedy"], resources={"memory": "32Mi"})
    task = endings(cluster)["task"]
    assert read_record(cluster.prefix, 0, 0) == Commit({})
    record = read_record(cluster.prefix, 1, 0)
    # Under cgroup v2 the kernel kills the whole container, the wrapper with it.
    assert (record.cause if record else task["reason"]) in ("out of memory", "OOMKilled")


def test_a_deleted_pod_that_exits_0_keeps_its_log_and_commits_nothing(cluster):
    script = "trap 'echo 1 > {{outputs.n}}; echo bye; exit 0' TERM; echo up; sleep 600 & wait"
    name = create(cluster, script, ["a"], outputs={"n": "int"})
    until(lambda: "up" in log(cluster, name))
    cluster.kubectl("delete", "pod", name)
    assert read_record(cluster.prefix, 0, 0) is None
    assert storage.read_bytes(layout.log_url(cluster.prefix, 0, 0, "stdout")) == b"up\nbye\n"


def test_the_copilot_waits_for_storage_and_for_the_users_other_container(cluster, s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", cluster.s3_endpoint)
    s3_proxy.cut()
    other = {"name": "other", "image": cluster.busybox_image, "command": ["sh", "-c"]}
    other["args"] = ['echo "$(FLYTE_K8S_ARRAY_INDEX)" > $ARRAYNODE_OUTPUTS/n']
    options = {"template": {"spec": {"containers": [other]}}, "storage_secret": s3_proxy.storage_secret}
    name = create(cluster, "true", ["a"], outputs={"n": "int"}, **options)
    until(lambda: "waiting for storage" in log(cluster, name, "arraynode-copilot"))
    s3_proxy.restore()
    assert exit_codes(cluster) == {"task": 0, "other": 0, "arraynode-copilot": 0}
    assert read_record(cluster.prefix, 0, 0) == Commit({"n": 0})


def test_a_refused_key_is_named_in_the_copilots_last_words(cluster):
    secret = cluster.secret_for("mistyped", cluster.s3_endpoint)
    secret["stringData"]["AWS_SECRET_ACCESS_KEY"] = "mistyped"
    cluster.apply(secret)
    create(cluster, "true", ["a", "b"], storage_secret="mistyped")
    end = endings(cluster)["arraynode-copilot"]
    cause = (
        "storage refuses the output prefix: the credentials are absent or not valid (SignatureDoesNotMatch)"
    )
    assert (end["exitCode"], end["message"].splitlines()[0]) == (2, cause)


def test_a_pod_that_follows_a_success_waits_for_its_login(cluster, s3_faults, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", cluster.s3_endpoint)
    with s3_faults.rule(s3_refusal(400, "ExpiredToken")):
        name = create(
            cluster, "true", ["a", "b"], follows_success=True, storage_secret=s3_faults.storage_secret
        )
        until(lambda: "waits for a new login" in log(cluster, name, "arraynode-copilot"))
    assert exit_codes(cluster) == {"task": 0, "arraynode-copilot": 0}


@pytest.mark.parametrize(
    ("given", "users"),
    [
        ({"runAsUser": 1000740000, "fsGroup": 1000740000}, "1000740000 1000740000 1000740000"),
        ({"runAsUser": 0}, "0 65532 65532"),
    ],
    ids=["as on OpenShift", "a root task"],
)
def test_a_pod_works_under_the_user_that_it_is_given(cluster, given, users):
    task = {"name": "task"}
    if given["runAsUser"]:
        cluster.kubectl(
            "label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted"
        )
        task["securityContext"] = {
            k: v for k, v in RESTRICTED.items() if k not in ("runAsUser", "runAsGroup")
        }
    storage.write_bytes(source := f"{cluster.prefix}/in", b"data")
    # The set-up container made the busybox, and the copilot the input.
    script = f"echo $(id -u) $(stat -c %u {SHARED_FOLDER}/busybox {{{{item}}}}) > {{{{outputs.users}}}}"
    template = {"spec": {"securityContext": given, "containers": [task]}}
    create(cluster, script, [source] * 2, type="file", outputs={"users": "str"}, template=template)
    assert exit_codes(cluster) == {"task": 0, "arraynode-copilot": 0}
    assert [read_record(cluster.prefix, index, 0).outputs["users"].strip() for index in range(2)] == [
        users
    ] * 2
