"""The executor's interface, and the slots that take jobs in the order in which they came."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Self

from arraynode.core.jobs import Attempt, Job, Observation, Outcome, Stage
from arraynode.core.spec import ArraySpec
from arraynode.executors import Traits
from arraynode.executors.cpus import cpu_count
from arraynode.executors.local.attempt import AttemptRun, recall
from arraynode.executors.local.bell import Bell
from arraynode.executors.local.ledger import Ledger
from arraynode.executors.local.process import GRACE_SECONDS
from arraynode.executors.local.ticket import Closing, Ticket
from arraynode.executors.local.workplace import Workplace

# A thread that takes longer is in a transfer, and will neither start nor commit anything after it.
_CLOSE_SECONDS = GRACE_SECONDS + 3


class LocalExecutor:
    """Runs at most `processes` tasks at once (default: one per CPU) in `cwd`, and queues the rest.

    Scratch folders go under `work_dir`; by default under a local prefix, or else in the system's
    temporary folder. Tasks get `env` on top of this process's environment.
    `on_change(uid)` is called from the executor's threads.
    """

    def __init__(
        self,
        *,
        processes: int | None = None,
        cwd: str | os.PathLike[str] | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        on_change: Callable[[str], None] | None = None,
    ) -> None:
        if processes is not None and (type(processes) is not int or processes < 1):
            raise ValueError(f"processes must be a whole number from 1 up, not {processes!r}")
        self._processes = processes or cpu_count()
        self._cwd = os.path.abspath(cwd or os.curdir)
        self._work_dir = os.path.abspath(work_dir) if work_dir else None
        self._env = dict(env or {})
        self.traits = Traits(outlives_host=False, cwd=self._cwd, env=self._env)
        self._on_change = on_change or (lambda uid: None)
        # Callers take the bare lock: a Ctrl-C inside Condition.__enter__ would leave it held.
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._closing = threading.Event()
        self._ledgers: dict[str, Ledger] = {}
        self._slots: list[threading.Thread] = []
        self._busy = 0
        self._order = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def observe(self, spec: ArraySpec) -> Observation:
        """Raise OSError once the disk was found full. Nothing was spent, and a new executor resumes."""
        with self._lock:
            return self._ledger(spec).observe()

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        with self._lock:
            ledger = self._ledger(spec)
            if job.key not in ledger.tickets:
                self._add(ledger, job, inherited)
                self._add_slot_if_needed()
                self._work.notify()

    def stop(self, spec: ArraySpec, job: Job) -> None:
        with self._lock:
            ledger = self._ledger(spec)
            ledger.stop(ledger.tickets.get(job.key) or self._add(ledger, job, inherited=True))

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        with self._lock:
            self._ledger(spec).release(key)

    def resize(self, processes: int) -> None:
        """Run that many at once from now on. Tasks that are too many are left to finish."""
        with self._lock:
            self._processes = processes
            while self._add_slot_if_needed():
                pass
            self._work.notify_all()

    def close(self) -> None:
        """End every task, record nothing for them, and return when they are gone."""
        with self._lock:
            self._closing.set()
            ledgers, self._ledgers = self._ledgers.values(), {}
            for ledger in ledgers:
                for ticket in ledger.tickets.values():
                    ticket.stop()
            self._work.notify_all()
        deadline = time.monotonic() + _CLOSE_SECONDS
        with contextlib.ExitStack() as stack:  # A second Ctrl-C cuts the grace short, not the clean-up.
            for ledger in ledgers:
                stack.callback(ledger.close, _CLOSE_SECONDS)
            for slot in self._slots:
                slot.join(max(deadline - time.monotonic(), 0))

    def _ledger(self, spec: ArraySpec) -> Ledger:
        if self._closing.is_set():
            raise RuntimeError("the executor is closed")
        if (ledger := self._ledgers.get(spec.uid)) is None:
            ledger = self._ledgers[spec.uid] = Ledger(
                spec,
                self._work,
                lambda: Workplace(spec, self._cwd, self._work_dir, self._env),
                self._on_change,
            )
        ledger.spec = spec
        return ledger

    def _add(self, ledger: Ledger, job: Job, inherited: bool) -> Ticket:
        ticket = Ticket(job, inherited, next(self._order), self._closing, ledger.publish)
        ledger.add(ticket)
        return ticket

    def _add_slot_if_needed(self) -> bool:
        count = len(self._slots)
        if count < self._processes and count < sum(len(one.tickets) for one in self._ledgers.values()):
            slot = threading.Thread(
                target=self._serve, args=(count, Bell()), name="arraynode-slot", daemon=True
            )
            slot.start()
            self._slots.append(slot)
        return len(self._slots) > count

    def _serve(self, slot: int, bell: Bell) -> None:
        with contextlib.closing(bell), contextlib.suppress(Closing):
            while True:
                ledger, place, ticket = self._take(bell)
                try:
                    self._run(ledger, place, ticket, slot, bell)
                except Exception as error:
                    ledger.fail(error)
                finally:
                    with self._lock:
                        ticket.bell = None
                        self._busy -= 1

    def _take(self, bell: Bell) -> tuple[Ledger, Workplace, Ticket]:
        with self._lock:
            while not self._closing.is_set():
                heads = {head.order: one for one in self._ledgers.values() if (head := one.next_in_line())}
                if heads and self._busy < self._processes and (ledger := heads[min(heads)]).place:
                    ticket = ledger.take()
                    ticket.bell = bell
                    self._busy += 1
                    return ledger, ledger.place, ticket
                for ledger in self._ledgers.values():
                    ledger.hurry()
                self._work.wait()
        raise Closing

    def _run(self, ledger: Ledger, place: Workplace, ticket: Ticket, slot: int, bell: Bell) -> None:
        for attempt in ticket.job.attempts:
            outcome: Outcome | None = recall(place, ticket, attempt) if ticket.inherited else None
            outcome = outcome or AttemptRun(place, ticket, attempt, slot, bell).run()
            if outcome:
                ticket.outcomes[attempt.index] = outcome
                if attempt != ticket.job.attempts[-1]:
                    ticket.announce(Stage.QUEUED)  # Its timeout must not run on into the next one's start.
        with (
            self._lock
        ):  # A hold lasts until the job's release, so an earlier one would idle the other slots.
            for outcome in ticket.outcomes.values():
                ledger.hold_if_failed(ticket.job.key, outcome)
        ticket.announce(Stage.ENDED, time.time())
