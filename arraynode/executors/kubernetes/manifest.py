"""The pod of a job, and the part that each of its containers plays. Nothing here talks to a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import field, frozen

from arraynode.core.jobs import Job
from arraynode.core.pod import PodOptions
from arraynode.core.sizes import NO_SIZE, Size
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.executors.kubernetes.log_marks import add_marks
from arraynode.executors.kubernetes.names import DOMAIN, pod_labels, pod_name
from arraynode.executors.kubernetes.pods_without_container_list import declared_among
from arraynode.executors.kubernetes.template import (
    COPILOT,
    COPILOT_CONTAINERS,
    PRIMARY_ANNOTATION,
    Json,
    Template,
    add_secret,
    read_template,
    set_resources,
    set_variables,
)
from arraynode.executors.kubernetes.with_copilot import check_for_copilot, run_with_copilot
from arraynode.executors.kubernetes.without_copilot import input_files, run_without_copilot
from copilot import storage

_TASK_ANNOTATION = f"{DOMAIN}/task-container"
_CONTAINERS_ANNOTATION = f"{DOMAIN}/containers"


@frozen
class Defaults:
    """What an executor gives to the pods of all its maps."""

    copilot_image: str | None = None
    storage_secret: str | None = None
    spot_tolerations: Sequence[Mapping[str, Any]] = ()
    spot_node_selector: Mapping[str, str] = field(factory=dict)


def needs_copilot(spec: ArraySpec) -> bool:
    """Whether every pod of the map has a copilot. The pod of an item with large values always has one."""
    task = _task(spec)
    inputs = task.signature.inputs
    if task.function or task.outputs or spec.batch != 1 or any(type.has_files for type in inputs.values()):
        return True
    if any("ARRAYNODE_CHECKPOINT" in word for word in task.command):
        return True
    return input_files(task.constants, inputs) is None


def check(spec: ArraySpec, defaults: Defaults) -> None:
    """Raise ValueError if no pod of this map could run."""
    pod = _users_pod(spec)
    if needs_copilot(spec):
        _copilot_image(
            pod,
            spec,
            defaults,
            "this map needs a copilot, for its files, outputs, batches, workers, checkpoints or function",
        )


def build_pod(spec: ArraySpec, job: Job, defaults: Defaults, row: Mapping[str, Any] | None) -> Json:
    """Return a job's pod. `row` is the item's values, or None if the map needs a copilot.

    Raises ValueError as `check` does, or if this item's values cannot be given to the task.
    """
    task, options, pod = (
        _task(spec),
        spec.pod or PodOptions(),
        _users_pod(spec, job.memory_doublings, job.size),
    )
    index, number = map(str, job.key)
    variables = {"ARRAYNODE_INDEX": index, "ARRAYNODE_ATTEMPT": number, "FLYTE_K8S_ARRAY_INDEX": index}
    pod.annotations[_CONTAINERS_ANNOTATION] = " ".join(each["name"] for each in pod.users_containers)
    for container in pod.users_containers:
        set_variables(container, {} if job.is_worker else variables)
        container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    files = None if row is None else input_files(row, task.signature.inputs)
    if row is not None and files is not None:
        run_without_copilot(pod, task, job.key.index, row, files)
        shell_image = options.copilot_image or defaults.copilot_image
        add_marks(pod, pod_name(spec, job.key), shell_image, is_retry=job.key.number > 0)
    else:
        image = _copilot_image(pod, spec, defaults, "the item's values need a copilot to carry them")
        run_with_copilot(pod, spec, task, job, image, options.storage_secret or defaults.storage_secret)
    if job.spot:
        _allow_spot(pod, defaults)
    metadata: Json = {
        "name": pod_name(spec, job.key, is_worker=job.is_worker),
        "labels": pod.labels | pod_labels(spec, job.key, is_worker=job.is_worker),
        "annotations": pod.annotations | {_TASK_ANNOTATION: pod.task["name"]},
    }
    if options.namespace:
        metadata["namespace"] = options.namespace
    if options.owner:
        metadata["ownerReferences"] = [dict(options.owner)]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod.spec}


def has_copilot(pod: Mapping[str, Any]) -> bool:
    return any(each["name"] == COPILOT for each in pod["spec"]["containers"])


def declared_containers(pod: Mapping[str, Any]) -> set[str]:
    """Name the user's containers and ours, of any kind, but none that a webhook added."""
    listed = _annotations(pod).get(_CONTAINERS_ANNOTATION, "").split()
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    return {*(listed or declared_among(containers)), *COPILOT_CONTAINERS}


def deciding_containers(pod: Mapping[str, Any]) -> list[str]:
    """Name the user's containers that must succeed."""
    if primary := _annotations(pod).get(PRIMARY_ANNOTATION):
        return [primary]
    users = declared_containers(pod) - COPILOT_CONTAINERS
    return [each["name"] for each in pod["spec"]["containers"] if each["name"] in users]


def task_container(pod: Mapping[str, Any]) -> str:
    """Name the container that runs the map's command. If the pod does not say, name a deciding one."""
    return _annotations(pod).get(_TASK_ANNOTATION) or min(deciding_containers(pod))


def _annotations(pod: Mapping[str, Any]) -> Mapping[str, str]:
    return pod["metadata"].get("annotations") or {}


def _task(spec: ArraySpec) -> Task:
    if spec.task is None:
        raise ValueError(f"the map {spec.name!r} has no task to run")
    return spec.task


def _users_pod(spec: ArraySpec, memory_doublings: int = 0, size: Size = NO_SIZE) -> Template:
    """Return the map's template with its options applied."""
    options = spec.pod or PodOptions()
    pod = read_template(options.template)
    pod.spec["restartPolicy"] = "Never"
    pod.task["image"] = options.image or pod.task.get("image")
    if not pod.task["image"]:
        raise ValueError("a map on Kubernetes needs an image: give --image, or one in the pod template")
    for secret in options.secrets:
        add_secret(pod.task, secret)
    set_variables(pod.task, options.env)
    set_resources(pod.task, options.resources_after(memory_doublings, size))
    return pod


def _copilot_image(pod: Template, spec: ArraySpec, defaults: Defaults, need: str) -> str:
    """Return the copilot's image. Raises ValueError, starting with `need`, if the pod cannot have one."""
    image = (spec.pod and spec.pod.copilot_image) or defaults.copilot_image
    if not image:
        raise ValueError(
            f"{need}, and there is no image for it. In arraynode's source, run "
            "`docker build -f copilot/Dockerfile -t IMAGE .`, push the image, and give --copilot-image IMAGE"
        )
    if storage.is_local(spec.output_prefix or ""):
        raise ValueError(
            f"{need}, and a pod cannot reach a local folder: give --output-prefix s3://BUCKET/PATH"
        )
    check_for_copilot(pod, spec)
    return image


def _allow_spot(pod: Template, defaults: Defaults) -> None:
    pod.labels["interruptible"] = "true"
    if defaults.spot_tolerations:
        pod.spec.setdefault("tolerations", []).extend(map(dict, defaults.spot_tolerations))
    if defaults.spot_node_selector:
        pod.spec.setdefault("nodeSelector", {}).update(defaults.spot_node_selector)
