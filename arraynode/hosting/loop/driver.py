"""What a `Run` needs of whatever makes its map's rounds."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from arraynode.core.spec import ArraySpec
from arraynode.hosting.stores.store import SavedMap
from arraynode.storage.surroundings import Surroundings


class Driver:
    """This class stands for a map that another process drives, such as a controller. It has nothing to do."""

    def check_change(self, before: SavedMap, after: SavedMap) -> None:
        """Raise ValueError if the map could not run as a retry would change it."""

    def reach(self, saved: SavedMap) -> tuple[ArraySpec, Surroundings] | None:
        """The spec with references that can be read, and where tasks run. None if only its host knows."""
        return None

    def now(self, saved: SavedMap) -> float:
        """The time on the clock of the map's rounds, which may be simulated."""
        return time.time()

    def wake(self, uid: str) -> None:
        """Hear that the map has changed in its store."""

    def watching(self, uid: str, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """While someone waits for the map, call back from any thread when `is_over` may change."""
        return nullcontext()

    def is_over(self, saved: SavedMap) -> bool:
        """Whether there is no more to wait for. Raises what keeps the map from going on."""
        return saved.status.done
