"""One test's share of the cluster: a namespace and a bucket."""

import json
import os
import subprocess
import uuid

from arraynode.document.fields import API_VERSION
from arraynode.kube.client import ApiError, Client, api_path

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
        # Kubernetes removes a node's pods 40 s after it first misses that name, so no two tests share one.
        self.absent_node = f"absent-{self.namespace}"
        self.s3 = self._open_storage()
        # What every test does, or does in a loop, is spared the start of a kubectl.
        self._api, self._path = Client(self.kubeconfig), f"/api/v1/namespaces/{self.namespace}"

    def __enter__(self):
        self.s3.mkdir(self.bucket)
        self._api.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        # Pods are refused until this account exists, and Kubernetes adds it only a moment later.
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        self._api.apply(f"{self._path}/serviceaccounts/default", account, "tests")
        secret = self.secret_for(self.storage_secret, self.s3_endpoint)
        self._api.apply(f"{self._path}/secrets/{self.storage_secret}", secret, "tests")
        return self

    def __exit__(self, *_):
        maps = api_path(API_VERSION, "arraynodes", self.namespace)
        self._if_found("DELETE", maps)
        # With no controller left, a finalizer would keep the namespace for ever.
        for collection in (f"{self._path}/pods", maps):
            for each in self._if_found("GET", collection).get("items", ()):
                if each["metadata"].get("finalizers"):
                    path = f"{collection}/{each['metadata']['name']}"
                    patch = {"metadata": {"finalizers": None}}
                    self._if_found("PATCH", path, patch, content_type="application/merge-patch+json")
        self._if_found("DELETE", self._path)
        self._if_found("DELETE", f"{self._path}/pods", {"gracePeriodSeconds": 1})
        self._api.close()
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
        return self._api.request("GET", f"{self._path}/pods")["items"]

    def secret_for(self, name, s3_endpoint):
        values = {key: self.environment[key] for key in STORAGE_VARIABLES} | {"AWS_ENDPOINT_URL": s3_endpoint}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}

    def _if_found(self, *request, **options):
        try:
            return self._api.request(*request, **options)
        except ApiError as error:
            if error.code != 404:
                raise
            return {}

    def _open_storage(self):
        from s3fs import S3FileSystem

        return S3FileSystem(
            endpoint_url=self.s3_endpoint,
            key=self.environment["AWS_ACCESS_KEY_ID"],
            secret=self.environment["AWS_SECRET_ACCESS_KEY"],
            client_kwargs={"region_name": self.environment["AWS_DEFAULT_REGION"]},
            use_listings_cache=False,
        )
