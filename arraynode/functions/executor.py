"""The executor behind `arraynode.map`.

A job's items are handed to idle workers in index order, in chunks, so one job may keep several workers
busy. The executor therefore bounds the processes and times the items itself: the node would stop a whole
job for one overdue item. It has no thread, and makes progress while its host waits in `work`.
"""

import math
import selectors
import time
from collections import deque
from contextlib import ExitStack
from typing import Self

from attrs import Factory, define

from arraynode.core.jobs import COMMITTED, STOPPED
from arraynode.core.spec import ArraySpec
from arraynode.executors import Attempt, Job, JobReport, Observation, Outcome, Stage, Verdict
from arraynode.functions.calls import Calls, unpickle_error
from arraynode.functions.process import Answer, Process, Show
from arraynode.functions.program import PAUSED, READY

_SLICE_SECONDS = 0.05
"""After this long a worker hands back the rest of its chunk, so that slow items spread out."""
_CHUNK_BYTES = 1 << 20
_CHUNK_GROWTH = 4
_EXIT_SECONDS = 1.0
_POLL_SECONDS = 0.02


@define(eq=False)
class _Job:
    queue: deque[int]
    outcomes: dict[int, Outcome]
    unsettled: int


@define(eq=False)
class _Worker:
    process: Process
    ready: bool = False
    job: _Job | None = None
    chunk: deque[int] = Factory(deque)
    """The items that it has not answered. The first one runs."""
    chunk_size: int = 1
    chunk_began: float = 0.0
    item_began: float = 0.0


