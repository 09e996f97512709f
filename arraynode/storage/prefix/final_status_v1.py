"""Reads version 1 of a final status, which did not name the map's executor."""

from arraynode.core.spec import ArraySpec
from copilot import storage


def likely_executor(spec: ArraySpec) -> str:
    if not (pod := spec.pod):
        return "agent" if spec.agent else "local"
    is_remote = not storage.is_local(spec.output_prefix or "")
    return "kubernetes" if pod.image or pod.namespace or is_remote else "slurm"
