"""From the flags of `retry` to the next generation's plan and items."""

import re
from contextlib import suppress

from attrs import evolve, frozen

from arraynode.cli.spellings import time_limit
from arraynode.core.pod import PodOptions
from arraynode.hosting.plan import Plan

_RANGE = re.compile(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", re.ASCII)


@frozen(kw_only=True)
class RetryFlags:
    only: str | None
    memory: str | None
    timeout: str | None
    retries: int | None

    def applied_to(self, plan: Plan) -> Plan:
        spec = evolve(
            plan.spec,
            retries=plan.spec.retries if self.retries is None else self.retries,
            timeout_seconds=time_limit("--timeout", self.timeout, plan.spec.timeout_seconds),
        )
        if self.memory is not None:
            if spec.pod is None:
                raise ValueError(f"--memory is for pods, and this run has the {plan.executor} executor")
            spec = evolve(spec, pod=_with_memory(spec.pod, self.memory))
        return evolve(plan, spec=spec)

    def indexes(self, size: int) -> set[int] | None:
        if self.only is None:
            return None
        found: set[int] = set()
        for part in self.only.split(","):
            if not (ends := _RANGE.fullmatch(part)) or (first := int(ends[1])) > int(ends[2] or first):
                raise ValueError(f"--only takes indexes and ranges, such as 3,7-9, not {part!r:.60}")
            if (last := int(ends[2] or first)) >= size:
                raise ValueError(f"--only: there is no item {last}, as the map has {size:,}, counted from 0")
            found.update(range(first, last + 1))
        return found


def _with_memory(pod: PodOptions, memory: str) -> PodOptions:
    """A cap that the new memory has passed is dropped."""
    uncapped = evolve(pod, resources={**pod.resources, "memory": memory}, max_memory=None)
    with suppress(ValueError):
        return evolve(uncapped, max_memory=pod.max_memory)
    return uncapped
