"""Takes a pod's attempts through three stages, in order: fetch, run, record. Only fetching works ahead."""

import asyncio
import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from attrs import evolve

from copilot.formats.records import Commit, ErrorRecord, Record, Span
from copilot.formats.types import Signature
from copilot.job import failures
from copilot.job.failures import Failure
from copilot.job.steps import Steps
from copilot.limits.backoff import Backoff
from copilot.pod.channel import Channel, Report
from copilot.pod.plan import (
    SHARED_CAUSE,
    STOPPED,
    TASK_LOST,
    TIMED_OUT,
    TRANSFER_FAILED,
    UNREADABLE_PLAN,
    PodPlan,
    decode_plan,
)
from copilot.pod.transfers import PodTransfers
from copilot.pod.workspace import Workspace
from copilot.storage import StorageUnavailable

# It bounds the disk that a batch takes.
_ATTEMPTS_IN_HAND = 2
# Kubernetes shares 12 KiB among the messages of all containers, and keeps the end of one that is too long.
_MESSAGE_BYTES = 1024
# A wrapper takes 3 s to see that a leftover is idle, and 2 s more if a daemon holds the task's pipes.
_LINGER_SECONDS = 7

T = TypeVar("T")
_Handover = asyncio.Queue[tuple[Workspace, ErrorRecord | None] | None]
"""An attempt with its failure so far, or None after the last."""


class GiveUp(Exception):
    """Ends the copilot with attempts unrecorded. The first line is a few words that many pods can share."""

    def __init__(self, exit_code: int, cause: object, detail: object = "") -> None:
        super().__init__(f"{cause}\n{detail}".strip())
        self.exit_code = exit_code


def serve(encoded_plan: str, message_file: str | None) -> NoReturn:
    """Be the copilot's process, to its end."""
    # The task is another user. Nobody but the pod's containers sees the shared folder.
    os.umask(0)
    # Loading the S3 client makes many objects that stay, and the default would scan them again and again.
    gc.set_threshold(100_000)
    exit_code = 0
    try:
        asyncio.run(_serve(encoded_plan))
    except GiveUp as reason:
        exit_code = reason.exit_code
        print(reason, file=sys.stderr, flush=True)
        if message_file:
            with suppress(OSError):
                Path(message_file).write_bytes(str(reason).encode(errors="replace")[:_MESSAGE_BYTES])
    # A plain exit would wait for a thread that is stuck in a transfer.
    os._exit(exit_code)


async def _serve(encoded_plan: str) -> None:
    try:
        plan = decode_plan(encoded_plan)
    except ValueError as error:
        raise GiveUp(SHARED_CAUSE, UNREADABLE_PLAN, error) from error
    await _Stages(plan).serve()


