"""Reads the description in versions 1 to 3 of a run folder's store, which had a key for each executor."""

from typing import Any, Literal

import cattrs
from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.upstream import Outputs


def upgraded(plan: dict[str, Any]) -> dict[str, Any]:
    converter = cattrs.Converter()
    # These versions stored a batch and a timeout only as numbers.
    converter.register_structure_hook(float | str | None, lambda seconds, _: seconds)
    converter.register_structure_hook(int | Literal["auto"], lambda batch, _: int(batch))
    spec = converter.structure(plan["spec"], ArraySpec)
    if (upstream := plan.get("upstream")) and spec.task:
        link = {
            "uid": upstream["uid"],
            "folder": upstream["folder"],
            "size": None if spec.open else spec.size,
        }
        types, outputs = spec.task.inputs, upstream["outputs"].items()
        spec = evolve(
            spec, items={name: Outputs(name=each, type=types[name], **link) for name, each in outputs}
        )
    own = {
        "kubernetes": plan.get("cluster"),
        "slurm": plan.get("slurm"),
        "agent": plan.get("agents") and plan,
    }
    executor = next((name for name, settings in own.items() if settings), "local")
    if executor == "local" and (spec.pod or (plan.get("function") or {}).get("jobs_root")):
        executor = "custom"  # Only a function's map on an executor object has a pod or a jobs root here.
    shared = {name: value for name, value in plan.items() if name != "cluster"}
    return {"spec": spec.to_dict(), "executor": executor, "settings": shared | (own.get(executor) or {})}
