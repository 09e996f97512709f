"""The one job table: adoption, records, stopping, release and back-off, over any backend.

The node, the polls and the actions all change a job under one lock, and then `_advance` it. What happens
next depends only on the job's states (see states.py), never on which event led to them. The table has no
thread and no clock of its own, so a simulation can step it.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from attrs import evolve

from arraynode.background import Again, Background, Chore
from arraynode.core.jobs import Attempt, Job, Observation, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Backend, JobFailed, JobState, Wait, job_name, parse_job_name
from arraynode.executors.table.actions import Actions, wait_for
from arraynode.executors.table.jobs import Action, MapKey, TrackedJob, TrackedMap
from arraynode.executors.table.pace import MAX_SUBMITS_AT_ONCE, SubmitPace
from arraynode.executors.table.records import MapRecords
from arraynode.executors.table.states import EXPECTED, GIVEN_UP, LISTED, Happening, Judgement, Presence, Wish
from arraynode.executors.traits import OnChange
from copilot.limits.backoff import Backoff, backoff_seconds
from copilot.storage import fence
from copilot.storage.fence import NO_FENCE, Fence

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.01
"""What one round asks for reaches the backend together: when the round observes, or after this long."""
_MAX_REST_SECONDS = 0.2
_BACKEND_ACTIONS = (Action.CANCEL, Action.REMOVE, Action.SUBMIT)


class Lanes(NamedTuple):
    """The table's pools, kept apart so that slow storage and a slow backend do not hold each other up."""

    timers: Background
    calls: Background
    storage: Background


