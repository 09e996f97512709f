"""Sends calls to an executor's jobs in parcels, and reads their answers.

Only quick calls share a parcel, so a slow call's result comes as soon as its job has stored it.
"""

import io
import math
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any

from arraynode.background import overlapped
from arraynode.core.jobs import ABORTED_ALONE
from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status, Subtask
from arraynode.functions.freshness import Freshness
from arraynode.functions.packing.buffers import SharedFile, files_of
from arraynode.functions.remote import jobs
from arraynode.functions.remote.inherited import InheritedCalls, note_keys, noted_keys
from arraynode.functions.worker.call_queue import CallQueue
from arraynode.functions.worker.failures import aborted, failure
from arraynode.functions.worker.held_results import LONGEST_CHUNK
from arraynode.functions.worker.parcels import PARCEL_SECONDS
from arraynode.functions.worker.settings import Packed
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.records.archive import Archive
from arraynode.storage.results.following import Cursor
from arraynode.storage.results.reading import error_of
from copilot import storage
from copilot.formats import layout
from copilot.formats.calls import ANSWERS, Kind, Message, decode, read_blocks

AHEAD_SECONDS = 5.0
"""How much work each worker is sent ahead, in at least three parcels and at most twenty."""
_GROWTH = 16
_OUTAGE_SECONDS = 1.0


