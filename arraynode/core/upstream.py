"""One map's output as the items, or a constant, of another."""

from collections.abc import Callable

from attrs import field, frozen


@frozen(kw_only=True)
class Outputs:
    """A reference, which `Run.outputs` gives. Its item i is that output of the upstream map's item i."""

    uid: str
    name: str
    type: str
    size: int | None
    """None if the upstream map is open."""
    folder: str = ""
    """The upstream's run folder. Empty: it is in a host's store."""
    read: Callable[[], object] | None = field(default=None, eq=False, repr=False)
    """Gives the upstream's `SavedMap`. It is not stored, so a host that reads the reference back sets it."""
