"""Runs each job as a pod. Whoever counts or sweeps a map's pods finds them by `MAP_LABEL`."""

from arraynode.executors.kubernetes.executor import KubernetesExecutor
from arraynode.executors.kubernetes.names import MAP_LABEL
from arraynode.executors.kubernetes.reading import is_abandoned, live_job

__all__ = ["MAP_LABEL", "KubernetesExecutor", "is_abandoned", "live_job"]
