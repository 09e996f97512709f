"""The executor that runs tasks on a Slurm cluster: the job table over the Slurm backend."""

import math
import os
from collections.abc import Callable, Sequence

from arraynode.executors import ArraySpec, Attempt, BackendExecutor, Job, Submission
from arraynode.executors.slurm.backend import SlurmBackend
from arraynode.executors.slurm.options import users_options
from arraynode.executors.slurm.script import script_of


class SlurmExecutor(BackendExecutor):
    """Runs tasks in `cwd` on the nodes, which must see that, the map's prefix and this Python.

    `sbatch` holds further options, such as `--qos=long`. A map's `PodOptions` give its resources and
    variables. The queue is read every `poll_seconds`, and sooner in the first moments and after a cancel.
    A record that a job should have left is waited for `record_lag_seconds`. Jobs go on after `close`.
    """

    def __init__(
        self,
        *,
        partition: str | None = None,
        account: str | None = None,
        sbatch: Sequence[str] = (),
        cwd: str | os.PathLike[str] | None = None,
        poll_seconds: float = 10.0,
        record_lag_seconds: float = 90.0,
        on_change: Callable[[str], None] | None = None,
    ) -> None:
        if not (0 < poll_seconds < math.inf and 0 <= record_lag_seconds < math.inf):
            raise ValueError("poll_seconds must be above 0, and record_lag_seconds at least 0")
        self._options = users_options(partition, account, sbatch)
        self._slurm = SlurmBackend(self._options, os.path.abspath(cwd or os.curdir), poll_seconds)
        self._slurm.record_lag_seconds = record_lag_seconds
        super().__init__(self._slurm, on_change=on_change)

    def script(self, spec: ArraySpec, index: int = 0) -> str:
        """The script of a first job that begins with that item. Slurm is not asked."""
        self.check(spec)
        end = index + spec.batch if spec.open else max(index + 1, min(index + spec.batch, spec.size))
        job = Job(tuple(Attempt(each, 0) for each in range(index, end)))
        submission = Submission(f"{self._slurm.map_ids(spec)[0]}-{index}-0", job, False, lambda: spec)
        return script_of([submission], self._options, self.traits.cwd)
