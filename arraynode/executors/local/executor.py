"""The executor that runs tasks on this machine, as ranges or as the jobs of a job table."""

import os
from collections.abc import Mapping

from arraynode.core.assignment import Assignment
from arraynode.core.jobs import Observation
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend_executor import BackendExecutor
from arraynode.executors.cpus import cpu_count
from arraynode.executors.local.backend import LocalBackend
from arraynode.executors.traits import OnChange


class LocalExecutor(BackendExecutor):
    """Runs at most `processes` tasks at once (default: one per CPU) in `cwd`, and queues the rest.

    Of one map, it also runs at most that map's `parallelism`. Scratch folders go under `work_dir`; by
    default under a local prefix, or else in the system's temporary folder. Tasks get `env` on top of this
    process's environment. `on_change(uid)` is called from the executor's threads.
    `close` ends every task, records nothing for them, and returns when they are gone.
    """

    def __init__(
        self,
        *,
        processes: int | None = None,
        cwd: str | os.PathLike[str] | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        on_change: OnChange | None = None,
    ) -> None:
        self._local = LocalBackend(
            cpu_count() if processes is None else _checked(processes),
            os.path.abspath(cwd or os.curdir),
            os.path.abspath(work_dir) if work_dir else None,
            dict(env or {}),
        )
        super().__init__(self._local, on_change=on_change)
        self._local.on_progress = self._wake_host

    def observe(self, spec: ArraySpec) -> Observation:
        """Return what is known, or raise OSError while a full disk holds the map up, which spends nothing."""
        self._refuse_if_closed()
        self._local.raise_fault(spec)
        return super().observe(spec)

    def takes_ranges(self, spec: ArraySpec) -> bool:
        """Whether the map has no batches. A numbered batch is a job, which runs in order on one slot."""
        return spec.batch_size == 1

    def assign(self, spec: ArraySpec, assignment: Assignment) -> Observation:
        """Take what the status admits, and return the progress. Raises OSError as `observe` does."""
        self._refuse_if_closed()
        return self._local.assign(spec, assignment)

    def let_go(self, spec: ArraySpec) -> None:
        """End the map's tasks, record nothing for them, and return when they are gone."""
        super().let_go(spec)
        if not self._is_closed:
            self._local.leave(spec)

    def resize(self, processes: int) -> None:
        """Run that many tasks at once from now on. Any tasks beyond that number are left to finish."""
        self._local.resize(_checked(processes))

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise RuntimeError("the executor is closed")

    def _wake_host(self, uid: str) -> None:
        with self._changing():
            self._to_wake.add(uid)


def _checked(processes: int) -> int:
    if type(processes) is not int or processes < 1:
        raise ValueError(f"processes must be a whole number from 1 up, not {processes!r}")
    return processes
