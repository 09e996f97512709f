"""The local backend: one thread that hears from every worker, and gives each free slot a lot."""

import contextlib
import itertools
import math
import os
import select
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from arraynode.background import Background
from arraynode.core.assignment import Assignment
from arraynode.core.jobs import Observation
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Backend, JobState, Submission
from arraynode.executors.local.maps import HeldLot, LocalMap
from arraynode.executors.local.workers import LocalWorker, LocalWorkers
from arraynode.executors.local.workplace import JournalWorkplace
from arraynode.executors.traits import Traits
from copilot.job import lots
from copilot.job.lots import LotNews, MemoryCall, SiteClosed, StartRequest, WorkerReady
from copilot.job.process import GRACE_SECONDS
from copilot.limits.capacity import Capacity, start_thread

_TRANSFER_THREADS = 16
_CLOSE_SECONDS = GRACE_SECONDS + 3
"""A lot that takes longer to stop is in a transfer, and will start nothing after it."""
SPARE_WORKPLACES = 16
"""A workplace holds descriptors, so only this many more maps than processes have one at a time."""
_DESCRIPTORS_A_TASK = 5
"""A task may need a worker and a workplace of its own."""
_LONGEST_POLL_SECONDS = 3600


class LocalBackend(Backend):
    """Calls change the maps under the lock, and wake the thread, which starts whatever may then start."""

    finds_jobs = False
    reads_records = True

    on_progress: Callable[[str], None] = staticmethod(lambda _uid: None)
    """Called with a map's uid when a map that takes ranges has news."""

    def __init__(self, processes: int, cwd: str, work_dir: str | None, env: Mapping[str, str]) -> None:
        self.traits = Traits(name="local", queues=True, outlives_host=False, has_slots=True, cwd=cwd, env=env)
        self.lock = threading.Lock()
        self._processes, self._workers = processes, LocalWorkers()
        self._new_workplace = partial(
            JournalWorkplace, cwd=cwd, work_dir=work_dir, env=env, mark=self._workers.mark
        )
        self._capacity = Capacity(_DESCRIPTORS_A_TASK, may_raise=True)
        self._maps: dict[tuple[str, str | None], LocalMap] = {}
        self._with_turn: set[LocalMap] = set()
        self._awaiting_turn: OrderedDict[LocalMap, bool] = OrderedDict()
        """The maps that have no workplace yet, and whether each has something to stop."""
        self._lots: dict[int, HeldLot] = {}
        self._lot_numbers = itertools.count()
        self._deadline = math.inf
        self._wake_reader, writer = os.pipe()
        os.set_blocking(writer, False)
        # A file object, unlike a bare descriptor, refuses a thread that writes to it after `close`.
        self._wake_writer = open(writer, "wb", buffering=0)  # noqa: SIM115 - see close
        self.transfers = Background("transfers", _TRANSFER_THREADS)
        self.transfers.start()
        self._thread = threading.Thread(target=self._serve, name="arraynode-local", daemon=True)
        start_thread(self._thread)

    def check(self, spec: ArraySpec) -> None:
        if spec.task is None or spec.output_prefix is None:
            raise ValueError(f"the map {spec.name!r} has no task to run")

    def submit(self, jobs: Sequence[Submission]) -> None:
        with self.lock:
            local = self._map(jobs[0].spec)
            local.latest_spec = lambda: jobs[0].spec
            for job in jobs:
                local.jobs.add(job)
            self._note_change(local)

    def poll(self) -> Mapping[str, JobState]:
        self._wake_thread()  # A map's policy may have changed.
        with self.lock:
            return {name: state for each in self._maps.values() for name, state in each.job_states().items()}

    def cancel(self, jobs: Sequence[Submission]) -> None:
        with self.lock:
            local = self._map(jobs[0].spec)
            for job in jobs:
                # An earlier host's job is listed until its processes are gone and its records are read.
                if job.inherited:
                    local.jobs.add(job)
                local.stop_job(job.name)
            self._note_change(local)

    def remove(self, jobs: Sequence[Submission]) -> None:
        with self.lock:
            local = self._map(jobs[0].spec)
            for job in jobs:
                local.remove_job(job.name)
            self._note_change(local)

    def assign(self, spec: ArraySpec, assignment: Assignment) -> Observation:
        with self.lock:
            local = self._map(spec)
            seen = local.assign(spec, assignment)
            self._note_change(local)
            local.raise_fault()
            return seen

    def leave(self, spec: ArraySpec) -> None:
        with self.lock:
            if local := self._maps.get((spec.uid, spec.output_prefix)):
                self._let_go_of(local)
        if local and local.has_turn:
            local.has_left.wait(_CLOSE_SECONDS)

    def resize(self, processes: int) -> None:
        self._processes = processes
        self._wake_thread()

    def raise_fault(self, spec: ArraySpec) -> None:
        if local := self._maps.get((spec.uid, spec.output_prefix)):
            local.raise_fault()

    def close(self) -> None:
        with self.lock:
            self._deadline = time.monotonic() + _CLOSE_SECONDS
            for lot in self._lots.values():
                lot.tell(lots.ABANDON)
        self._wake_thread()
        try:
            self._thread.join()
        finally:  # A second Ctrl-C cuts the grace short, not the clean-up.
            self._deadline = 0
            self._wake_thread()
            self._thread.join()
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, self._wake_reader)
                stack.callback(self._wake_writer.close)
                for local in {*self._maps.values(), *self._with_turn}:
                    stack.callback(local.close)
                stack.callback(self.transfers.close, _CLOSE_SECONDS)
                self._workers.close()

    @property
    def is_turn_awaited(self) -> bool:
        return bool(self._awaiting_turn)

    def open_workplace(self, spec: ArraySpec, *, is_inherited: bool) -> JournalWorkplace:
        return self._new_workplace(spec, is_inherited=is_inherited)

    def note_tended(self, local: LocalMap) -> None:
        with self.lock:
            if not local.has_turn:
                self._with_turn.discard(local)
                self._note_change(local)
        self._wake_thread()
        if local.ranges:
            self.on_progress(local.key[0])
        self.wake()

    def _map(self, spec: ArraySpec) -> LocalMap:
        key = spec.uid, spec.output_prefix
        if key in self._maps and not self._maps[key].fence.is_open:
            self._let_go_of(self._maps[key])
        local = self._maps[key] = self._maps.get(key) or LocalMap(self, spec)
        return local

    def _let_go_of(self, local: LocalMap) -> None:
        if self._maps.get(local.key) is local:
            del self._maps[local.key]
        self._awaiting_turn.pop(local, None)
        local.let_go()

    def _note_change(self, local: LocalMap) -> None:
        if local.wants_turn:
            # A stop does not wait for other maps to end.
            self._awaiting_turn[local] = hurries = any(line.is_in_a_hurry for line in local.lines)
            if hurries:
                self._awaiting_turn.move_to_end(local, last=False)
        elif not local.has_turn:
            self._awaiting_turn.pop(local, None)
            if not local.is_wanted and self._maps.get(local.key) is local:
                del self._maps[local.key]
        elif not local.is_wanted or local.jobs.unread():
            local.chore.wake(urgent=True)
        self._wake_thread()

    def _wake_thread(self) -> None:
        with contextlib.suppress(ValueError):
            self._wake_writer.write(b"!")

    def _serve(self) -> None:
        seconds = math.inf
        while self._deadline == math.inf or (self._lots and time.monotonic() < self._deadline):
            ready = self._await_news(min(seconds, self._deadline - time.monotonic()))
            with self.lock:
                for worker in self._workers.live[:]:
                    self._hear(worker, ready)
                for local in [each for each in self._with_turn if not (each.fence.is_open or each.is_let_go)]:
                    self._let_go_of(local)
                if self._deadline == math.inf:
                    self._give_turns()
                    self._start_lots()
                    seconds = self._steer()

    def _await_news(self, seconds: float) -> dict[int, int]:
        poll = select.poll()
        poll.register(self._wake_reader, select.POLLIN)
        for worker in self._workers.live:
            poll.register(worker.wire.socket, select.POLLIN | (select.POLLOUT if worker.wire.unsent else 0))
            if not worker.stderr.closed:
                poll.register(worker.stderr, select.POLLIN)
        ready = dict(poll.poll(max(min(seconds, _LONGEST_POLL_SECONDS), 0) * 1000))
        if self._wake_reader in ready:
            os.read(self._wake_reader, 4096)
        return ready

    def _hear(self, worker: LocalWorker, ready: Mapping[int, int]) -> None:
        if not worker.stderr.closed and worker.stderr.fileno() in ready:
            worker.read_stderr()
        worker.wire.flush()
        try:
            messages = (
                worker.wire.receive() if ready.get(worker.wire.socket.fileno(), 0) & ~select.POLLOUT else []
            )
        except EOFError:
            self._bury(worker)
            return
        for message in messages:
            match message:
                case LotNews():
                    self._take_news(message)
                case StartRequest(number):
                    self._lots[number].map.start_requests.append(self._lots[number])
                case MemoryCall():
                    worker.answer(message)
                case WorkerReady():
                    self._workers.note_ready(worker)

    def _take_news(self, news: LotNews) -> None:
        lot = self._lots[news.lot]
        if news.is_last:
            if not news.was_short:
                self._capacity.recover()
            elif lot.cuts_at_start == self._capacity.cuts:  # The lots that ran short together cause one cut.
                self._capacity.cut(len(self._lots))
            del self._lots[news.lot]
            lot.worker.lots.remove(news.lot)
        lot.map.hear(lot, news)

    def _bury(self, worker: LocalWorker) -> None:
        loss = self._workers.bury(worker)
        for local in self._with_turn:
            local.forget(worker)
        for number in sorted(worker.lots, reverse=True):
            if loss:
                lot = self._lots.pop(number)
                lot.loss, lot.order = loss, lots.ABANDON
                lot.map.chore.wake(urgent=True)
            else:
                self._take_news(LotNews(number, given_back=len(self._lots[number].left), is_last=True))

    def _give_turns(self) -> None:
        while self._awaiting_turn:
            local, hurries = next(iter(self._awaiting_turn.items()))
            if len(self._with_turn) >= self._processes + SPARE_WORKPLACES * (2 if hurries else 1):
                return
            del self._awaiting_turn[local]
            self._with_turn.add(local)
            local.has_turn = True
            local.chore.wake(urgent=True)

    def _start_lots(self) -> None:
        """Start lots in the order in which they came, whatever their map."""
        for local in self._with_turn:
            self._lots |= {lot.number: lot for lot in local.dismissals(self._lot_numbers)}
        while (running := len(self._lots)) < self._processes:
            heads = [(*head, local) for local in self._with_turn if (head := local.next_in_line())]
            if not (heads and self._capacity.allows_more(running)):
                return
            _, line, local = min(heads, key=lambda head: head[0])
            try:
                worker = local.home_of_next_slot() or self._workers.with_room()
            except OSError as error:
                if running:
                    self._capacity.cut(running)
                    return
                local.fail(error)
                continue
            number = next(self._lot_numbers)
            self._lots[number] = local.start(
                line, number, worker, slots=self._processes, cuts=self._capacity.cuts, is_alone=not running
            )

    def _steer(self) -> float:
        """Tell the workers what has changed, and return the seconds until there may be more to tell."""
        open_sites = {local.place.site.key for local in self._with_turn if local.place}
        for worker in self._workers.live:
            for key in worker.sites.keys() - open_sites:
                del worker.sites[key]
                worker.wire.send(SiteClosed(key))
        is_crowded = len(self._lots) > self._processes
        return min((local.steer(is_crowded=is_crowded) for local in self._with_turn), default=math.inf)
