"""A backend whose jobs are simulated workers. What each holds and reports is decided by the real `Shift`."""

import math

from attrs import evolve

from arraynode.core.jobs import OUT_OF_MEMORY, Stage, Verdict
from arraynode.executors import Backend, Ending, JobState, Lost, Traits, Wait
from arraynode.testing import Fault
from copilot import storage
from copilot.formats import layout, records
from copilot.formats.entries import COMMITTED, Entry
from copilot.formats.orders import OUT_OF_TIME, SHARED_A_KILL, listed_reports, read_orders
from copilot.formats.records import Commit, ErrorRecord, Origin
from copilot.worker.shift import Shift

EVICTED = Ending(Verdict.SYSTEM, "evicted")
CRASHED = Ending(Verdict.SYSTEM, "crashed")
MAY_APPEAR_SECONDS = 4


def value_of(attempt):
    return f"item {attempt.index} attempt {attempt.number}"


class SimulatedWorker:
    """`world` gives each attempt's fate and length, and hears of all that happens."""

    def __init__(self, world, job, now):
        self.world, self.job, self.number = world, job.job, job.job.key.index
        self.prefix, self.uid = job.spec.output_prefix, job.spec.uid
        self.start, self.starts_at = world.draw_start(job.job), now + world.draw_delay()
        self.state = JobState(Stage.UNSCHEDULABLE if self.start == "unschedulable" else Stage.STARTING, now)
        self.shift, self.stored, self.next_look = None, None, 0
        self.taken, self.running = [], {}
        """The turns that wait for a report, and for each attempt that runs its turn and its end."""
        self.is_alive, self.is_lost, self.dies = True, False, None

    def held(self):
        queued = self.shift._queued if self.shift else ()
        return {*queued, *self.running, *(turn.attempt for turn in self.taken)} if self.is_alive else set()

    def end(self, ending=None, culprit=None):
        if self.is_alive:
            self.world.checker.worker_ended(self, ending, culprit)
            self.is_alive, self.running, self.taken = False, {}, []
            if not self.is_lost:
                self.state = JobState(Stage.ENDED, ending=ending)

    def terminate(self, ending):
        """As SIGTERM does. The worker has one more look in which to report."""
        if self.is_alive and not (self.is_lost or self.dies):
            self.dies = ending

    def lose(self, now):
        if self.is_alive and not self.is_lost:
            # A lost node may be cut off from storage too, and then its worker hears of nothing for a while.
            self.is_lost, self.next_look = True, now + self.world.random.choice([0, 20])
            self.state = evolve(self.state, lost=Lost(now, f"worker {self.number}", "is on a lost node"))

    def step(self, now):
        if self.is_alive and self.dies:
            if self.shift:
                self.shift.stop()
                self._cut(now, "")
                self._report(now)
            self.end(self.dies)
        if self.is_alive and not self.shift and now >= self.starts_at:
            self._begin(now)
        if self.is_alive and self.shift:
            self._work(now)
        if self.is_alive and self.shift and now >= self.next_look:
            self._look(now)

    def _begin(self, now):
        if self.start == "crash":
            self.end(CRASHED)
        elif self.start == "run":
            self.state = evolve(self.state, stage=Stage.RUNNING, since=now)
            is_second = any(worker == self.number for worker, _ in listed_reports(self.prefix))
            if is_second or not (orders := self._orders()):
                self.end()
            else:
                self.shift = Shift(orders, self.world.spec.slots or 1, now, now + self.world.time_limit)

    def _orders(self):
        try:
            return read_orders(self.prefix, self.number)
        except FileNotFoundError:
            return None

    def _look(self, now):
        if not self.world.is_calm and self.world.random.random() < 0.15:
            self._report(now)  # This report crosses any new orders.
            return
        if not (orders := self._orders()):
            self.end()
            return
        is_new = orders.number > self.shift.orders.number
        self.shift.follow(orders)
        if is_new:
            self._drop(orders.stop, now)
            self.world.checker.orders_followed(self)
        self.next_look = now + self.shift.orders.interval_seconds
        self._work(now)
        self._report(now)
        self._work(now)
        if self.shift.is_over:
            self.end()

    def _report(self, now):
        if self.is_alive and (report := self.shift.next_report(now)) and not self.world.is_store_away():
            storage.write_bytes(
                layout.report_url(self.prefix, self.number, self.shift.report_number), report.encode()
            )
            self.stored = report
            self.world.checker.reported(self, report)
            if not self.world.is_store_away():
                self.shift.note_stored()

    def _work(self, now):
        """A slot that was freed since the last step has gone on from that moment."""
        while self.is_alive:
            attempt = min(self.running, key=lambda each: self.running[each][1], default=None)
            if attempt is None or (at := self.running[attempt][1]) > min(now, self.shift.cuts_at):
                break
            self._finish(self.running.pop(attempt)[0], at)
            self._fill_slots(at)
        if self.is_alive and self.shift.must_cut(now):
            self.shift.leave()
            self._cut(now, OUT_OF_TIME)
        self._fill_slots(now)

    def _fill_slots(self, now):
        while self.is_alive and (turn := self.shift.take(now)):
            self.taken.append(turn)
        for turn in [turn for turn in self.taken if self.shift.may_begin(turn)]:
            self.taken.remove(turn)
            if turn.may_have_begun and (record := records.read_record(self.prefix, *turn.attempt, self.uid)):
                self.shift.finish(turn, self._entry(turn.attempt, record), now)
                continue
            self.world.checker.started(self, turn.attempt)
            self.running[turn.attempt] = turn, now + self.world.draw_seconds(turn.attempt)

    def _finish(self, turn, now):
        fate = self.world.draw_fate(turn.attempt, self.job)
        if fate == "poison":
            self.end(CRASHED, turn.attempt)
        elif fate == "oom kills all":
            self.end(Ending(OUT_OF_MEMORY.verdict, OUT_OF_MEMORY.cause), turn.attempt)
        elif fate == "oom":
            self.shift.leave()
            if turn.has_shared:
                self.shift.finish(turn, Entry(*turn.attempt, "stopped", SHARED_A_KILL), now)
                self._cut(now, SHARED_A_KILL)
            else:
                self._record(turn, ErrorRecord("user", OUT_OF_MEMORY.cause, ""), now)
        elif fate == "fail":
            self._record(turn, ErrorRecord("user", "exit code 1", ""), now)
        elif self.world.spec.task.outputs:
            self._record(turn, Commit({"y": value_of(turn.attempt)}), now)
        else:
            self._record(turn, Commit({}, stdout=value_of(turn.attempt)), now)

    def _record(self, turn, record, now):
        entry = self._entry(turn.attempt, record)
        if self.world.spec.task.outputs:
            records.write_record(self.prefix, *turn.attempt, record, self.uid)
            self.world.checker.recorded(self, entry)
        self.shift.finish(turn, entry, now)

    def _entry(self, attempt, record):
        encoded = None if self.world.spec.task.outputs else records.encode(record, Origin(self.uid, *attempt))
        verdict = (COMMITTED, "") if isinstance(record, Commit) else (record.verdict, record.cause)
        return Entry(*attempt, *verdict, encoded)

    def _drop(self, attempts, now):
        for turn in [turn for turn in self.taken if turn.attempt in attempts]:
            self.taken.remove(turn)
            self.shift.finish(turn, None, now)
        for attempt in [each for each in self.running if each in attempts]:
            self.shift.finish(self.running.pop(attempt)[0], Entry(*attempt, "stopped", "stopped"), now)

    def _cut(self, now, cause):
        for turn in self.taken:
            self.shift.finish(turn, None, now)
        for turn, _ in self.running.values():
            if cause == OUT_OF_TIME and turn.has_whole_job:
                self._record(turn, ErrorRecord("permanent", "too long", ""), now)
            else:
                self.shift.finish(turn, Entry(*turn.attempt, "stopped" if cause else "", cause), now)
        self.taken, self.running = [], {}


