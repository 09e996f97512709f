"""Where a host can add to what its loop does."""

import logging
from collections.abc import Callable

from arraynode.core.spec import ArraySpec
from arraynode.executors import Executor, Traits
from arraynode.executors.traits import surroundings_of
from arraynode.hosting.stores.store import SavedMap
from arraynode.node import Round
from arraynode.storage.surroundings import Surroundings

log = logging.getLogger(__name__)


class Hooks:
    """The default hooks, which add nothing. A host overrides those that it needs."""

    gather_seconds = 0.0
    """How long wake-ups pile up before a turn, so that jobs that end together share a write."""
    first_backoff_seconds = 0.125
    serves_requests = True
    """Whether a map may be asked to be brought up to date, for which its sources must be recorded."""
    shows_status = True
    """Whether a map's status can be read under its prefix while it runs."""

    def around_turn(self, uid: str, turn: Callable[[], float | None]) -> float | None:
        """Call `turn`, which makes the map's round and returns the seconds to the next turn, if any."""
        return turn()

    def around_round(self, saved: SavedMap, make_round: Callable[[int | None], Round]) -> Round:
        """Call `make_round` with the most jobs to admit, or None for no limit. It also saves the status."""
        return make_round(None)

    def executor_for(self, spec: ArraySpec, default: Executor) -> Executor:
        """Choose the map's executor. Any but `default` must call the loop's `wake_soon` when it has news."""
        return default

    def surroundings_of(self, traits: Traits) -> Surroundings:
        return surroundings_of(traits, serves_requests=self.serves_requests)

    def log_failure(self, uid: str, error: Exception, seconds: float) -> None:
        log.warning("the map %s is tried again in %g s: %s", uid, seconds, error)