class _Stages:
    def __init__(self, plan: PodPlan) -> None:
        self._plan = plan
        self._stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        self._reports: asyncio.Queue[Report] = asyncio.Queue()
        self._channels = [Channel(plan, name, self._reports.put_nowait) for name in plan.containers]
        outputs = Signature.parse({}, plan.outputs).outputs
        self._steps = Steps(plan.prefix, plan.uid, plan.command, outputs)
        if plan.follows_success:
            self._steps.note_success()
        self._transfers = PodTransfers(plan, self._steps)
        self._threads = ThreadPoolExecutor(2)
        self._room = asyncio.Semaphore(_ATTEMPTS_IN_HAND)
        self._fetched: _Handover = asyncio.Queue()
        self._finished: _Handover = asyncio.Queue()
        self._running: Workspace | None = None
        self._fetch_error: Exception | None = None

    async def serve(self) -> None:
        """Return once every attempt has a record. Raise GiveUp otherwise."""
        stop = asyncio.create_task(self._stop.wait())
        fetching, running, recording = map(asyncio.create_task, (self._fetch(), self._run(), self._record()))
        losses = [channel.gone for channel in self._channels]
        await _first(stop, running, recording, *losses)
        ran_all = running.done()
        fate = next((loss.result() for loss in losses if loss.done()), "")
        running.cancel()
        fetching.cancel()

        # What has finished is recorded, whatever became of the rest.
        self._finished.put_nowait(None)
        winding_up = asyncio.create_task(self._wind_up())
        both = asyncio.gather(recording, winding_up, return_exceptions=True)
        await _first(stop, both)
        await asyncio.wait([both], timeout=self._plan.grace_seconds + 5)

        if recording.done():
            recording.result()
            if ran_all:
                return running.result()
        raise GiveUp(STOPPED, "told to stop") if stop.done() else GiveUp(TASK_LOST, fate)

    async def _fetch(self) -> None:
        try:
            for index, attempt in self._plan.attempts:
                space = Workspace(self._plan, self._steps.uid, index, attempt)
                has_past = await self._transfer(self._transfers.has_past, space)
                if has_past and await self._transfer(self._transfers.has_record, space):
                    continue
                await self._room.acquire()
                failure = await self._transfer(self._transfers.prepare, space, has_past)
                self._fetched.put_nowait((space, failure))
        except Exception as error:
            # The attempts ahead of this one still run, so that it is this one that pays.
            self._fetch_error = error
        self._fetched.put_nowait(None)

    async def _run(self) -> None:
        while item := await self._fetched.get():
            space, failure = item
            # If the pod dies, the first attempt with no record pays. So no other may have begun.
            await self._finished.join()
            if not failure:
                self._running = space
                failure = await self._run_containers(space)
                if self._stop.is_set():
                    raise GiveUp(STOPPED, "told to stop")
                self._running = None
            self._finished.put_nowait((space, failure))
        if self._fetch_error:
            raise self._fetch_error

    async def _run_containers(self, space: Workspace) -> ErrorRecord | None:
        """Return the first failure, or None once all have succeeded."""
        for channel in self._channels:
            await channel.came.wait()
        started_at = time.time()
        for channel in self._channels:
            channel.order(str(space.folder))
        try:
            async with asyncio.timeout(limit := self._plan.timeout_seconds) as timer:
                for _ in self._channels:
                    if failure := self._judge(await self._last_report(timer), space):
                        return failure
        except TimeoutError:
            raise GiveUp(TIMED_OUT, failures.of_timeout(limit or 0)) from None
        finally:
            space.span = Span.since(started_at)
        return None

    async def _last_report(self, timer: asyncio.Timeout) -> Report:
        """Wait for a container to end its attempt. An idle server must not make a punctual task late."""
        while (report := await self._reports.get()).how == "lingers":
            if (deadline := timer.when()) is not None and not timer.expired():
                timer.reschedule(max(deadline, asyncio.get_running_loop().time() + _LINGER_SECONDS))
        return report

    def _judge(self, report: Report, space: Workspace) -> ErrorRecord | None:
        if report.how == "exited" and report.code == 0:
            return None
        is_task, tail = report.container == self._plan.containers[0], space.error_tail(report.container)
        whose = "" if is_task else f"container {report.container!r}: "
        if report.how == "out-of-memory":
            return ErrorRecord("user", f"{whose}out of memory", tail)
        if report.how in ("exited", "still-writing"):
            failure = (
                failures.of_exit(report.code, tail)
                if report.how == "exited"
                else failures.of_cut_result(tail)
            )
            return evolve(failure.record, cause=whose + failure.record.cause)
        if not is_task:
            raise GiveUp(SHARED_CAUSE, f"{whose}command not found")
        if (failure := failures.of_program(self._plan.command[0], tail)).record.verdict == "fatal":
            raise GiveUp(SHARED_CAUSE, failure)
        return failure.record

    async def _record(self) -> None:
        while item := await self._finished.get():
            space, failure = item
            record: Record = failure or await self._transfer(self._transfers.store_outputs, space)
            record = await self._transfer(self._transfers.store_logs, space, record) or record
            if isinstance(record, ErrorRecord) and space.span:
                await self._store_checkpoint(space)
            await self._transfer(
                self._steps.store, space.index, space.attempt, evolve(record, span=space.span)
            )
            if isinstance(record, Commit):
                await self._transfer(space.checkpoint.discard)
            await self._transfer(space.remove)
            self._room.release()
            self._finished.task_done()

    async def _wind_up(self) -> None:
        """See the wrappers off, then keep the checkpoint and the logs of the attempt that was cut short."""
        for channel in self._channels:
            channel.dismiss()
        if present := [channel.gone for channel in self._channels if channel.came.is_set()]:
            await asyncio.wait(present, timeout=self._plan.grace_seconds + 3)
        if self._running:
            logs = asyncio.wrap_future(self._threads.submit(self._transfers.store_logs, self._running))
            await asyncio.gather(self._store_checkpoint(self._running), logs, return_exceptions=True)

    async def _store_checkpoint(self, space: Workspace) -> None:
        """Only once the task has ended: until then its files may not agree with each other."""
        task = self._channels[0]
        if task.busy:
            await asyncio.wait([task.gone], timeout=self._plan.grace_seconds + 3)
        if task.gone.done() or not task.busy:
            await self._transfer(space.checkpoint.save)

    async def _transfer(self, transfer: Callable[..., T], *arguments: object) -> T:
        """Wait out an outage of storage, with back-off."""
        backoff, since, furthest = Backoff(), None, 0
        while True:
            try:
                return await asyncio.wrap_future(self._threads.submit(transfer, *arguments))
            except StorageUnavailable as error:
                if since is None or error.bytes_moved > furthest:
                    since, furthest = time.monotonic(), error.bytes_moved
                if time.monotonic() - since >= self._plan.storage_seconds:
                    raise GiveUp(TRANSFER_FAILED, error.reason, error) from error
                print(f"waiting for storage: {error}", flush=True)
            except Failure as failure:
                is_shared = failure.record.verdict == "fatal"
                raise GiveUp(SHARED_CAUSE if is_shared else TRANSFER_FAILED, failure) from failure
            except OSError as error:
                raise GiveUp(TRANSFER_FAILED, "the pod's volume cannot be used", error) from error
            await asyncio.sleep(backoff.next())


async def _first(*futures: "asyncio.Future[Any]") -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