class WorkerCluster(Backend):
    calls_at_once = 8
    poll_seconds = 1

    def __init__(self, world):
        self.world, self.now, self.quota = world, 0.0, math.inf
        self.traits = Traits(clock=lambda: self.now)
        self.listed, self.workers, self.unanswered = {}, [], {}

    def submit(self, jobs):
        if sum(each.is_alive for each in self.listed.values()) + len(jobs) > self.quota:
            raise Wait("the quota is used up")
        if self.world.faults.strikes(Fault.CALL_LOST):
            self.unanswered |= {job.name: (job, self.now + MAY_APPEAR_SECONDS) for job in jobs}
            raise Wait("no answer", may_appear_seconds=MAY_APPEAR_SECONDS)
        for job in jobs:
            self.create(job)
        if self.world.faults.strikes(Fault.CALL_UNCONFIRMED):
            raise Wait("no answer", may_appear_seconds=MAY_APPEAR_SECONDS)

    def create(self, job, *, is_late=False):
        if job.name not in self.listed:
            self.listed[job.name] = worker = SimulatedWorker(self.world, job, self.now)
            self.workers.append(worker)
            self.world.checker.created(worker, is_late=is_late)

    def poll(self):
        if self.world.faults.strikes(Fault.NOT_READY):
            raise Wait("the API server is away")
        return {name: worker.state for name, worker in self.listed.items()}

    def cancel(self, jobs):
        if self.world.faults.strikes(Fault.CALL_LOST):
            raise Wait("no answer")
        for job in jobs:
            if worker := self.listed.get(job.name):
                worker.terminate(EVICTED)
                if worker.state.stage is Stage.ENDED:
                    del self.listed[job.name]

    def tick(self, seconds):
        self.now += seconds
        self.step()

    def step(self):
        for worker in self.workers:
            worker.step(self.now)
        self.workers = [worker for worker in self.workers if worker.is_alive]
