import time
from contextlib import suppress

import pytest
from attrs import evolve

from arraynode import ArraySpec, Task
from arraynode.core.pod import PodOptions
from arraynode.executors.kubernetes import KubernetesExecutor
from arraynode.kube.client import ApiError, Client
from arraynode.kube.watch import Watch
from arraynode.testing import ExecutorContract
from tests.storage.driving import stage

# A container's first process ignores SIGTERM unless it has a trap.
SCRIPT = (
    "trap 'exit 0' TERM; echo began {{index}}; case {{fate}} in fail) exit 3;; hang) sleep 600 & wait;; esac"
)


class Witness:
    """Reads each pod's log whenever the pod changes, to tell which attempts really began."""

    def __init__(self, cluster):
        self.client = Client(cluster.kubeconfig)
        self.path = f"/api/v1/namespaces/{cluster.namespace}/pods"
        self.pods, self.logs = {}, {}
        self.watch = Watch(self.client, self.path, self)

    def listed(self, objects):
        for pod in objects:
            self.changed(pod, deleted=False)

    def changed(self, pod, *, deleted):
        self.pods[pod["metadata"]["uid"]] = pod
        self.read(pod)

    def connection(self, error):
        pass

    def read(self, pod):
        uid, name = pod["metadata"]["uid"], pod["metadata"]["name"]
        query = {"container": pod["metadata"]["annotations"]["arraynode.dev/task-container"]}
        with suppress(ApiError), self.client.stream(f"{self.path}/{name}/log", query, 30) as log:
            # The answer may end in mid-line, as the kubelet's does for a container that is gone.
            *lines, _ = b"".join(log.chunks()).split(b"\n")
            began = [int(line.split()[1]) for line in lines if line.startswith(b"began ")]
            self.logs[uid] = max(began, self.logs.get(uid, []), key=len)

    def runs(self, name):
        pods = [pod for pod in list(self.pods.values()) if pod["metadata"]["name"].startswith(f"{name}-")]
        for pod in pods:
            self.read(pod)
        return [index for pod in pods for index in self.logs.get(pod["metadata"]["uid"], [])]


class OnTheCluster(ExecutorContract):
    patience = 2400

    @pytest.fixture(autouse=True)
    def open_executor(self, cluster):
        self.cluster, self.maps, self.witness = cluster, 0, Witness(cluster)
        self.executor = self.new_executor()
        yield
        self.executor.close()
        self.witness.watch.close()

    def new_executor(self):
        return KubernetesExecutor(
            namespace=self.cluster.namespace,
            kubeconfig=self.cluster.kubeconfig,
            copilot_image=self.cluster.copilot_image,
            storage_secret=self.cluster.storage_secret,
        )

    def spec(self, fates):
        self.maps += 1
        spec = ArraySpec(
            name=f"map{self.maps}",
            task=Task(command=["sh", "-c", SCRIPT], inputs={"fate": "str"}),
            items={"fate": fates},
            output_prefix=f"{self.cluster.prefix}/{self.maps}",
            pod=PodOptions(image=self.cluster.busybox_image),
        )
        stage(spec := self.adapt(spec))
        return spec

    def adapt(self, spec):
        return spec

    def wait(self):
        time.sleep(0.1)

    def restart(self):
        self.executor.close()
        self.executor = self.new_executor()

    def runs(self, spec):
        return self.witness.runs(spec.name)


class TestPodsWithNoCopilot(OnTheCluster):
    pass


class TestPodsWithACopilot(OnTheCluster):
    def adapt(self, spec):
        script = SCRIPT + "; echo 1 > {{outputs.n}}"
        return evolve(spec, task=evolve(spec.task, command=["sh", "-c", script], outputs={"n": "int"}))

    # A copilot changes only how an attempt ends and is recorded. The other tests would repeat those above,
    # whose batch has a copilot too.
    test_a_job_is_listed_from_its_launch_until_its_release = None
    test_repeated_calls_change_nothing = None
    test_release_removes_a_job_that_still_runs = None
    test_stopping_a_job_that_never_was_starts_nothing = None
    test_an_inherited_job_that_never_ran_is_run = None
    test_a_batch_goes_on_past_a_failure_and_not_past_a_stop = None
    test_maps_are_kept_apart = None
    test_a_node_runs_a_map_on_it = None
