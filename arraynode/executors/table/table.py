"""The one job table: adoption, records, stopping, release and back-off, over any backend.

The node, the polls and the actions all change a job under one lock, and then `_advance` it. What happens
next depends only on the job's state, never on which event led to it.
"""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Self

from attrs import evolve

from arraynode.background import Background
from arraynode.core.jobs import Attempt, Job, Observation, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Backend, JobFailed, JobState, Wait, job_name, parse_job_name
from arraynode.executors.table.actions import Actions, wait_for
from arraynode.executors.table.jobs import (
    MAX_SUBMITS_AT_ONCE,
    Action,
    MapKey,
    SubmitPace,
    TrackedJob,
    TrackedMap,
)
from arraynode.executors.table.records import MapRecords
from arraynode.executors.traits import OnChange
from copilot.limits.backoff import Backoff, backoff_seconds
from copilot.limits.capacity import start_thread

log = logging.getLogger(__name__)

_STORAGE_THREADS = 16
_GATHER_SECONDS = 0.01
"""What one round asks for reaches the backend together: when the round observes, or after this long."""
_REST_PER_POLL = 10
"""After a poll comes a pause of this many times its CPU time, so a backend that keeps waking costs little."""
_MAX_REST_SECONDS = 0.2
_BACKEND_ACTIONS = (Action.CANCEL, Action.REMOVE, Action.SUBMIT)


