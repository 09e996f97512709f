"""Runs jobs on agents. Each job is a coroutine on one event loop, so a job that waits costs no thread."""

import asyncio
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from weakref import WeakValueDictionary

from arraynode.background import Again, Chore, shared
from arraynode.executors import Backend, JobState, Submission, Traits
from arraynode.executors.agents.attempt import run_attempts
from arraynode.executors.agents.calls import AgentCalls
from arraynode.executors.agents.job import AgentJob, MapInputs
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.executors.agents.submission import check_spec

CLOSE_SECONDS = 5.0
"""How long `close` waits for the calls in flight, so that the jobs that they create get their handles."""

_WAKE_SECONDS = 0.25


class AgentBackend(Backend):
    """An agent cannot list its jobs, so an earlier host's jobs are found by their stored handles."""

    finds_jobs = False
    runs_workers = False
    poll_seconds = 60.0  # Each change of a job's state asks for a poll.
    check = staticmethod(check_spec)

    def __init__(self, registry: AgentRegistry, cwd: str) -> None:
        self.traits = Traits(name="agent", needs_uploads=True, cwd=os.path.abspath(cwd))
        self._calls = AgentCalls(registry)
        self._jobs: dict[str, AgentJob] = {}
        self._coroutines: set[Future[None]] = set()
        self._inputs: WeakValueDictionary[tuple[str, str], MapInputs] = WeakValueDictionary()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._run_loop, name="arraynode-agents", daemon=True)
        self._thread.start()
        # A call that fails changes the routes, so waking its job at once would make a busy loop.
        self._unsubscribe = registry.subscribe(partial(Chore(shared, self._wake_waiting).wake, _WAKE_SECONDS))

    def submit(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._start(job, is_stopping=False)
        self.wake()

    def poll(self) -> Mapping[str, JobState]:
        return {name: job.state for name, job in self._jobs.items()}

    def cancel(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._start(job, is_stopping=True)
            if (known := self._jobs.get(job.name)) and not known.is_stopping:
                known.is_stopping = True
                self._loop.call_soon_threadsafe(known.woken.set)

    def remove(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._jobs.pop(job.name, None)
        self.wake()

    def let_go(self, jobs: Sequence[Submission]) -> None:
        for known in filter(None, (self._jobs.pop(job.name, None) for job in jobs)):
            known.is_closed = True
            self._loop.call_soon_threadsafe(known.woken.set)

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        self._unsubscribe()
        for job in self._jobs.copy().values():
            job.is_closed = True
            self._loop.call_soon_threadsafe(job.woken.set)
        wait(self._coroutines.copy(), CLOSE_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run_loop(self) -> None:
        with self._runner:
            self._loop.run_forever()

    def _start(self, submission: Submission, *, is_stopping: bool) -> None:
        spec = submission.spec
        # A map that lacks an agent, a task or a prefix cannot have left a job to cancel.
        if submission.name in self._jobs or not (spec.agent and spec.task and spec.output_prefix):
            return
        key = spec.uid, spec.output_prefix
        inputs = self._inputs.setdefault(key, MapInputs(spec.output_prefix, self.traits.cwd))
        job = self._jobs[submission.name] = AgentJob(submission, inputs, self._calls, self.wake, is_stopping)
        self._coroutines.add(coroutine := asyncio.run_coroutine_threadsafe(run_attempts(job), self._loop))
        coroutine.add_done_callback(self._coroutines.discard)

    def _wake_waiting(self) -> Again:
        for job in self._jobs.copy().values():
            if job.state.waiting and not job.is_closed:
                self._loop.call_soon_threadsafe(job.woken.set)
        return Again()
