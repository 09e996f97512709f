"""Items that arrive while a map runs: from a stream, or from an upstream map."""

from collections.abc import Sequence

from attrs import Factory, frozen

from arraynode.core.generations import Placed
from arraynode.core.selection import Selection


@frozen(kw_only=True)
class Intake:
    """What the map's source has brought. The news is repeated until a saved status shows it."""

    size: int = 0
    """How many rows an open map has in storage."""
    ended: bool = False
    """The source has ended, and `size` counts all its rows."""
    error: str = ""
    """Why no more will come, though the source has not ended. What was taken finishes, and the map fails."""
    ready: int | None = None
    """The items from this index on cannot start yet."""
    awaited: Selection = Factory(Selection)
    """The due items below `ready` that cannot start either: they wait for their upstream, or a look-up."""
    failed: Sequence[tuple[int, str]] = ()
    """The index and cause of each item, ascending, whose upstream has no result."""
    placed: Sequence[Placed] = ()
    hits: Sequence[int] = ()
    """The items, ascending, whose next attempt got its commit record from the cache."""
    waiting: str = ""