class JobTable:
    """An `Executor` for any number of maps.

    Each poll is followed by a pause of `rest_per_poll` times its CPU time, in case the backend keeps waking.
    """

    def __init__(
        self,
        backend: Backend,
        lanes: Lanes,
        *,
        rest_per_poll: float = 0,
        open_records: Callable[[ArraySpec], MapRecords] = MapRecords,
    ) -> None:
        self._backend, self._lanes, self._rest_per_poll = backend, lanes, rest_per_poll
        self._actions, self._open_records = Actions(backend, lanes.timers.clock), open_records
        self.traits = evolve(backend.traits, check=self.check, subscribe=self._subscribe)
        self.finds_jobs = backend.finds_jobs
        self._callbacks: list[OnChange] = []
        self._lock = threading.Lock()
        self._maps: dict[MapKey, TrackedMap] = {}
        self._found: dict[str, dict[Attempt, JobState]] = {}
        """By map id: the listed jobs that no node has asked about. Nothing is done about them until then."""
        self._changed: set[TrackedMap] = set()
        self._to_wake: set[str] = set()
        self._awaiting_poll: set[str] = set()
        self._polls, self._poll_backoff, self._polls_begun = Chore(lanes.timers, self._poll), Backoff(), 0
        self._polls_ended, self._first_polls = 0, WeakKeyDictionary[Fence, int]()
        self._has_polled = self._was_asked = self._will_dispatch = False
        self._poll_trouble, self._is_refused = "", False
        backend.wake = self._poll_now
        self._poll_now()

    def forget_maps(self) -> None:
        with self._lock:
            maps, self._maps = self._maps.values(), {}
        for tracked in maps:
            tracked.records.close()

    def check(self, spec: ArraySpec) -> None:
        """Raise ValueError if the map cannot run here."""
        if not (self.traits.has_slots or self._runs_workers(spec)):
            spec.refuse_slot()
        self._backend.check(spec)

    def observe(self, spec: ArraySpec) -> Observation:
        with self._lock:
            self._was_asked = True
            tracked = self._map(spec)
            self._dispatch()
            is_ready = self._has_polled and self._polls_ended >= self._first_poll_of(fence.current())
            if self._poll_trouble or not is_ready:
                self._awaiting_poll.add(spec.uid)
            return Observation(
                dict(tracked.reports),
                is_ready,
                self._poll_trouble or tracked.blocked,
                self._is_refused,
                waiting=min(tracked.lost.values(), default=""),
                abandoned=tuple(tracked.abandoned.values()),
            )

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        with self._lock:
            self._asked_for(self._job(spec, job, inherited=inherited), Happening.LAUNCHED)

    def stop(self, spec: ArraySpec, job: Job) -> None:
        with self._lock:
            self._asked_for(self._job(spec, job, inherited=True), Happening.STOPPED)

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        with self._lock:
            if (job := self._map(spec).jobs.get(key)) and job.wish is not Wish.RELEASE:
                self._asked_for(job, Happening.RELEASED)

    def let_go(self, spec: ArraySpec) -> None:
        """Forget a map, and leave its jobs to the host that drives it next."""
        with self._lock:
            if tracked := self._maps.get(self._key_of(spec)):
                self._drop(tracked)

    def wake_host(self, uid: str) -> None:
        for callback in list(self._callbacks):
            try:
                callback(uid)
            except Exception:
                log.exception("a host's on_change failed")

    def _subscribe(self, callback: OnChange) -> Callable[[], None]:
        self._callbacks.append(callback)
        return partial(self._callbacks.remove, callback)

    def _runs_workers(self, spec: ArraySpec) -> bool:
        return spec.batch == "auto" and spec.task is not None and self._backend.runs_workers

    def _key_of(self, spec: ArraySpec) -> MapKey:
        return MapKey(spec.uid, spec.output_prefix, tuple(self._backend.map_ids(spec)))

    def _first_poll_of(self, lease: Fence) -> int:
        """Return the poll that a new lease waits for, as the last host may have started unseen jobs."""
        if lease is not NO_FENCE and lease not in self._first_polls:
            self._first_polls[lease] = self._polls_begun + 1
            self._poll_now()
        return self._first_polls.get(lease, 0)

    def _drop(self, tracked: TrackedMap) -> None:
        self._backend.let_go([job.submission for job in tracked.jobs.values()])
        for each in (tracked.jobs, tracked.due, tracked.to_submit):
            each.clear()
        del self._maps[tracked.key]
        self._lanes.storage.submit(tracked.records.close)

    def _map(self, spec: ArraySpec) -> TrackedMap:
        fence.check()
        if (tracked := self._maps.get(key := self._key_of(spec))) and not tracked.fence.is_open:
            self._drop(tracked)
            tracked = None
        if tracked is None:
            pace = SubmitPace(self._lanes.timers.clock, min(MAX_SUBMITS_AT_ONCE, self._backend.calls_at_once))
            tracked = TrackedMap(spec, key, self._open_records(spec), pace)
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
        name, known = job_name(tracked.key.ids[0], job.key), tracked.jobs.get(job.key)
        if known and known.wish is Wish.UNCLAIMED:
            known.job = job
            if not inherited and known.name != name:
                # No host has launched this job, so the one that was found under an older id is another map's.
                self._forget(known)
                return self._job(spec, job, inherited=False)
        if known:
            return known
        if not inherited:
            return self._add(TrackedJob(tracked, name, job))
        presence = Presence.SOUGHT if self._backend.finds_jobs else Presence.HIDDEN
        new = self._add(TrackedJob(tracked, name, job, True, Wish.RUN, presence, Judgement.UNREAD))
        if presence is Presence.SOUGHT:
            self._await_poll(new)
        return new

    def _add(self, job: TrackedJob) -> TrackedJob:
        tracked = self._maps[job.map.key] = job.map
        tracked.jobs[job.job.key], tracked.reports[job.job.key] = job, job.report
        return job

    def _adopt(self, tracked: TrackedMap) -> None:
        for map_id in tracked.key.ids if self._polls_ended >= self._first_poll_of(tracked.fence) else ():
            is_older = map_id != tracked.key.ids[0]
            wish = Wish.UNCLAIMED if is_older or tracked.spec.batch != 1 else Wish.RUN
            for key, state in self._found.pop(map_id, {}).items():
                job = tracked.jobs.get(key) or self._add(TrackedJob(tracked, "", Job((key,)), True, wish))
                if job.state is None and (job.inherited or not is_older):
                    job.name = job_name(map_id, key)
                    job.see(state, self.traits.clock())
                    self._to_wake.add(tracked.spec.uid)
                    self._advance(job)
                    self._dispatch_soon()

    def _await_poll(self, job: TrackedJob) -> None:
        job.first_poll = self._polls_begun + 1
        self._poll_now()

    def _asked_for(self, job: TrackedJob, happening: Happening) -> None:
        job.note(happening)
        self._advance(job)
        self._dispatch_soon()

    def _advance(self, job: TrackedJob) -> None:
        """Bring the job's report up to date, and note its next action for `_dispatch`."""
        tracked, key = job.map, job.job.key
        if tracked.jobs.get(key) is not job:
            return
        self._changed.add(tracked)
        action = None if job.action else job.next_action(looks_up=not self._backend.reads_records)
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
        elif not (action or job.action):
            job.trouble = ""
        if tracked.publish(job):
            self._to_wake.add(tracked.spec.uid)

    def _forget(self, job: TrackedJob) -> None:
        tracked, key = job.map, job.job.key
        del tracked.jobs[key]
        tracked.abandoned.pop(key, None)
        tracked.withdraw(job)
        if not tracked.jobs:
            self._maps.pop(tracked.key, None)
            self._lanes.storage.submit(tracked.records.close)
        if not (tracked.jobs and job.judgement is Judgement.JUDGED):
            self._to_wake.add(tracked.spec.uid)

    def _dispatch_soon(self) -> None:
        if not self._will_dispatch:
            self._will_dispatch = True
            self._later(_GATHER_SECONDS, lambda: setattr(self, "_will_dispatch", False))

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
            job.action = action
        lane = self._lanes.calls if action in _BACKEND_ACTIONS else self._lanes.storage
        lane.submit(partial(self._perform, action, jobs))

    def _perform(self, action: Action, jobs: list[TrackedJob]) -> None:
        again_seconds, error = None, None
        try:
            with jobs[0].map.fence.applied():
                fence.check()
                again_seconds = self._actions.perform(action, jobs)
        except Exception as raised:
            error = raised
        with self._changing():
            if action is Action.SUBMIT:
                self._after_submit(jobs, error)
            else:
                self._after(action, jobs, wait_for(error) if error else None, again_seconds)
            for job in jobs:
                job.action = None
                job.take_outcomes()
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
                job.inherited = True
                job.note(Happening.SUBMIT_RAISED)
                if wait.may_appear_seconds:
                    job.may_appear_until = pace.clock() + wait.may_appear_seconds
                self._await_poll(job)
        if pace.trouble != trouble_before:
            self._to_wake.add(tracked.spec.uid)

    def _after(
        self, action: Action, jobs: list[TrackedJob], wait: Wait | None, seconds: float | None
    ) -> None:
        for job in jobs:
            job.trouble, job.failures = (wait.reason, job.failures + 1) if wait else ("", 0)
            if not wait:
                self._note_done(action, job, is_over=seconds is None)
        if wait:
            seconds = max(wait.at_least_seconds, backoff_seconds(jobs[0].failures))
        elif action in _BACKEND_ACTIONS:
            self._poll_now()
        if seconds is not None:
            for job in jobs:
                job.resting |= {action}
            self._later(seconds, partial(self._end_rest, action, jobs))

    def _note_done(self, action: Action, job: TrackedJob, *, is_over: bool) -> None:
        if action is Action.JUDGE and is_over:
            # A job that appeared meanwhile has to be cancelled first.
            if job.presence is not Presence.LIVE:
                job.note(Happening.SETTLED)
            job.drop_log()
        elif action is Action.LOOK_UP:
            job.note_looked_up(finds_jobs=self._backend.finds_jobs)
        # An abandoned job is dismissed only once it is released, as its node must first hear the verdict.
        elif action is Action.CANCEL and (job.wish is Wish.RELEASE or job.presence not in GIVEN_UP):
            job.note(Happening.CANCELLED)
            if job.presence is Presence.SOUGHT:
                self._await_poll(job)

    def _end_rest(self, action: Action, jobs: list[TrackedJob]) -> None:
        for job in jobs:
            job.resting -= {action}
            self._advance(job)

    def _poll_now(self) -> None:
        self._was_asked = True
        self._polls.wake()

    def _poll(self) -> Again:
        seconds, cpu_before = self._backend.poll_seconds, time.thread_time()
        with self._lock:
            for tracked in [each for each in self._maps.values() if not each.fence.is_open]:
                self._drop(tracked)
            if not (self._maps or self._was_asked):
                return Again(seconds)
            self._polls_begun += 1
            self._was_asked = False
        try:
            began, states = self._lanes.timers.clock(), self._actions.poll()
            with self._changing():
                self._polls_ended = self._polls_begun
                self._take_in(states, began)
                self._note_poll("", has_polled=True)
                self._to_wake |= self._awaiting_poll
                self._awaiting_poll.clear()
            self._poll_backoff.reset()
        except Exception as error:
            wait = wait_for(error)
            seconds = max(seconds, wait.at_least_seconds, self._poll_backoff.next())
            with self._changing():
                self._note_poll(wait.reason, has_polled=self._has_polled, is_refused=wait.fails_new_maps)
        rest_seconds = min((time.thread_time() - cpu_before) * self._rest_per_poll, _MAX_REST_SECONDS)
        return Again(rest_seconds + seconds, rest_seconds)

    def _note_poll(self, trouble: str, *, has_polled: bool, is_refused: bool = False) -> None:
        if (trouble, has_polled, is_refused) != (self._poll_trouble, self._has_polled, self._is_refused):
            self._poll_trouble, self._has_polled, self._is_refused = trouble, has_polled, is_refused
            self._to_wake |= self._awaiting_poll | {each.spec.uid for each in self._maps.values()}
            self._awaiting_poll.clear()
            self._changed.update(self._maps.values())

    def _take_in(self, states: Mapping[str, JobState], polled_at: float) -> None:
        unknown, unlisted, now = dict(states), [], self.traits.clock()
        for job in [job for tracked in self._maps.values() for job in tracked.jobs.values()]:
            if (state := unknown.pop(job.name, None)) is None:
                unlisted.append(job)
            elif (
                job.presence not in LISTED
                or (state.lost and job.presence not in GIVEN_UP)
                or not (state is job.state or state == job.state)
            ):
                job.see(state, now)
                self._advance(job)
        self._found = {}
        for name, state in unknown.items():
            if parts := parse_job_name(name):
                self._found.setdefault(parts[0], {})[parts[1]] = state
        for tracked in list(self._maps.values()):
            self._adopt(tracked)
        for job in unlisted:
            if job.presence in EXPECTED and job.first_poll <= self._polls_begun and job.name not in states:
                job.miss(polled_at, finds_jobs=self._backend.finds_jobs)
                self._advance(job)

    def _later(self, seconds: float, change: Callable[[], None]) -> None:
        def call() -> None:
            with self._changing():
                change()

        self._lanes.timers.submit(call, seconds)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock, then wake the maps that changed. A host's callback may call the executor."""
        with self._lock:
            yield
            self._dispatch()
            uids, self._to_wake = self._to_wake, set()
        for uid in uids:
            self.wake_host(uid)
