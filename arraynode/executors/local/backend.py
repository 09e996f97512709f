"""The local backend: one thread, whose event loop watches every task of every map."""

import itertools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from arraynode.background import Background
from arraynode.core.jobs import Stage
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Backend, JobState, Submission
from arraynode.executors.local.queue import MapQueue
from arraynode.executors.local.workplace import JournalWorkplace
from arraynode.executors.traits import Traits
from copilot.job.launcher import Launcher
from copilot.job.loop import EventLoop
from copilot.job.process import GRACE_SECONDS
from copilot.limits.capacity import Capacity, is_shortage, start_thread

_TRANSFER_THREADS = 16
_CLOSE_SECONDS = GRACE_SECONDS + 3
"""A job that takes longer to stop is in a transfer, and will start nothing after it."""
SPARE_WORKPLACES = 16
"""A workplace holds descriptors, so only this many more maps than processes have one at a time."""
_DESCRIPTORS_A_TASK = 5
"""Two streams, their logs, and the launcher's reports."""
_QUEUED = JobState(Stage.QUEUED)


class LocalBackend(Backend):
    """The job table's calls only leave orders for the loop, and read what the loop has published."""

    finds_jobs = False
    reads_records = True

    def __init__(self, processes: int, cwd: str, work_dir: str | None, env: Mapping[str, str]) -> None:
        self.traits = Traits(name="local", queues=True, outlives_host=False, has_slots=True, cwd=cwd, env=env)
        self._new_workplace = partial(JournalWorkplace, cwd=cwd, work_dir=work_dir, env=env)
        self._processes, self.slots_in_use = processes, 0
        self.capacity = Capacity(_DESCRIPTORS_A_TASK, may_raise=True)
        self.lone_order: int | None = None
        """The order of the job that has run alone since it started, if one has."""
        self._states: dict[str, JobState] = {}
        self._queues: dict[tuple[str, str | None], MapQueue] = {}
        self._with_room: set[MapQueue] = set()
        self._awaiting_turn: OrderedDict[MapQueue, bool] = OrderedDict()
        """The maps that have no workplace yet, and whether each has a job to stop."""
        self._turns_in_use = 0
        self._order = itertools.count()
        self._launcher: Launcher | None = None
        self._deadline = math.inf
        self._transfers = Background("transfers", _TRANSFER_THREADS)
        self._transfers.start()
        self.loop = EventLoop(self._transfers.submit)
        self._thread = threading.Thread(target=self._run_loop, name="arraynode-local", daemon=True)
        start_thread(self._thread)

    def check(self, spec: ArraySpec) -> None:
        if spec.task is None or spec.output_prefix is None:
            raise ValueError(f"the map {spec.name!r} has no task to run")

    def submit(self, jobs: Sequence[Submission]) -> None:
        self._list(jobs)

    def poll(self) -> Mapping[str, JobState]:
        # A map's parallelism may have changed.
        self.loop.call_soon(lambda: self._with_room.update(self._queues.values()))
        return self._states.copy()

    def cancel(self, jobs: Sequence[Submission]) -> None:
        # An earlier host's job is listed until its processes are gone and its records are read.
        self._list([job for job in jobs if job.inherited], stopped=True)
        self.loop.call_soon(partial(self._stop, jobs))

    def remove(self, jobs: Sequence[Submission]) -> None:
        self.loop.call_soon(partial(self._remove, jobs))

    def resize(self, processes: int) -> None:
        self._processes = processes
        self.loop.call_soon(lambda: None)

    def fault_of(self, spec: ArraySpec) -> Exception | None:
        queue = self._queues.get((spec.uid, spec.output_prefix))
        fault = queue.fault if queue else None
        return None if fault and is_shortage(fault) else fault

    def close(self) -> None:
        self.loop.call_soon(self._begin_closing)
        try:
            self._thread.join()
        finally:  # A second Ctrl-C cuts the grace short, not the clean-up.
            self._deadline = 0
            self.loop.call_soon(lambda: None)
            self._thread.join()
            with ExitStack() as stack:
                stack.callback(self._transfers.close)
                if self._launcher:
                    for queue in self._queues.values():
                        if queue.place:
                            stack.callback(queue.place.close)
                    self._launcher.close()

    def opener(self, spec: ArraySpec, *, is_inherited: bool) -> Callable[[], JournalWorkplace]:
        launcher = self._launcher = self._launcher or Launcher()
        return partial(self._new_workplace, spec, launcher=launcher, is_inherited=is_inherited)

    def ask_for_turn(self, queue: MapQueue) -> None:
        self._awaiting_turn[queue] = False

    def hurry(self, queue: MapQueue) -> None:
        """A stop does not wait for other maps to end."""
        if queue in self._awaiting_turn:
            self._awaiting_turn[queue] = True
            self._awaiting_turn.move_to_end(queue, last=False)

    def end_turn(self) -> None:
        self._turns_in_use -= 1

    def note_room(self, queue: MapQueue, *, freed_slots: int = 0) -> None:
        self.slots_in_use -= freed_slots
        self._with_room.add(queue)

    def publish(self, states: Mapping[str, JobState | None]) -> None:
        """None takes a job off the list."""
        for name, state in states.items():
            if state:
                self._states[name] = state
            else:
                del self._states[name]
        self.wake()

    def forget(self, queue: MapQueue) -> None:
        del self._queues[queue.spec.uid, queue.spec.output_prefix]

    def _list(self, jobs: Sequence[Submission], *, stopped: bool = False) -> None:
        if new := [job for job in jobs if job.name not in self._states]:
            self._states.update(dict.fromkeys((job.name for job in new), _QUEUED))
            self.loop.call_soon(partial(self._add, new, stopped))

    def _add(self, jobs: Sequence[Submission], stopped: bool) -> None:
        key = jobs[0].spec.uid, jobs[0].spec.output_prefix
        queue = self._queues[key] = self._queues.get(key) or MapQueue(self, jobs[0])
        for job in jobs:
            queue.add(job, next(self._order))
            if stopped:
                queue.stop(job.name)
        self.note_room(queue)

    def _stop(self, jobs: Sequence[Submission]) -> None:
        if queue := self._queues.get((jobs[0].spec.uid, jobs[0].spec.output_prefix)):
            for job in jobs:
                queue.stop(job.name)

    def _remove(self, jobs: Sequence[Submission]) -> None:
        if queue := self._queues.get((jobs[0].spec.uid, jobs[0].spec.output_prefix)):
            queue.remove(job.name for job in jobs)
            self.note_room(queue)

    def _begin_closing(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _CLOSE_SECONDS)
        for queue in self._queues.values():
            queue.close()

    def _run_loop(self) -> None:
        while self._deadline == math.inf or (
            time.monotonic() < self._deadline and any(queue.is_served for queue in self._queues.values())
        ):
            self.loop.run_once(self._deadline)
            self._give_turns()
            self._start_jobs()
        self.loop.close()

    def _give_turns(self) -> None:
        while self._awaiting_turn:
            queue, is_stopping = next(iter(self._awaiting_turn.items()))
            if self._turns_in_use >= self._processes + SPARE_WORKPLACES * (2 if is_stopping else 1):
                return
            del self._awaiting_turn[queue]
            self._turns_in_use += 1
            queue.take_turn()

    def _start_jobs(self) -> None:
        """In the order in which they came, whatever their map."""
        while self._with_room and self.slots_in_use < self._processes:
            heads = [(job, queue) for queue in self._with_room if (job := queue.next_in_line())]
            self._with_room = {queue for _, queue in heads}
            if heads:
                if not self.capacity.allows_more(self.slots_in_use):
                    return
                job, queue = min(heads, key=lambda head: head[0].order)
                self.lone_order = None if self.slots_in_use else job.order
                self.slots_in_use += 1
                queue.start(job)