class BackendExecutor:
    """An executor for any number of maps. `on_change(uid)` is called from its threads."""

    def __init__(self, backend: Backend, *, on_change: OnChange | None = None) -> None:
        self._backend, self._actions = backend, Actions(backend)
        self.traits = evolve(backend.traits, check=self.check, subscribe=self._subscribe)
        self._callbacks = [on_change] if on_change else []
        self._lock = threading.Lock()
        self._maps: dict[MapKey, TrackedMap] = {}
        self._found: dict[str, dict[Attempt, JobState]] = {}
        """By map id: the listed jobs that no node has asked about. Nothing is done about them until then."""
        self._changed: set[TrackedMap] = set()
        self._to_wake: set[str] = set()
        self._awaiting_poll: set[str] = set()
        self._polls_begun = 0
        self._has_polled = self._was_asked = self._will_dispatch = self._is_closed = False
        self._poll_trouble, self._is_refused = "", False
        self._calls, self._storage = (
            Background("calls", backend.calls_at_once),
            Background("records", _STORAGE_THREADS),
        )
        self._timers = Background("timers", 1)
        # Not an Event: a Ctrl-C inside its `set` would leave its lock held.
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._poll_now = backend.wake = partial(self._wakes.put, None)
        self._poller = threading.Thread(target=self._keep_polling, name="arraynode-poll", daemon=True)
        try:
            for threads in (self._timers, self._calls, self._storage):
                threads.start()
            start_thread(self._poller)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs that outlive their host run on, for the next executor to adopt."""
        if self._is_closed:
            return
        self._is_closed = True
        self._poll_now()
        try:
            for scheduler in (self._timers, self._calls, self._storage):
                scheduler.close()
            if self._poller.is_alive():
                self._poller.join(1)
        finally:
            with self._lock:
                maps, self._maps = self._maps.values(), {}
            for tracked in maps:
                tracked.records.close()
            self._backend.close()

    def check(self, spec: ArraySpec) -> None:
        """Raise ValueError if the map cannot run here."""
        if not self.traits.has_slots:
            spec.refuse_slot()
        self._backend.check(spec)

    def observe(self, spec: ArraySpec) -> Observation:
        with self._lock:
            self._was_asked = True
            tracked = self._map(spec)
            self._dispatch()
            if self._poll_trouble or not self._has_polled:
                self._awaiting_poll.add(spec.uid)
            return Observation(
                dict(tracked.reports),
                self._has_polled,
                self._poll_trouble or tracked.blocked,
                self._is_refused,
                waiting=min(tracked.lost.values(), default=""),
                abandoned=tuple(tracked.abandoned.values()),
            )

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        with self._lock:
            self._asked_for(self._job(spec, job, inherited=inherited))

    def stop(self, spec: ArraySpec, job: Job) -> None:
        with self._lock:
            tracked = self._job(spec, job, inherited=True)
            tracked.stopping = True
            self._asked_for(tracked)

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        with self._lock:
            if (job := self._map(spec).jobs.get(key)) and not job.released:
                job.released = True
                self._asked_for(job)

    def _subscribe(self, callback: OnChange) -> Callable[[], None]:
        self._callbacks.append(callback)
        return partial(self._callbacks.remove, callback)

    def _map(self, spec: ArraySpec) -> TrackedMap:
        key = MapKey(spec.uid, spec.output_prefix, tuple(self._backend.map_ids(spec)))
        tracked = self._maps.get(key)
        if tracked is None:
            records = MapRecords(spec.output_prefix, spec.uid)
            pace = SubmitPace(min(MAX_SUBMITS_AT_ONCE, self._backend.calls_at_once))
            tracked = TrackedMap(spec, key, records, pace)
            self._adopt(tracked)
        elif tracked.spec is not spec:
            before, tracked.spec = tracked.spec, spec
            if before.timeout_seconds != spec.timeout_seconds:
                for job in list(tracked.jobs.values()):
                    self._advance(job)
            if (before.parallelism, before.suspend) != (spec.parallelism, spec.suspend):
                self._changed.add(tracked)
                self._poll_now()
        return tracked

    def _job(self, spec: ArraySpec, job: Job, *, inherited: bool) -> TrackedJob:
        tracked = self._map(spec)
        if known := tracked.jobs.get(job.key):
            if known.unclaimed and not inherited and known.name != job_name(tracked.key.ids[0], job.key):
                # No host has launched this job, so the one that was found under an older id is another map's.
                self._forget(known)
                return self._job(spec, job, inherited=False)
            if known.unclaimed:
                known.job, known.unclaimed = job, False
            return known
        new = self._add(TrackedJob(tracked, job_name(tracked.key.ids[0], job.key), job, inherited))
        if inherited:
            self._doubt(new)
            if self._backend.finds_jobs:
                self._await_poll(new)
        return new

    def _add(self, job: TrackedJob) -> TrackedJob:
        tracked = self._maps[job.map.key] = job.map
        tracked.jobs[job.job.key], tracked.reports[job.job.key] = job, job.report
        return job

    def _adopt(self, tracked: TrackedMap) -> None:
        for map_id in tracked.key.ids:
            is_older = map_id != tracked.key.ids[0]
            unclaimed = is_older or tracked.spec.batch > 1
            for key, state in self._found.pop(map_id, {}).items():
                job = tracked.jobs.get(key) or self._add(
                    TrackedJob(tracked, "", Job((key,)), inherited=True, unclaimed=unclaimed)
                )
                if job.state is None and (job.inherited or not is_older):
                    job.name = job_name(map_id, key)
                    job.see(state)
                    self._to_wake.add(tracked.spec.uid)
                    self._asked_for(job)

    def _doubt(self, job: TrackedJob) -> None:
        """The job may have begun without this table having seen it."""
        job.inherited = True
        job.needs_look_up, job.may_be_hidden = not self._backend.reads_records, not self._backend.finds_jobs

    def _await_poll(self, job: TrackedJob) -> None:
        job.first_poll, job.awaits_poll = self._polls_begun + 1, True
        self._poll_now()

    def _asked_for(self, job: TrackedJob) -> None:
        self._advance(job)
        if not self._will_dispatch:
            self._will_dispatch = True
            self._later(_GATHER_SECONDS, lambda: setattr(self, "_will_dispatch", False))

    def _advance(self, job: TrackedJob) -> None:
        """Bring the job's report up to date, and note its next action for `_dispatch`."""
        tracked, key = job.map, job.job.key
        if tracked.jobs.get(key) is not job:
            return
        self._changed.add(tracked)
        action = None if job.is_busy else job.next_action()
        if job.ending and job.ending.verdict is Verdict.FATAL:
            tracked.fatal.add(key)
        if action is not Action.SUBMIT:
            tracked.to_submit.pop(job, None)
        tracked.due.pop(job, None)
        if action is Action.FORGET:
            self._forget(job)
            return
        if action is Action.SUBMIT:
            tracked.to_submit[job] = None
        elif action and action not in job.resting:
            tracked.due[job] = action
        elif not (action or job.is_busy):
            job.trouble = ""
        self._publish(job)

    def _publish(self, job: TrackedJob) -> None:
        tracked, key, state = job.map, job.job.key, job.state
        self._publish_loss(job)
        if job.is_dismissed:
            if key in tracked.reports:
                self._to_wake.add(tracked.spec.uid)
            self._withdraw(job)
            return
        trouble = job.trouble or (state.waiting if state and state.blocks_map and job.is_alive else "")
        if (report := job.describe()) != job.report or trouble != tracked.troubles.get(key, ""):
            job.report = tracked.reports[key] = report
            tracked.troubles.pop(key, None)
            if trouble:
                tracked.troubles[key] = trouble
            self._to_wake.add(tracked.spec.uid)

    def _publish_loss(self, job: TrackedJob) -> None:
        tracked, key, lost = job.map, job.job.key, job.lost
        before = tracked.lost.pop(key, None)
        if lost and job.is_abandoned:
            tracked.abandoned[key] = lost.name
        elif lost and job.is_listed:
            tracked.lost[key] = f"{lost.name} {lost.reason}"
        if tracked.lost.get(key) != before:
            self._to_wake.add(tracked.spec.uid)

    def _withdraw(self, job: TrackedJob) -> None:
        """The node hears no more of the job."""
        tracked, key = job.map, job.job.key
        for by_key in (tracked.reports, tracked.troubles, tracked.lost):
            by_key.pop(key, None)
        tracked.fatal.discard(key)
        job.drop_log()

    def _forget(self, job: TrackedJob) -> None:
        tracked, key = job.map, job.job.key
        del tracked.jobs[key]
        tracked.abandoned.pop(key, None)
        self._withdraw(job)
        if not tracked.jobs:
            self._maps.pop(tracked.key, None)
            self._storage.submit(tracked.records.close)
        if not (tracked.jobs and job.is_judged):
            self._to_wake.add(tracked.spec.uid)

    def _dispatch(self) -> None:
        """Start the actions that are due, as few calls to the backend as it allows."""
        per_call = self._backend.jobs_per_call
        while self._changed:
            tracked = self._changed.pop()
            by_action = defaultdict(list)
            for job, action in tracked.due.items():
                by_action[action].append(job)
            tracked.due.clear()
            for action in filter(by_action.__contains__, Action):
                jobs = iter(by_action[action])
                while group := list(islice(jobs, per_call if action in _BACKEND_ACTIONS else 1)):
                    self._start(action, group)
            # A job that is submitted while polls fail could not be followed.
            may_submit = self._has_polled and not (
                self._poll_trouble or tracked.fatal or tracked.spec.suspend
            )
            while may_submit and tracked.to_submit and tracked.pace.has_room:
                group = list(islice(tracked.to_submit, per_call))
                for job in group:
                    del tracked.to_submit[job]
                tracked.pace.out += 1
                self._start(Action.SUBMIT, group)

    def _start(self, action: Action, jobs: list[TrackedJob]) -> None:
        for job in jobs:
            job.is_busy = True
        scheduler = self._calls if action in _BACKEND_ACTIONS else self._storage
        scheduler.submit(partial(self._perform, action, jobs))

    def _perform(self, action: Action, jobs: list[TrackedJob]) -> None:
        again_seconds, error = None, None
        try:
            again_seconds = self._actions.perform(action, jobs)
        except Exception as raised:
            error = raised
        with self._changing():
            if action is Action.SUBMIT:
                self._after_submit(jobs, error)
            else:
                self._after(action, jobs, wait_for(error) if error else None, again_seconds)
            for job in jobs:
                job.is_busy = False
                if job.is_listed and job.state:
                    job.take_outcomes(job.state)
                self._advance(job)

    def _after_submit(self, jobs: list[TrackedJob], error: Exception | None) -> None:
        tracked = jobs[0].map
        pace, trouble_before = tracked.pace, tracked.pace.trouble
        pace.out -= 1
        if error is None or isinstance(error, JobFailed):
            pace.succeeded()
            for job in jobs if error is None else ():
                job.note_submitted(self._polls_begun + 1)
        else:
            wait = wait_for(error)
            self._later(pace.failed(wait.reason, wait.at_least_seconds), partial(self._changed.add, tracked))
            is_refusal = wait is error and len(jobs) == 1 and not wait.may_appear_seconds
            for job in () if is_refusal else jobs:
                self._doubt(job)
                if wait.may_appear_seconds and job.state is None:
                    job.may_appear_until = time.monotonic() + wait.may_appear_seconds
                self._await_poll(job)
        if pace.trouble != trouble_before:
            self._to_wake.add(tracked.spec.uid)

    def _after(
        self, action: Action, jobs: list[TrackedJob], wait: Wait | None, seconds: float | None
    ) -> None:
        for job in jobs:
            job.trouble, job.failures = (wait.reason, job.failures + 1) if wait else ("", 0)
            if action is Action.JUDGE and not wait and seconds is None:
                # A job that appeared meanwhile has to be cancelled first.
                job.is_judged = not job.is_alive
                job.drop_log()
            elif action is Action.LOOK_UP and not wait:
                job.note_looked_up(finds_jobs=self._backend.finds_jobs)
            elif action is Action.CANCEL and job.is_abandoned and not wait:
                job.is_dismissed = job.released
            elif action is Action.CANCEL and job.may_be_hidden and not wait:
                job.may_be_hidden = False
                self._await_poll(job)
        if wait:
            seconds = max(wait.at_least_seconds, backoff_seconds(jobs[0].failures))
        elif action in _BACKEND_ACTIONS:
            self._poll_now()
        if seconds is not None:
            for job in jobs:
                job.resting |= {action}
            self._later(seconds, partial(self._end_rest, action, jobs))

    def _end_rest(self, action: Action, jobs: list[TrackedJob]) -> None:
        for job in jobs:
            job.resting -= {action}
            self._advance(job)

    def _keep_polling(self) -> None:
        backoff = Backoff()
        while not self._is_closed:
            pause_seconds, cpu_before = self._backend.poll_seconds, time.thread_time()
            try:
                self._poll()
                backoff.reset()
            except Exception as error:
                wait = wait_for(error)
                pause_seconds = max(pause_seconds, wait.at_least_seconds, backoff.next())
                with self._changing():
                    self._note_poll(wait.reason, has_polled=self._has_polled, is_refused=wait.fails_new_maps)
            time.sleep(min((time.thread_time() - cpu_before) * _REST_PER_POLL, _MAX_REST_SECONDS))
            while not (self._is_woken_within(pause_seconds) or self._maps or self._was_asked):
                pass

    def _is_woken_within(self, seconds: float) -> bool:
        with suppress(queue.Empty):
            self._wakes.get(timeout=seconds)
            while not self._wakes.empty():
                self._wakes.get()
            return True
        return False

    def _poll(self) -> None:
        with self._lock:
            self._polls_begun += 1
            self._was_asked = False
        began, states = time.monotonic(), self._actions.poll()
        with self._changing():
            self._take_in(states, began)
            self._note_poll("", has_polled=True)

    def _note_poll(self, trouble: str, *, has_polled: bool, is_refused: bool = False) -> None:
        if (trouble, has_polled, is_refused) != (self._poll_trouble, self._has_polled, self._is_refused):
            self._poll_trouble, self._has_polled, self._is_refused = trouble, has_polled, is_refused
            self._to_wake |= self._awaiting_poll | {each.spec.uid for each in self._maps.values()}
            self._awaiting_poll.clear()
            self._changed.update(self._maps.values())

    def _take_in(self, states: Mapping[str, JobState], polled_at: float) -> None:
        unknown, unlisted = dict(states), []
        for job in [job for tracked in self._maps.values() for job in tracked.jobs.values()]:
            if (state := unknown.pop(job.name, None)) is None:
                unlisted.append(job)
            elif (
                job.awaits_poll
                or (state.lost and not job.is_abandoned)
                or not (job.is_listed and (state is job.state or state == job.state))
            ):
                job.see(state)
                self._advance(job)
        self._found = {}
        for name, state in unknown.items():
            if parts := parse_job_name(name):
                self._found.setdefault(parts[0], {})[parts[1]] = state
        for tracked in list(self._maps.values()):
            self._adopt(tracked)
        for job in unlisted:
            if job.is_expected and job.first_poll <= self._polls_begun and job.name not in states:
                job.miss(polled_at)
                self._advance(job)

    def _later(self, seconds: float, change: Callable[[], None]) -> None:
        def call() -> None:
            with self._changing():
                change()

        self._timers.submit(call, seconds)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock, then wake the maps that changed. A host's callback may call the executor."""
        with self._lock:
            yield
            self._dispatch()
            uids, self._to_wake = self._to_wake, set()
        for uid in uids:
            for callback in list(self._callbacks):
                try:
                    callback(uid)
                except Exception:
                    log.exception("a host's on_change failed")
