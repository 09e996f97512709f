"""One map's output as the items, or a constant, of another."""

from collections.abc import Callable, Iterator
from typing import Any

from attrs import field, frozen

from copilot.formats.types import ValueType, parse_type


@frozen(kw_only=True)
class Outputs:
    """A reference, which `Run.outputs` gives. Its item i is that output of the upstream map's item i."""

    uid: str
    name: str
    type: str
    size: int | None
    """The upstream map's size, or None if that map is open."""
    folder: str = ""
    """The address of the upstream's run folder, resource or prefix, or "" if it is in a host's store."""
    read: Callable[[], object] | None = field(default=None, eq=False, repr=False)
    """A function that gives the upstream's `SavedMap`. It is not stored, so a host must set it again."""
    values: Callable[[], Iterator[Any]] | None = field(default=None, eq=False, repr=False)
    """A function that streams the values. Like `read`, it is not stored."""

    def __iter__(self) -> Iterator[Any]:
        """Each value in order, as soon as it is there. Raises ValueError at an item that has none."""
        if self.values is None:
            raise ValueError("only what `Run.outputs` returned can be iterated")
        return self.values()

    def check_fit(self, name: str, declared: ValueType | None) -> None:
        """Raise ValueError unless the input `name` can take each item's value."""
        if declared is None:
            raise ValueError(f"the items have {name!r}, which is not among the task's inputs")
        if not _fits(parse_type(self.type), declared):
            raise ValueError(f"the input {name!r} is {declared}, but the output {self.name!r} is {self.type}")


def _fits(given: ValueType, declared: ValueType) -> bool:
    if declared.kind == "optional":
        return _fits(given.required, declared.required)
    if declared.kind == "json":
        return not given.has_files
    if given.inner and declared.inner:
        return given.kind == declared.kind and _fits(given.inner, declared.inner)
    return given == declared or (given.kind, declared.kind) == ("int", "float")
