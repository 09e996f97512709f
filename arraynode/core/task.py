"""What a map runs for each item."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import evolve, field, frozen

from copilot.command.placeholders import Command
from copilot.formats.types import Signature


def _words(command: Sequence[str]) -> tuple[str, ...]:
    if isinstance(command, str) or not all(isinstance(word, str) for word in command):
        raise ValueError(f"command must be a list of strings, not {command!r}")
    return tuple(command)


LiveCall = Callable[[Mapping[str, Any]], Mapping[str, Any]]
"""Takes a task's inputs, and returns its outputs by name."""


@frozen
class PackedFunction:
    """What `Task.from_function` makes of a function. Only a resident unpickles any of it."""

    name: str
    digest: str
    """A digest that is the same in every process for the same function. The files may differ."""
    defaults: Mapping[str, Any] = field(factory=dict, repr=False)
    """The inputs that items may leave out, each with the value that then stands for it in a stream's row."""
    files: Mapping[str, bytes] = field(factory=dict, repr=False, eq=False)
    set_up: Callable[[], LiveCall] | None = field(default=None, repr=False, eq=False)
    """Runs `setup` in this process, and returns the function itself. A stored spec does not keep this."""


@frozen(kw_only=True)
class Task:
    """A command with placeholders or a Python function, and the types of what it reads and writes."""

    command: tuple[str, ...] = field(default=(), converter=_words)
    """The command's words. Only a function, or a map over agents, may leave them out."""
    inputs: Mapping[str, str] = field(factory=dict)
    """The type of every input, mapped or constant, such as `{"reads": "list[file]"}`."""
    outputs: Mapping[str, str] = field(factory=dict)
    constants: Mapping[str, Any] = field(factory=dict)
    """Inputs that every item gets whole."""
    function: PackedFunction | None = None
    """Set by `from_function`."""

    @staticmethod
    def from_function(
        f: Callable[..., Any],
        setup: Callable[[], Any] | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> "Task":
        """Return a task that calls `f`, whose annotations give the inputs and outputs and their types.

        `setup` runs once in each process, and its result is the first argument of each call. Raises
        ValueError for an annotation that is missing or is no type of ours.
        """
        from arraynode.functions.task import task_of

        return task_of(f, setup, constants or {})

    def __attrs_post_init__(self) -> None:
        if untyped := sorted(self.constants.keys() - self.inputs.keys()):
            raise ValueError(f"the constant {untyped[0]!r} has no type in inputs")
        if self.command and self.function:
            raise ValueError("a task has a command or a function, not both")
        signature = self.signature
        if self.command:
            Command(self.command, signature)

    @cached_property
    def signature(self) -> Signature:
        return Signature.parse(self.inputs, self.outputs)

    @property
    def digest(self) -> str | None:
        """The digest of the function, if the task is one."""
        return self.function.digest if self.function else None

    @property
    def identity(self) -> tuple[str, ...] | str:
        """What runs, for the digests that must change with it."""
        return self.digest or self.command

    def carrying(self, names: Iterable[str]) -> "Task":
        """Add inputs that only give an item's size, and that the function is not passed."""
        added = {name: "json" for name in names if name not in self.inputs}
        return evolve(self, inputs={**self.inputs, **added}) if added else self

    def fitted_to(self, mapped: Collection[str] | None) -> "Task":
        """Settle a function's inputs that have defaults, for items that give `mapped`, or for a stream.

        An input that nothing gives is dropped. Any row of a stream may give one, so there it is optional.
        """
        if not (self.function and self.function.defaults):
            return self
        inputs, defaults = dict(self.inputs), {}
        for name in self.function.defaults.keys() - self.constants.keys() - set(mapped or ()):
            if mapped is not None:
                del inputs[name]
                continue
            defaults[name] = self.function.defaults[name]
            if self.signature.inputs[name].kind not in ("optional", "json"):
                inputs[name] = f"optional[{inputs[name]}]"
        return evolve(self, inputs=inputs, function=evolve(self.function, defaults=defaults))
