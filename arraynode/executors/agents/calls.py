"""Makes blocking calls on threads. Each agent has its own limit, so a hung agent delays no other."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from flyteidl.admin import agent_pb2
from flyteidl.service.agent_pb2_grpc import AsyncAgentServiceStub, SyncAgentServiceStub

from arraynode.background import in_background
from arraynode.executors.agents.config import Agent
from arraynode.executors.agents.handles import Handle
from arraynode.executors.agents.registry import AgentRegistry
from copilot.limits.refusals import RefusalHistory

CALLS_PER_AGENT = 16
SYNC_CALLS_PER_AGENT = 128
STORAGE_CALLS = 16

_T = TypeVar("_T")


class NoResource(grpc.RpcError):
    """An answer has no Resource. By protobuf's defaults, such an answer would read as a failed job."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.INTERNAL

    def details(self) -> str:
        return "its answer has no resource, and so says nothing of the job"


class AgentCalls:
    """Calls agents and storage for one event loop. A caller holds a `turn` during its call to an agent."""

    def __init__(self, registry: AgentRegistry) -> None:
        self.registry = registry
        self.histories: dict[str, RefusalHistory] = defaultdict(RefusalHistory)
        """The refusals and successes of submissions to each endpoint."""
        self._storage = asyncio.Semaphore(STORAGE_CALLS)
        self._turns: dict[bool, dict[str, asyncio.Semaphore]] = {
            False: defaultdict(partial(asyncio.Semaphore, CALLS_PER_AGENT)),
            True: defaultdict(partial(asyncio.Semaphore, SYNC_CALLS_PER_AGENT)),
        }

    def turn(self, agent: Agent, *, is_sync: bool = False) -> asyncio.Semaphore:
        return self._turns[is_sync][agent.endpoint]

    async def storage(self, call: Callable[[], _T]) -> _T:
        async with self._storage:
            return await asyncio.wrap_future(in_background(call))

    async def create(self, agent: Agent, request: agent_pb2.CreateTaskRequest) -> bytes:
        return bytes((await self._unary(agent, "CreateTask", request)).resource_meta)

    async def get(self, agent: Agent, handle: Handle, place: str) -> agent_pb2.Resource:
        request = agent_pb2.GetTaskRequest(output_prefix=place, **_naming(handle))
        answer = await self._unary(agent, "GetTask", request)
        if not answer.HasField("resource"):
            raise NoResource
        return answer.resource

    async def delete(self, agent: Agent, handle: Handle) -> None:
        await self._unary(agent, "DeleteTask", agent_pb2.DeleteTaskRequest(**_naming(handle)))

    def execute(
        self, agent: Agent, request: agent_pb2.CreateTaskRequest
    ) -> tuple["asyncio.Future[agent_pb2.Resource]", Callable[[], object]]:
        """Begin a synchronous call. Returns its answer, and a function that cancels it."""
        header = agent_pb2.CreateRequestHeader(
            template=request.template,
            output_prefix=request.output_prefix,
            task_execution_metadata=request.task_execution_metadata,
        )
        messages = [
            agent_pb2.ExecuteTaskSyncRequest(header=header),
            agent_pb2.ExecuteTaskSyncRequest(inputs=request.inputs),
        ]
        stream = SyncAgentServiceStub(self.registry.channel(agent)).ExecuteTaskSync(
            iter(messages), timeout=agent.timeout_seconds("ExecuteTaskSync")
        )
        return asyncio.wrap_future(in_background(partial(_read_answer, stream))), stream.cancel

    async def _unary(self, agent: Agent, name: str, request: object) -> Any:
        method = getattr(AsyncAgentServiceStub(self.registry.channel(agent)), name)
        call = partial(method, request, timeout=agent.timeout_seconds(name))
        return await asyncio.wrap_future(in_background(call))


def _naming(handle: Handle) -> dict[str, Any]:
    return {
        "task_type": handle.task_type,  # Older agents read only this field.
        "task_category": agent_pb2.TaskCategory(name=handle.task_type, version=handle.task_version),
        "resource_meta": handle.resource_meta,
    }


def _read_answer(stream: Any) -> agent_pb2.Resource:
    resource, has_resource = agent_pb2.Resource(), False
    for message in stream:
        has_resource |= message.header.HasField("resource")
        resource.MergeFrom(message.header.resource)
        resource.outputs.MergeFrom(message.outputs)
    if not has_resource:
        raise NoResource
    return resource
