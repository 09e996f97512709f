"""Makes a function's calls on an executor, through an open map of a function task over parcels of calls.

That map is kept in `jobs.db`, and the keys of each unanswered parcel in `parcels/`. So the caller that
follows one that was killed takes over its jobs, and sends no call again that they still have.
"""

import io
import json
import math
import pickle
import queue
import shutil
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from attrs import frozen

from arraynode.background import overlapped
from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.executors import Executor
from arraynode.functions.packing.buffers import SharedFile, files_of
from arraynode.functions.worker.failures import failure
from arraynode.functions.worker.held_results import LONGEST_CHUNK
from arraynode.functions.worker.parcels import PARCEL_SECONDS
from arraynode.functions.worker.settings import Packed
from arraynode.hosting.loop.loop import Loop
from arraynode.hosting.places.place import Place
from arraynode.hosting.run import Run
from arraynode.hosting.stores.folder import FolderStore
from arraynode.hosting.stores.store import SavedMap
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.records.archive import Archive
from arraynode.storage.results.following import Cursor
from arraynode.storage.results.reading import error_of
from copilot import storage
from copilot.formats import layout
from copilot.formats.calls import ANSWERS, Kind, Message, decode, read_blocks, single

JOBS, _PARCELS = "jobs.db", "parcels"
ROUND_TRIP_SECONDS = 5.0
"""How much work each worker is sent ahead."""
_GROWTH = 16
_OUTAGE_SECONDS = 1.0
_UNREACHABLE_SECONDS = 30.0
_OF_ONE_CALL = ANSWERS | {Kind.STDOUT, Kind.STDERR}


@frozen
class Order:
    """What the jobs are to do. `files` begins with the settings of their workers."""

    saved: SavedMap
    files: Sequence[SharedFile]
    concurrency: int
    pack: Callable[[range, int], list[Packed]]
    keys: Sequence[str]
    """Those of the items so far, or none if no later caller could match them."""


def earlier_jobs(home: Path) -> SavedMap | None:
    with suppress(ValueError):
        if (home / JOBS).is_file():
            with closing(FolderStore(home / JOBS)) as store:
                return store.saved()
    return None


def promised_keys(home: Path) -> dict[int, dict[int, str]]:
    """By parcel, the key of each call that was sent and is not known to be answered."""
    parcels = {}
    for path in (home / _PARCELS).glob("*"):
        with suppress(ValueError):
            parcels[int(path.name)] = dict(json.loads(path.read_bytes()))
    return parcels


def end_earlier_jobs(home: Path, executor: Executor | None = None) -> bool:
    """Returns False if they stay out of reach. `executor` serves if the folder cannot name their own."""
    with ExitStack() as stack:
        if (saved := earlier_jobs(home)) and saved.settings.traits.outlives_host:
            executor = stack.enter_context(saved.settings.open(saved.spec))
        if saved and executor:
            with _hosted(home, executor) as (run, _):
                run.abort("the caller stopped")
                if not _await_end(run):
                    return False
    _remove_jobs(home)
    return True


@contextmanager
def _hosted(home: Path, executor: Executor) -> Iterator[tuple[Run, Loop]]:
    with closing(FolderStore(home / JOBS)) as store, closing(Loop(executor, store)) as loop:
        loop.start()
        yield Run(Place(store, store.uids()[0]), loop), loop


def _await_end(run: Run) -> bool:
    waits_since = time.monotonic()
    while not (status := run.status).done:
        waits_since = waits_since if status.waiting and status.phase.final else time.monotonic()
        if time.monotonic() > waits_since + _UNREACHABLE_SECONDS:
            return False
        with suppress(TimeoutError):
            run.wait(1)
    return True


def _remove_jobs(home: Path) -> None:
    if saved := earlier_jobs(home):
        with suppress(OSError, storage.StorageUnavailable, storage.NoSuchBucket):
            storage.remove(task_and_prefix(saved.spec)[1])
    forget_jobs(home)


def forget_jobs(home: Path) -> None:
    shutil.rmtree(home / _PARCELS, ignore_errors=True)
    (home / JOBS).unlink(missing_ok=True)


