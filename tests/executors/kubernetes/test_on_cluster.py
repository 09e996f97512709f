import time
from functools import partial

import pytest
from attrs import evolve

from arraynode import ArrayNode, ArraySpec, MapPhase, Status, Task
from arraynode.core.jobs import Attempt, Job, Stage, Verdict
from arraynode.core.pod import PodOptions
from arraynode.executors.kubernetes import KubernetesExecutor
from arraynode.kube.client import Client
from arraynode.storage.records.archive import Archive
from tests import waiting
from tests.cluster.sandbox import Sandbox

wait_for = partial(waiting.until, seconds=300, pause_seconds=0.1)


def echo_map(cluster, folder, **options):
    return ArraySpec(
        name="Echo, twice",
        uid=cluster.namespace,
        task=Task(command=["echo", cluster.namespace, "{{n}}"], inputs={"n": "int"}),
        items={"n": [1, 2]},
        output_prefix=str(folder / cluster.namespace),
        pod=PodOptions(**{"image": cluster.busybox_image, "namespace": cluster.namespace, **options}),
    )


class Host:
    def __init__(self, spec, executor):
        self.node, self.status = ArrayNode(spec, executor=executor), Status.initial(spec)

    def is_done(self):
        self.status = self.node.reconcile(self.status).status
        return self.status.done


def new_owner(sandbox):
    sandbox.kubectl("create", "configmap", "owner")
    uid = sandbox.kubectl("get", "configmap", "owner", "--output=jsonpath={.metadata.uid}")
    return {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid}


def test_one_watch_serves_maps_in_two_namespaces_each_with_its_owner(
    cluster, cluster_access, tmp_path, monkeypatch
):
    watched, stream = set(), Client.stream

    def spy(client, path, query, *args, **kwargs):
        if "watch" in query:
            watched.add(path)
        return stream(client, path, query, *args, **kwargs)

    monkeypatch.setattr(Client, "stream", spy)
    with Sandbox(cluster_access) as other, KubernetesExecutor(all_namespaces=True) as executor:
        places = (cluster, other)
        hosts = [Host(echo_map(place, tmp_path, owner=new_owner(place)), executor) for place in places]
        wait_for(lambda: [host.is_done() for host in hosts] == [True, True])
        for place, host in zip(places, hosts, strict=True):
            outputs = [result.outputs["stdout"].split() for result in host.node.results(host.status)]
            assert (outputs, place.pods()) == ([[place.namespace, "1"], [place.namespace, "2"]], [])
            executor.launch(host.node.spec, Job((Attempt(0, 1),)), inherited=False)
        wait_for(lambda: cluster.pods() and other.pods())
        cluster.kubectl("delete", "configmap", "owner")
        wait_for(lambda: not cluster.pods())
        assert other.pods()[0]["metadata"]["ownerReferences"] == [hosts[1].node.spec.pod.owner]
    assert watched == {"/api/v1/pods"}


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        ("namespace", "there is no namespace"),
        ("security", "the pod violates Pod Security restricted:latest"),
        ("image", "the image name UPPER::x is invalid"),
        ("command", "the command cannot be run"),
    ],
)
def test_a_cause_that_every_item_shares_fails_the_map(cluster, tmp_path, problem, cause):
    options = {"namespace": {"namespace": f"{cluster.namespace}-absent"}, "image": {"image": "UPPER::x"}}
    spec = evolve(echo_map(cluster, tmp_path, **options.get(problem, {})), keep_going=True, parallelism=1)
    if problem == "security":
        cluster.kubectl(
            "label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted"
        )
    if problem == "command":
        spec = evolve(spec, task=evolve(spec.task, command=["no-such-program"]))
    with KubernetesExecutor(namespace=spec.pod.namespace) as executor:
        wait_for((host := Host(spec, executor)).is_done)
    assert (host.status.phase, cluster.pods()) == (MapPhase.FAILED, [])
    assert host.status.subtask(0).cause.startswith(cause)


def test_an_image_with_no_shell_fails_the_map_with_the_remedy(cluster, tmp_path):
    # An empty volume hides the image's programs.
    task = {"name": "task", "volumeMounts": [{"name": "bin", "mountPath": "/bin"}]}
    template = {"spec": {"containers": [task], "volumes": [{"name": "bin", "emptyDir": {}}]}}
    status = finished(cluster, evolve(echo_map(cluster, tmp_path, template=template), parallelism=1))
    assert (status.phase, status.subtask(1).phase.label) == (MapPhase.FAILED, "pending")
    assert status.subtask(0).cause.endswith("is whole: give --copilot-image")


@pytest.mark.parametrize("shell", ["the command's", "the image's", "the copilot's"])
def test_a_log_has_what_a_filter_prints_after_the_task_has_exited(cluster, tmp_path, shell):
    image = cluster.copilot_image if shell == "the copilot's" else None
    spec = echo_map(cluster, tmp_path, copilot_image=image)
    command = ["sh", "-c", "echo {{n}} | { sleep 1; cat; } &"]
    command = command if shell == "the command's" else ["env", *command]
    status = finished(cluster, evolve(spec, task=evolve(spec.task, command=command)))
    with Archive(spec.output_prefix) as archive:
        assert (status.phase, b"".join(archive.log(1, 0, "stdout"))) == (MapPhase.SUCCEEDED, b"2\n")


