"""Keeps the ledger true to the cluster, and hands each job's next chore to a worker.

The watch, the workers and the node all change the ledger under one lock, and then `advance` the job that
they changed. What happens next depends only on the job's state, never on which event led to it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from arraynode.core.jobs import Job, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.kubernetes import names
from arraynode.executors.kubernetes.endings import Delay, Ending
from arraynode.executors.kubernetes.ledger import Chore, Entry, Share
from arraynode.executors.kubernetes.pacing import Workers
from arraynode.executors.kubernetes.reading import Reading, read_pod
from arraynode.executors.kubernetes.refusals import delay_for, denial_of
from arraynode.executors.kubernetes.roster import job_of
from arraynode.kube.client import ApiError, Object, Unreachable

log = logging.getLogger(__name__)

THREADS = 16
DENIAL_PATIENCE_SECONDS = 30.0
"""An API server that has just restarted may deny everything until it has read its roles."""

MapKey = tuple[str, str]
Sighting = tuple[MapKey, Job, Reading]
RunChore = Callable[[Chore, ArraySpec, Share, Entry], Delay | float | None]


class Tracker:
    def __init__(self, run_chore: RunChore, on_change: Callable[[str], None]) -> None:
        self.lock = threading.Lock()
        self.shares: dict[MapKey, Share] = {}
        self.has_listed = False
        self.trouble = ""
        """Why the watch is down."""
        self.denial: Ending | None = None
        """Set if it will stay down."""
        self.awaiting_watch: set[str] = set()
        """The uids of the maps to wake when that changes."""
        self._run_chore, self._on_change = run_chore, on_change
        self._workers = Workers(THREADS)
        self._to_wake: set[str] = set()
        self._buried: set[str] = set()
        """The uids of pods that are known to be gone, though the watch may still tell of them."""
        self._patient_until = 0.0
        self._has_watched = False

    @property
    def is_recovering(self) -> bool:
        """Whether the API server is away or only just back, so that its errors say nothing of any one pod."""
        return bool(self.trouble) and not self.denial

    def close(self) -> None:
        self._workers.close()
        with self.lock:
            shares, self.shares = self.shares, {}
        for share in shares.values():
            share.evidence.close()

    def listed(self, objects: Iterator[Object]) -> None:
        sightings = list(filter(None, map(_sight, objects)))
        present = {reading.uid for _, _, reading in sightings}
        with self._changing():
            self._buried &= present
            for share, entry in self._entries():
                if not (entry.pod and entry.pod.uid in present) and not entry.gone:
                    if entry.watched:
                        entry.lose()
                    elif entry.pod or (entry.busy and not entry.judged):
                        entry.unsure = True
                    self.advance(share, entry)
            for sighting in sightings:
                self._note(sighting, deleted=False)
            self.has_listed = True
            for share in list(self.shares.values()):
                self._create_some(share)
            self._wake_all()

    def changed(self, changed: Object, *, deleted: bool) -> None:
        if sighting := _sight(changed):
            with self._changing():
                self._note(sighting, deleted=deleted)

    def connection(self, error: Exception | None) -> None:
        trouble = delay_for(error).reason if error else ""
        with self._changing():
            before = self.trouble, self.denial
            if trouble != self.trouble and self._has_watched:
                self._patient_until = time.monotonic() + DENIAL_PATIENCE_SECONDS
            self._has_watched |= error is None
            self.trouble, self.denial = trouble, self._denial_of(error) if error else None
            if (self.trouble, self.denial) != before:
                for share, entry in self._entries():
                    if entry.is_alive and share.spec:
                        entry.ending = entry.ending or self.denial
                    self.advance(share, entry)
                self._wake_all()

    def found(self, share: Share, entry: Entry, pod: Object) -> None:
        reading = read_pod(pod)
        with self.lock:
            # What the watch has shown may be newer than this answer.
            if entry.pod is None:
                entry.see(reading)
                entry.ending = entry.ending or self.denial

    def lost(self, entry: Entry, uid: str) -> None:
        with self.lock:
            if entry.pod and entry.pod.uid == uid and not entry.gone:
                self._buried.add(uid)
                entry.lose()

    def judged(self, entry: Entry) -> None:
        with self.lock:
            # A pod that appeared meanwhile has to be removed first.
            entry.judged = not entry.is_alive

    def advance(self, share: Share, entry: Entry) -> None:
        """Start the job's next chore, if it has one. The caller holds the lock."""
        key = entry.job.key
        if share.entries.get(key) is not entry:
            return
        if entry.ending and entry.ending.verdict is Verdict.FATAL:
            share.fatal.add(key)
        if not entry.busy:
            self._dispatch(share, entry)
        if (report := entry.describe()) != entry.report:
            entry.report = report
            self._wake(share)
        self._create_some(share)

    def _dispatch(self, share: Share, entry: Entry) -> None:
        chore = entry.next_chore()
        if chore is Chore.CREATE:
            share.to_create[entry.job.key] = entry
            return
        share.to_create.pop(entry.job.key, None)
        if chore is Chore.FORGET or (share.spec is None and entry.gone):
            self._forget(share, entry)
        elif chore is None:
            entry.trouble = ""
        elif chore not in entry.resting:
            self._start(chore, share, entry)

    def _create_some(self, share: Share) -> None:
        # A pod that is created while the watch is down could not be followed.
        can_create = self.denial or (self.has_listed and not self.trouble)
        while can_create and share.to_create and share.burst.has_room and not share.fatal:
            _, entry = share.to_create.popitem(last=False)
            if self.denial:
                entry.ending = self.denial
                self.advance(share, entry)
            else:
                share.burst.out += 1
                self._start(Chore.CREATE, share, entry)

    def _start(self, chore: Chore, share: Share, entry: Entry) -> None:
        if share.spec:
            entry.busy = True
            self._workers.submit(partial(self._work, chore, share.spec, share, entry))

    def _work(self, chore: Chore, spec: ArraySpec, share: Share, entry: Entry) -> None:
        try:
            result = self._run_chore(chore, spec, share, entry)
        except Exception as error:
            if not isinstance(error, ApiError | Unreachable | OSError):
                log.exception("could not %s, for item %d of %s", chore.value, entry.job.key.index, spec.uid)
            result = delay_for(error)
        with self._changing():
            before = entry.trouble, share.burst.trouble
            entry.busy, entry.trouble = False, ""
            if chore is Chore.CREATE:
                self._pace_creates(share, result)
            else:
                self._rest(chore, share, entry, result)
            self.advance(share, entry)
            if (entry.trouble, share.burst.trouble) != before:
                self._wake(share)

    def _pace_creates(self, share: Share, result: Delay | float | None) -> None:
        share.burst.out -= 1
        if isinstance(result, Delay):
            pause_seconds = share.burst.failed(result.reason, result.at_least_seconds)
            self._later(pause_seconds, partial(self._create_some, share))
        else:
            share.burst.succeeded()

    def _rest(self, chore: Chore, share: Share, entry: Entry, result: Delay | float | None) -> None:
        def get_up() -> None:
            entry.resting.discard(chore)
            self.advance(share, entry)

        if isinstance(result, Delay):
            entry.trouble, result = result.reason, max(result.at_least_seconds, entry.backoff.next())
        else:
            entry.backoff.reset()
        if result is not None:
            entry.resting.add(chore)
            self._later(result, get_up)

    def _later(self, seconds: float, change: Callable[[], None]) -> None:
        def task() -> None:
            with self._changing():
                change()

        self._workers.submit(task, seconds)

    def _note(self, sighting: Sighting, *, deleted: bool) -> None:
        map_key, job, reading = sighting
        if reading.uid in self._buried:
            if deleted:
                self._buried.remove(reading.uid)
            return
        share = self.shares.get(map_key) or self.shares.setdefault(map_key, Share(*map_key))
        entry = share.entries.get(job.key) or share.entries.setdefault(job.key, Entry(job))
        if entry.pod and entry.pod.name != reading.name:
            return
        entry.see(reading)
        entry.watched, entry.unsure = True, False
        if deleted:
            entry.lose()
        self.advance(share, entry)

    def _forget(self, share: Share, entry: Entry) -> None:
        del share.entries[entry.job.key]
        share.fatal.discard(entry.job.key)
        entry.drop_log()
        if not share.entries:
            self.shares.pop((share.namespace, share.map_id), None)
            self._workers.submit(share.evidence.close)
        self._wake(share)

    def _denial_of(self, error: Exception) -> Ending | None:
        if isinstance(error, ApiError) and error.code == 401 and not self._has_watched:
            return Ending(Verdict.FATAL, delay_for(error).reason, error.message)
        return denial_of(error) if time.monotonic() >= self._patient_until else None

    def _entries(self) -> list[tuple[Share, Entry]]:
        return [(share, entry) for share in self.shares.values() for entry in share.entries.values()]

    def _wake(self, share: Share) -> None:
        if share.spec:
            self._to_wake.add(share.spec.uid)

    def _wake_all(self) -> None:
        self._to_wake |= self.awaiting_watch
        self.awaiting_watch.clear()
        for share in self.shares.values():
            self._wake(share)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock, then wake the maps that changed. The host's callback may call the executor."""
        with self.lock:
            yield
            uids, self._to_wake = self._to_wake, set()
        for uid in uids:
            self._on_change(uid)


def _sight(pod: Object) -> Sighting | None:
    if not (identity := names.identify(pod)):
        return None
    map_id, key = identity
    return (pod["metadata"]["namespace"], map_id), job_of(pod, key), read_pod(pod)
