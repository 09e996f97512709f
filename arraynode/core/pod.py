"""How a map's jobs run when they are pods. Slurm takes the resources and `env`, and others ignore it."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import field, frozen

from arraynode.core.quantities import MAX_AMOUNT, QUANTITY, number_in, quantity_of
from arraynode.core.sizes import NO_SIZE, Size
from copilot.formats.sizes import is_by_item

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def _bytes_in(quantity: str) -> int:
    return math.ceil(number_in(quantity))


def check_variables(env: Mapping[str, str]) -> None:
    for name in env:
        if not _VARIABLE.fullmatch(name):
            raise ValueError(f"{name!r:.60} cannot be the name of an environment variable")


def _secrets(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise ValueError(f"secrets must be a list of names, not {names!r:.60}")
    return tuple(names)


def _check_quantity(name: str, amount: object) -> None:
    if not QUANTITY.fullmatch(str(amount)):
        raise ValueError(f"{name} must be a quantity, such as 2, 500m or 256Mi, not {amount!r:.60}")


def _quantities(resources: Mapping[str, object]) -> dict[str, str]:
    for name, amount in resources.items():
        if not is_by_item(amount):
            _check_quantity(name, amount)
    return {name: str(amount) for name, amount in resources.items()}


@frozen(kw_only=True)
class PodOptions:
    image: str = ""
    """The task's image, which may be left out if the template's primary container has one."""
    namespace: str | None = None
    """The pods' namespace, or None for the executor's own."""
    owner: Mapping[str, Any] | None = None
    """An owner reference for every pod, so that Kubernetes removes them with their owner."""
    resources: Mapping[str, str] = field(factory=dict, converter=_quantities)
    """By Kubernetes' names, such as `cpu`, `memory` and `nvidia.com/gpu`.

    A placeholder, such as `{{mem}}` or `{{mem}}Gi`, gives each item the amount in that input.
    """
    max_memory: str | None = None
    """A subtask that is killed for memory is retried with double, up to this, and spends no retry."""
    env: Mapping[str, str] = field(factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), converter=_secrets)
    """Secrets for the task's environment: `NAME` for all its keys, or `VARIABLE=NAME/KEY` for one."""
    template: Mapping[str, Any] | None = field(default=None, repr=False)
    """The `metadata` and `spec` that each pod starts from."""
    copilot_image: str | None = None
    """The copilot's image, or None for the executor's own."""
    storage_secret: str | None = None
    """The Secret with the S3 endpoint and keys for the copilot. None: the executor's own."""

    def __attrs_post_init__(self) -> None:
        check_variables(self.env)
        if self.max_memory is not None:
            _check_quantity("max_memory", self.max_memory)
            least = "1M" if "memory" in self.placeholders else self.resources.get("memory", "0")
            if not _bytes_in(least):
                raise ValueError("a cap on memory needs a memory to start from")
            if not _bytes_in(least) <= _bytes_in(self.max_memory) <= MAX_AMOUNT:
                raise ValueError(f"the cap on memory must be from {least} to 1Ei")

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """The resources that go by item."""
        return {name: amount for name, amount in self.resources.items() if is_by_item(amount)}

    def memory_steps(self, size: Size = NO_SIZE) -> tuple[str, ...]:
        """The memory after each doubling, the last of which is cut to the cap."""
        if self.max_memory is None or not (memory := self._resources_of(size).get("memory")):
            return ()
        steps, amount, cap = [], _bytes_in(memory), _bytes_in(self.max_memory)
        while amount < cap:
            amount = min(amount * 2, cap)
            steps.append(quantity_of(amount))
        return tuple(steps)

    def resources_after(self, doublings: int, size: Size = NO_SIZE) -> Mapping[str, str]:
        """What a job asks for, given its `memory_doublings` and its `size`."""
        steps = self.memory_steps(size)[:doublings] if doublings else ()
        return {**self._resources_of(size), "memory": steps[-1]} if steps else self._resources_of(size)

    def amounts_after(self, doublings: int, size: Size = NO_SIZE) -> dict[str, int]:
        """Return `resources_after` in bytes, CPUs or devices, rounded up."""
        return {name: _bytes_in(amount) for name, amount in self.resources_after(doublings, size).items()}

    def _resources_of(self, size: Size) -> Mapping[str, str]:
        """Return the resources for a size, without those that go by item and that the size lacks."""
        fixed = {name: amount for name, amount in self.resources.items() if name not in self.placeholders}
        return fixed | {name: quantity_of(size[name]) for name in self.placeholders if size.get(name)}
