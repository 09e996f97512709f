"""The executor that runs tasks on a Slurm cluster: the job table over the Slurm backend."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from arraynode.executors import ArraySpec, Attempt, BackendExecutor, Job, Submission
from arraynode.executors.slurm.backend import SlurmBackend
from arraynode.executors.slurm.options import users_options
from arraynode.executors.slurm.script import script_of, wanted_minutes


class SlurmExecutor(BackendExecutor):
    """Runs tasks in `cwd` on the nodes, which must see that, the map's prefix and this Python.

    `sbatch` holds further options, such as `--qos=long` or `--clusters=gpu`. A map's `PodOptions` give its
    resources and variables.
    The queue is read every `poll_seconds`, and sooner in the first moments and after a cancel.
    A record that a job should have left is waited for `record_lag_seconds`. They default to the
    variables ARRAYNODE_SLURM_POLL_SECONDS and ARRAYNODE_SLURM_RECORD_LAG_SECONDS, or to 10 and 90.
    Jobs go on after `close`.
    """

    def __init__(
        self,
        *,
        partition: str | None = None,
        account: str | None = None,
        sbatch: Sequence[str] = (),
        cwd: str | os.PathLike[str] | None = None,
        poll_seconds: float | None = None,
        record_lag_seconds: float | None = None,
        on_change: Callable[[str], None] | None = None,
    ) -> None:
        poll_seconds = _seconds("poll_seconds", poll_seconds, 10)
        self._options = users_options(partition, account, sbatch)
        self._slurm = SlurmBackend(self._options, os.path.abspath(cwd or os.curdir), poll_seconds)
        self._slurm.record_lag_seconds = _seconds("record_lag_seconds", record_lag_seconds, 90)
        super().__init__(self._slurm, on_change=on_change)

    def script(self, spec: ArraySpec, index: int = 0, size: Mapping[str, float] = {}) -> str:
        """The script of a first job that begins with that item, or of that worker. Slurm is not asked.

        `size` is as in a `Job`. A placeholder that it has no amount for asks for nothing.
        """
        self.check(spec)
        end = (
            index + spec.batch_size if spec.open else max(index + 1, min(index + spec.batch_size, spec.size))
        )
        job = Job(
            tuple(Attempt(each, 0) for each in range(index, end)), is_worker=spec.batch == "auto", size=size
        )
        submission = Submission(f"{self._slurm.map_ids(spec)[0]}-{index}-0", job, False, lambda: spec)
        minutes = wanted_minutes([submission], self._options)
        return script_of([submission], self._options, self.traits.cwd, minutes)


def _seconds(name: str, given: float | None, default: float) -> float:
    variable = f"ARRAYNODE_SLURM_{name.upper()}"
    value = os.environ.get(variable) or default if given is None else given
    with suppress(ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise ValueError(f"{variable if given is None else name} must be a number above 0, not {value!r:.60}")
