"""Watches that see every change in a sandbox, so that no test has to take the controller's word."""

import json
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from arraynode.document.fields import API_VERSION
from arraynode.executors.kubernetes.log_marks import MARKS_ANNOTATION
from arraynode.executors.kubernetes.names import ATTEMPT_LABEL, INDEX_LABEL, MAP_LABEL
from arraynode.kube.client import ApiError, Client
from arraynode.kube.watch import Watch

NO_SCHEDULER = {"spec": {"schedulerName": "nobody"}}
"""A pod template whose pods no kubelet takes."""


class Witness:
    """A context manager. Enter it before there is anything to see."""

    def __init__(self, cluster, path, label_selector=""):
        self._client, self._path, self._selector = Client(cluster.kubeconfig), path, label_selector
        self._watching = threading.Event()
        self._lists = 0

    def __enter__(self):
        self._watch = Watch(self._client, self._path, self, label_selector=self._selector)
        assert self._watching.wait(60)
        return self

    def __exit__(self, *_):
        self._watch.close()
        self._client.close()

    def listed(self, objects):
        self._lists += 1
        for each in objects:
            self.changed(each, deleted=False)

    def connection(self, error):
        if error is None:
            self._watching.set()


class ResourceWitness(Witness):
    def __init__(self, cluster, plural="arraynodes"):
        super().__init__(cluster, f"/apis/{API_VERSION}/namespaces/{cluster.namespace}/{plural}")
        self.statuses = defaultdict(dict)
        self.writes = Counter()
        """By name: the changes after its creation."""
        self.largest_status_bytes = 0

    def changed(self, changed, *, deleted):
        name, status = changed["metadata"]["name"], changed.get("status", {})
        self.writes[name] = self.writes.get(name, -1) + 1
        self.statuses[name] = status
        size = len(json.dumps(status, separators=(",", ":")))
        self.largest_status_bytes = max(self.largest_status_bytes, size)

    def have_succeeded(self, *names):
        for name in names:
            assert self.statuses[name].get("phase") not in ("Failed", "Aborted"), self.statuses[name]
        return all(self.statuses[name].get("phase") == "Succeeded" for name in names)


class PodWitness(Witness):
    def __init__(self, cluster):
        super().__init__(cluster, f"/api/v1/namespaces/{cluster.namespace}/pods", MAP_LABEL)
        self.created = {}
        """The map, index and attempt of every pod that there ever was, by uid."""
        self.present = {}
        self.most_live = 0

    def __exit__(self, failed, *_):
        super().__exit__()
        assert failed or self._lists == 1, "the watch broke, so pods may have been missed"

    def changed(self, changed, *, deleted):
        metadata = changed["metadata"]
        uid, labels = metadata["uid"], metadata["labels"]
        if uid not in self.created:
            owner = metadata["ownerReferences"][0]["name"]
            self.created[uid] = owner, int(labels[INDEX_LABEL]), int(labels[ATTEMPT_LABEL])
            self.appeared(changed, *self.created[uid])
        # A new dict each time, since the test's thread reads it.
        present = self.present | {uid: changed}
        if deleted:
            del present[uid]
        self.present = present
        self.most_live = max(self.most_live, sum(not has_ended(pod) for pod in present.values()))

    def appeared(self, pod, owner, index, attempt):
        pass

    def running(self, owner):
        """The names of a map's running pods, by index."""
        return {
            self.created[uid][1]: pod["metadata"]["name"]
            for uid, pod in self.present.items()
            if self.created[uid][0] == owner and pod["status"]["phase"] == "Running"
        }


class PretendKubelet(PodWitness):
    """Ends each pod at once with `exit_code(index, attempt)`. Give the maps the template NO_SCHEDULER."""

    def __init__(self, cluster, exit_code=lambda index, attempt: 0):
        super().__init__(cluster)
        self._exit_code, self._workers, self._errors = exit_code, ThreadPoolExecutor(4), []

    def __exit__(self, *failure):
        super().__exit__(*failure)
        self._workers.shutdown(cancel_futures=True)
        assert not self._errors, self._errors[0]

    def appeared(self, pod, owner, index, attempt):
        self._workers.submit(self._end, pod, self._exit_code(index, attempt))

    def _end(self, pod, code):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        ending = {"exitCode": code, "reason": "Error" if code else "Completed"}
        state = {"terminated": ending | {"startedAt": now, "finishedAt": now}}
        status = {
            "phase": "Failed" if code else "Succeeded",
            "containerStatuses": [
                {"name": each["name"], "image": each["image"], "state": state}
                for each in pod["spec"]["containers"]
            ],
        }
        path = f"{self._path}/{pod['metadata']['name']}/status"
        # A pod that never ran has an empty log, with no marks in it.
        patch = {"status": status, "metadata": {"annotations": {MARKS_ANNOTATION: None}}}
        try:
            self._client.request("PATCH", path, patch, content_type="application/merge-patch+json")
        except Exception as error:
            if not (isinstance(error, ApiError) and error.code == 404):
                self._errors.append(error)


def has_ended(pod):
    return pod["status"].get("phase") in ("Succeeded", "Failed")
