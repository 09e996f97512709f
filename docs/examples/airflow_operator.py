"""A deferrable Airflow operator that runs one map. The triggerer must be able to import this module."""

import asyncio

from airflow.sdk import BaseOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent

from arraynode import ArraySpec, Host, LocalExecutor


class MapTrigger(BaseTrigger):
    def __init__(self, spec: dict):
        super().__init__()
        self.spec = spec

    def serialize(self):
        return f"{__name__}.MapTrigger", {"spec": self.spec}

    async def run(self):
        self.executor = LocalExecutor()
        self.host = Host(self.executor)
        self.map = self.host.submit(ArraySpec.from_dict(self.spec), refresh=True)
        status = await self.map
        yield TriggerEvent({"phase": status.phase.name, "reason": status.reason})

    async def on_kill(self):
        await asyncio.to_thread(self.map.abort, "the task was stopped in Airflow")
        await self.map

    async def cleanup(self):
        await asyncio.to_thread(self.host.close)
        await asyncio.to_thread(self.executor.close)


class MapOperator(BaseOperator):
    def __init__(self, *, spec: ArraySpec, **kwargs):
        super().__init__(**kwargs)
        self.spec = spec

    def execute(self, context):
        # Each DAG run has a map of its own, which all tries of the task share.
        prefix = f"{self.spec.output_prefix}/{context['run_id']}"
        trigger = MapTrigger(self.spec.to_dict() | {"uid": prefix, "output_prefix": prefix})
        self.defer(trigger=trigger, method_name="finish", kwargs={"prefix": prefix})

    def finish(self, context, event, prefix):
        if event["phase"] != "SUCCEEDED":
            raise RuntimeError(f"the map ended as {event['phase']}: {event['reason']}")
        return prefix