class RemoteCalls:
    """It goes on with the folder's `jobs.db`, if there is one."""

    def __init__(self, home: Path, executor: Executor, order: Order, stack: ExitStack) -> None:
        self._home, self._order, self.waiting = home, order, ""
        if not (home / JOBS).exists():
            FolderStore.create(home / JOBS, order.saved)
        (home / _PARCELS).mkdir(exist_ok=True)
        self._run, self._loop = stack.enter_context(_hosted(home, executor))
        self._spec: ArraySpec = self._run.spec
        self._prefix, self._news = task_and_prefix(self._spec)[1], threading.Event()
        stack.enter_context(self._loop.watching(self._spec.uid, self._news.set))
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._count: int | None = None
        """How many parcels there are. None until the map's table has been read."""
        self._queue: deque[tuple[range, int]] = deque()
        self._parcels: dict[int, dict[int, tuple[int, int] | str]] = {}
        """The calls of each, by the index that they were sent with: an index and an attempt, or a key."""
        self._spare: defaultdict[str, list[list[Message]]] = defaultdict(list)
        """What came back for an earlier caller's calls that this one has not made yet, by key."""
        self._cursor, self._answered, self._stored = Cursor(ordered=False), list[int](), set[str]()
        self._unsent: list[tuple[dict[str, Any], bytes, list[SharedFile]]] = []
        self._alone: set[int] = set()
        self._seconds_each, self._size = math.inf, order.concurrency

    def add(self, indexes: range, attempt: int = 0, *, goes_first: bool = False) -> None:
        (self._queue.appendleft if goes_first else self._queue.append)((indexes, attempt))

    def running(self) -> list[int]:
        numbers = self._run.status.columns.phase.find(SubtaskPhase.RUNNING.value)
        firsts = (next(iter(self._parcels.get(number, {0: ""}).values())) for number in numbers)
        return [each[0] for each in firsts if isinstance(each, tuple)]

    def wake(self) -> None:
        self._news.set()

    def turn(self, seconds: float) -> list[Message]:
        while self._answered:  # Their results are in the journal by now.
            (self._home / _PARCELS / str(self._answered.pop())).unlink(missing_ok=True)
        self._news.wait(seconds)
        self._news.clear()
        self._loop.check(self._spec.uid)
        status, messages = self._run.status, list[Message]()
        self.waiting = status.waiting
        if status.phase.final:
            raise RuntimeError(f"the function cannot run on this executor: {self._why_it_ended(status)}")
        try:
            if self._count is None and status.claim:
                self._open_stream()
            if self._count is not None:
                self._collect(status, messages)
                self._make_parcels(messages)
                self._send()
        except storage.StorageUnavailable as error:
            self.waiting = error.reason
            time.sleep(_OUTAGE_SECONDS)
        return messages

    def close(self) -> list[Message]:
        """Idle workers exit as scripts do. Jobs that cannot be reached are left for the next caller."""
        if self._parcels or self._count is None:
            self._run.abort("the caller stopped")
        self._rows.put(None)
        if _await_end(self._run):
            self._loop.close()
            _remove_jobs(self._home)
        return []

    def _open_stream(self) -> None:
        """A map's source is read from its start, so it begins with the rows of earlier callers."""
        rows = list(given_table(self._prefix, task_and_prefix(self._spec)[0]).rows())
        self._parcels = {n: dict(keys) for n, keys in promised_keys(self._home).items() if n < len(rows)}
        self._count = len(rows)
        self._loop.give_source(
            self._spec.uid, (row for each in (rows, iter(self._rows.get, None)) for row in each)
        )

    def _make_parcels(self, messages: list[Message]) -> None:
        spec, keys = self._spec, self._order.keys
        ahead = max(3, 2 * spec.batch_size, min(ROUND_TRIP_SECONDS / (self._seconds_each * self._size), 20))
        queued = sum(len(run) for run, _ in self._queue)
        size = max(self._order.concurrency, min(self._size, queued // (2 * spec.parallelism)))
        promised = defaultdict(list)
        for calls in self._parcels.values():
            for place in (place for place, each in calls.items() if isinstance(each, str)):
                promised[calls[place]].append((calls, place))
        while self._queue:
            run, attempt = self._queue[0]
            key = keys[run.start] if keys else ""
            if self._spare.get(key):
                messages += (
                    each._replace(index=run.start, attempt=attempt) for each in self._spare[key].pop()
                )
                count = 1
            elif promised.get(key):
                calls, place = promised[key].pop(0)
                calls[place], count = (run.start, attempt), 1
            elif len(self._parcels) < ahead * spec.parallelism:
                is_alone = run.start in self._alone or any(promised.values()) or any(self._spare.values())
                count = self._make_parcel(run[: 1 if is_alone else size], attempt) or 1
            else:
                return
            self._queue.popleft()
            self._queue.extendleft([(run[count:], attempt)] if run[count:] else ())

    def _make_parcel(self, run: range, attempt: int) -> int:
        """Returns how many of the calls it holds."""
        assert self._count is not None
        if calls := {
            index: (attempt, each) for index, each in enumerate(self._order.pack(run, attempt), run.start)
        }:
            number, self._count = self._count, self._count + 1
            self._parcels[number] = {index: (index, attempt) for index in calls}
            if keys := self._order.keys:
                (self._home / _PARCELS / str(number)).write_text(json.dumps([(i, keys[i]) for i in calls]))
            files = [
                *dict.fromkeys(
                    [*self._order.files, *(f for _, each in calls.values() for f in files_of(each))]
                )
            ]
            row = {
                "calls": storage.join(self._prefix, _PARCELS, str(number)),
                "shared": list(map(self._url, files)),
            }
            self._unsent.append((row, pickle.dumps(calls), files))
        return len(calls)

    def _send(self) -> None:
        files = {each for _, _, some in self._unsent for each in some if each not in self._stored}
        writes = [partial(storage.write_bytes, row["calls"], data) for row, data, _ in self._unsent]
        list(overlapped([*writes, *(partial(storage.put, each.path, self._url(each)) for each in files)]))
        self._stored.update(map(str, files))
        for row, _, _ in self._unsent:
            self._rows.put(row)
        self._unsent.clear()

    def _url(self, file: SharedFile) -> str:
        return layout.function_folder(self._prefix, str(file))

    def _collect(self, status: Status, messages: list[Message]) -> None:
        ended = list(self._cursor.peek(status))
        for parcel, answers in zip(
            ended, overlapped(partial(self._answers_of, each) for each in ended), strict=True
        ):
            self._cursor.mark_passed(parcel.index)
            if calls := self._parcels.pop(parcel.index, None):
                self._answered.append(parcel.index)
                messages += self._sorted_out(calls, answers)

    def _answers_of(self, parcel: Subtask) -> list[Message] | str:
        """Or else why its job gave none."""
        if parcel.index not in self._parcels:
            return ""
        if parcel.phase is not SubtaskPhase.SUCCEEDED:
            with Archive(self._prefix, self._spec.uid) as archive:
                return error_of(archive, parcel) or ""
        folder = layout.attempt_prefix(self._prefix, parcel.index, parcel.attempt)
        with suppress(FileNotFoundError):
            data = storage.read_bytes(storage.join(folder, layout.OUTPUTS_FOLDER, "result"))
            answers = [each for _, block in read_blocks(io.BytesIO(data)) for each in decode(block)[0]]
            if answers and answers[-1].kind == Kind.FINISHED:
                return answers
        return "its answers are missing or damaged"

    def _sorted_out(
        self, calls: dict[int, tuple[int, int] | str], answers: list[Message] | str
    ) -> Iterator[Message]:
        """Yields the messages under this caller's indexes, and queues again the calls that have no answer."""
        if isinstance(answers, str) and len(calls) == 1:
            error = ChildProcessError(f"its job ended: {answers}")
            answers = [failure(Kind.DIED, min(calls), 0, error, answers.partition(":")[0])]
        elif isinstance(answers, str):
            self._alone.update(each[0] for each in calls.values() if isinstance(each, tuple))
            answers = []
        own, left = defaultdict(list), dict(calls)
        for message in answers:
            for each in _singly(message, calls):
                if each.kind in _OF_ONE_CALL and each.index in calls:
                    own[each.index].append(each)
                elif each.kind == Kind.FINISHED:
                    self._note_pace(each.seconds, len(calls) - len(left))
                else:
                    yield each
                for index in range(each.index, each.index + _count_answers(each)):
                    del left[index]
        for place, call in calls.items():
            if isinstance(call, tuple):
                yield from (each._replace(index=call[0], attempt=call[1]) for each in own.get(place, ()))
            elif place not in left:
                self._spare[call].append(own[place])
        for call in reversed(left.values()):
            if isinstance(call, tuple):
                self.add(range(call[0], call[0] + 1), call[1], goes_first=True)

    def _note_pace(self, seconds: float, count: int) -> None:
        """Only quick calls share a parcel, since each waits there for the others."""
        self._seconds_each = max(seconds / max(count, 1), 1e-9)
        if self._spec.batch == "auto":
            fitting = min(int(PARCEL_SECONDS / self._seconds_each), _GROWTH * count, LONGEST_CHUNK)
            self._size = max(self._order.concurrency, fitting)

    def _why_it_ended(self, status: Status) -> str:
        with suppress(ValueError, OSError), Archive(self._prefix, self._spec.uid) as archive:
            for each in status.subtasks_at(list(status.columns.phase.find(SubtaskPhase.FAILED.value))):
                if each.cause == status.reason:
                    return error_of(archive, each) or status.reason
        return status.reason


def _count_answers(message: Message) -> int:
    return message.attempt if message.kind == Kind.RETURNED_MANY else int(message.kind in ANSWERS)


def _singly(message: Message, calls: dict[int, tuple[int, int] | str]) -> list[Message]:
    """Results that came in one message stay so, unless an earlier caller had other indexes for them."""
    indexes = range(message.index, message.index + message.attempt)
    if message.kind != Kind.RETURNED_MANY or all(calls[index] == (index, 0) for index in indexes):
        return [message]
    return [
        single(message, index, value) for index, value in zip(indexes, json.loads(message.body), strict=True)
    ]
