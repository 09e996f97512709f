"""How a map's jobs run when they are pods. Slurm takes the resources and `env`, and others ignore it."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

from attrs import field, frozen

_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d{1,2})?")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_SCALES = {f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)} | {
    prefix: Decimal(1000) ** power for power, prefix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
}
_MAX_MEMORY_BYTES = 1 << 60


def amount_in(quantity: str) -> Decimal:
    match = _QUANTITY.fullmatch(quantity)
    scale = _SCALES.get(match[2] or "") if match else None
    return Decimal(match[1]) * scale if match and scale else Decimal(quantity)


def _bytes_in(quantity: str) -> int:
    return math.ceil(amount_in(quantity))


def check_variables(env: Mapping[str, str]) -> None:
    for name in env:
        if not _VARIABLE.fullmatch(name):
            raise ValueError(f"{name!r:.60} cannot be the name of an environment variable")


def _secrets(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise ValueError(f"secrets must be a list of names, not {names!r:.60}")
    return tuple(names)


def _quantities(resources: Mapping[str, object]) -> dict[str, str]:
    for name, amount in resources.items():
        if not _QUANTITY.fullmatch(str(amount)):
            raise ValueError(f"{name} must be a quantity, such as 2, 500m or 256Mi, not {amount!r:.60}")
    return {name: str(amount) for name, amount in resources.items()}


@frozen(kw_only=True)
class PodOptions:
    image: str = ""
    """May be left out if the template's primary container has one."""
    namespace: str | None = None
    """None: the executor's own."""
    owner: Mapping[str, Any] | None = None
    """An owner reference for every pod, so that Kubernetes removes them with their owner."""
    resources: Mapping[str, str] = field(factory=dict, converter=_quantities)
    """By Kubernetes' names, such as `cpu`, `memory` and `nvidia.com/gpu`."""
    max_memory: str | None = None
    """A subtask that is killed for memory is retried with double, up to this, and spends no retry."""
    env: Mapping[str, str] = field(factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), converter=_secrets)
    """Secrets for the task's environment: `NAME` for all its keys, or `VARIABLE=NAME/KEY` for one."""
    template: Mapping[str, Any] | None = field(default=None, repr=False)
    """The `metadata` and `spec` that each pod starts from."""
    copilot_image: str | None = None
    """None: the executor's own."""
    storage_secret: str | None = None
    """The Secret with the S3 endpoint and keys for the copilot. None: the executor's own."""

    def __attrs_post_init__(self) -> None:
        check_variables(self.env)
        if self.max_memory is not None:
            _quantities({"max_memory": self.max_memory})
            if not _bytes_in(self.resources.get("memory", "0")):
                raise ValueError("a cap on memory needs a memory to start from")
            if not _bytes_in(self.resources["memory"]) <= _bytes_in(self.max_memory) <= _MAX_MEMORY_BYTES:
                raise ValueError(f"the cap on memory must be from {self.resources['memory']} to 1Ei")

    @cached_property
    def memory_steps(self) -> tuple[str, ...]:
        """The memory after each doubling, the last of which is cut to the cap."""
        if self.max_memory is None:
            return ()
        steps, amount, cap = [], _bytes_in(self.resources["memory"]), _bytes_in(self.max_memory)
        while amount < cap:
            amount = min(amount * 2, cap)
            steps.append(str(amount) if amount % (1 << 20) else f"{amount >> 20}Mi")
        return tuple(steps)

    def resources_after(self, doublings: int) -> Mapping[str, str]:
        """What a job asks for, given its `memory_doublings`."""
        steps = self.memory_steps[:doublings]
        return {**self.resources, "memory": steps[-1]} if steps else self.resources

    def amounts_after(self, doublings: int) -> dict[str, int]:
        """The same in bytes, CPUs or devices, rounded up."""
        return {name: _bytes_in(amount) for name, amount in self.resources_after(doublings).items()}
