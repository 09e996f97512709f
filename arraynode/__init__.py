"""Run one task over N items and get N results in order."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arraynode.core.agent import AgentOptions
    from arraynode.core.phases import MapPhase, SubtaskPhase
    from arraynode.core.pod import PodOptions
    from arraynode.core.spec import ArraySpec
    from arraynode.core.status import Status
    from arraynode.core.task import Task
    from arraynode.executors.agents.executor import AgentExecutor
    from arraynode.executors.agents.registry import AgentRegistry
    from arraynode.executors.kubernetes import KubernetesExecutor
    from arraynode.executors.local import LocalExecutor
    from arraynode.functions.mapping import map as map
    from arraynode.node import ArrayNode, Round

# Not `map`: a star import would hide the built-in one.
__all__ = [
    "AgentExecutor",
    "AgentOptions",
    "AgentRegistry",
    "ArrayNode",
    "ArraySpec",
    "KubernetesExecutor",
    "LocalExecutor",
    "MapPhase",
    "PodOptions",
    "Round",
    "Status",
    "SubtaskPhase",
    "Task",
]

# Each name is imported when first used, so that the command line starts without the engine.
_HOMES = {
    "AgentExecutor": "executors.agents.executor",
    "AgentOptions": "core.agent",
    "AgentRegistry": "executors.agents.registry",
    "ArrayNode": "node",
    "ArraySpec": "core.spec",
    "KubernetesExecutor": "executors.kubernetes",
    "LocalExecutor": "executors.local",
    "MapPhase": "core.phases",
    "PodOptions": "core.pod",
    "Round": "node",
    "Status": "core.status",
    "SubtaskPhase": "core.phases",
    "Task": "core.task",
    "map": "functions.mapping",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'arraynode' has no attribute {name!r}")
        return getattr(import_module(f"arraynode.{_HOMES[name]}"), name)

    def __dir__():
        return list(_HOMES)
