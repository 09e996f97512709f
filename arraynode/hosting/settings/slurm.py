"""A map on Slurm. The spec's pod options hold its resources and variables."""

import shutil
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, Self

from attrs import evolve, frozen

from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.document.changes import FOR_PODS
from arraynode.executors import Traits
from arraynode.executors.slurm import RunnerJob, SlurmExecutor, cluster_of, users_options
from arraynode.hosting.settings.record import RunSettings
from arraynode.items.sources import Items
from arraynode.storage.inputs.sizes import size_of_first_job


@frozen(kw_only=True)
class SlurmSettings(RunSettings):
    traits = Traits(name="slurm", env={}, adds_pod_env=True)
    keywords = ("cpu", "memory", "max_memory", "gpu", "env", "partition", "account", "sbatch")
    jobs_left = "jobs (up to {count:,}) keep running in Slurm"

    partition: str | None = None
    account: str | None = None
    sbatch: Sequence[str] = ()
    cluster: str = ""
    """The cluster's name, which is empty for the login node's own cluster. It is stored so that a later
    shell's SLURM_CLUSTERS cannot hide the jobs.
    """

    @classmethod
    def _adapted(cls, spec: ArraySpec, options: dict[str, Any]) -> ArraySpec:
        options["cluster"], pod = cluster_of(options.get("sbatch", ())), spec.pod or PodOptions()
        return evolve(spec, pod=PodOptions(resources=pod.resources, max_memory=pod.max_memory, env=pod.env))

    def open(self, spec: ArraySpec, work_dir: str = "") -> SlurmExecutor:
        sbatch = [*self.sbatch, f"--clusters={self.cluster}"]
        return SlurmExecutor(cwd=self.cwd, partition=self.partition, account=self.account, sbatch=sbatch)

    def detached_runner(self, spec: ArraySpec) -> RunnerJob:
        sbatch = [*self.sbatch, f"--clusters={self.cluster}"]
        return RunnerJob(spec, users_options(self.partition, self.account, sbatch))

    def check(self, spec: ArraySpec) -> None:
        super().check(spec)
        self.check_cwd()
        if not shutil.which("sbatch"):
            raise ValueError("sbatch is not on PATH: run this on a login node of the Slurm cluster")
        with self.open(spec) as executor:
            executor.check(spec)

    def preview(self, spec: ArraySpec, items: Items) -> Iterator[str]:
        with self.open(spec) as executor:
            if spec.size:
                size = size_of_first_job(spec, items.rows(), executor.traits.worker_seconds)
                yield executor.script(spec, size=size)

    def whereabouts(self, spec: ArraySpec) -> list[str]:
        return [
            *super().whereabouts(spec),
            f"its jobs on the Slurm cluster {self.cluster or 'of the login node'}",
        ]

    def differs_for_sbatch(self, other: RunSettings) -> bool:
        options = attrgetter("partition", "account", "sbatch")
        return isinstance(other, SlurmSettings) and options(self) != options(other)

    def _changed(self, spec: ArraySpec, changes: dict[str, Any]) -> tuple[ArraySpec, Self]:
        if strays := [name for name in FOR_PODS if changes.get(name) and name not in self.keywords]:
            raise ValueError(f"{min(strays)} is for pods, and this map runs on Slurm")
        return super()._changed(spec, changes)
