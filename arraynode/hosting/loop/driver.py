"""What a `Run` needs of whatever makes its map's rounds."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from arraynode.core.spec import ArraySpec
from arraynode.core.stopwatch import RunningItem
from arraynode.hosting.places.place import Place
from arraynode.hosting.stores.store import SavedMap
from arraynode.storage.surroundings import Surroundings


class Driver:
    """The base class stands for another process, such as a controller, and so has nothing to do."""

    def check_change(self, before: SavedMap, after: SavedMap) -> None:
        """Raise ValueError if the map could not run as a retry would change it."""

    def reach(self, saved: SavedMap) -> tuple[ArraySpec, Surroundings] | None:
        """Return the spec with readable references, and where tasks run; or None if only the host knows."""
        return None

    def longest_running(self, place: Place) -> list[RunningItem]:
        return place.longest_running(time.time())

    def wake(self, uid: str) -> None:
        """Tell the driver that the map has changed in its store."""

    def watching(self, uid: str, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """While someone waits for the map, call back from any thread when `is_over` may change."""
        return nullcontext()

    def is_over(self, saved: SavedMap) -> bool:
        """Return whether there is no more to wait for. Raises whatever keeps the map from going on."""
        return saved.status.done
