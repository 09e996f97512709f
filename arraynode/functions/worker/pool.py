"""Worker processes that make calls. The caller has one such pool, or each of its jobs has.

Items are handed to free workers in chunks. A pool has no thread: it acts only within `turn`.
"""

import marshal
import math
import os
import selectors
import socket
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from arraynode.functions.worker.call_queue import CallQueue
from arraynode.functions.worker.failures import aborted, failure, timed_out
from arraynode.functions.worker.held_results import LONGEST_CHUNK
from arraynode.functions.worker.process import WorkerProcess
from arraynode.functions.worker.settings import Packed, Settings
from copilot.formats.calls import ANSWERS, Kind, Message, many
from copilot.limits.capacity import Capacity, is_shortage
from copilot.limits.rate import RateLimiter

_SLICE_SECONDS = 0.05
"""After this long a worker hands back the rest of its chunk, so that slow items spread out."""
_CHUNK_GROWTH = 4
_LONGEST_TICK_SECONDS = 0.1
"""The most that a turn adds to a call's time. A longer gap is the caller's, and may block the worker."""
_CANCEL_SECONDS = 1.0
"""How long an async call has to take its cancellation."""
_INTERRUPT_SECONDS = 0.5
"""How long a call has to end when its pool is closed."""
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
    is_exiting: bool = False
    chunk: range = range(0)
    """With one call at a time, the worker's unanswered items, in order and all at one `attempt`."""
    attempt: int = 0
    calls: dict[int, int] = field(default_factory=dict)
    """With several calls at a time, the attempt of each of the worker's unanswered items."""
    sent: dict[int, object] = field(default_factory=dict)
    """The unanswered items themselves, kept so that their shared files stay."""
    started: dict[int, float] = field(default_factory=dict)
    """With a timeout, when each call that runs began, on the pool's clock."""
    heard_at: float = 0.0
    has_suspect: bool = False
    chunk_size: int = 1
    chunk_began: float = 0.0
    state: bytes = b""
    """The id of the shared sources of the worker's latest answer, and of the results that it holds."""

    @property
    def in_hand(self) -> Collection[int]:
        return self.chunk or self.calls

    @property
    def under_way(self) -> list[int]:
        return [*self.chunk[:1], *self.calls]

    def answer(self, index: int) -> int:
        """Mark an item as answered, and return the number of its attempt."""
        self.chunk = self.chunk[1:]
        return self.calls.pop(index, self.attempt)


