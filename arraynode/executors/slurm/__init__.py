"""Jobs as the tasks of Slurm job arrays, over a shared file system. It uses only the public protocol."""

from arraynode.executors.slurm.executor import SlurmExecutor

__all__ = ["SlurmExecutor"]
