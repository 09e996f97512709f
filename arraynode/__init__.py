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
    from arraynode.core.upstream import Outputs
    from arraynode.executors.agents.executor import AgentExecutor
    from arraynode.executors.agents.registry import AgentRegistry
    from arraynode.executors.kubernetes import KubernetesExecutor
    from arraynode.executors.local import LocalExecutor
    from arraynode.executors.slurm import SlurmExecutor
    from arraynode.functions.mapping import imap
    from arraynode.functions.mapping import map as map
    from arraynode.functions.pool import Pool
    from arraynode.hosting.host import Host
    from arraynode.hosting.run import Run
    from arraynode.hosting.stores.folder import Damaged
    from arraynode.hosting.stores.lock import Busy
    from arraynode.hosting.stores.postgres import PostgresStore
    from arraynode.hosting.stores.sqlite import SqliteStore
    from arraynode.hosting.stores.store import Conflict, MemoryStore, SavedMap, Store
    from arraynode.node import ArrayNode, Round
    from arraynode.storage.inputs.staging import OtherRun
    from arraynode.storage.results.reading import LostResult, Result, Usage
    from copilot.errors import Error
    from copilot.storage import DiskError, NoSuchBucket, StorageUnavailable

# Not `map`: a star import would hide the built-in one.
__all__ = [
    "AgentExecutor",
    "AgentOptions",
    "AgentRegistry",
    "ArrayNode",
    "ArraySpec",
    "Busy",
    "Conflict",
    "Damaged",
    "DiskError",
    "Error",
    "Host",
    "KubernetesExecutor",
    "LocalExecutor",
    "LostResult",
    "MapPhase",
    "MemoryStore",
    "NoSuchBucket",
    "OtherRun",
    "Outputs",
    "PodOptions",
    "Pool",
    "PostgresStore",
    "Result",
    "Round",
    "Run",
    "SavedMap",
    "SlurmExecutor",
    "SqliteStore",
    "Status",
    "StorageUnavailable",
    "Store",
    "SubtaskPhase",
    "Task",
    "Usage",
    "imap",
]

# Each name is imported when first used, so that the command line starts without the engine.
_HOMES = {
    "arraynode.core.agent": ["AgentOptions"],
    "arraynode.core.phases": ["MapPhase", "SubtaskPhase"],
    "arraynode.core.pod": ["PodOptions"],
    "arraynode.core.spec": ["ArraySpec"],
    "arraynode.core.status": ["Status"],
    "arraynode.core.task": ["Task"],
    "arraynode.core.upstream": ["Outputs"],
    "arraynode.executors.agents.executor": ["AgentExecutor"],
    "arraynode.executors.agents.registry": ["AgentRegistry"],
    "arraynode.executors.kubernetes": ["KubernetesExecutor"],
    "arraynode.executors.local": ["LocalExecutor"],
    "arraynode.executors.slurm": ["SlurmExecutor"],
    "arraynode.functions.mapping": ["imap", "map"],
    "arraynode.functions.pool": ["Pool"],
    "arraynode.hosting.stores.folder": ["Damaged"],
    "arraynode.hosting.host": ["Host"],
    "arraynode.hosting.stores.lock": ["Busy"],
    "arraynode.hosting.run": ["Run"],
    "arraynode.hosting.stores.postgres": ["PostgresStore"],
    "arraynode.hosting.stores.sqlite": ["SqliteStore"],
    "arraynode.hosting.stores.store": ["Conflict", "MemoryStore", "SavedMap", "Store"],
    "arraynode.node": ["ArrayNode", "Round"],
    "arraynode.storage.results.reading": ["LostResult", "Result", "Usage"],
    "arraynode.storage.inputs.staging": ["OtherRun"],
    "copilot.errors": ["Error"],
    "copilot.storage": ["DiskError", "NoSuchBucket", "StorageUnavailable"],
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'arraynode' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "map"]
