"""What a retry may change in a spec, given as keywords."""

from contextlib import suppress
from typing import Any

from attrs import evolve, fields_dict

from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task

RESOURCES = {"cpu": "cpu", "memory": "memory", "gpu": "nvidia.com/gpu"}
"""Kubernetes' name for each keyword that sets one resource of a pod."""

_FIXED = ("name", "uid", "size", "batch", "items", "output_prefix", "namespace", "owner")
_FOR_PODS = (*RESOURCES, *fields_dict(PodOptions))
_KEYWORDS = (*fields_dict(ArraySpec), "command", *_FOR_PODS)


def changed(spec: ArraySpec, **changes: Any) -> ArraySpec:
    """`spec` with other values for fields of its own or of its pod, or for `command`, `cpu`, `memory`, `gpu`.

    Raises ValueError for a keyword that is unknown or fixed, a wrong value, or a change of types.
    """
    for name in changes:
        if name in _FIXED:
            raise ValueError(f"{name} is fixed for the life of a map")
        if name not in _KEYWORDS:
            known = ", ".join(sorted(set(_KEYWORDS) - set(_FIXED)))
            raise ValueError(f"{name!r:.60} is nothing that a map can change; these are: {known}")
    if for_pods := {name: changes.pop(name) for name in _FOR_PODS if name in changes}:
        if (pod := changes.get("pod", spec.pod)) is None:
            raise ValueError(f"{next(iter(for_pods))} is for pods, and this map has none")
        changes["pod"] = _changed_pod(pod, for_pods)
    if "command" in changes:
        if (task := changes.get("task", spec.task)) is None:
            raise ValueError("command is for a task, and this map has none")
        changes["task"] = evolve(task, command=changes.pop("command"))
    if changes.keys() & {"min_successes", "min_success_ratio"}:
        changes = {"min_successes": None, "min_success_ratio": None, **changes}
    following = evolve(spec, **changes)
    if _stored_with_items(following.task) != _stored_with_items(spec.task):
        raise ValueError("a map's task may get another command, but no other types or constants")
    return following


def _stored_with_items(task: Task | None) -> object:
    return task and (task.signature, task.constants)


def _changed_pod(pod: PodOptions, changes: dict[str, Any]) -> PodOptions:
    amounts = {RESOURCES[name]: changes.pop(name) for name in RESOURCES if name in changes}
    resources = {**changes.pop("resources", pod.resources), **amounts}
    changes["resources"] = {name: amount for name, amount in resources.items() if amount not in (0, None)}
    # A cap that the new memory has passed is dropped, unless it was given too.
    with suppress(ValueError):
        return evolve(pod, **changes)
    return evolve(pod, **{"max_memory": None, **changes})
