"""Items that arrive while a map runs: from a stream, or from an upstream map."""

from collections.abc import Sequence

from attrs import frozen

from arraynode.core.generations import Placed


@frozen(kw_only=True)
class Intake:
    """What the map's source has brought. A round may be lost, so it is told until a saved status shows it."""

    size: int = 0
    """How many rows an open map has in storage."""
    ended: bool = False
    """The source has ended, and all its rows are among those."""
    error: str = ""
    """Why no more will come, though the source has not ended. What was taken finishes, and the map fails."""
    ready: int | None = None
    """In a chained map, the items from this index on wait for their upstream."""
    failed: Sequence[tuple[int, str]] = ()
    """The index and cause of each item, ascending, whose upstream has no result."""
    placed: Sequence[Placed] = ()
    hits: Sequence[int] = ()
    """The items, ascending, whose next attempt got its commit record from the cache."""
    waiting: str = ""
