"""What a map runs for each item."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import field, frozen

from copilot.command.placeholders import Command
from copilot.formats.types import Signature


def _words(command: Sequence[str]) -> tuple[str, ...]:
    if isinstance(command, str) or not all(isinstance(word, str) for word in command):
        raise ValueError(f"command must be a list of strings, not {command!r}")
    return tuple(command)


@frozen(kw_only=True)
class Task:
    """A command with placeholders, and the types of what it reads and writes."""

    command: tuple[str, ...] = field(default=(), converter=_words)
    """Only a map over agents may leave it out."""
    inputs: Mapping[str, str] = field(factory=dict)
    """The type of every input, mapped or constant, such as `{"reads": "list[file]"}`."""
    outputs: Mapping[str, str] = field(factory=dict)
    constants: Mapping[str, Any] = field(factory=dict)
    """Inputs that every item gets whole."""

    def __attrs_post_init__(self) -> None:
        if untyped := sorted(self.constants.keys() - self.inputs.keys()):
            raise ValueError(f"the constant {untyped[0]!r} has no type in inputs")
        signature = self.signature
        if self.command:
            Command(self.command, signature)

    @cached_property
    def signature(self) -> Signature:
        return Signature.parse(self.inputs, self.outputs)
