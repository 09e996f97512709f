"""The backend of `arraynode.map`.

A job's items are handed to idle workers in index order, in chunks, so one job may keep several workers
busy. The backend therefore bounds the processes and times the items itself: the node would stop a whole
job for one overdue item.

The executor's threads only list and flag jobs. All else happens in `work`, on the caller's own thread, which
is where pickling, printing, errors and Ctrl-C belong.
"""

import math
import selectors
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import filterfalse

from attrs import Factory, define

from arraynode.core.jobs import COMMITTED, STOPPED
from arraynode.executors import Backend, JobState, Outcome, Stage, Submission, Traits, Verdict
from arraynode.functions.calls import Calls, unpickle_error
from arraynode.functions.process import Answer, Process, Show
from arraynode.functions.program import PAUSED, READY

_SLICE_SECONDS = 0.05
"""After this long a worker hands back the rest of its chunk, so that slow items spread out."""
_CHUNK_BYTES = 1 << 20
_CHUNK_GROWTH = 4
_EXIT_SECONDS = 1.0
_SHORTEST_TURN_SECONDS = 0.001
_LONGEST_TURN_SECONDS = 0.02
_PROGRESS_SECONDS = 0.1
_QUEUED = JobState(Stage.QUEUED, outcomes={})


@define(eq=False)
class _Job:
    queue: deque[int]
    outcomes: dict[int, Outcome]
    unsettled: int
    is_cancelled: bool
    state: JobState = _QUEUED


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


class WorkerBackend(Backend):
    """Serves one map. With `whole_jobs`, a job goes to one worker in one piece."""

    traits = Traits(outlives_host=False)
    finds_jobs = False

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
        self._jobs: dict[str, _Job] = {}
        self._workers: dict[Process, _Worker] = {}
        self._selector = selectors.DefaultSelector()
        self._with_news: set[_Job] = set()
        self._news_at = self._reported_at = time.monotonic()

    def submit(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._list(job, is_cancelled=False)

    def poll(self) -> Mapping[str, JobState]:
        return {name: job.state for name, job in self._jobs.items()}

    def cancel(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._list(job, is_cancelled=True).is_cancelled = True

    def remove(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._jobs.pop(job.name, None)
        self.wake()

    def work(self) -> None:
        """Feed the workers and take their answers for a moment, or until a job ends or an item fails."""
        now = time.monotonic()
        # The host answers news within milliseconds, so turns are short after news and grow from there.
        deadline = now + min(max((now - self._news_at) / 4, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)
        jobs = [job for job in self._jobs.copy().values() if job.state.stage is not Stage.ENDED]
        for job in jobs:
            if job.is_cancelled or not job.unsettled:
                self._end(job)
        self._feed(jobs)
        while not self._with_news and (seconds_left := deadline - time.monotonic()) > 0:
            for process in {key.data for key, _ in self._selector.select(seconds_left)}:
                self._take(self._workers[process], process.receive())
            for worker in list(self._workers.values()):
                self._check(worker)
            self._feed(jobs)
        if now >= self._reported_at + _PROGRESS_SECONDS:
            self._reported_at = now
            self._report(jobs)
        if self._with_news:
            self._news_at = time.monotonic()
            self._report(self._with_news)
            self._with_news.clear()

    def close(self) -> None:
        workers, self._workers = self._workers, {}
        deadline = time.monotonic() + _EXIT_SECONDS
        with self._selector, ExitStack() as ends:
            for process, worker in workers.items():
                process.dismiss()
                ends.callback(process.kill, deadline if worker.ready and not worker.chunk else 0)

    def _list(self, submission: Submission, *, is_cancelled: bool) -> _Job:
        if submission.name not in self._jobs:
            indexes = [index for index, _ in submission.job.attempts]
            outcomes = dict.fromkeys(self._calls.results.keys() & indexes, COMMITTED)
            queue = deque(filterfalse(outcomes.__contains__, indexes))
            self._jobs[submission.name] = _Job(queue, outcomes, len(queue), is_cancelled)
        return self._jobs[submission.name]

    def _report(self, jobs: Iterable[_Job]) -> None:
        running = {worker.job: worker.chunk[0] for worker in self._workers.values() if worker.chunk}
        for job in jobs:
            stage = Stage.RUNNING if job in running else Stage.QUEUED if job.unsettled else Stage.ENDED
            if stage is not Stage.QUEUED or job.outcomes:
                job.state = JobState(stage, current=running.get(job), outcomes=dict(job.outcomes))
        self.wake()

    def _feed(self, jobs: list[_Job]) -> None:
        waiting = [job for job in jobs if job.queue]
        queued = sum(len(job.queue) for job in waiting)
        free = [worker for worker in self._workers.values() if not worker.chunk]
        wanted = len(waiting) if self._whole_jobs else queued
        for _ in range(min(wanted - len(free), self._processes - len(self._workers))):
            process = Process(self._selector, self._show)
            self._workers[process] = _Worker(process)
            process.send(self._calls.greeting)
        # Chunks shrink as the queue does, so that the workers finish together.
        fair_size = math.ceil(queued / (2 * self._processes))
        for worker in free:
            if worker.ready and (job := next((job for job in waiting if job.queue), None)):
                self._hand_out(worker, job, min(worker.chunk_size, fair_size))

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
            self._fail_running_item(
                worker, ChildProcessError(f"the worker ended with {process.describe_end()}")
            )
        elif worker.chunk and time.monotonic() - worker.item_began > self._timeout_seconds:
            overdue = worker.chunk[0]
            self._take(worker, process.receive())
            if worker.chunk and worker.chunk[0] == overdue:
                self._retire(worker)
                if worker.chunk and worker.chunk[0] == overdue:
                    self._fail_running_item(
                        worker, TimeoutError(f"timed out after {self._timeout_seconds} s")
                    )
                self._take_back(worker)

    def _fail_running_item(self, worker: _Worker, error: Exception) -> None:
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
        self._with_news.add(job)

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
            self._with_news.add(job)
