"""One map's workers, from the hiring of each to the handing on of what it held.

Orders are stored before their worker's job is asked for, and stay until the worker has ended and the cost of
that is saved. So a new host learns from the prefix which workers there are, and what each may be running.
"""

import math
from collections.abc import Mapping
from itertools import takewhile

from attrs import evolve

from arraynode.core.assignment import Assignment, Shape
from arraynode.core.follow import NO_START
from arraynode.core.jobs import Attempt, Job, JobReport, Observation, Outcome, Stage, Verdict
from arraynode.core.rate import per_second
from arraynode.core.sizes import for_slots
from arraynode.core.spec import ArraySpec
from arraynode.executors.pool import crew
from arraynode.executors.pool.blame import DAMAGED_REPORT, Blame
from arraynode.executors.pool.crew import HiredWorker, Tenure
from arraynode.executors.pool.ledger import Ledger
from arraynode.executors.pool.mailbox import Mailbox
from arraynode.executors.table.table import JobTable
from copilot.formats.attempts import NO_ATTEMPTS, Attempts
from copilot.formats.orders import Orders, WorkerReport
from copilot.formats.sizes import stored_limit
from copilot.limits.backoff import backoff_seconds

_RESEND_INTERVALS = 50
"""Orders may be replaced by an older write that lands late, so unconfirmed ones are stored again."""


def first_window(spec: ArraySpec) -> int:
    return 2 * spec.parallelism * (spec.slots or 1)


