"""What a map is asked to do, checked when it is built."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Self

from attrs import Factory, field, frozen

from arraynode.core import stored_spec
from arraynode.core.agent import AgentOptions
from arraynode.core.pod import PodOptions
from arraynode.core.settings import ABOVE_ZERO, Check, check_setting, must_be, setting
from arraynode.core.task import Task

MAX_ITEMS = 10_000_000
MAX_RETRIES = 1_000_000
SYSTEM_TIMEOUT_SECONDS = 300.0

_COUNT = {"minimum": 1, "maximum": MAX_ITEMS}
_SIZE = {"minimum": 0, "maximum": MAX_ITEMS}
_BUDGET = {"minimum": 0, "maximum": MAX_RETRIES}


@frozen(kw_only=True)
class Policy:
    """How a map's items are run. Each field is one of ArraySpec, of a document and of the CRD.

    A time limit of None is for ever. Where the default is a limit, a document spells that as 0.
    """

    # The CRD states no default, since `run` takes the number of CPUs for a document that has none.
    parallelism: int = setting(
        100, "How many run at once. The controller's default is 100.", default=None, **_COUNT
    )
    batch: int = setting(1, "How many consecutive items share a process or pod.", **_COUNT)
    retries: int = setting(0, "How many more times a failed item is tried.", **_BUDGET)
    system_retries: int = setting(3, "The same, for an item that was not at fault.", **_BUDGET)
    min_successes: int | None = setting(None, "How many items must succeed, if not all.", **_SIZE)
    min_success_ratio: float | None = setting(
        None, "The share that must succeed, in place of minSuccesses.", minimum=0, maximum=1
    )
    keep_going: bool = setting(False, "Run the other items even when the map can no longer succeed.")
    timeout_seconds: float | None = setting(None, "End an attempt that runs longer.", **ABOVE_ZERO)
    interruptible: bool = setting(False, "The pods may run on spot nodes.")
    unschedulable_timeout_seconds: float | None = setting(
        SYSTEM_TIMEOUT_SECONDS, "How long to wait for a spot node; 0 is for ever.", **ABOVE_ZERO
    )
    start_timeout_seconds: float | None = setting(
        SYSTEM_TIMEOUT_SECONDS, "How long a pod may take to start; 0 is for ever.", **ABOVE_ZERO
    )

    def __attrs_post_init__(self) -> None:
        if self.min_successes is not None and self.min_success_ratio is not None:
            raise ValueError("give min_successes or min_success_ratio, not both")


def _instance_of(cls: type, wanted: str) -> Check:
    return must_be(wanted, lambda value: isinstance(value, cls))


def _is_lists(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(column, Sequence) and not isinstance(column, str | bytes) for column in value.values()
    )


def _size_of_items(spec: "ArraySpec") -> int:
    if not spec.items or not _is_lists(spec.items):
        raise ValueError("a map needs a size, or items: a list of values for each input's name")
    return len(next(iter(spec.items.values())))


@frozen(kw_only=True)
class ArraySpec(Policy):
    """A map. `uid`, `size` and `batch` are fixed for its life; the policy may change between rounds."""

    name: str = field(validator=check_setting)
    uid: str = field(default=Factory(lambda spec: spec.name, takes_self=True), validator=check_setting)
    """Tells this map's jobs and events from those of any other, past or present."""
    task: Task | None = field(default=None, validator=_instance_of(Task, "a Task"))
    items: Mapping[str, Sequence[Any]] | None = field(
        default=None, repr=False, validator=must_be("a list for each input's name", _is_lists)
    )
    """The mapped inputs. None if the item table is under `output_prefix` already, or there is no task."""
    output_prefix: str | None = field(default=None, validator=_instance_of(str, "a path or URL"))
    pod: PodOptions | None = field(default=None, validator=_instance_of(PodOptions, "PodOptions"))
    agent: AgentOptions | None = field(default=None, validator=_instance_of(AgentOptions, "AgentOptions"))
    cache: str | None = field(default=None, validator=_instance_of(str, "a path or URL"))
    """Where results are kept by what they were made from, for any map to use."""
    size: int = setting(Factory(_size_of_items, takes_self=True), "How many items there are.", **_SIZE)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.threshold > self.size:
            raise ValueError(f"min_successes is {self.min_successes}, but there are only {self.size} items")
        for name, column in (self.items or {}).items():
            if len(column) != self.size:
                raise ValueError(
                    f"mapped lists must be equally long: {name!r} has {len(column)} values, not {self.size}"
                )
        if self.task is not None and not self.output_prefix:
            raise ValueError("a map with a task needs an output_prefix")
        if self.task is not None and not self.task.command and self.agent is None:
            raise ValueError("the task has no command, which only a map with an agent may leave out")

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Raises ValueError if `saved` is damaged, or was written by a later release."""
        try:
            return cls(**stored_spec.decode(saved))
        except (TypeError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"damaged spec: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, items included. Raises ValueError for a value that is not of its input's type."""
        return stored_spec.encode(self)

    @property
    def threshold(self) -> int:
        """How many subtasks must succeed."""
        if self.min_successes is not None:
            return self.min_successes
        if self.min_success_ratio is None:
            return self.size
        # Read the ratio as it was written: in binary, 0.07 x 100 is a little over 7.
        return math.ceil(Fraction(str(self.min_success_ratio)) * self.size)
