"""Simulated pods whose job table meets what it meets on a real cluster: slow threads and a faulty backend."""

import heapq

from attrs import evolve

from arraynode.core.jobs import Stage
from arraynode.executors import Backend, Submission, Wait
from arraynode.executors.backend import job_name, map_id, parse_job_name
from arraynode.testing import Fault, SimulatedPods

MAY_APPEAR_SECONDS = 6


class FaultyBackend(Backend):
    """`style` is what a poll tells: each job's `outcomes`, or only its `stages`, so that records are read."""

    calls_at_once = 8

    def __init__(self, cluster, world, style):
        self.cluster, self.world, self.faults, self.style = cluster, world, world.faults, style
        self.traits, self.jobs_per_call = cluster.traits, world.random.choice([1, 1000])
        self.unanswered, self.last_states, self.ever_listed = {}, {}, set()
        cluster.wake = lambda: self.wake()

    def submit(self, jobs):
        if self.faults.strikes(Fault.CALL_LOST):
            if len(jobs) == 1 and self.world.random.random() < 0.3:
                raise Wait("the quota is used up")
            self.unanswered |= {job.name: (job, self.cluster.now + MAY_APPEAR_SECONDS) for job in jobs}
            for name in [job.name for job in jobs if job.name in self.ever_listed]:
                self.overtake(name)
            raise Wait("no answer", may_appear_seconds=MAY_APPEAR_SECONDS)
        self.create(jobs)
        if self.faults.strikes(Fault.CALL_UNCONFIRMED):
            self.world.checker.unheard |= {job.job.key for job in jobs}
            raise Wait("no answer", may_appear_seconds=MAY_APPEAR_SECONDS)

    def create(self, jobs):
        for job in jobs:
            self.overtake(job.name)
        self.cluster.submit(jobs)

    def overtake(self, name):
        """The table takes any pod of that name for its answer, so the create that is still out is late."""
        if unanswered := self.unanswered.pop(name, None):
            self.world.late_creates.append(unanswered[0].job)

    def may_land(self):
        """A submit that got no answer may still take effect, within the time that its error stated."""
        return [job for job, deadline in self.unanswered.values() if self.cluster.now < deadline]

    def land_unanswered(self):
        landing = [job for job in self.may_land() if self.world.random.random() < 0.5]
        self.world.checker.unheard |= {job.job.key for job in landing}
        self.cluster.submit([self.unanswered.pop(job.name)[0] for job in landing])

    def poll(self):
        if self.faults.strikes(Fault.NOT_READY):
            raise Wait("the API server is away")
        states = self.cluster.poll()
        if self.faults.strikes(Fault.LATE_REPORTS):
            states = self.last_states | states | {name: self.last_states[name] for name in self.stale(states)}
        self.last_states = states
        self.ever_listed |= states.keys()
        for name in states:
            self.overtake(name)
        self.world.checker.polled({parse_job_name(name)[1]: each.stage for name, each in states.items()})
        return states if self.style == "outcomes" else {name: terse(state) for name, state in states.items()}

    def stale(self, states):
        return [name for name in states if name in self.last_states and self.world.random.random() < 0.5]

    def cancel(self, jobs):
        self.call(self.cluster.cancel, jobs)

    def remove(self, jobs):
        self.call(self.cluster.remove, jobs)

    def call(self, effect, jobs):
        if self.faults.strikes(Fault.CALL_LOST):
            raise Wait("no answer")
        effect(jobs)
        if self.faults.strikes(Fault.CALL_UNCONFIRMED):
            raise Wait("no answer")


def terse(state):
    # A job that the quota held back has no records, and must not be taken for one that vanished.
    is_unmade = state.stage is Stage.ENDED and not (state.outcomes or state.ending)
    return state if is_unmade else evolve(state, outcomes=None, current=None)


class FaultyPods(SimulatedPods):
    backend = None

    def __init__(self, world, style):
        self.world, self.style = world, style
        super().__init__(world.draw_fate, trace=world.pod_event)

    def _start_table(self, cluster):
        if self.backend:
            self.world.late_creates += [job.job for job, _ in self.backend.unanswered.values()]
        self.backend = FaultyBackend(cluster, self.world, self.style)
        super()._start_table(self.backend)
        self._work.run_due = self.run_some

    def run_some(self):
        """Threads take their time, and take their calls in any order."""
        calls, random, later = self._work._calls, self.world.random, []
        while calls and calls[0][0] <= self.clock():
            call = heapq.heappop(calls)
            later.append(call) if self.world.troubles and random.random() < 0.15 else call[2]()
        for call in later:
            heapq.heappush(calls, call)

    def tick(self, seconds=1.0):
        self.backend.land_unanswered()
        super().tick(seconds)

    def create_late(self, spec, job, trace):
        name = job_name(map_id(spec.uid, spec.output_prefix), job.key)
        if name not in self._cluster.poll():
            self._cluster.create(Submission(name, job, False, lambda: spec), trace)
            self._cluster.wake()
