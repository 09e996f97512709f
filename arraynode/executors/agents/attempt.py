"""Runs one attempt: find an agent, submit, store the handle, poll, and write the record."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import grpc
from attrs import evolve
from flyteidl.admin.agent_pb2 import CreateTaskRequest, Resource

from arraynode.core.jobs import Attempt, Outcome, Stage, Verdict
from arraynode.executors.agents import answers
from arraynode.executors.agents.answers import STOP_RECORD
from arraynode.executors.agents.config import Agent
from arraynode.executors.agents.handles import Handle, read_handle, write_handle
from arraynode.executors.agents.job import AgentJob, Closed, pauses
from arraynode.executors.agents.routes import State, Target, Waiting
from arraynode.executors.agents.submission import create_request, inputs_url, parts_of, place_of
from arraynode.executors.agents.watcher import OUT_OF_REACH
from arraynode.executors.table.records import outcome_of
from copilot import storage
from copilot.formats.records import ErrorRecord, Record, Span
from copilot.limits.refusals import RefusalHistory, RefusalKind

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_Code = grpc.StatusCode
_NOT_TAKEN = (_Code.UNAVAILABLE, _Code.RESOURCE_EXHAUSTED, _Code.NOT_FOUND, _Code.UNIMPLEMENTED)


async def run_attempts(job: AgentJob) -> None:
    """Run the job's attempts in order, until an attempt is stopped or fails the map."""
    outcomes: dict[int, Outcome] = {}
    for attempt in job.submission.job.attempts:
        job.report(stage=Stage.QUEUED, since=None, current=None, waiting="", outcomes=dict(outcomes))
        try:
            record = await _AgentAttempt(job, attempt).record()
        except Closed:
            return
        except Exception as error:
            # If the coroutine died, its job would hold a slot for ever.
            log.exception(
                "item %d of map %s met an unexpected error", attempt.index, job.submission.spec.name
            )
            record = ErrorRecord("permanent", f"unexpected {type(error).__name__}", "")
        if record is None:
            break
        outcome = outcomes[attempt.index] = outcome_of(record)
        if outcome.verdict in (Verdict.STOPPED, Verdict.FATAL):
            break
    job.report(stage=Stage.ENDED, since=None, current=None, waiting="", outcomes=outcomes)


