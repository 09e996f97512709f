"""What a map is asked to do, checked when it is built."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from fractions import Fraction
from os import PathLike, fspath
from typing import Any, Literal, Self

from attrs import Factory, field, frozen

from arraynode.core import stored_spec
from arraynode.core.agent import NO_FUNCTIONS, AgentOptions
from arraynode.core.pod import PodOptions
from arraynode.core.ranges import RANGES, parse_ranges
from arraynode.core.rate import PATTERN, per_second
from arraynode.core.settings import ABOVE_ZERO, Check, about, check_setting, must_be, setting
from arraynode.core.sizes import TIMEOUT, check_inputs
from arraynode.core.task import Task
from arraynode.core.upstream import Outputs
from copilot.command.placeholders import NO_SLOTS, uses_slot
from copilot.formats.sizes import input_of, is_by_item

MAX_ITEMS = 10_000_000
MAX_SLOTS = 1024
MAX_RETRIES = 1_000_000
SYSTEM_TIMEOUT_SECONDS = 300.0

_COUNT = {"minimum": 1, "maximum": MAX_ITEMS}
_SIZE = {"minimum": 0, "maximum": MAX_ITEMS}
_BUDGET = {"minimum": 0, "maximum": MAX_RETRIES}


def _exit_codes(codes: Iterable[int]) -> tuple[int, ...]:
    listed = list(codes) if isinstance(codes, Iterable) else [None]
    if not all(type(code) is int and 1 <= code <= 255 for code in listed):
        raise ValueError(f"no_retry_on must be a list of exit codes from 1 to 255, not {codes!r:.60}")
    return tuple(sorted(set(listed)))


@frozen(kw_only=True)
class Policy:
    """How a map's items are run. Each field is also a field of ArraySpec, of a document and of the CRD.

    A time limit of None is for ever. Where the default is a limit, a document spells that as 0.
    """

    # The CRD states no default, since `run` takes the number of CPUs for a document that has none.
    parallelism: int = setting(
        100, "How many run at once. The controller's default is 100.", default=None, **_COUNT
    )
    batch: int | Literal["auto"] = setting(
        1, "How many consecutive items share a process or pod, or auto to run on workers.", **_COUNT
    )
    slots: int | None = setting(
        None, "How many items run at once in each pod or job. It implies auto.", minimum=1, maximum=MAX_SLOTS
    )
    rate: str | None = setting(None, "The most attempts that start, such as 50/s or 600/m.", pattern=PATTERN)
    retries: int = setting(0, "How many more times a failed item is tried.", **_BUDGET)
    no_retry_on: tuple[int, ...] = field(
        default=(),
        converter=_exit_codes,
        metadata=about("The exit codes that fail an item at once, whatever retries it has left."),
    )
    system_retries: int = setting(3, "How many more times an item is tried that was not at fault.", **_BUDGET)
    min_successes: int | None = setting(None, "How many items must succeed, if not all.", **_SIZE)
    min_success_ratio: float | None = setting(
        None, "The share that must succeed, in place of minSuccesses.", minimum=0, maximum=1
    )
    keep_going: bool = setting(False, "Run the other items even when the map can no longer succeed.")
    timeout_seconds: float | str | None = setting(
        None, "End an attempt that runs longer. {{NAME}} takes each item's time from an input.", **ABOVE_ZERO
    )
    interruptible: bool = setting(False, "The pods may run on spot nodes.")
    unschedulable_timeout_seconds: float | None = setting(
        SYSTEM_TIMEOUT_SECONDS, "How long to wait for a spot node; 0 is for ever.", **ABOVE_ZERO
    )
    start_timeout_seconds: float | None = setting(
        SYSTEM_TIMEOUT_SECONDS, "How long a pod may take to start; 0 is for ever.", **ABOVE_ZERO
    )
    suspend: bool = setting(False, "While true nothing new starts. What runs may finish.")
    abort_items: str | None = setting(
        None, "Items such as 3,7-9 that end as failed, with no retry, while the rest go on.", **RANGES
    )

    def __attrs_post_init__(self) -> None:
        if self.min_successes is not None and self.min_success_ratio is not None:
            raise ValueError("give min_successes or min_success_ratio, not both")
        if self.rate is not None:
            per_second(self.rate)
        if self.abort_items is not None:
            parse_ranges("abort_items", self.abort_items)
        if self.slots is not None:
            if self.batch not in (1, "auto"):
                raise ValueError(f"slots are for workers, so batch must be auto, not {self.batch}")
            object.__setattr__(self, "batch", "auto")

    @property
    def items_to_abort(self) -> tuple[range, ...]:
        return parse_ranges("abort_items", self.abort_items) if self.abort_items else ()

    @property
    def items_at_once(self) -> int:
        return self.parallelism * (self.slots or 1)

    @property
    def batch_size(self) -> int:
        """How many consecutive items are admitted and retried together. Workers take each by itself."""
        return 1 if self.batch == "auto" else self.batch


def _instance_of(cls: type, wanted: str) -> Check:
    return must_be(wanted, lambda value: isinstance(value, cls))


Lists = Mapping[str, Sequence[Any] | Outputs]
Rows = Iterable[Mapping[str, Any]]


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence | Outputs) and not isinstance(value, str | bytes)


def _is_items(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_list, value.values()))
    return isinstance(value, Iterable) and not isinstance(value, Sized)


def _rows_as_lists(items: Lists | Rows | None) -> Lists | Rows | None:
    """Turn rows that have a length into lists, since both are known from the start."""
    if isinstance(items, Mapping | str | bytes) or not isinstance(items, Collection):
        return items
    if len(items) > MAX_ITEMS:
        raise ValueError(f"a map takes at most {MAX_ITEMS:,} items")
    lists: dict[str, list[Any]] = {}
    for index, row in enumerate(items):
        if not (isinstance(row, Mapping) and row):
            raise ValueError(
                f"item {index} must be a mapping of the inputs' names to values, not {row!r:.60}"
            )
        if index and row.keys() != lists.keys():
            raise ValueError(
                f"item {index} has the inputs {list(row)!r:.100}, and item 0 has {list(lists)!r:.100}"
            )
        for name, value in row.items():
            lists.setdefault(name, []).append(value)
    return lists


def _paths(paths: Iterable[str | PathLike[str]]) -> tuple[str, ...]:
    if isinstance(paths, str | PathLike):
        raise ValueError(f"depends_on must be a list of paths, not {paths!r}")
    return tuple(fspath(path) for path in paths)


def _length(column: Sequence[Any] | Outputs) -> int | None:
    return column.size if isinstance(column, Outputs) else len(column)


def _has_no_length(spec: "ArraySpec") -> bool:
    if not _is_items(spec.items):
        return False
    return spec.lists is None or None in map(_length, spec.lists.values())


def _size_of_items(spec: "ArraySpec") -> int:
    if not (spec.open or _is_items(spec.items)):
        raise ValueError(
            "a map needs a size, or items: a list of values for each input's name, or rows. "
            "For an array, give its tolist()"
        )
    return 0 if spec.open or not spec.lists else _length(next(iter(spec.lists.values()))) or 0


@frozen(kw_only=True)
class ArraySpec(Policy):
    """A map. `uid`, `size` and `batch` are fixed for its life; the policy may change between rounds."""

    name: str = field(validator=check_setting)
    uid: str = field(default=Factory(lambda spec: spec.name, takes_self=True), validator=check_setting)
    """An id that tells this map's jobs and events from those of any other map, past or present."""
    task: Task | None = field(default=None, validator=_instance_of(Task, "a Task"))
    items: Lists | Rows | None = field(
        default=None,
        repr=False,
        converter=_rows_as_lists,
        validator=must_be("a list for each input's name, or rows", _is_items),
    )
    """The mapped inputs, or None if the item table is under `output_prefix` already, or there is no task."""
    output_prefix: str | None = field(default=None, validator=_instance_of(str, "a path or URL, as a str"))
    pod: PodOptions | None = field(default=None, validator=_instance_of(PodOptions, "PodOptions"))
    agent: AgentOptions | None = field(default=None, validator=_instance_of(AgentOptions, "AgentOptions"))
    cache: str | None = field(default=None, validator=_instance_of(str, "a path or URL, as a str"))
    """Where results are kept by what they were made from, for any map to use."""
    depends_on: tuple[str, ...] = field(default=(), converter=_paths)
    """More files or folders that results are made from, beside those that are seen."""
    reuse: Literal["always"] | None = field(
        default=None, validator=must_be("'always'", lambda it: it == "always")
    )
    """With "always", a request keeps stale results too."""
    open: bool = field(default=Factory(_has_no_length, takes_self=True), validator=check_setting)
    """Whether the items have no length. Then `size` is 0, and the status has the number so far."""
    size: int = setting(Factory(_size_of_items, takes_self=True), "How many items there are.", **_SIZE)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self._fit_function()
        check_inputs(self.size_placeholders, self.task.inputs if self.task else ())
        if self.open and (self.size or (self.task is None and self.items is not None)):
            raise ValueError("a map whose items have no length needs a task, and takes no size")
        if not self.open and self.threshold > self.size:
            raise ValueError(f"min_successes is {self.min_successes}, but there are only {self.size} items")
        for name, column in (self.lists or {}).items():
            if (length := _length(column)) != (None if self.open else self.size):
                wanted = "as many as an open map" if self.open else self.size
                raise ValueError(
                    f"mapped lists must be equally long: {name!r} has {length} values, not {wanted}"
                )
        for name, outputs in self.upstreams.items():
            if self.task is None:
                raise ValueError("a map that takes another's outputs needs a task")
            outputs.check_fit(name, self.task.signature.inputs.get(name))
        if self.task is not None and not self.output_prefix:
            raise ValueError("a map with a task needs an output_prefix")
        if self.task is not None and not self.task.identity and self.agent is None:
            raise ValueError("the task has no command, which only a map with an agent may leave out")

    def _fit_function(self) -> None:
        if self.task and self.task.function:
            if self.agent:
                raise ValueError(NO_FUNCTIONS)
            is_stream = self.open and self.lists is None
            task = self.task.fitted_to(None if is_stream else self.lists or ())
            named = map(input_of, self.size_placeholders.values())
            given = (name for name in named if (is_stream and self.items) or name in (self.lists or ()))
            object.__setattr__(self, "task", task.carrying(given))

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read a stored spec. Raises ValueError if it is damaged, or was written by a later release."""
        try:
            return cls(**stored_spec.decode(saved))
        except (TypeError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"damaged spec: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON, items included. Raises ValueError for a value that lacks its input's type."""
        return stored_spec.encode(self)

    @property
    def lost_timeout_seconds(self) -> float:
        """How long a lost job, or a log that is out of reach, is waited for. The wait always ends."""
        return min(self.start_timeout_seconds or SYSTEM_TIMEOUT_SECONDS, SYSTEM_TIMEOUT_SECONDS)

    @property
    def size_placeholders(self) -> Mapping[str, str]:
        """The resources, and the timeout, that each item takes from one of its inputs."""
        resources = self.pod.placeholders if self.pod else {}
        return {**resources, TIMEOUT: self.timeout_seconds} if is_by_item(self.timeout_seconds) else resources

    @property
    def lists(self) -> Lists | None:
        """The items, unless they are a stream of rows."""
        return self.items if isinstance(self.items, Mapping) else None

    @property
    def upstreams(self) -> dict[str, Outputs]:
        """The inputs that a chained map takes from other maps, an item at a time."""
        return {name: column for name, column in (self.lists or {}).items() if isinstance(column, Outputs)}

    @property
    def has_late_rows(self) -> bool:
        """Whether the map's rows are stored while it runs, as those of an open or chained map are."""
        return self.open or bool(self.upstreams)

    def refuse_slot(self) -> None:
        """Raise ValueError if the command uses `{{slot}}`. An executor that has no slots calls this."""
        if self.task and uses_slot(self.task.command, self.task.signature):
            raise ValueError(NO_SLOTS)

    @property
    def max_size(self) -> int:
        return MAX_ITEMS if self.open else self.size

    @property
    def has_threshold(self) -> bool:
        return self.min_successes is not None or self.min_success_ratio is not None

    @property
    def threshold(self) -> int:
        """How many subtasks must succeed."""
        return self.threshold_for(self.size)

    def threshold_for(self, size: int) -> int:
        if self.min_successes is not None:
            return self.min_successes
        if self.min_success_ratio is None:
            return size
        # Read the ratio as it was written: in binary, 0.07 x 100 is a little over 7.
        return math.ceil(Fraction(str(self.min_success_ratio)) * size)
