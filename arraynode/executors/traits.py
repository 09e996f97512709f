"""What an executor needs of its host, and offers it. Nothing above an executor asks which one it has."""

import math
import time
from collections.abc import Callable, Mapping

from attrs import field, frozen

from arraynode.core.spec import ArraySpec
from arraynode.storage.surroundings import Surroundings

OnChange = Callable[[str], None]
"""Called from any thread with the uid of a map for which a round is due."""


@frozen(kw_only=True)
class Traits:
    """What a host needs to know about how an executor runs its jobs."""

    name: str = "custom"
    """What a status calls the executor."""
    queues: bool = False
    """The executor queues a map's jobs beyond `spec.parallelism`, so a host may admit ahead."""
    needs_uploads: bool = False
    """Jobs cannot read this machine's files, so local inputs are copied under the prefix."""
    outlives_host: bool = True
    """Jobs go on when the host has gone."""
    has_slots: bool = False
    """The executor gives `{{slot}}` a value. If not, a command that has it is refused."""
    worker_seconds: float = math.inf
    """The longest timeout that every worker can serve. It is finite where jobs have time limits."""
    cwd: str = ""
    """The folder where the inputs' relative paths start, or "" for the host's own folder."""
    env: Mapping[str, str] | None = field(default=None, repr=False)
    """Set if tasks inherit the host's environment: the variables that they get on top of it."""
    adds_pod_env: bool = False
    """With `env`: tasks also get the variables of the map's `PodOptions`, so those count for the cache."""
    clock: Callable[[], float] = time.time
    """The clock that the executor's reports are on."""
    advance: Callable[[float], None] | None = None
    """Set if that clock is simulated, and called by a host in place of waiting.

    It moves the clock to the next event, but by at most that many seconds. With `inf` and no event, it stays.
    """
    check: Callable[[ArraySpec], None] = lambda spec: None
    """Raises ValueError for a map that the executor could not run."""
    subscribe: Callable[[OnChange], Callable[[], None]] | None = None
    """Adds a callback, and returns a function that removes it. If None, the host has to keep asking."""


def surroundings_of(traits: Traits, *, serves_requests: bool = False) -> Surroundings:
    return Surroundings(
        cwd=traits.cwd,
        env=traits.env,
        adds_pod_env=traits.adds_pod_env,
        needs_uploads=traits.needs_uploads,
        outlives_host=traits.outlives_host,
        serves_requests=serves_requests,
    )


def traits_of(executor: object) -> Traits:
    """Return an executor's traits, or the defaults if the executor has none."""
    return getattr(executor, "traits", None) or Traits()
