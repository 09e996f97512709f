"""What a map is asked to do, checked when it is built."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Self

from attrs import Attribute, Factory, field, frozen

from arraynode.core import stored_spec
from arraynode.core.agent import AgentOptions
from arraynode.core.pod import PodOptions
from arraynode.core.task import Task

MAX_ITEMS = 10_000_000
MAX_RETRIES = 1_000_000
SYSTEM_TIMEOUT_SECONDS = 300.0

Check = Callable[[object, "Attribute[Any]", Any], None]


def _must_be(wanted: str, holds: Callable[[Any], bool], *, optional: bool = False) -> Check:
    def check(_spec: object, attribute: "Attribute[Any]", value: Any) -> None:
        if not (holds(value) or (optional and value is None)):
            raise ValueError(f"{attribute.name} must be {wanted}, not {value!r:.60}")

    return check


def _whole(low: int, high: int, *, optional: bool = False) -> Check:
    wanted = f"a whole number from {low} to {high:,}"
    return _must_be(wanted, lambda value: type(value) is int and low <= value <= high, optional=optional)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Fraction) and not isinstance(value, bool)


def _is_lists(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(column, Sequence) and not isinstance(column, str | bytes) for column in value.values()
    )


_text = _must_be("text that is not empty", lambda value: isinstance(value, str) and value != "")
_flag = _must_be("True or False", lambda value: isinstance(value, bool))
_ratio = _must_be("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1, optional=True)
_seconds = _must_be(
    "a number above 0", lambda value: _is_number(value) and 0 < value < math.inf, optional=True
)


def _size_of_items(spec: "ArraySpec") -> int:
    if not spec.items or not _is_lists(spec.items):
        raise ValueError("a map needs a size, or items: a list of values for each input's name")
    return len(next(iter(spec.items.values())))


@frozen(kw_only=True)
class ArraySpec:
    """A map. `uid`, `size` and `batch` are fixed for its life; the policy may change between rounds."""

    name: str = field(validator=_text)
    uid: str = field(default=Factory(lambda spec: spec.name, takes_self=True), validator=_text)
    """Tells this map's jobs and events from those of any other, past or present."""
    task: Task | None = field(
        default=None, validator=_must_be("a Task", lambda value: isinstance(value, Task), optional=True)
    )
    items: Mapping[str, Sequence[Any]] | None = field(
        default=None, repr=False, validator=_must_be("a list for each input's name", _is_lists, optional=True)
    )
    """The mapped inputs. None if the item table is under `output_prefix` already, or there is no task."""
    output_prefix: str | None = field(
        default=None, validator=_must_be("a path or URL", lambda value: isinstance(value, str), optional=True)
    )
    pod: PodOptions | None = field(
        default=None,
        validator=_must_be("PodOptions", lambda value: isinstance(value, PodOptions), optional=True),
    )
    agent: AgentOptions | None = field(
        default=None,
        validator=_must_be("AgentOptions", lambda value: isinstance(value, AgentOptions), optional=True),
    )
    cache: str | None = field(
        default=None, validator=_must_be("a path or URL", lambda value: isinstance(value, str), optional=True)
    )
    """Where results are kept by what they were made from, for any map to use."""
    size: int = field(default=Factory(_size_of_items, takes_self=True), validator=_whole(0, MAX_ITEMS))

    parallelism: int = field(default=100, validator=_whole(1, MAX_ITEMS))
    batch: int = field(default=1, validator=_whole(1, MAX_ITEMS))
    retries: int = field(default=0, validator=_whole(0, MAX_RETRIES))
    system_retries: int = field(default=3, validator=_whole(0, MAX_RETRIES))
    min_successes: int | None = field(default=None, validator=_whole(0, MAX_ITEMS, optional=True))
    min_success_ratio: float | None = field(default=None, validator=_ratio)
    keep_going: bool = field(default=False, validator=_flag)
    interruptible: bool = field(default=False, validator=_flag)
    timeout_seconds: float | None = field(default=None, validator=_seconds)
    unschedulable_timeout_seconds: float | None = field(default=SYSTEM_TIMEOUT_SECONDS, validator=_seconds)
    """How long a job waits for a spot node. None: for ever."""
    start_timeout_seconds: float | None = field(default=SYSTEM_TIMEOUT_SECONDS, validator=_seconds)
    """How long a job that has a node may take to start. None: for ever."""

    def __attrs_post_init__(self) -> None:
        if self.min_successes is not None and self.min_success_ratio is not None:
            raise ValueError("give min_successes or min_success_ratio, not both")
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
        except (TypeError, AttributeError, ZeroDivisionError) as error:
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
