"""Keywords laid over a spec: the flags of a new map, and the changes of a retry.

A keyword is a field of the policy or of PodOptions, or `task`, `command`, `cache`, `cpu`, `memory` or `gpu`.
`resources`, `env` and `secrets` add to what the spec has. Any other keyword replaces it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from attrs import evolve, fields_dict

from arraynode.core.pod import PodOptions
from arraynode.core.quantities import amount_in
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from copilot.formats.sizes import input_of, is_by_item

_RESOURCES = {"cpu": "cpu", "memory": "memory", "gpu": "nvidia.com/gpu"}
FOR_PODS = (*_RESOURCES, *fields_dict(PodOptions))
_KEYWORDS = {*fields_dict(ArraySpec), "command", *FOR_PODS}
_FIXED = {
    "name",
    "uid",
    "size",
    "batch",
    "slots",
    "items",
    "open",
    "depends_on",
    "reuse",
    "output_prefix",
    "pod",
    "agent",
    "namespace",
    "owner",
}


class JobOptions(TypedDict, total=False):
    """The keywords that both a function's map and a retry take."""

    parallelism: int | None
    rate: str | None
    retries: int
    system_retries: int
    interruptible: bool
    unschedulable_timeout_seconds: float | None
    start_timeout_seconds: float | None
    image: str
    env: Mapping[str, str]
    resources: Mapping[str, str | float]
    cpu: str | float
    memory: str | int
    max_memory: str | None
    gpu: int | str
    secrets: Sequence[str]
    template: Mapping[str, Any] | None
    copilot_image: str | None
    storage_secret: str | None


class Changes(JobOptions, total=False):
    """The keywords of a retry."""

    command: list[str] | tuple[str, ...]
    task: Task
    cache: str | None
    no_retry_on: Sequence[int]
    timeout_seconds: float | str | None
    min_successes: int | None
    min_success_ratio: float | None
    keep_going: bool
    suspend: bool
    abort_items: str | None


def overridden(spec: ArraySpec, **overrides: Any) -> ArraySpec:
    """Return a new map's spec with overrides. Raises ValueError for an unknown keyword or a wrong value."""
    if unknown := sorted(overrides.keys() - _KEYWORDS):
        known = ", ".join(sorted(_KEYWORDS - _FIXED))
        raise ValueError(f"{unknown[0]!r:.60} is nothing that a map can change; these are: {known}")
    if "env" in overrides and (agent := overrides.get("agent", spec.agent)):
        overrides["agent"] = evolve(agent, env={**(agent.env or {}), **overrides.pop("env")})
    if for_pods := {name: overrides.pop(name) for name in FOR_PODS if name in overrides}:
        if (pod := overrides.get("pod", spec.pod)) is None:
            raise ValueError(f"{next(iter(for_pods))} is for pods, and this map has none")
        overrides["pod"] = _overridden_pod(pod, for_pods)
    if "command" in overrides:
        if (task := overrides.get("task", spec.task)) is None:
            raise ValueError("command is for a task, and this map has none")
        overrides["task"] = evolve(task, command=overrides.pop("command"))
    if overrides.keys() & {"min_successes", "min_success_ratio"}:
        overrides = {"min_successes": None, "min_success_ratio": None, **overrides}
    return evolve(spec, **overrides)


def changed(spec: ArraySpec, **changes: Any) -> ArraySpec:
    """Return a begun map's spec with changes. Also raises ValueError for a fixed field or new types."""
    if fixed := sorted(changes.keys() & _FIXED):
        raise ValueError(f"{fixed[0]} is fixed for the life of a map")
    task = changes.get("task", spec.task)
    if isinstance(task, Task) and task.function and spec.task:
        is_stream = spec.open and spec.lists is None
        task = task.fitted_to(None if is_stream else spec.task.inputs)
        changes["task"] = task = task.carrying(map(input_of, spec.size_placeholders.values()))
    if _stored_with_items(task) != _stored_with_items(spec.task):
        raise ValueError("a map's task may get another command, but no other types or constants")
    if "memory" in changes and "max_memory" not in changes:
        # A cap that the new memory has passed is dropped.
        with suppress(ValueError):
            return overridden(spec, **changes)
        changes["max_memory"] = None
    return overridden(spec, **changes)


def _stored_with_items(task: object) -> object:
    return (task.signature, task.constants) if isinstance(task, Task) else task


def _overridden_pod(pod: PodOptions, overrides: dict[str, Any]) -> PodOptions:
    amounts = {_RESOURCES[name]: overrides.pop(name) for name in _RESOURCES if name in overrides}
    if (memory := amounts.get("memory")) not in (None, 0, "0") and not is_by_item(memory):
        try:
            amount_in("memory", str(memory))
        except ValueError as error:
            raise ValueError(f"memory {error}") from None
    resources = {**pod.resources, **overrides.pop("resources", {}), **amounts}
    added = PodOptions(env=overrides.pop("env", {}), secrets=overrides.pop("secrets", ()))
    return evolve(
        pod,
        resources={name: amount for name, amount in resources.items() if amount not in (0, None)},
        env={**pod.env, **added.env},
        secrets=(*pod.secrets, *added.secrets),
        **overrides,
    )