class WorkerExecutor:
    """Serves one map. With `whole_jobs`, a job goes to one worker in one piece."""

    def __init__(
        self,
        calls: Calls,
        *,
        processes: int,
        show: Show,
        timeout_seconds: float | None = None,
        whole_jobs: bool = False,
    ) -> None:
        self._calls = calls
        self._processes = processes
        self._show = show
        self._timeout_seconds = timeout_seconds or math.inf
        self._whole_jobs = whole_jobs
        self._jobs: dict[Attempt, _Job] = {}
        self._workers: dict[Process, _Worker] = {}
        self._selector = selectors.DefaultSelector()
        self._has_news = False

    def observe(self, spec: ArraySpec) -> Observation:
        running = {worker.job: worker.chunk[0] for worker in self._workers.values() if worker.chunk}
        reports = {}
        for key, job in self._jobs.items():
            stage = Stage.RUNNING if job in running else Stage.QUEUED if job.unsettled else Stage.ENDED
            reports[key] = JobReport(stage, current=running.get(job), outcomes=dict(job.outcomes))
        return Observation(reports)

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        if job.key not in self._jobs:
            results = self._calls.results
            queue = deque(index for index, _ in job.attempts if index not in results)
            outcomes = {index: COMMITTED for index, _ in job.attempts if index in results}
            self._jobs[job.key] = _Job(queue, outcomes, unsettled=len(queue))

    def stop(self, spec: ArraySpec, job: Job) -> None:
        self.launch(spec, job, inherited=True)
        self._end(self._jobs[job.key])

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        if job := self._jobs.pop(key, None):
            self._end(job)

    def work(self, seconds: float) -> None:
        """Feed the workers and take their answers, for that long or until a job ends or an item fails."""
        deadline = time.monotonic() + seconds
        self._has_news = False
        self._feed()
        while True:
            wait = 0 if self._has_news else min(deadline - time.monotonic(), _POLL_SECONDS)
            for process in {key.data for key, _ in self._selector.select(wait)}:
                self._take(self._workers[process], process.receive())
            for worker in list(self._workers.values()):
                self._check(worker)
            self._feed()
            if self._has_news or time.monotonic() >= deadline:
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        with self._selector, ExitStack() as ends:
            for process, worker in self._workers.items():
                process.dismiss()
                ends.callback(process.kill, deadline if worker.ready and not worker.chunk else 0)

    def _feed(self) -> None:
        waiting = [job for job in self._jobs.values() if job.queue]
        queued = sum(len(job.queue) for job in waiting)
        free = [worker for worker in self._workers.values() if not worker.chunk]
        wanted = len(waiting) if self._whole_jobs else queued
        for _ in range(min(wanted - len(free), self._processes - len(self._workers))):
            process = Process(self._selector, self._show)
            self._workers[process] = _Worker(process)
            process.send(self._calls.greeting)
        # Chunks shrink as the queue does, so that the workers finish together.
        share = math.ceil(queued / (2 * self._processes))
        for worker in free:
            if worker.ready and (job := next((job for job in waiting if job.queue), None)):
                self._hand_out(worker, job, min(worker.chunk_size, share))

    def _hand_out(self, worker: _Worker, job: _Job, most: int) -> None:
        items: list[bytes] = []
        size = 0
        while job.queue and (self._whole_jobs or (len(items) < most and size < _CHUNK_BYTES)):
            index = job.queue.popleft()
            item = self._calls.pickled_item(index)
            if isinstance(item, Outcome):
                self._settle(job, index, item)
            else:
                worker.chunk.append(index)
                items.append(item)
                size += len(item)
        worker.process.send((items, math.inf if self._whole_jobs else _SLICE_SECONDS))
        worker.job, worker.chunk_size = job, max(len(items), 1)
        worker.chunk_began = worker.item_began = time.monotonic()

    def _take(self, worker: _Worker, answers: list[Answer]) -> None:
        for kind, body in answers:
            if kind == READY:
                worker.ready = True
            elif worker.job is None:
                error, trace = unpickle_error(body)
                error.add_note(trace)
                raise error
            elif kind == PAUSED:
                worker.chunk_size -= len(worker.chunk)
                self._take_back(worker)
            else:
                index = worker.chunk.popleft()
                self._settle(worker.job, index, self._calls.take_answer(index, kind, body))
        if answers:
            worker.item_began = time.monotonic()
            if not worker.chunk and worker.item_began - worker.chunk_began < _SLICE_SECONDS:
                worker.chunk_size *= _CHUNK_GROWTH if worker.job else 1

    def _check(self, worker: _Worker) -> None:
        process = worker.process
        if process.has_ended:
            self._retire(worker)
            if not worker.ready:
                raise ChildProcessError(f"a worker ended with {process.describe_end()} as it started")
            self._blame(worker, ChildProcessError(f"the worker ended with {process.describe_end()}"))
        elif worker.chunk and time.monotonic() - worker.item_began > self._timeout_seconds:
            overdue = worker.chunk[0]
            self._take(worker, process.receive())
            if worker.chunk and worker.chunk[0] == overdue:
                self._retire(worker)
                if worker.chunk and worker.chunk[0] == overdue:
                    self._blame(worker, TimeoutError(f"timed out after {self._timeout_seconds} s"))
                self._take_back(worker)

    def _blame(self, worker: _Worker, error: Exception) -> None:
        if worker.job and worker.chunk:
            index = worker.chunk.popleft()
            self._calls.fail(index, error)
            self._settle(worker.job, index, Outcome(Verdict.USER, str(error)))
            self._take_back(worker)

    def _end(self, job: _Job) -> None:
        for worker in [worker for worker in self._workers.values() if worker.job is job and worker.chunk]:
            self._retire(worker)
            if worker.chunk:
                job.outcomes[worker.chunk[0]] = STOPPED
        job.queue.clear()
        job.unsettled = 0

    def _retire(self, worker: _Worker) -> None:
        del self._workers[worker.process]
        self._take(worker, worker.process.kill())

    def _take_back(self, worker: _Worker) -> None:
        if worker.job:
            worker.job.queue.extendleft(reversed(worker.chunk))
        worker.chunk.clear()

    def _settle(self, job: _Job, index: int, outcome: Outcome) -> None:
        job.outcomes[index] = outcome
        job.unsettled -= 1
        if not job.unsettled or outcome is not COMMITTED:
            self._has_news = True
