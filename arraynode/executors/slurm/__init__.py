"""Jobs as the tasks of Slurm job arrays, over a shared file system. It uses only the public protocol."""

from arraynode.executors.slurm.executor import SlurmExecutor
from arraynode.executors.slurm.options import cluster_of, users_options
from arraynode.executors.slurm.runner_job import RunnerJob

__all__ = ["RunnerJob", "SlurmExecutor", "cluster_of", "users_options"]
