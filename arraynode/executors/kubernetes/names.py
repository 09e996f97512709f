"""The names, labels and annotations by which a job's pod is found again."""

import re
from collections.abc import Mapping
from typing import Any

from arraynode.core.jobs import Attempt
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import job_name, map_id

DOMAIN = "arraynode.dev"
MAP_LABEL = f"{DOMAIN}/map"
INDEX_LABEL = f"{DOMAIN}/index"
ATTEMPT_LABEL = f"{DOMAIN}/attempt"
WORKER_LABEL = f"{DOMAIN}/worker"
TIMEOUT_ANNOTATION = f"{DOMAIN}/timeout-seconds"

# With the map's id and the largest index and attempt, a name still fits a host name's 63 characters.
_SLUG_LENGTH = 22
_NUMBER = re.compile(r"[0-9]{1,10}")


def map_ids(spec: ArraySpec, namespace: str) -> list[str]:
    """Return a map's ids within its namespace: the present id, then the older id that ignores the prefix."""
    return [f"{namespace}/{map_id(spec.uid, prefix)}" for prefix in (spec.output_prefix, None)]


def pod_name(spec: ArraySpec, key: Attempt, *, is_worker: bool = False) -> str:
    """Return a pod's name, in which the map's name is for people and the map's id keeps names apart."""
    slug = "-".join(re.findall("[a-z0-9]+", spec.name.lower()))[:_SLUG_LENGTH].rstrip("-")
    ending = f"worker-{key.index}" if is_worker else f"{key.index}-{key.number}"
    return f"{slug or 'map'}-{map_id(spec.uid, spec.output_prefix)}-{ending}"


def pod_labels(spec: ArraySpec, key: Attempt, *, is_worker: bool = False) -> dict[str, str]:
    index, number = map(str, key)
    own = {WORKER_LABEL: index} if is_worker else {INDEX_LABEL: index, ATTEMPT_LABEL: number}
    return {MAP_LABEL: map_id(spec.uid, spec.output_prefix), **own}


def identify(pod: Mapping[str, Any]) -> tuple[str, Attempt] | None:
    """Return the map's id and the job's key, or None for any other pod, even a renamed copy of ours."""
    metadata = pod.get("metadata") or {}
    labels = metadata.get("labels") or {}
    owner, index, number = (labels.get(label, "") for label in (MAP_LABEL, INDEX_LABEL, ATTEMPT_LABEL))
    worker, ending = labels.get(WORKER_LABEL, ""), f"{index}-{number}"
    # A template that was saved from one of our pods may bring the other kind's labels, so the name decides.
    if metadata.get("name", "").endswith(f"-{owner}-worker-{worker}"):
        index, number, ending = worker, "0", f"worker-{worker}"
    if not (owner and _NUMBER.fullmatch(index) and _NUMBER.fullmatch(number)):
        return None
    if not metadata.get("name", "").endswith(f"-{owner}-{ending}"):
        return None
    return owner, Attempt(int(index), int(number))


def job_name_of(pod: Mapping[str, Any]) -> str | None:
    """The job table's name for the pod's job, which begins with one of `map_ids`."""
    identity = identify(pod)
    return identity and job_name(f"{pod['metadata']['namespace']}/{identity[0]}", identity[1])
