"""What a host remembers of a map as it was submitted, and how another description differs from that."""

import hashlib
import json
from collections.abc import Container, Mapping
from typing import Any

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.hosting.settings.record import OTHER_ITEMS as OTHER_ITEMS
from arraynode.hosting.stores.store import SavedMap
from arraynode.storage.prefix.owner import own_table
from arraynode.storage.prefix.statuses import PrefixStatus

ELSEWHERE = "elsewhere"
"""A summary's key for the upstream prefix of each input that refers to another host's map."""
EXECUTOR = "executor"
"""A summary's key for the host's name for the map's executor, if that has a name."""
FIXED = {
    "task": "another task",
    "items": OTHER_ITEMS,
    "size": OTHER_ITEMS,
    "open": OTHER_ITEMS,
    ELSEWHERE: OTHER_ITEMS,
    "output_prefix": "another output prefix",
    "batch": "another batch",
    EXECUTOR: "another executor",
}
_OF_THIS_HOST = (ELSEWHERE, EXECUTOR, "output_prefix", "pod", "cache")
"""The keys whose values may be spelled otherwise on another machine, or are not whole under the prefix."""

Summary = Mapping[str, Any]


def summary_of(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a spec's JSON with digests in place of its items, its references and its function."""
    task = stored["task"] and dict(stored["task"])
    if task and "function" in task:
        task["function"] = task["function"]["digest"]
    inputs = (stored["items"] or {}) | (task.pop("references", {}) if task else {})
    items = hashlib.sha256(json.dumps(sorted(inputs.items())).encode()).hexdigest()
    return {"depends_on": [], "reuse": None} | stored | {"task": task, "items": items}


def differing(summary: Summary, before: Summary) -> list[str]:
    return [
        name for name in summary if name != "version" and before.get(name, summary[name]) != summary[name]
    ]


def may_differ_in_a_refresh(summary: Summary, before: Summary) -> set[str]:
    """Return the keys that a refresh may change: the items, and the task if only its function was edited."""
    names = {name for name, words in FIXED.items() if words == OTHER_ITEMS}
    task, earlier = summary["task"] or {}, before.get("task") or {}
    is_edited = (
        "function" in task and "function" in earlier and task == {**earlier, "function": task["function"]}
    )
    return names | {"task"} if is_edited else names


def other_map(summary: Summary, before: Summary, allowed: Container[str] = ()) -> str:
    """Return words for what makes `summary` another map than `before`, or "" if nothing does."""
    names = (name for name in differing(summary, before) if name in FIXED and name not in allowed)
    return next((FIXED[name] for name in names), "")


def submitted_as_found(ours: SavedMap, found: PrefixStatus) -> dict[str, Any]:
    """Return the summary of the map under the prefix, in this host's terms."""
    summary = {name: value for name, value in found.submitted.items() if name not in _OF_THIS_HOST}
    if not (found.submitted and ours.submitted):
        summary = _summary_by_comparing(ours.spec, found)
    if (pod := ours.submitted.get("pod")) and found.submitted.get("pod"):
        summary["pod"] = {**pod, **found.submitted["pod"]}
    return {**ours.submitted, **summary}


def as_found(ours: SavedMap, found: PrefixStatus) -> SavedMap:
    """Return the prefix's map, with what only its submitter has: items, variables, template and function."""
    spec, theirs, submitted = ours.spec, found.spec, submitted_as_found(ours, found)
    task = theirs.task
    if task and spec.task and task.digest == spec.task.digest:
        task = evolve(task, function=spec.task.function)
    has_same_items = not other_map(ours.submitted, submitted) and (spec.size, spec.open) == (
        theirs.size,
        theirs.open,
    )
    pod = spec.pod and evolve(spec.pod, image=theirs.pod.image if theirs.pod else spec.pod.image)
    items = spec.items if has_same_items else None
    spec = evolve(theirs, task=task, items=items, pod=pod, agent=spec.agent, cache=spec.cache)
    return evolve(ours, spec=spec, status=found.status, abort_reason=found.abort_reason, submitted=submitted)


def _summary_by_comparing(spec: ArraySpec, found: PrefixStatus) -> dict[str, Any]:
    """Return a partial summary, enough to show a difference, of a map whose status has no summary."""
    theirs = found.spec
    summary = {name: getattr(theirs, name) for name in ("size", "open", "batch")}
    if theirs.task != spec.task:
        return summary | {"task": summary_of(theirs.to_dict())["task"]}
    try:
        if spec.task and found.status.has_begun:
            own_table(spec, found.status)
    except ValueError:
        summary["items"] = ""
    return summary
