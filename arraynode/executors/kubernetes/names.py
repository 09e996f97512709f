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
TIMEOUT_ANNOTATION = f"{DOMAIN}/timeout-seconds"

# With the map's id and the largest index and attempt, a name still fits a host name's 63 characters.
_SLUG_LENGTH = 22
_NUMBER = re.compile(r"[0-9]{1,10}")


def map_ids(spec: ArraySpec, namespace: str) -> list[str]:
    """A pod from before maps were told apart by their prefix has the second. None is in another namespace."""
    return [f"{namespace}/{map_id(spec.uid, prefix)}" for prefix in (spec.output_prefix, None)]


def pod_name(spec: ArraySpec, key: Attempt) -> str:
    """The map's name is there for people to read. Its id keeps names apart."""
    slug = "-".join(re.findall("[a-z0-9]+", spec.name.lower()))[:_SLUG_LENGTH].rstrip("-")
    return f"{slug or 'map'}-{map_id(spec.uid, spec.output_prefix)}-{key.index}-{key.number}"


def pod_labels(spec: ArraySpec, key: Attempt) -> dict[str, str]:
    return {
        MAP_LABEL: map_id(spec.uid, spec.output_prefix),
        INDEX_LABEL: str(key.index),
        ATTEMPT_LABEL: str(key.number),
    }


def identify(pod: Mapping[str, Any]) -> tuple[str, Attempt] | None:
    """The map's id and the job's key. None for any other pod, even a copy of ours under another name."""
    metadata = pod.get("metadata") or {}
    labels = metadata.get("labels") or {}
    owner, index, number = (labels.get(label, "") for label in (MAP_LABEL, INDEX_LABEL, ATTEMPT_LABEL))
    if not (owner and _NUMBER.fullmatch(index) and _NUMBER.fullmatch(number)):
        return None
    if not metadata.get("name", "").endswith(f"-{owner}-{index}-{number}"):
        return None
    return owner, Attempt(int(index), int(number))


def job_name_of(pod: Mapping[str, Any]) -> str | None:
    """The job table's name for the pod's job, which begins with one of `map_ids`."""
    identity = identify(pod)
    return identity and job_name(f"{pod['metadata']['namespace']}/{identity[0]}", identity[1])
