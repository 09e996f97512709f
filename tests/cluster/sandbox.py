"""One test's share of the cluster: a namespace and a bucket."""

import json
import os
import subprocess
import uuid

from arraynode.document.fields import API_VERSION

STORAGE_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION")


class Sandbox:
    """A context manager. It keeps its direct route to the cluster when a test puts a proxy in the way."""

    def __init__(self, access):
        self.environment = access.environment
        self.kubeconfig = access.environment["KUBECONFIG"]
        self.s3_endpoint = access.environment["AWS_ENDPOINT_URL"]
        self.busybox_image = access.busybox_image
        self.copilot_image = access.copilot_image
        self.namespace = self.bucket = f"test-{uuid.uuid4().hex[:12]}"
        self.prefix = f"s3://{self.bucket}/run"
        self.storage_secret = "storage"
        self.s3 = self._open_storage()

    def __enter__(self):
        self.s3.mkdir(self.bucket)
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}},
            # Pods are refused until this account exists, and Kubernetes adds it only a moment later.
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
            self.secret_for(self.storage_secret, self.s3_endpoint),
        )
        return self

    def __exit__(self, *_):
        for pod in self.pods():
            if pod["metadata"].get("finalizers"):
                self._release(f"pod/{pod['metadata']['name']}")
        # With no controller left, a map's finalizer would keep the namespace for ever.
        if maps := self._maps():
            self.kubectl("delete", "arraynodes", "--all", "--wait=false")
            self._release(*maps)
        self.kubectl("delete", "namespace", self.namespace, "--wait=false", "--ignore-not-found")
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        if self.s3.exists(self.bucket):
            self.s3.rm(self.bucket, recursive=True)

    def kubectl(self, *args, input=None):
        command = ["kubectl", "--namespace", self.namespace, *map(str, args)]
        done = subprocess.run(
            command, input=input, env=os.environ | self.environment, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)}: {done.stderr.strip()}")
        return done.stdout

    def apply(self, *objects):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("apply", "--server-side", "--validate=false", "--filename=-", input=listed)

    def pods(self):
        return json.loads(self.kubectl("get", "--raw", f"/api/v1/namespaces/{self.namespace}/pods"))["items"]

    def secret_for(self, name, s3_endpoint):
        values = {key: self.environment[key] for key in STORAGE_VARIABLES} | {"AWS_ENDPOINT_URL": s3_endpoint}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}

    def _maps(self):
        try:
            listed = self.kubectl(
                "get", "--raw", f"/apis/{API_VERSION}/namespaces/{self.namespace}/arraynodes"
            )
        except RuntimeError as error:
            if "NotFound" not in str(error):
                raise
            return []
        return [f"arraynode/{each['metadata']['name']}" for each in json.loads(listed)["items"]]

    def _release(self, *objects):
        try:
            self.kubectl("patch", *objects, "--type=merge", '--patch={"metadata": {"finalizers": null}}')
        except RuntimeError as error:
            if "NotFound" not in str(error):
                raise

    def _open_storage(self):
        from s3fs import S3FileSystem

        return S3FileSystem(
            endpoint_url=self.s3_endpoint,
            key=self.environment["AWS_ACCESS_KEY_ID"],
            secret=self.environment["AWS_SECRET_ACCESS_KEY"],
            client_kwargs={"region_name": self.environment["AWS_DEFAULT_REGION"]},
            use_listings_cache=False,
        )
