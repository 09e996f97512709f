"""Simulated pods, fault injection and contract suites, for testing a host, an executor, a sink or a store."""

from arraynode.testing.contracts import ExecutorContract, SinkContract
from arraynode.testing.faults import Crash, Fault, Faults, FaultyExecutor, FaultySink, FaultyStore
from arraynode.testing.memory_sink import MemorySink
from arraynode.testing.pods import SimulatedPods
from arraynode.testing.store_contract import StoreContract
from arraynode.testing.task_contract import TaskContract

__all__ = [
    "Crash",
    "ExecutorContract",
    "Fault",
    "Faults",
    "FaultyExecutor",
    "FaultySink",
    "FaultyStore",
    "MemorySink",
    "SimulatedPods",
    "SinkContract",
    "StoreContract",
    "TaskContract",
]