class MapPool:
    """A map's workers, for one thread at a time. The next turn repeats a step that storage interrupts."""

    def __init__(self, table: JobTable, spec: ArraySpec, assignment: Assignment) -> None:
        self._table, self.spec, self.ledger = table, spec, Ledger(assignment)
        self.mailbox = Mailbox(spec.output_prefix or "", spec.uid)
        self.workers: dict[int, HiredWorker] = {}
        self.has_adopted = False
        self._blame = Blame(self.ledger, self.mailbox)
        self._avoids_spot = False
        self._failed_starts, self._hires_from = 0, -math.inf
        self._has_leftovers = True
        """Whether reports may be stored that no worker needs."""

    def turn(self, now: float, *, reads_reports: bool) -> None:
        # The jobs are seen first, so that the reports of a job that has ended are all in the listing.
        if not (seen := self._table.observe(self.spec)).ready:
            return
        if not self.has_adopted:
            self._adopt()
            seen = self._table.observe(self.spec)
        self._steer_jobs(seen.jobs)
        if reads_reports and (self.workers or self._has_leftovers):
            self._read_reports()
            self._charge_the_ended(seen.jobs, now)
        self._dismiss()
        self._retire()
        if self.ledger.unread:
            self.ledger.look_up(self.mailbox.archive)
        if self.ledger.assignment.to_stop:
            self._stop_unwanted()
        if self.ledger.assignment.may_start:
            self._deal()
        self._send_orders(now)
        if self.ledger.assignment.may_start and now >= self._hires_from:
            self._hire()

    def observation(self) -> Observation:
        seen, workers = self._table.observe(self.spec), self.workers.values()
        progress = self.ledger.progress(Attempts.union(worker.running for worker in workers))
        progress = evolve(
            progress,
            is_clear=progress.is_clear and not (workers or seen.jobs or self._has_leftovers),
            workers=self._count_jobs(seen.jobs),
            window=first_window(self.spec) + 2 * sum(worker.appetite for worker in workers),
        )
        # What keeps further jobs from being created must not keep items from the workers that run.
        blocked = "" if any(worker.report for worker in workers) else seen.blocked
        waiting = seen.blocked or seen.waiting or max((job.waiting for job in seen.jobs.values()), default="")
        is_ready = seen.ready and self.has_adopted
        return evolve(seen, jobs={}, ready=is_ready, blocked=blocked, waiting=waiting, progress=progress)

    def give_up(self, outcome: Outcome) -> None:
        """Storage will not serve, so the map fails, and ends without the records of what its workers held."""
        ledger, jobs = self.ledger, self._table.observe(self.spec).jobs
        self.has_adopted = True
        if not ledger.assignment.is_over:
            ledger.end((each, outcome) for each in ledger.open.first(1))
            return
        self.workers, self._has_leftovers, ledger.unread = {}, False, NO_ATTEMPTS
        for key in jobs:
            self._table.release(self.spec, key)
        if not jobs:
            ledger.give_back(ledger.open)

    def _adopt(self) -> None:
        workers = {
            number: HiredWorker(_job_of(number, started=True), orders, is_inherited=True, holds=orders.add)
            for number, orders in self.mailbox.stored_orders().items()
        }
        # A folder's listing may miss a new report and show the one after, but the next listing has both.
        latest = {
            number: reports[-1] for number, reports in self.mailbox.listing().items() if number in workers
        }
        listing = self.mailbox.listing() if latest else {}
        names = [(number, each) for number in latest for each in listing[number] if each <= latest[number]]
        reports = self.mailbox.fold(names)
        self.workers, self.has_adopted = workers, True
        for (number, each), report in zip(names, reports, strict=True):
            self._hear(workers[number], each, report)
        for worker in workers.values():
            if worker.orders.is_for_one and not worker.orders.number:
                worker.tenure = Tenure.CHARGED  # Only its own host knew which attempt it was shaped for.
        self.ledger.unread -= Attempts.union(worker.holds for worker in workers.values())

    def _steer_jobs(self, jobs: Mapping[Attempt, JobReport]) -> None:
        spec, now = self.spec, self._table.traits.clock()
        for key in jobs.keys() - {worker.job.key for worker in self.workers.values()}:
            self._table.release(spec, key)
        for worker in self.workers.values():
            job = jobs.get(worker.job.key)
            if job and worker.tenure is Tenure.HIRED and not worker.report:
                self._limit_start(worker, job.stage, now - job.since)
            # A backend that lists no earlier host's job would start that job a second time.
            is_unfindable = worker.is_inherited and not self._table.finds_jobs
            # An idle worker is dismissed and not stopped, if it has residents that must exit in good order.
            may_leave = spec.task and spec.task.function and worker.report and not worker.holds
            must_stop = self.ledger.assignment.is_over and not may_leave
            if worker.tenure is Tenure.HIRED and (must_stop or is_unfindable):
                worker.tenure = Tenure.STOPPING
            if worker.tenure is Tenure.STOPPING:
                self._table.stop(spec, worker.job)
            elif worker.tenure is Tenure.HIRED and (job is None or job.unclaimed):
                self._table.launch(spec, worker.job, inherited=worker.is_inherited)

    def _limit_start(self, worker: HiredWorker, stage: Stage, seconds: float) -> None:
        spec = self.spec
        if stage is Stage.STARTING and seconds >= (spec.start_timeout_seconds or math.inf):
            worker.tenure, worker.fault = Tenure.STOPPING, NO_START
        may_be_spot = worker.job.spot or (worker.is_inherited and spec.interruptible)
        is_late = seconds >= (spec.unschedulable_timeout_seconds or math.inf)
        if stage is Stage.UNSCHEDULABLE and may_be_spot and is_late:
            worker.tenure, self._avoids_spot = Tenure.STOPPING, True

    def _read_reports(self) -> None:
        listing, names = self.mailbox.listing(), []
        for number, worker in self.workers.items():
            if worker.tenure is not Tenure.CHARGED and worker.fault != DAMAGED_REPORT:
                following = range(worker.next_report, worker.next_report + len(listing[number]))
                names += [(number, each) for each in takewhile(listing[number].__contains__, following)]
        for (number, each), report in zip(names, self.mailbox.fold(names), strict=True):
            self._hear(self.workers[number], each, report)
        # A worker's latest report stays, as it tells a later host what the worker holds.
        self.mailbox.discard(
            (number, each)
            for number, reports in listing.items()
            for each in reports
            if number not in self.workers or each < self.workers[number].next_report - 1
        )
        if not self.workers:
            self.mailbox.discard_drafts()
        self._has_leftovers = False

    def _hear(self, worker: HiredWorker, number: int, report: WorkerReport | None) -> None:
        if report is None or worker.fault == DAMAGED_REPORT:
            worker.tenure, worker.fault = Tenure.STOPPING, DAMAGED_REPORT
            return
        let_go = worker.hear(evolve(report, entries=()), number)
        self.ledger.end_as_logged(report.entries)
        self.ledger.give_back(let_go - self.ledger.unread)
        self._blame.note(report.entries)
        if report.seconds_each:
            self._failed_starts = 0

    def _charge_the_ended(self, jobs: Mapping[Attempt, JobReport], now: float) -> None:
        has_outputs = bool(self.spec.task and self.spec.task.outputs)
        for worker in self.workers.values():
            job = jobs.get(worker.job.key)
            if worker.report and worker.report.state == "left":
                worker.tenure = Tenure.CHARGED
            elif worker.tenure is not Tenure.CHARGED and job and job.stage is Stage.ENDED:
                others_work = any(each.has_worked and each.is_open for each in self.workers.values())
                outcome = self._blame.charge(worker, job, has_outputs=has_outputs, others_work=others_work)
                if not worker.has_worked and outcome.verdict is not Verdict.STOPPED:
                    self._failed_starts += 1
                    self._hires_from = now + backoff_seconds(self._failed_starts)

    def _dismiss(self) -> None:
        """Send away the workers that are too many or of another size, or whose place one item needs."""
        ledger, assignment = self.ledger, self.ledger.assignment
        for worker in self.workers.values():
            if worker.sole and not worker.orders.number:
                is_wanted = assignment.may_start and worker.sole in ledger.open
                worker.tenure = worker.tenure if is_wanted else Tenure.CHARGED
        open_ones = [worker for worker in self.workers.values() if worker.is_open]
        sole = {worker.sole for worker in self.workers.values() if worker.sole} | self._shapes().keys()
        wanted = max(self._most_workers - len(sole), 0) if assignment.may_start else 0
        has_spare = ledger.waiting or ledger.unread or any(len(each.holds) > each.slots for each in open_ones)
        if not (has_spare or assignment.expects_more or ledger.has_failures):
            wanted = min(wanted, sum(bool(worker.holds) for worker in open_ones))
        open_ones.sort(key=lambda worker: (len(worker.holds), bool(worker.report)), reverse=True)
        slots = self.spec.slots or 1
        outdated = [each for each in open_ones[:wanted] if each.report and each.report.slots != slots]
        outdated += [each for each in open_ones[:wanted] if each.orders.slot_size != assignment.slot_size]
        for worker in open_ones[wanted:] + outdated:
            if not worker.orders.number:
                # The worker was never handed anything, so nobody need wait for it.
                worker.tenure = Tenure.CHARGED
            elif worker.is_listening:
                self._order(worker, keep=0, is_last=True)

    @property
    def _most_workers(self) -> int:
        return min(self.ledger.assignment.workers, self.spec.parallelism)

    def _retire(self) -> None:
        attempts = self.ledger.assignment.attempts
        ended = (worker for worker in self.workers.values() if worker.tenure is Tenure.CHARGED)
        done = [worker for worker in ended if not worker.charged & attempts]
        self.mailbox.withdraw(worker.number for worker in done)
        for worker in done:
            del self.workers[worker.number]
            self._table.release(self.spec, worker.job.key)
            self.ledger.give_back(worker.holds)
            self._has_leftovers = True

    def _shapes(self) -> dict[Attempt, Shape]:
        """Return the waiting attempts that need a job of their own."""
        waiting, shapes = self.ledger.waiting, self.ledger.assignment.shapes
        spot, size_of = self.spec.interruptible, self.ledger.assignment.size_of
        found = {
            each: Shape(spot, 0, size_of([each.index])) for each in self._blame.long_items_among(waiting)
        }
        return found | {each: shape for each, shape in shapes.items() if each in waiting}

    def _stop_unwanted(self) -> None:
        """Order workers to stop the aborted attempts, even a leaving worker, whose last may be stuck."""
        for worker in self.workers.values():
            if worker.has_confirmed and (worker.holds & self.ledger.assignment.to_stop) - worker.orders.stop:
                self._order(worker, is_last=worker.orders.is_last)

    def _deal(self) -> None:
        for worker in self.workers.values():
            if worker.sole and worker.is_listening and worker.sole in self.ledger.waiting:
                self._order(worker, add=Attempts.of([worker.sole]), is_last=True)
        waiting = self.ledger.waiting - Attempts.of(self._shapes())
        ready = [worker for worker in self.workers.values() if worker.is_open and worker.report]
        for worker, share in crew.shares(ready, len(waiting)).items():
            if (more := share - len(worker.holds)) < 0:
                self._order(worker, keep=share)
            elif more or worker.orders != self._on_present_terms(worker.orders):
                self._order(worker, add=(add := waiting.first(more)))
                waiting -= add

    def _order(
        self, worker: HiredWorker, add: Attempts = NO_ATTEMPTS, keep: int | None = None, is_last: bool = False
    ) -> None:
        worker.holds |= self.ledger.take(add)
        worker.orders_due = -math.inf
        orders = Orders(
            uid=self.spec.uid,
            number=worker.orders.number + 1,
            add=add,
            alone=self._blame.suspects_among(add),
            may_have_begun=add & self.ledger.may_have_begun,
            stop=worker.holds & self.ledger.assignment.to_stop,
            keep=keep,
            is_last=is_last,
            is_for_one=worker.orders.is_for_one,
            slot_size=worker.orders.slot_size,
        )
        worker.orders, worker.alone = self._on_present_terms(orders), worker.alone | orders.alone

    def _on_present_terms(self, orders: Orders) -> Orders:
        spec = self.spec
        # Workers that still wait in a queue must not take a part of the rate.
        workers = max(sum(bool(each.report) for each in self.workers.values()), 1) if spec.rate else 1
        return evolve(
            orders,
            interval_seconds=crew.interval_seconds(
                self.ledger.assignment.workers, is_on_disk=self.mailbox.is_on_disk
            ),
            timeout_seconds=stored_limit(spec.timeout_seconds),
            starts_per_second=per_second(spec.rate) / workers if spec.rate else None,
        )

    def _send_orders(self, now: float) -> None:
        due = [
            worker
            for worker in self.workers.values()
            if worker.report and worker.report.confirms < worker.orders.number and now >= worker.orders_due
        ]
        self.mailbox.send({worker.number: worker.orders for worker in due})
        for worker in due:
            worker.orders_due = now + _RESEND_INTERVALS * worker.orders.interval_seconds

    def _hire(self) -> None:
        spec, assignment, workers = self.spec, self.ledger.assignment, self.workers.values()
        room = self._most_workers - self._count_jobs(self._table.observe(spec).jobs)
        shapes, spoken_for = self._shapes(), {worker.sole for worker in workers}
        open_ones = [worker for worker in workers if worker.is_open]
        demand = len(self.ledger.waiting) - len(shapes) + sum(len(worker.holds) for worker in open_ones)
        demand += ((spec.slots or 1) - 1) * sum(len(worker.alone) for worker in open_ones)
        wanted: list[Attempt | None] = [each for each in sorted(shapes) if each not in spoken_for]
        wanted += [None] * min(math.ceil(demand / (spec.slots or 1)) - len(open_ones), room)
        if not (wanted := wanted[: max(room, 0)]):
            return
        hired, usual = {}, Shape(spec.interruptible, 0, for_slots(assignment.slot_size, spec.slots))
        for number, sole in zip(self.mailbox.new_numbers(len(wanted)), wanted, strict=True):
            spot, doublings, size = shapes[sole] if sole else usual
            job = evolve(
                _job_of(number),
                spot=spot and not self._avoids_spot,
                memory_doublings=doublings,
                size=size,
                is_for_one=bool(sole),
                follows_success=assignment.follows_success,
            )
            slot_size = {} if sole else assignment.slot_size
            orders = self._on_present_terms(Orders(uid=spec.uid, is_for_one=bool(sole), slot_size=slot_size))
            # If storage fails, the next turn withdraws whichever of these orders were stored.
            hired[number] = self.workers[number] = HiredWorker(job, orders, sole=sole, tenure=Tenure.CHARGED)
        self.mailbox.send({number: worker.orders for number, worker in hired.items()})
        for worker in hired.values():
            worker.tenure = Tenure.HIRED
            self._table.launch(spec, worker.job, inherited=False)

    def _count_jobs(self, jobs: Mapping[Attempt, JobReport]) -> int:
        alive = {key.index for key, job in jobs.items() if job.stage is not Stage.ENDED}
        return len(alive | self.workers.keys())


def _job_of(number: int, *, started: bool = False) -> Job:
    return Job((Attempt(number, 0),), started=started, is_worker=True)
