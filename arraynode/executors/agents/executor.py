"""Runs jobs on agents. Each job is a coroutine on one event loop, so a job that waits costs no thread."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from typing import Any, Self

from arraynode.core.jobs import Attempt, Job, JobReport, Observation, Outcome, Stage, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors import Traits
from arraynode.executors.agents.registry import AgentRegistry
from copilot.formats.table import ItemTable

try:
    from arraynode.executors.agents.answers import outcome_of
    from arraynode.executors.agents.attempt import AttemptRun
    from arraynode.executors.agents.calls import Calls
    from arraynode.executors.agents.errand import Closed, Errand
    from arraynode.executors.agents.submission import given_template, parts_of
except ModuleNotFoundError as missing:
    # `from arraynode import *` and `help(arraynode)` load this module, so the error waits for its use.
    _MISSING = missing.name
else:
    _MISSING = None

log = logging.getLogger(__name__)

CLOSE_SECONDS = 5.0
"""How long `close` waits for the calls in flight, so that the jobs that they create have a handle."""

_OPEN_TABLES = 64
_WAKE_SECONDS = 0.25


class AgentExecutor:
    """Serves many maps. `cwd` is what relative paths among their inputs start from."""

    def __init__(
        self, registry: AgentRegistry, *, on_change: Callable[[str], None] | None = None, cwd: str = "."
    ) -> None:
        if _MISSING:
            raise ValueError(f"agents need {_MISSING}: pip install 'arraynode[flyte]'")
        self._calls = Calls(registry)
        self._on_change = on_change or (lambda _uid: None)
        self._cwd = os.path.abspath(cwd)
        self.traits = Traits(needs_uploads=True, cwd=self._cwd)
        self._table = lru_cache(_OPEN_TABLES)(lambda _uid, prefix: ItemTable(prefix))
        self._lock = threading.Lock()
        self._maps: dict[str, dict[Attempt, Errand]] = {}
        self._running: dict[Errand, Future[None]] = {}
        self._is_closed = self._will_wake = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="arraynode-agents", daemon=True)
        self._thread.start()
        registry.subscribe(self._routes_changed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop polling. Remote jobs run on, for the next executor to adopt. The registry stays open."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed, running = True, dict(self._running)
        for errand in running:
            errand.is_closed = True
            self._ring(errand)
        wait(running.values(), CLOSE_SECONDS)
        asyncio.run_coroutine_threadsafe(_cancel_others(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @staticmethod
    def check(spec: ArraySpec) -> None:
        """Raise ValueError for a map that no agent could run."""
        options, _, _ = parts_of(spec)
        if options.template is not None:
            given_template(options.template)

    def observe(self, spec: ArraySpec) -> Observation:
        with self._lock:
            errands = self._maps.get(spec.uid, {})
            jobs = {key: errand.report for key, errand in errands.items()}
            reasons = (jobs[key].waiting for key, errand in errands.items() if errand.holds_up_map)
            return Observation(jobs, blocked=next(filter(None, reasons), ""))

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        with self._lock:
            self._listed(spec, job, inherited=inherited, is_stopping=False)

    def stop(self, spec: ArraySpec, job: Job) -> None:
        with self._lock:
            if errand := self._listed(spec, job, inherited=True, is_stopping=True):
                self._stop(errand)

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        with self._lock:
            if errand := self._maps.get(spec.uid, {}).get(key):
                errand.is_released = True
                if errand.report.stage is Stage.ENDED:
                    self._forget(errand)
                else:
                    self._stop(errand)

    def _listed(self, spec: ArraySpec, job: Job, *, inherited: bool, is_stopping: bool) -> Errand | None:
        if self._is_closed:
            return None
        errands = self._maps.setdefault(spec.uid, {})
        if job.key not in errands:
            errand = Errand(spec, job, inherited, self._calls, self._on_change, is_stopping=is_stopping)
            errands[job.key] = errand
            self._running[errand] = asyncio.run_coroutine_threadsafe(self._run(errand), self._loop)
        return errands[job.key]

    def _stop(self, errand: Errand) -> None:
        if not (errand.is_stopping or self._is_closed):
            errand.is_stopping = True
            self._ring(errand)

    def _forget(self, errand: Errand) -> None:
        errands = self._maps[errand.spec.uid]
        del errands[errand.job.key]
        if not errands:
            del self._maps[errand.spec.uid]

    def _ring(self, errand: Errand) -> None:
        self._loop.call_soon_threadsafe(errand.bell.set)

    def _routes_changed(self) -> None:
        """A call that fails changes the routes, so waking its job at once would make a busy loop."""
        with self._lock:
            if not (self._is_closed or self._will_wake):
                self._will_wake = True
                self._loop.call_soon_threadsafe(self._loop.call_later, _WAKE_SECONDS, self._wake_waiting)

    def _wake_waiting(self) -> None:
        with self._lock:
            self._will_wake = False
            for errand in self._running:
                if errand.report.waiting:
                    errand.bell.set()

    async def _run(self, errand: Errand) -> None:
        outcomes: dict[int, Outcome] = {}
        for attempt in errand.job.attempts:
            errand.tell(JobReport(Stage.QUEUED, outcomes=dict(outcomes)))
            try:
                outcome = await self._outcome(errand, attempt)
            except Closed:
                return
            if outcome is None:
                break
            outcomes[attempt.index] = outcome
            if outcome.verdict in (Verdict.STOPPED, Verdict.FATAL):
                break
        with self._lock:
            errand.report = JobReport(Stage.ENDED, since=time.time(), outcomes=outcomes)
            del self._running[errand]
            if errand.is_released:
                self._forget(errand)
        self._on_change(errand.spec.uid)

    async def _outcome(self, errand: Errand, attempt: Attempt) -> Outcome | None:
        spec = errand.spec
        try:
            self.check(spec)
        except ValueError as error:
            return Outcome(Verdict.FATAL, str(error))
        try:
            record = await AttemptRun(errand, attempt, partial(self._row, spec, attempt), self._cwd).record()
        except Closed:
            raise
        except Exception as error:
            # Were the coroutine to die, its job would hold a slot for ever.
            log.exception("item %d of map %s met an unexpected error", attempt.index, spec.name)
            return Outcome(Verdict.PERMANENT, f"unexpected {type(error).__name__}")
        return outcome_of(record) if record else None

    def _row(self, spec: ArraySpec, attempt: Attempt) -> dict[str, Any]:
        return self._table(spec.uid, spec.output_prefix).row(attempt.index)


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