class WorkerPool:
    """Starts workers, and hands them the queued calls.

    `pack(indexes, attempt)` returns the items of a range, or only the first few if they are large. It returns
    no item if the first is to get no call.
    """

    waiting = ""

    def __init__(self, settings: Settings, pack: Callable[[range, int], list[Packed]]) -> None:
        self._settings, self._pack = settings, pack
        self._limiter = RateLimiter(settings.per_second) if settings.per_second else None
        self.queue = CallQueue()
        self._suspects: set[int] = set()
        """Calls that ran together when their worker was lost. Each runs alone, to show which is at fault."""
        self._workers: dict[WorkerProcess, _PoolMember] = {}
        self._selector, (self._bell, self._ear) = selectors.DefaultSelector(), socket.socketpair()
        self._selector.register(self._ear, selectors.EVENT_READ)
        self._bell.setblocking(False)
        self._messages: list[Message] = []
        self._clock, self._ticked_at = 0.0, time.monotonic()
        self._failed_starts = 0
        self._capacity = Capacity(_DESCRIPTORS_A_WORKER, may_raise=False)

    @property
    def is_idle(self) -> bool:
        return not (self.queue or any(worker.in_hand for worker in self._workers.values()))

    def running(self) -> list[int]:
        """The oldest call of each busy worker."""
        return [next(iter(worker.in_hand)) for worker in self._workers.values() if worker.in_hand]

    def interrupt(self, index: int) -> None:
        """Kill the worker that is making this call, which then fails. Its other calls are made again."""
        for worker in list(self._workers.values()):
            if index in worker.under_way:
                self._retire(worker)  # Its last messages may yet answer the call.
                self._blame(worker, Kind.DIED, aborted(), [index] if index in worker.under_way else [])

    def wake(self) -> None:
        """End the wait of a turn, from any thread."""
        with suppress(OSError):
            self._bell.send(b"!")

    def turn(self, seconds: float) -> list[Message]:
        """Feed the workers, and return their messages. Wait at most `seconds` for some."""
        for worker in [each for each in self._workers.values() if not each.in_hand]:
            self._check(worker)  # If the worker died while idle, its next item is not to blame.
        self._feed()
        if self._limiter and self.queue:
            seconds = min(seconds, self._limiter.seconds_to_next() or seconds)
        self._listen(0 if self._messages else seconds)
        for worker in list(self._workers.values()):
            self._check(worker)
        self._feed()
        messages, self._messages = self._messages, []
        return messages

    def close(self) -> list[Message]:
        """Let the workers exit, however long they take, and return their last messages.

        A worker whose call does not end when it is interrupted is killed. So are all, at a Ctrl-C.
        """
        deadline, workers = time.monotonic() + _INTERRUPT_SECONDS, list(self._workers.values())
        with self._selector, self._bell, self._ear, ExitStack() as ends:
            ends.callback(self._retire_all)
            for worker in workers:
                worker.is_exiting = worker.is_ready and not worker.in_hand
                worker.process.dismiss(interrupts=not worker.is_exiting)
            while self._workers:
                self._listen(_LONGEST_TICK_SECONDS / 50)
                for worker in list(self._workers.values()):
                    if worker.process.has_ended or (time.monotonic() > deadline and not worker.is_exiting):
                        self._retire(worker)
        return self._messages

    def _retire_all(self) -> None:
        for worker in list(self._workers.values()):
            self._retire(worker)

    def _listen(self, seconds: float) -> None:
        ready = {key.data for key, _ in self._selector.select(seconds)}
        now = time.monotonic()
        self._clock += min(now - self._ticked_at, _LONGEST_TICK_SECONDS)
        self._ticked_at = now
        if None in ready:
            self._ear.recv(1 << 16)
        for process in ready - {None}:
            self._workers[process].heard_at = self._clock
            self._take(self._workers[process], process.receive())

    def _feed(self) -> None:
        if not self.queue:
            return
        settings = self._settings
        at_once = (settings.chunk_size or 1) if settings.concurrency == 1 else settings.concurrency
        room = sum(at_once for worker in self._workers.values() if not worker.in_hand)
        for _ in range(
            min(math.ceil((len(self.queue) - room) / at_once), settings.processes - len(self._workers))
        ):
            if not (self._capacity.allows_more(len(self._workers)) and self._start_worker()):
                break
        # Chunks shrink as the queue does, so that the workers finish together.
        fair_size = math.ceil(len(self.queue) / (2 * settings.processes))
        for worker in sorted(self._workers.values(), key=lambda worker: len(worker.in_hand)):
            while worker.is_ready and self.queue and self._hand_out(worker, fair_size):
                pass

    def _start_worker(self) -> bool:
        settings, env = self._settings, os.environ | dict(self._settings.env)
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
        settings, (run, attempt) = self._settings, self.queue.first
        if not worker.in_hand:
            worker.has_suspect = run.start in self._suspects
        elif settings.concurrency == 1 or worker.has_suspect or run.start in self._suspects:
            return False
        most = settings.concurrency - len(worker.in_hand)
        if settings.concurrency == 1:
            most = settings.chunk_size or min(worker.chunk_size, fair_size, LONGEST_CHUNK)
        most = min(1 if worker.has_suspect else most, len(run))
        if not (most := self._limiter.take(most) if self._limiter else most):
            return False
        items = self._pack(run[:most], attempt)
        self.queue.drop(len(items) or 1)
        if not items:
            self.wake()
            return True
        if settings.concurrency == 1:
            worker.chunk, worker.attempt, worker.sent = run[: len(items)], attempt, {0: items}
        else:
            worker.calls |= dict.fromkeys(run[: len(items)], attempt)
            worker.sent = {index: worker.sent.get(index, items) for index in worker.calls}
        worker.chunk_size, worker.chunk_began = len(items), time.monotonic()
        worker.process.send((run.start, attempt, items, math.inf if settings.chunk_size else _SLICE_SECONDS))
        return True

    def _take(self, worker: _PoolMember, messages: list[Message]) -> None:
        had_some, keep = bool(worker.in_hand), self._messages.append
        for message in messages:
            if (kind := message[0]) in ANSWERS:
                worker.answer(message[1])
                keep(message)
            elif kind == Kind.HELD:
                self._take_many(worker, message)
            elif kind == Kind.STARTED:
                worker.started[message.index] = self._clock
            elif kind == Kind.FINISHED:
                worker.started.pop(message.index, None)
            elif kind == Kind.PAUSED:
                worker.chunk_size -= len(worker.chunk)
                self._take_back(worker)
            elif kind == Kind.READY:
                worker.is_ready, self._failed_starts = True, 0
            elif kind in (Kind.AWAITS, Kind.EXITING):
                worker.is_async, worker.is_exiting = kind == Kind.AWAITS, kind == Kind.EXITING
            else:
                worker.state = message.body if kind == Kind.MADE_FROM else worker.state
                keep(message)
        if had_some and not worker.in_hand:
            self._capacity.recover()
            self._messages += worker.process.unfinished_lines()
            worker.chunk_size *= (
                _CHUNK_GROWTH if time.monotonic() - worker.chunk_began < _SLICE_SECONDS else 1
            )

    def _take_many(self, worker: _PoolMember, message: Message) -> None:
        """Take in a run of held results, the first of which may have been read from memory already.

        Results that were read there ahead of an earlier answer are left, and are read again later.
        """
        chunk, stop = worker.chunk, message.index + message.attempt
        if message.index <= chunk.start and stop - 1 in chunk:
            known, worker.chunk = chunk.start - message.index, range(stop, chunk.stop)
            if known or self._settings.is_kept:
                message = many(chunk.start, marshal.loads(message.body)[known:], message.started_at)
            if self._settings.watching:
                self._messages.append(
                    Message(Kind.MADE_FROM, message.index, message.attempt, body=worker.state)
                )
            self._messages.append(message)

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
        elif worker.chunk and time.monotonic() - worker.chunk_began > _SLICE_SECONDS:
            self._take(worker, worker.process.held_results(worker.chunk))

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
        """Return a lost worker's only call. If it had several, mark them as suspects and return none."""
        if len(worker.calls) > 1:
            self._suspects.update(worker.calls)
            return []
        return worker.under_way

    def _blame(self, worker: _PoolMember, kind: Kind, error: Exception, culprits: list[int]) -> None:
        """Fail the culprits, and queue the lost worker's other calls again at no cost."""
        self._messages += [failure(kind, index, worker.answer(index), error) for index in culprits]
        self._take_back(worker)

    def _retire(self, worker: _PoolMember) -> None:
        del self._workers[worker.process]
        self._take(worker, worker.process.kill(worker.chunk))

    def _take_back(self, worker: _PoolMember) -> None:
        if worker.chunk:
            self.queue.add(worker.chunk, worker.attempt, goes_first=True)
        for index, attempt in reversed(worker.calls.items()):
            self.queue.add(range(index, index + 1), attempt, goes_first=True)
        worker.chunk, worker.calls = range(0), {}
