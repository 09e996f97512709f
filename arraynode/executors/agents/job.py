"""Holds what a job's coroutine shares with the backend: its state, and the flags that end a pause."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from attrs import Factory, define, evolve

from arraynode.executors import JobState, Stage, Submission
from arraynode.executors.agents.calls import AgentCalls
from arraynode.executors.table.records import storage_failure
from copilot.formats.table import ItemTable
from copilot.limits.backoff import Backoff

pauses = partial(Backoff, first=0.1)

# An agent does not time its job, so the node has to.
_NEW = JobState(Stage.QUEUED, outcomes={}, timeout_seconds=math.inf)
_T = TypeVar("_T")


class Closed(Exception):
    """The executor is closing. The job is left as it is, for the next executor to adopt."""


class MapInputs:
    """A map's item table, which the map's jobs share. It is freed with the last of those jobs."""

    def __init__(self, prefix: str, cwd: str) -> None:
        self.prefix, self.cwd = prefix, cwd
        self.table = cache(partial(ItemTable, prefix))


@define(eq=False)
class AgentJob:
    """A job that the event loop owns. Other threads only set the job's flags and read its state."""

    submission: Submission
    inputs: MapInputs
    calls: AgentCalls
    on_change: Callable[[], None]
    is_stopping: bool
    is_closed: bool = False
    state: JobState = _NEW
    woken: asyncio.Event = Factory(asyncio.Event)

    def report(self, **changes: Any) -> None:
        if (state := evolve(self.state, **changes)) != self.state:
            self.state = state
            self.on_change()

    def check_open(self) -> None:
        if self.is_closed:
            raise Closed

    async def pause(self, seconds: float | None) -> None:
        self.check_open()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.woken.wait()
        self.woken.clear()
        self.check_open()

    async def stored(self, call: Callable[[], _T], *, unless_stopping: bool = False) -> _T:
        """Return the result of a call to storage, and repeat the call while storage is out of reach."""
        waits = pauses()
        while True:
            try:
                result = await self.calls.storage(call)
            except OSError as error:
                if storage_failure(error, self.inputs.prefix) or (unless_stopping and self.is_stopping):
                    raise
                self.report(waiting=f"storage: {error.strerror or error}", blocks_map=True)
                await self.pause(waits.next())
            else:
                self.report(waiting="")
                return result
