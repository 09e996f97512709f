"""A resident in a pod: to its slot's wrapper it is one long task."""

import math
import time
from collections.abc import Collection

from copilot.job.failures import Failure
from copilot.pod.wrapped_task import WrappedTask

PYTHON = "python3"


class WrappedResident(WrappedTask):
    """A `Spawned`, once it is started."""

    exit_code: int | None = None

    @property
    def descriptors(self) -> Collection[int]:
        return (*self._pipes, *self._running)

    def follow(self, seconds: float) -> None:
        """Wait at most that long for news, and take it in. Raises Failure if the image has no Python."""
        self._follow(time.monotonic() + seconds)
        if self._running or self.exit_code is not None:
            return
        how, self.exit_code = self._failure[1] if self._failure else ("exited", 0)
        if how == "not-found":
            raise Failure("fatal", f"the task's image has no {PYTHON}, which a function needs")
        self._pod.memory_kills += how == "out-of-memory"

    def terminate(self) -> None:
        self._end()

    finish = terminate

    def _deadline(self) -> float:
        """Return infinity, since only each call has a timeout, and the resident has none."""
        return math.inf
