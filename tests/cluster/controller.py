"""The controller as users run it: pods made from the output of `arraynode manifests`."""

import json
import os
import subprocess
import sys

import yaml

from arraynode.controller.lease import LEASE_NAME
from arraynode.document.fields import API_VERSION
from arraynode.executors.kubernetes.names import MAP_LABEL
from tests.waiting import until


def eventually(read, seconds=180, pause_seconds=0.2):
    """`until`, at the pace of a cluster."""
    return until(read, seconds, pause_seconds)


def resource(kind, name, **spec):
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


class DeployedController:
    """A context manager. The controller serves the sandbox's namespace and bucket alone."""

    def __init__(self, cluster, replicas=1):
        self.cluster, self.replicas = cluster, replicas

    def __enter__(self):
        cluster = self.cluster
        printed = self.arraynode(
            "manifests",
            *(f"--namespace={cluster.namespace}", f"--watch-namespace={cluster.namespace}"),
            *(f"--image={cluster.copilot_image}", f"--replicas={self.replicas}"),
            *(f"--allow-prefix=s3://{cluster.bucket}", f"--storage-secret={cluster.storage_secret}"),
        )
        objects = list(filter(None, yaml.safe_load_all(printed)))
        [deployment] = [each for each in objects if each["kind"] == "Deployment"]
        # The one edit: nothing in a container can stop its process 1, and `kill` has to.
        deployment["spec"]["template"]["spec"]["shareProcessNamespace"] = True
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        cluster.kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", input=listed)
        crds = [f"crd/{each['metadata']['name']}" for each in objects if "Definition" in each["kind"]]
        cluster.kubectl("wait", "--for=condition=Established", *crds)
        self._deployment = f"deployment/{deployment['metadata']['name']}"
        try:
            cluster.kubectl("rollout", "status", self._deployment, "--timeout=3m")
            eventually(self.leader)
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def __exit__(self, failed, *_):
        kubectl = self.cluster.kubectl
        if failed:
            print(kubectl("get", "arraynodes,slotpools,pods", "--output=wide")[:5000], file=sys.stderr)
        logs = "".join(kubectl("logs", pod, "--tail=200") for pod in self.pods())
        print(logs[-5000:], file=sys.stderr)
        kubectl("delete", self._deployment, "--wait=false")

    def arraynode(self, *arguments, cwd=None):
        command = [sys.executable, "-m", "arraynode", *arguments]
        environment = os.environ | self.cluster.environment
        done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def map(self, name, size, script="true", **spec):
        return resource(
            "ArrayNode",
            name,
            items={"range": size},
            image=self.cluster.busybox_image,
            command=["sh", "-c", script],
            outputPrefix=f"{self.cluster.prefix}/{name}",
            **spec,
        )

    def results(self, name):
        [path] = self.cluster.s3.glob(f"{self.cluster.prefix}/{name}/**/results.jsonl")
        return [json.loads(line) for line in self.cluster.s3.cat(path).splitlines()]

    def pods(self):
        """The names of the controller's own pods that run."""
        return [
            pod["metadata"]["name"]
            for pod in self.cluster.pods()
            if MAP_LABEL not in pod["metadata"]["labels"]
            and pod["status"]["phase"] == "Running"
            and "deletionTimestamp" not in pod["metadata"]
        ]

    def leader(self):
        """The name of the running pod that holds the Lease, if any does."""
        flags = "--ignore-not-found", "--output=jsonpath={.spec.holderIdentity}"
        holder = self.cluster.kubectl("get", "lease", LEASE_NAME, *flags)
        return next((pod for pod in self.pods() if holder.startswith(pod)), None)

    def kill(self, pod):
        """It is frozen first, so that it cannot answer SIGTERM by handing the Lease over."""
        self._busybox(pod, "kill", "-STOP", self._process_id(pod))
        self.cluster.kubectl("delete", "pod", pod, "--grace-period=1", "--wait=false")

    def peak_memory_bytes(self):
        pod = self.leader()
        lines = self._busybox(pod, "cat", f"/proc/{self._process_id(pod)}/status").splitlines()
        [kibibytes] = [line.split()[1] for line in lines if line.startswith("VmHWM:")]
        return int(kibibytes) << 10

    def _process_id(self, pod):
        lines = self._busybox(pod, "ps", "-o", "pid,args").splitlines()
        [pid] = [line.split()[0] for line in lines if "arraynode controller" in line]
        return pid

    def _busybox(self, pod, *command):
        return self.cluster.kubectl("exec", pod, "--", "/bin/busybox", *command)