class RemoteCalls:
    """The venue for calls on an executor. Every parcel needs `files`, which begin with the settings.

    `keys` grows with the items. It stays empty if no later caller could match them.
    """

    def __init__(
        self,
        cluster: jobs.Cluster,
        files: Sequence[SharedFile],
        concurrency: int,
        pack: Callable[[range, int], list[Packed]],
        keys: Sequence[str],
        freshness: Freshness,
        stack: ExitStack,
    ) -> None:
        self._home, self._files, self._concurrency = cluster.home, files, concurrency
        self._pack, self._keys, self._freshness = pack, keys, freshness
        self._run, self._loop = stack.enter_context(jobs.hosted(cluster.home, cluster.executor))
        self._spec, self._news = self._run.spec, threading.Event()
        self._task, self._prefix = task_and_prefix(self._spec)
        stack.enter_context(self._loop.watching(self._spec.uid, self._news.set))
        self.queue, self.wake, self.waiting = CallQueue(), self._news.set, ""
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._unsent: list[tuple[dict[str, Any], bytes, list[SharedFile]]] = []
        self._stored: set[str] = set()
        self._count = -1
        """How many parcels there are, once the map's table has been read."""
        self._parcels: dict[int, tuple[range, int]] = {}
        """The calls of each parcel that has not been read, and their attempt."""
        self._inherited, self._cursor, self._read = InheritedCalls({}), Cursor(ordered=False), list[int]()
        self._suspects: set[int] = set()
        """Calls whose shared parcel has failed. Each goes again in a parcel of its own."""
        self._size, self._seconds = concurrency, math.inf
        """How many calls the next parcel should hold, and how long it will take."""

    def running(self) -> list[int]:
        numbers = self._run.status.columns.phase.find(SubtaskPhase.RUNNING.value)
        return [self._parcels[number][0].start for number in numbers if number in self._parcels]

    def interrupt(self, index: int) -> None:
        """Abort the call's parcel. Its other calls then go again, each in a parcel of its own."""
        size = self._run.status.size
        self._run.abort(
            only=[number for number, (run, _) in self._parcels.items() if index in run and number < size]
        )

    def turn(self, seconds: float) -> list[Message]:
        while self._read:  # These parcels' results are in the journal by now.
            (self._home / jobs.PARCELS / str(self._read.pop())).unlink(missing_ok=True)
        self._news.wait(seconds)
        self._news.clear()
        self._loop.check(self._spec.uid)
        status, messages = self._run.status, list[Message]()
        self.waiting = status.waiting
        if status.phase.final:
            raise RuntimeError(f"the function cannot run on this executor: {self._why_it_ended(status)}")
        try:
            if status.claim:
                self._open_stream()
                messages += self._collect(status)
                self._make_parcels()
                self._send()
        except storage.StorageUnavailable as error:
            self.waiting = error.reason
            time.sleep(_OUTAGE_SECONDS)
        return messages

    def close(self) -> list[Message]:
        """End the map and let idle workers exit. Jobs that cannot be reached are left for the next caller."""
        if self._parcels or self._inherited.parcels or self._count < 0:
            self._run.abort("the caller stopped")
        self._rows.put(None)
        if jobs.await_end(self._run):
            self._loop.close()
            jobs.remove_jobs(self._home)
        return []

    def _open_stream(self) -> None:
        """Give the map its source, once. A source is read from its start, so earlier callers' rows lead."""
        if self._count < 0:
            rows = list(given_table(self._prefix, self._task).rows())
            noted = noted_keys(self._home)
            self._inherited = InheritedCalls({each: noted[each] for each in noted if each < len(rows)})
            self._count = len(rows)
            self._loop.give_source(self._spec.uid, chain(rows, iter(self._rows.get, None)))

    def _make_parcels(self) -> None:
        spec, inherited = self._spec, self._inherited
        most = spec.parallelism * max(3, 2 * spec.batch_size, min(AHEAD_SECONDS / self._seconds, 20))
        # Parcels shrink as the queue does, so that the workers finish together.
        size = max(self._concurrency, min(self._size, len(self.queue) // (2 * spec.parallelism)))
        while self.queue:
            run, attempt = self.queue.first
            if self._keys and inherited.claim(self._keys[run.start], run.start, attempt):
                self.queue.drop(1)
                self.wake()
                continue
            if len(self._parcels) + len(inherited.parcels) >= most:
                return
            run = run[: 1 if run.start in self._suspects else size]
            if inherited.unclaimed and self._keys:
                run = range(
                    run.start, next((i for i in run if self._keys[i] in inherited.unclaimed), run.stop)
                )
            if items := self._pack(run, attempt):
                self._make_parcel(run[: len(items)], attempt, items)
            self.queue.drop(len(items) or 1)

    def _make_parcel(self, run: range, attempt: int, items: list[Packed]) -> None:
        number, self._count = self._count, self._count + 1
        self._parcels[number] = run, attempt
        if self._keys:
            note_keys(self._home, number, {index: self._keys[index] for index in run})
        files = list(dict.fromkeys(chain(self._files, *map(files_of, items))))
        url = storage.join(self._prefix, jobs.PARCELS, str(number))
        row = {"calls": url, "shared": list(map(self._url, files))}
        self._unsent.append((row, pickle.dumps((run.start, attempt, items)), files))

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

    def _collect(self, status: Status) -> list[Message]:
        """Return the messages of ended parcels. After an outage, the next turn reads the same parcels."""
        ended, messages = list(self._cursor.peek(status)), list[Message]()
        wanted = [
            each for each in ended if each.index in self._parcels or each.index in self._inherited.parcels
        ]
        found = list(overlapped(partial(self._answers_of, each) for each in wanted))
        for parcel in ended:
            self._cursor.mark_passed(parcel.index)
        for parcel, (answers, cause) in zip(wanted, found, strict=True):
            self._read.append(parcel.index)
            if parcel.index in self._parcels:
                messages += self._take(*self._parcels.pop(parcel.index), answers, cause)
            else:
                self._freshness.learn(answers)
                messages += self._inherited.take(parcel.index, answers, self._freshness.holds)
        for index, attempt, answers in self._inherited.settled():
            messages += answers
            if not answers:
                self.queue.add(range(index, index + 1), attempt, goes_first=True)
        return messages

    def _answers_of(self, parcel: Subtask) -> tuple[list[Message], str]:
        """Return a parcel's answers and "", or no answers and the reason why its job gave none."""
        if parcel.phase is not SubtaskPhase.SUCCEEDED:
            with Archive(self._prefix, self._spec.uid) as archive:
                return [], error_of(archive, parcel) or ""
        folder = layout.attempt_prefix(self._prefix, parcel.index, parcel.attempt)
        with suppress(FileNotFoundError):
            data = storage.read_bytes(storage.join(folder, layout.OUTPUTS_FOLDER, "result"))
            answers = [each for _, block in read_blocks(io.BytesIO(data)) for each in decode(block)[0]]
            if answers and answers[-1].kind == Kind.FINISHED:
                return answers, ""
        return [], "its answers are missing or damaged"

    def _take(self, run: range, attempt: int, answers: list[Message], cause: str) -> list[Message]:
        """Return a parcel's messages, and queue again its calls that have no answer."""
        if not answers and len(run) == 1:
            short = cause.partition(":")[0]
            error = (
                aborted() if short == ABORTED_ALONE.cause else ChildProcessError(f"its job ended: {cause}")
            )
            return [failure(Kind.DIED, run.start, attempt, error, short)]
        left = set(run).difference(each.index for each in answers if each.kind in ANSWERS)
        for each in answers:
            left.difference_update(
                range(each.index, each.index + each.attempt * (each.kind == Kind.RETURNED_MANY))
            )
        if answers:
            self._note_pace(answers[-1].seconds, len(run) - len(left))
        else:
            self._suspects |= left
        for index in sorted(left):
            self.queue.add(range(index, index + 1), attempt, goes_first=index in self._suspects)
        return answers

    def _note_pace(self, seconds: float, count: int) -> None:
        seconds_each = max(seconds / max(count, 1), 1e-9)
        if self._spec.batch == "auto":
            fitting = min(int(PARCEL_SECONDS / seconds_each), _GROWTH * count, LONGEST_CHUNK)
            self._size = max(self._concurrency, fitting)
        self._seconds = seconds_each * self._size

    def _why_it_ended(self, status: Status) -> str:
        failed = status.subtasks_at(list(status.columns.phase.find(SubtaskPhase.FAILED.value)))
        fatal = next((each for each in failed if each.cause == status.reason), None)
        return self._answers_of(fatal)[1] if fatal else status.reason