def test_an_output_is_whole_or_its_item_fails_whatever_the_task_leaves(cluster):
    script = (
        "exec 3> {{outputs.n}}; case {{n}} in 0) { sleep 1; echo 7 >&3; } & ;;"
        " 1) echo 7 >&3; sleep 600 & ;; 2) echo 7 >&3; sleep 600 3>&- & ;; esac"
    )
    status = finished(cluster, evolve(copilot_map(cluster, script, size=3), batch=3))
    assert [(each.phase.label, each.cause) for each in status.subtasks()] == [
        ("succeeded", ""),
        ("failed", "it left a process that was still writing"),
        ("succeeded", ""),
    ]


def test_a_map_waits_for_its_service_account(cluster, tmp_path):
    spec = echo_map(cluster, tmp_path, template={"spec": {"serviceAccountName": "late"}})
    with KubernetesExecutor(namespace=cluster.namespace) as executor:
        host = Host(evolve(spec, system_retries=0), executor)
        wait_for(lambda: host.is_done() or host.status.waiting)
        assert host.status.waiting == f"the service account {cluster.namespace}/late does not exist yet"
        cluster.kubectl("create", "serviceaccount", "late")
        wait_for(host.is_done)
    assert host.status.phase is MapPhase.SUCCEEDED


def copilot_map(cluster, script, size=2, **options):
    pod = {"copilot_image": cluster.copilot_image, "storage_secret": cluster.storage_secret, **options}
    return ArraySpec(
        name="copilot",
        task=Task(command=["sh", "-c", script], inputs={"n": "int"}, outputs={"n": "int"}),
        items={"n": range(size)},
        output_prefix=cluster.prefix,
        keep_going=True,
        parallelism=1,
        pod=PodOptions(image=cluster.busybox_image, **pod),
    )


def finished(cluster, spec):
    with KubernetesExecutor(namespace=cluster.namespace) as executor:
        wait_for((host := Host(spec, executor)).is_done)
    assert cluster.pods() == []
    return host.status


def test_in_a_batch_only_the_item_that_hangs_times_out(cluster):
    spec = copilot_map(cluster, "test {{n}} = 1 && sleep 600; echo {{n}} > {{outputs.n}}", size=3)
    status = finished(cluster, evolve(spec, batch=3, timeout_seconds=3, system_retries=0))
    assert [(each.phase.label, each.attempt, each.cause) for each in status.subtasks()] == [
        ("succeeded", 0, ""),
        ("failed", 0, "timed out"),
        ("succeeded", 0, ""),
    ]


@pytest.mark.parametrize(("user", "lack"), [({"runAsUser": 1234}, "copilot in it"), ({}, "numeric USER")])
def test_an_image_that_is_not_a_copilots_fails_the_map_at_once(cluster, user, lack):
    spec = copilot_map(cluster, "true", copilot_image=cluster.busybox_image)
    spec = evolve(spec, pod=evolve(spec.pod, template={"spec": {"securityContext": user}}))
    status = finished(cluster, spec)
    assert status.subtask(0).cause.startswith(f"the copilot's image has no {lack}")
    assert (status.subtask(0).attempt, status.subtask(1).phase.label) == (0, "pending")


def test_a_missing_bucket_fails_the_map_before_any_pod(cluster):
    status = finished(cluster, evolve(copilot_map(cluster, "true"), output_prefix="s3://absent/run"))
    assert (status.phase, status.subtask(0).phase.label) == (MapPhase.FAILED, "pending")
    assert "no such bucket: absent" in status.reason


@pytest.mark.parametrize("inherited", [False, True])
def test_a_bucket_that_goes_after_staging_is_fatal_and_starts_no_pod(cluster, tmp_path, inherited):
    spec, job = evolve(echo_map(cluster, tmp_path), output_prefix="s3://absent/run"), Job((Attempt(0, 0),))
    with KubernetesExecutor(namespace=cluster.namespace) as executor:
        executor.launch(spec, job, inherited=inherited)
        wait_for(lambda: executor.observe(spec).jobs[job.key].stage is Stage.ENDED)
        outcome = executor.observe(spec).jobs[job.key].outcomes[0]
    assert (outcome.verdict, cluster.pods()) == (Verdict.FATAL, [])
    assert outcome.cause.startswith("there is no bucket for s3://absent/run")


def test_a_pods_wait_for_storage_is_not_timed(cluster, s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", cluster.s3_endpoint)
    spec = copilot_map(cluster, "echo 1 > {{outputs.n}}", size=1, storage_secret=s3_proxy.storage_secret)
    s3_proxy.cut()
    with KubernetesExecutor(namespace=cluster.namespace) as executor:
        host = Host(evolve(spec, timeout_seconds=3, system_retries=0), executor)
        wait_for(lambda: host.is_done() or host.status.subtask(0).phase.label == "running")
        past_the_timeout = time.time() + 5
        wait_for(lambda: host.is_done() or time.time() > past_the_timeout)
        s3_proxy.restore()
        wait_for(host.is_done)
    assert host.status.phase is MapPhase.SUCCEEDED
