"""Turns what a task template asks of its pod into `PodOptions`."""

import copy
from typing import Any

from attrs import evolve
from flyteidl.core.tasks_pb2 import Resources, TaskTemplate

from arraynode.core.pod import PodOptions
from arraynode.executors.kubernetes.template import mount, read_template
from arraynode.flyte.translation import fixed_paths, is_raw

_RESOURCES = {
    Resources.CPU: "cpu",
    Resources.MEMORY: "memory",
    Resources.GPU: "nvidia.com/gpu",
    Resources.EPHEMERAL_STORAGE: "ephemeral-storage",
}


def pod_options(template: TaskTemplate, given: PodOptions) -> PodOptions:
    """Return `given` with the task's folders, and with its image and resources where `given` has none."""
    asked = template.container.resources
    # One amount is both our request and our limit, so memory must be the most that the task may take.
    memory_limits = [entry for entry in asked.limits if entry.name == Resources.MEMORY]
    entries = (*asked.limits, *asked.requests, *memory_limits)
    resources = {_RESOURCES[entry.name]: entry.value for entry in entries if entry.name in _RESOURCES}
    return evolve(
        given,
        image=given.image or template.container.image,
        resources={**resources, **given.resources},
        template=_with_folders(given, fixed_paths(template)) if is_raw(template) else given.template,
    )


def _with_folders(given: PodOptions, paths: tuple[str, str]) -> dict[str, Any]:
    name = read_template(given.template).task["name"]
    pod = copy.deepcopy(dict(given.template or {}))
    spec = pod["spec"] = pod.get("spec") or {}
    containers = spec["containers"] = spec.get("containers") or []
    if not (task := next((each for each in containers if each.get("name", name) == name), None)):
        containers.append(task := {"name": name})
    for volume, path in zip(("flyte-inputs", "flyte-outputs"), paths, strict=True):
        spec["volumes"] = [*(spec.get("volumes") or ()), {"name": volume, "emptyDir": {}}]
        mount(task, volume, path)
    return pod