class _AgentAttempt:
    def __init__(self, job: AgentJob, attempt: Attempt) -> None:
        self._job, self._attempt, self._spec = job, attempt, job.submission.spec
        self._calls, self._registry = job.calls, job.calls.registry
        self._options, _, self._prefix = parts_of(self._spec)
        self._started_at: float | None = None

    async def record(self) -> Record | None:
        """Run or adopt the attempt, and return its record, or None if it was stopped before it began."""
        job, handle = self._job, None
        try:
            if job.submission.inherited:
                handle = await job.stored(partial(read_handle, self._prefix, self._attempt))
            if record := await (self._follow(handle) if handle else self._submit()):
                record = evolve(record, span=Span.since(self._started_at) if self._started_at else None)
                await job.stored(partial(answers.store, self._spec, self._attempt, record))
        except OSError as error:
            return ErrorRecord("fatal", "the output prefix cannot be used", str(error))
        except ValueError as error:
            log.warning("item %d of map %s: %s", self._attempt.index, self._spec.name, error)
            return ErrorRecord("permanent", "its stored data is damaged", str(error))
        return record

    async def _submit(self) -> Record | None:
        job = self._job
        if job.is_stopping:
            return None
        row = await job.stored(lambda: job.inputs.table().row(self._attempt.index))
        try:
            request = create_request(self._spec, self._attempt, row, job.inputs.cwd)
        except ValueError as error:
            return ErrorRecord("permanent", "its inputs cannot be sent to an agent", str(error))
        if (url := inputs_url(self._prefix, self._attempt)) in " ".join(request.template.container.args):
            await job.stored(partial(storage.write_bytes, url, request.inputs.SerializeToString()))
        deadline = time.monotonic() + (self._options.route_timeout_seconds or math.inf)
        waits = pauses()
        while not job.is_stopping:
            answer = await self._offer(request)
            if not isinstance(answer, Waiting):
                return await self._store_and_follow(answer) if isinstance(answer, Handle) else answer
            job.report(stage=Stage.QUEUED, current=None, waiting=answer.reason, blocks_map=False)
            if (seconds_left := deadline - time.monotonic()) <= 0:
                return ErrorRecord("system", "no agent took it in time", answer.reason)
            await job.pause(min(waits.next(), seconds_left))
        return None

    async def _offer(self, request: CreateTaskRequest) -> Handle | Record | Waiting:
        options = self._options
        target = self._pick()
        if isinstance(target, Waiting):
            return target
        agent, history = target.agent, self._calls.histories[target.agent.endpoint]
        history.has_worked |= self._job.submission.job.follows_success
        try:
            async with self._calls.turn(agent, is_sync=target.is_sync):
                self._job.check_open()
                health = self._registry.health().get(agent)  # The agent may have gone down meanwhile.
                if self._job.is_stopping or health is None or health.state is State.DOWN:
                    return Waiting("")
                if not target.is_sync:
                    meta = await self._calls.create(agent, request)
                    return Handle(agent.endpoint, options.task_type, options.version, meta, time.time())
                resource = await self._execute(agent, request)
        except grpc.RpcError as error:
            if error.code() in OUT_OF_REACH:
                self._registry.note_failure(agent)
            refusal = answers.refusal_of(error)
            # After a time-out the job may exist, so a time-out spends a retry, to bound such stray jobs.
            is_not_taken = error.code() in _NOT_TAKEN and refusal.kind is not RefusalKind.LASTING
            if is_not_taken or (refusal.kind is RefusalKind.LOGIN and not history.is_final(refusal)):
                return Waiting(f"the agent {agent.id} answers {refusal.reason} for {options.task_type}")
            return answers.failure_of(error)
        if resource is None:
            return STOP_RECORD
        history.note_success()
        if not answers.has_ended(resource):
            return ErrorRecord(
                "system", "a synchronous agent answered before its job ended", resource.message
            )
        return await self._judge(resource)

    async def _execute(self, agent: Agent, request: CreateTaskRequest) -> Resource | None:
        """Make a synchronous call, and return the answer, or None if the job was stopped first."""
        job = self._job
        answer, cancel = self._calls.execute(agent, request)
        answer.add_done_callback(lambda _: job.woken.set())
        self._running(time.time())
        try:
            while not (answer.done() or job.is_stopping):
                await job.pause(None)
            return answer.result() if answer.done() else None
        finally:
            cancel()
            await asyncio.gather(answer, return_exceptions=True)

    async def _store_and_follow(self, handle: Handle) -> Record:
        """Store the handle, and follow the remote job to its end.

        If the handle cannot be stored, the job is deleted, since no later host could find the job.
        """
        try:
            write = partial(write_handle, self._prefix, self._attempt, handle)
            await self._job.stored(write, unless_stopping=True)
        except OSError:
            await self._delete(handle)
            if not self._job.is_stopping:
                raise
            return STOP_RECORD
        self._running(handle.created_at)
        return await self._follow(handle)

    async def _follow(self, handle: Handle) -> Record:
        """Poll the remote job until it ends or is stopped, and return its record.

        An adopted job is reported as running only after a poll, since it may have ended within its timeout.
        """
        job = self._job
        self._calls.histories[handle.endpoint].note_success()
        get = partial(self._calls.get, handle=handle, place=place_of(self._prefix, self._attempt))
        waits = pauses()
        while not job.is_stopping:
            try:
                resource = await self._call_its_agent(handle, get, unless_stopping=True)
            except grpc.RpcError as error:
                await self._delete(handle)
                return answers.failure_of(error)
            if resource is not None and answers.has_ended(resource):
                return await self._judge(resource)
            if not job.is_stopping:
                self._running(handle.created_at)
                await job.pause(waits.next())
        await self._delete(handle)
        return STOP_RECORD

    async def _delete(self, handle: Handle) -> None:
        try:
            await self._call_its_agent(handle, partial(self._calls.delete, handle=handle))
        except grpc.RpcError as error:
            if not answers.is_unknown_job(error):
                what = f"item {self._attempt.index} of map {self._spec.name}"
                log.warning("the job of %s may still run: its deletion got %s", what, error.code().name)

    async def _call_its_agent(
        self, handle: Handle, call: Callable[[Agent], Awaitable[_T]], *, unless_stopping: bool = False
    ) -> _T | None:
        """Call the job's own agent, and wait while it is down or refuses the login. Raises a final error."""
        job, history, waits = self._job, RefusalHistory(has_worked=True), pauses()
        while not (unless_stopping and job.is_stopping):
            if (agent := self._registry.agent_at(handle.endpoint)) is None:
                self._report_unreachable(
                    f"the agent at {handle.endpoint:.200} has jobs, and is not in the agents file"
                )
            else:
                try:
                    async with self._calls.turn(agent):
                        job.check_open()
                        if unless_stopping and job.is_stopping:
                            break
                        answer = await call(agent)
                    job.report(waiting="")
                    return answer
                except grpc.RpcError as error:
                    if error.code() in OUT_OF_REACH:
                        self._registry.note_failure(agent)
                    refusal = answers.refusal_of(error)
                    # Only a deletion goes on while stopping, and an unknown job needs no deleting.
                    if history.is_final(refusal) or (answers.is_unknown_job(error) and not unless_stopping):
                        raise
                    if refusal.kind is RefusalKind.DOUBTFUL:
                        job.report(waiting="")
                    else:
                        reason = f"the agent {agent.id} has jobs, and answers {refusal.reason}"
                        self._report_unreachable(reason, blocks_map=refusal.kind is RefusalKind.LOGIN)
            await job.pause(waits.next())
        return None

    def _report_unreachable(self, reason: str, *, blocks_map: bool = False) -> None:
        """Report the job as queued, so that no timeout runs while the job cannot be seen."""
        blocks_map = blocks_map or isinstance(self._pick(), Waiting)
        self._job.report(stage=Stage.QUEUED, current=None, waiting=reason, blocks_map=blocks_map)

    def _pick(self) -> Target | Waiting:
        return self._registry.pick(self._options.task_type, self._options.version)

    async def _judge(self, resource: Resource) -> Record:
        return await self._job.stored(partial(answers.record_of, self._spec, self._attempt, resource))

    def _running(self, since: float) -> None:
        self._started_at = since
        self._job.report(stage=Stage.RUNNING, since=since, current=self._attempt.index, waiting="")
