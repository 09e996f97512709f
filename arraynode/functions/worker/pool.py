"""Worker processes that make calls. The caller has one such pool, and so has each pod.

Items are handed to free workers in chunks. A pool has no thread: it acts only within `turn`.
"""

import json
import math
import os
import selectors
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from arraynode.functions.worker.failures import failure, timed_out
from arraynode.functions.worker.process import WorkerProcess
from arraynode.functions.worker.settings import Packed, Settings
from copilot.formats.calls import ANSWERS, Kind, Message, many
from copilot.limits.capacity import Capacity, is_shortage
from copilot.limits.rate import RateLimiter

_SLICE_SECONDS = 0.05
"""After this long a worker hands back the rest of its chunk, so that slow items spread out."""
_CHUNK_GROWTH = 4
_LONGEST_CHUNK = 16_384
_LONGEST_TICK_SECONDS = 0.1
"""The most that a turn adds to a call's time. A longer gap is the caller's, and may block the worker."""
_CANCEL_SECONDS = 1.0
"""How long an async call has to take its cancellation."""
_EXIT_SECONDS = 1.0
_FAILED_STARTS = 4
_DESCRIPTORS_A_WORKER = 7
_THREAD_VARIABLES = [
    *(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")),
    "VECLIB_MAXIMUM_THREADS",
]


@dataclass(eq=False)
class _PoolMember:
    process: WorkerProcess
    slot: int
    is_ready: bool = False
    is_async: bool = False
    in_hand: dict[int, int] = field(default_factory=dict)
    """The attempt of each item that it has not answered, in the order in which it got them."""
    started: dict[int, float] = field(default_factory=dict)
    """With a timeout, when each call that runs began, on the pool's clock."""
    heard_at: float = 0.0
    has_suspect: bool = False
    chunk_size: int = 1
    chunk_began: float = 0.0


class WorkerPool:
    """`pack` gives the items of a range, or as many of the first as are of a handy size."""

    def __init__(self, settings: Settings, pack: Callable[[range], list[Packed]]) -> None:
        self._settings, self._pack = settings, pack
        self._limiter = RateLimiter(settings.per_second) if settings.per_second else None
        self._queue: deque[tuple[range, int]] = deque()
        self._queued = 0
        self._suspects: set[int] = set()
        """Calls that ran together when their worker was lost. Each runs alone, to show which is at fault."""
        self._workers: dict[WorkerProcess, _PoolMember] = {}
        self._selector = selectors.DefaultSelector()
        self._messages: list[Message] = []
        self._clock, self._ticked_at = 0.0, time.monotonic()
        self._failed_starts = 0
        self._capacity = Capacity(_DESCRIPTORS_A_WORKER, may_raise=False)

    @property
    def is_idle(self) -> bool:
        return not (self._queue or any(worker.in_hand for worker in self._workers.values()))

    def running(self) -> list[int]:
        """The oldest call of each busy worker."""
        return [next(iter(worker.in_hand)) for worker in self._workers.values() if worker.in_hand]

    def add(self, indexes: range, attempt: int = 0, *, goes_first: bool = False) -> None:
        self._queued += len(indexes)
        if goes_first:
            self._queue.appendleft((indexes, attempt))
        elif self._queue and self._queue[-1][1] == attempt and self._queue[-1][0].stop == indexes.start:
            self._queue.append((range(self._queue.pop()[0].start, indexes.stop), attempt))
        else:
            self._queue.append((indexes, attempt))

    def drop(self, span: range) -> None:
        """Give up these calls, at the cost of the workers that have any."""
        for worker in list(self._workers.values()):
            if any(index in span for index in worker.in_hand):
                self._retire(worker)
                self._take_back(worker)
        queue, self._queue, self._queued = self._queue, deque(), 0
        for run, attempt in queue:
            before, after = run[: max(span.start - run.start, 0)], run[max(span.stop - run.start, 0) :]
            for kept in filter(None, (before, after)):
                self.add(kept, attempt)

    def turn(self, seconds: float) -> list[Message]:
        """Feed the workers, and return their messages. Wait at most `seconds` for some."""
        for worker in [each for each in self._workers.values() if not each.in_hand]:
            self._check(worker)  # If it has died since the last turn, its next item is not to blame.
        self._feed()
        if self._limiter and self._queue:
            seconds = min(seconds, self._limiter.seconds_to_next() or seconds)
        ready = {key.data for key, _ in self._selector.select(0 if self._messages else seconds)}
        now = time.monotonic()
        self._clock += min(now - self._ticked_at, _LONGEST_TICK_SECONDS)
        self._ticked_at = now
        for process in ready:
            self._workers[process].heard_at = self._clock
            self._take(self._workers[process], process.receive())
        for worker in list(self._workers.values()):
            self._check(worker)
        self._feed()
        messages, self._messages = self._messages, []
        return messages

    def close(self) -> list[Message]:
        """End the workers, and return their last messages."""
        workers, self._workers = self._workers.values(), {}
        deadline = time.monotonic() + _EXIT_SECONDS

        def end(worker: _PoolMember) -> None:
            self._take(
                worker,
                worker.process.kill(
                    worker.in_hand, deadline if worker.is_ready and not worker.in_hand else 0
                ),
            )

        with self._selector, ExitStack() as ends:
            for worker in workers:
                ends.callback(end, worker)
            for worker in workers:
                worker.process.dismiss()
        return self._messages

    def _feed(self) -> None:
        if not self._queue:
            return
        settings = self._settings
        at_once = (settings.chunk_size or 1) if settings.concurrency == 1 else settings.concurrency
        room = sum(at_once for worker in self._workers.values() if not worker.in_hand)
        for _ in range(
            min(math.ceil((self._queued - room) / at_once), settings.processes - len(self._workers))
        ):
            if not (self._capacity.allows_more(len(self._workers)) and self._start_worker()):
                break
        # Chunks shrink as the queue does, so that the workers finish together.
        fair_size = math.ceil(self._queued / (2 * settings.processes))
        for worker in sorted(self._workers.values(), key=lambda worker: len(worker.in_hand)):
            while worker.is_ready and self._queue and self._hand_out(worker, fair_size):
                pass

    def _start_worker(self) -> bool:
        settings, env = self._settings, dict(os.environ)
        slot = min(set(range(settings.processes)) - {worker.slot for worker in self._workers.values()})
        if settings.library_threads and env.keys().isdisjoint(_THREAD_VARIABLES):
            env |= dict.fromkeys(_THREAD_VARIABLES, str(settings.library_threads))
        if settings.gpus:
            env["CUDA_VISIBLE_DEVICES"] = settings.gpus[slot % len(settings.gpus)]
        try:
            process = WorkerProcess(self._selector, env)
        except OSError as error:
            if not is_shortage(error):
                raise
            self._capacity.cut(len(self._workers))
            return False
        self._workers[process] = _PoolMember(process, slot)
        process.send(settings)
        return True

    def _hand_out(self, worker: _PoolMember, fair_size: int) -> bool:
        settings, (run, attempt) = self._settings, self._queue[0]
        if not worker.in_hand:
            worker.has_suspect = run.start in self._suspects
        elif settings.concurrency == 1 or worker.has_suspect or run.start in self._suspects:
            return False
        most = settings.concurrency - len(worker.in_hand)
        if settings.concurrency == 1:
            most = settings.chunk_size or min(worker.chunk_size, fair_size, _LONGEST_CHUNK)
        most = min(1 if worker.has_suspect else most, len(run))
        if not (most := self._limiter.take(most) if self._limiter else most):
            return False
        items = self._pack(run[:most])
        self._queue.popleft()
        if rest := run[len(items) :]:
            self._queue.appendleft((rest, attempt))
        self._queued -= len(items)
        worker.in_hand |= dict.fromkeys(run[: len(items)], attempt)
        worker.chunk_size, worker.chunk_began = len(items), time.monotonic()
        worker.process.send((run.start, attempt, items, math.inf if settings.chunk_size else _SLICE_SECONDS))
        return True

    def _take(self, worker: _PoolMember, messages: list[Message]) -> None:
        in_hand, had_some, keep = worker.in_hand, bool(worker.in_hand), self._messages.append
        for message in messages:
            if (kind := message[0]) in ANSWERS:
                del in_hand[message[1]]
                keep(message)
            elif kind == Kind.RETURNED_MANY:
                self._take_many(worker, message)
            elif kind == Kind.STARTED:
                worker.started[message.index] = self._clock
            elif kind == Kind.FINISHED:
                worker.started.pop(message.index, None)
            elif kind == Kind.PAUSED:
                worker.chunk_size -= len(in_hand)
                self._take_back(worker)
            elif kind == Kind.READY:
                worker.is_ready, self._failed_starts = True, 0
            elif kind == Kind.AWAITS:
                worker.is_async = True
            else:
                keep(message)
        if had_some and not in_hand:
            self._capacity.recover()
            self._messages += worker.process.unfinished_lines()
            worker.chunk_size *= (
                _CHUNK_GROWTH if time.monotonic() - worker.chunk_began < _SLICE_SECONDS else 1
            )

    def _take_many(self, worker: _PoolMember, message: Message) -> None:
        """The first of these results may have been read from the worker's memory already."""
        indexes = range(message.index, message.index + message.attempt)
        if new := [index for index in indexes if worker.in_hand.pop(index, None) is not None]:
            known = new[0] - indexes.start
            self._messages.append(many(new[0], json.loads(message.body)[known:]) if known else message)

    def _check(self, worker: _PoolMember) -> None:
        if worker.process.has_ended:
            self._retire(worker)
            end = f"worker ended with {worker.process.describe_end()}"
            self._failed_starts += not worker.is_ready
            if self._failed_starts >= _FAILED_STARTS + self._settings.processes - 1:
                error = ChildProcessError(f"a {end} as it started\n{worker.process.last_words()}".strip())
                self._messages.append(failure(Kind.REFUSED, 0, 0, error))
            self._blame(worker, Kind.DIED, ChildProcessError(f"the {end}"), self._only_call(worker))
        elif self._overdue(worker):
            self._take(worker, worker.process.receive())
            if overdue := self._overdue(worker):
                self._time_out(worker, overdue)
        elif worker.in_hand and time.monotonic() - worker.chunk_began > _SLICE_SECONDS:
            self._take(worker, worker.process.held_results(worker.in_hand))

    def _overdue(self, worker: _PoolMember) -> list[int]:
        limit = (self._settings.timeout_seconds or math.inf) + _CANCEL_SECONDS * worker.is_async
        return [index for index, began in worker.started.items() if self._clock - began > limit]

    def _time_out(self, worker: _PoolMember, overdue: list[int]) -> None:
        limit = self._settings.timeout_seconds or math.inf
        # A late call may be held up by another, which blocks the event loop or keeps the interpreter's lock.
        is_blocked = worker.is_async or self._clock - worker.heard_at > limit / 4
        self._retire(worker)
        late = [index for index in overdue if index in worker.in_hand]
        self._blame(
            worker, Kind.RAISED, timed_out(limit), self._only_call(worker) if late and is_blocked else late
        )

    def _only_call(self, worker: _PoolMember) -> list[int]:
        """The call that a lost worker was making. If there were several, none, and they become suspects."""
        if len(worker.in_hand) > 1 and self._settings.concurrency > 1:
            self._suspects.update(worker.in_hand)
            return []
        return list(worker.in_hand)[:1]

    def _blame(self, worker: _PoolMember, kind: Kind, error: Exception, culprits: list[int]) -> None:
        """The lost worker's other calls are made again for nothing."""
        self._messages += [failure(kind, index, worker.in_hand.pop(index), error) for index in culprits]
        self._take_back(worker)

    def _retire(self, worker: _PoolMember) -> None:
        del self._workers[worker.process]
        self._take(worker, worker.process.kill(worker.in_hand))

    def _take_back(self, worker: _PoolMember) -> None:
        in_hand = worker.in_hand
        if in_hand and self._settings.concurrency == 1:
            first = next(iter(in_hand))
            self.add(range(first, first + len(in_hand)), in_hand[first], goes_first=True)
        else:
            for index, attempt in reversed(in_hand.items()):
                self.add(range(index, index + 1), attempt, goes_first=True)
        in_hand.clear()
