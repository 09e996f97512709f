"""The file of `--pod-template`: a Pod, a PodTemplate, or a pod's `metadata` and `spec` alone."""

from typing import Any

from arraynode.items.yaml_file import read_document

_ENVELOPE = {"apiVersion", "kind", "metadata", "spec", "status"}
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def read_pod_template(path: str) -> dict[str, Any]:
    """The `metadata` and `spec`, without what a cluster wrote into a pod that was saved from it."""
    pod = _mapping(read_document(path, "a pod template"), path, "the file")
    kind = pod.get("kind") or "Pod"
    if kind == "PodTemplate" or pod.keys() == {"template"}:
        pod = _mapping(pod.get("template"), path, "template")
    elif kind != "Pod":
        raise ValueError(f"{path} holds a {kind!s:.60}: give a Pod, a PodTemplate, or metadata and spec")
    if strays := sorted(pod.keys() - _ENVELOPE):
        raise ValueError(f"{path}: {strays[0]!r:.60} is not a field of a pod: does it belong under spec?")
    metadata = _mapping(pod.get("metadata"), path, "metadata")
    spec = _mapping(pod.get("spec"), path, "spec")
    if not (metadata or spec):
        raise ValueError(f"{path} has neither metadata nor spec")
    if "uid" in metadata:
        # The scheduler chose the node of a saved pod, and the user did not.
        spec.pop("nodeName", None)
    kept = {
        name: _mapping(metadata.get(name), path, f"metadata.{name}") for name in ("labels", "annotations")
    }
    kept["annotations"].pop(_LAST_APPLIED, None)
    return {"metadata": {name: values for name, values in kept.items() if values}, "spec": spec}


def _mapping(value: object, path: str, place: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{path}: {place} must hold keys with values, not {value!r:.60}")
    return dict(value or {})
