"""The job table and the workers' pools on threads and real time, as an executor."""

from contextlib import ExitStack
from typing import Self

from arraynode.background import Background
from arraynode.core.assignment import Assignment
from arraynode.core.jobs import Observation
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Backend
from arraynode.executors.pool.pools import WorkerPools
from arraynode.executors.table.table import JobTable, Lanes
from arraynode.executors.traits import OnChange

_STORAGE_THREADS = 16
_TIMER_THREADS = 2
"""Two threads, since a slow poll takes one and must not hold up the timers."""
_REST_PER_POLL = 10


class BackendExecutor(JobTable):
    """An executor for any number of maps. `on_change(uid)` is called from its threads."""

    def __init__(self, backend: Backend, *, on_change: OnChange | None = None) -> None:
        lanes = Lanes(
            timers=Background("polls", _TIMER_THREADS),
            calls=Background("calls", backend.calls_at_once),
            storage=Background("records", _STORAGE_THREADS),
        )
        super().__init__(backend, lanes, rest_per_poll=_REST_PER_POLL)
        self._pools = WorkerPools(self, lanes.storage)
        if on_change:
            self._subscribe(on_change)
        with ExitStack() as opened:
            opened.callback(backend.close)
            opened.callback(self.forget_maps)
            opened.callback(self._pools.close)
            for lane in reversed(lanes):
                opened.callback(lane.close)
                lane.start()
            self._opened, self._is_closed = opened.pop_all(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def takes_ranges(self, spec: ArraySpec) -> bool:
        return self._runs_workers(spec)

    def assign(self, spec: ArraySpec, assignment: Assignment) -> Observation:
        return self._pools.assign(spec, assignment)

    def let_go(self, spec: ArraySpec) -> None:
        self._pools.let_go(spec)
        super().let_go(spec)

    def close(self) -> None:
        """Close the executor. Jobs that outlive their host run on, for the next executor to adopt."""
        self._is_closed = True
        self._opened.close()
