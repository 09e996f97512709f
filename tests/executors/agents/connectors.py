"""Connectors for flytekit's servers that square the input `item`, and remember what they were asked."""

import asyncio
import json
from dataclasses import dataclass

from tests.executors.agents import servers  # noqa: F401  # isort: skip  # It sets flytekit's environment.

from flyteidl.core.execution_pb2 import TaskExecution
from flytekit.extend.backend.base_connector import (
    AsyncConnectorBase,
    Resource,
    ResourceMeta,
    SyncConnectorBase,
)


@dataclass
class JobNumber(ResourceMeta):
    number: int


@dataclass
class RemoteJob:
    item: int
    template: object
    prefix: str
    identity: object
    is_live: bool = True


def squared(job):
    return Resource(TaskExecution.SUCCEEDED, outputs={"square": job.item**2})


def running(_job):
    return Resource(TaskExecution.RUNNING)


class Warehouse(AsyncConnectorBase):
    """`answer(job)` gives each poll's Resource. Creates and polls hang while they are held."""

    name = "warehouse"

    def __init__(self, answer=squared, task_type="square"):
        super().__init__(task_type_name=task_type, metadata_type=JobNumber)
        self.answer, self.jobs = answer, []
        self.holds_creates = self.holds_polls = False

    @property
    def items(self):
        return sorted(job.item for job in self.jobs)

    @property
    def live(self):
        return sorted(job.item for job in self.jobs if job.is_live)

    async def create(self, task_template, inputs, output_prefix, task_execution_metadata, **_):
        item = inputs.literals["item"].scalar.primitive.integer
        self.jobs.append(
            RemoteJob(item, task_template, output_prefix, task_execution_metadata.task_execution_id)
        )
        number = JobNumber(len(self.jobs) - 1)
        while self.holds_creates:
            await asyncio.sleep(0.02)
        return number

    async def get(self, resource_meta, **_):
        while self.holds_polls:
            await asyncio.sleep(0.1)
        job = self.jobs[resource_meta.number]
        resource = self.answer(job)
        job.is_live = job.is_live and resource.phase == TaskExecution.RUNNING
        return resource

    async def delete(self, resource_meta, **_):
        self.jobs[resource_meta.number].is_live = False


class Calculator(SyncConnectorBase):
    name = "calculator"

    def __init__(self):
        super().__init__(task_type_name="square")
        self.hangs, self.in_progress = False, 0

    async def do(self, task_template, inputs, **_):
        self.in_progress += 1
        try:
            while self.hangs:
                await asyncio.sleep(0.02)
        finally:
            self.in_progress -= 1
        item = inputs.literals["item"].scalar.primitive.integer
        return Resource(
            TaskExecution.SUCCEEDED, outputs={"square": item**2 + int(task_template.custom.get("plus", 0))}
        )


def agents_file(folder, *named, default=None, **settings):
    def entry(server):
        return {"endpoint": server.endpoint, "insecure": True, **settings}

    section = {
        "pollInterval": "50ms",
        "agents": {f"agent{at}": entry(each) for at, each in enumerate(named)},
    }
    if default:
        section["defaultAgent"] = entry(default)
    path = folder / "agents.yaml"
    path.write_text(json.dumps({"agent-service": section}))
    return path
