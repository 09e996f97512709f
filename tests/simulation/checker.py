"""Checks the promises from the outside.

It uses no logic of the engine. It keeps a plain record of what the pods did, what the sink took and what was
saved, and reads a status only through its public members.
"""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from functools import cache, cached_property
from operator import attrgetter

import attrs
from bitarray import bitarray, frozenbitarray

from arraynode import SubtaskPhase
from arraynode.core.status import Subtask

FINAL = {"succeeded", "failed", "aborted"}
IN_FLIGHT = {"queued", "running"}
PLAIN = {int, str, bool, type, frozenbitarray}


class Violation(BaseException):
    """Not an Exception, or the engine would take one that is raised in a call for that call's failure."""

    @property
    def check(self):
        return self.args[0]


def require(holds, check, *detail):
    if not holds:
        raise Violation(check, repr(detail))


@cache
def field_reader(kind):
    names = [field.name for field in getattr(kind, "__attrs_attrs__", ())]
    return attrgetter(*names, "__class__") if names else None


class Snapshot:
    """A status, with what each of its parts held at first."""

    def __init__(self, status):
        self.status, self.mutable = status, set()
        self._held = []
        parts = [status]
        for part in parts:
            if (kind := type(part)) in PLAIN:
                continue
            if kind is tuple:
                parts += part
            elif read := field_reader(kind):
                self._held.append((part, read, values := read(part)))
                parts += values
                if kind.__setattr__ is object.__setattr__:
                    self.mutable.add(id(part))
            elif kind in (list, dict, set, bytearray, bitarray):
                self._held.append((part, repr, repr(part)))
                self.mutable.add(id(part))

    @cached_property
    def subtasks(self):
        return list(self.status.subtasks())

    def is_untouched(self):
        return not [part for part, read, held in self._held if read(part) != held]


@attrs.define
class Seen:
    """A map as plain values."""

    phase: str = "pending"
    subtasks: dict = attrs.Factory(dict)

    def subtask(self, index):
        return self.subtasks.get(index, ("pending", 0))

    def update(self, phase, subtasks, where):
        require(self.phase not in FINAL or phase == self.phase, "final phases stay", where, self.phase, phase)
        self.phase = phase
        for subtask in subtasks:
            old, new = self.subtask(subtask.index), (subtask.phase.label, subtask.attempt)
            require(old[0] not in FINAL or new == old, "final phases stay", where, subtask.index, old, new)
            require(new[1] >= old[1], "attempt numbers go on", where, subtask.index, old, new)
            self.subtasks[subtask.index] = new


class Checker:
    def __init__(self, spec, fate_of, source, storage):
        self.spec, self.source = spec, source
        self.size, self.is_open = spec.size, spec.open
        self.storage = storage
        """The checker of the bucket, if the map has a task."""
        self.fate_of = fate_of
        self.generation = 0
        self.saved = Seen()
        self.history = [Seen()]
        self.newest_read = 0
        """The position in `history` of the newest status that the node was handed. It may act on no other."""
        self.reported = defaultdict(Seen)
        self.slots_held = 0
        self.abort_asked = False
        self.pods = set()
        self.live = set()
        self.created_by_this_node = set()
        self.committed = {}
        self.failures = defaultdict(list)
        self.evictions_saved = defaultdict(set)
        self.last_failed = {}
        self.unseen_runs = Counter()
        """An attempt that vanishes unseen while the host is down runs again, and is charged once."""
        self.unheard = set()
        """The pods whose create got no answer, and that no poll has listed. The table cannot know of them."""
        self.spent = set()
        self.allowed = {}
        """For each job that was launched, the highest parallelism since then."""
        self.late_pods, self.late_live, self.listed = set(), set(), {}
        """The pods whose create landed late, those that live, and what a poll has listed."""
        self.late_commits, self.late_failures = set(), defaultdict(list)
        """What such a pod did may explain a status. It excuses nothing that another pod does."""

    @property
    def doublings(self):
        """From 1Mi to 2Mi, and to the cap of 3Mi."""
        return 2 if self.spec.pod.max_memory else 0

    def batch_of(self, index):
        return index // self.spec.batch

    @property
    def known(self):
        return self.history[self.newest_read]

    def status_read(self, position):
        self.newest_read = max(self.newest_read, position)

    def is_wanted(self, attempt):
        phase, number = self.known.subtask(attempt.index)
        return phase in IN_FLIGHT and number == attempt.number

    def has_ended(self, attempt):
        phase, number = self.known.subtask(attempt.index)
        return phase in ("succeeded", "failed", "retrying") and number == attempt.number

    def node_restarted(self):
        self.created_by_this_node.clear()

    def scaled(self, spec):
        self.spec = spec
        self.allowed = {key: max(most, spec.parallelism) for key, most in self.allowed.items()}

    def polled(self, stages):
        self.listed = stages
        self.unheard -= stages.keys()

    def late_pod_event(self, what, attempt):
        if what == "created":
            self.late_pods.add(attempt)
            self.late_live.add(attempt)
            self.listed.pop(attempt, None)
        elif what == "committed":
            self.late_commits.add(attempt)
        elif what == "ended":
            self.late_live.remove(attempt)
        elif what == "deleted":
            self.late_pods.remove(attempt)
        elif what != "started":
            self.late_failures[attempt.index].append((what, self.fate_of(attempt)))

    def all_failures(self, index):
        return self.failures[index] + self.late_failures[index]

    def pod_event(self, what, attempt):
        if what == "created":
            self.check_create(attempt)
            self.pods.add(attempt)
            self.live.add(attempt)
        elif what == "started":
            require(attempt.index not in self.committed, "a commit is never run again", attempt)
        elif what == "committed":
            self.committed[attempt.index] = attempt.number
        elif what == "ended":
            self.live.remove(attempt)
        elif what == "deleted":
            self.pods.remove(attempt)
            if attempt in self.unheard:
                self.created_by_this_node.discard(attempt)
        else:
            self.failures[attempt.index].append((what, self.fate_of(attempt)))
            self.unseen_runs[attempt.index] += self.last_failed.get(attempt.index) == attempt.number
            self.last_failed[attempt.index] = attempt.number
            exits = self.failures[attempt.index].count(("user", "fail"))
            require(exits <= self.spec.retries + 1, "budgets bound retries", attempt)
            # A stop may be free, when it was meant for a neighbour in the batch.
            charged = sum(what != "stopped" for what, _ in self.failures[attempt.index])
            budget = (
                self.doublings
                + self.spec.retries
                + self.spec.system_retries
                + 1
                + self.unseen_runs[attempt.index]
            )
            require(charged <= budget, "budgets bound retries", attempt)

    def check_create(self, key):
        require(key not in self.spent, "launch only what is saved", key)
        require(key not in self.created_by_this_node, "a node creates an attempt once", key)
        self.check_room(key, self.live, self.allowed[key])
        self.created_by_this_node.add(key)

    def check_room(self, key, live, parallelism):
        require(len(live) < parallelism, "parallelism", key, live)
        siblings = [other for other in live if self.batch_of(other.index) == self.batch_of(key.index)]
        require(not siblings, "one live attempt", key, siblings)

    def launching(self, job, is_new):
        self.allowed[job.key] = max(self.spec.parallelism, self.allowed.get(job.key, 0) * (not is_new))
        seen_alive = {key for key, stage in self.listed.items() if stage.value != "ended"}
        if is_new and (late := self.late_live & seen_alive):
            self.check_room(job.key, (self.live & seen_alive) | late, self.spec.parallelism)
        # A job holds its slot until it is seen to end, so a new executor hears of it after its last item too.
        if job.started and all(map(self.has_ended, job.attempts)):
            self.spent.add(job.key)
        wanted = (
            job.key in self.spent or any(map(self.is_wanted, job.attempts))
        ) and self.known.phase not in FINAL
        require(wanted, "launch only what is saved", job)
        if self.storage:
            self.storage.launching(job, self.generation)
        for index, _ in job.attempts:
            self.source.launching(index)
            kills = self.all_failures(index).count(("user", "oom"))
            require(job.memory_doublings <= min(kills, self.doublings), "only a kill earns more memory", job)
            evictions = len(self.evictions_saved[index])
            last_try = evictions and evictions >= self.spec.system_retries and not job.started
            require(not (job.spot and last_try), "the last system retry is off spot", job)

    def releasing(self, key):
        require(not self.is_wanted(key), "release only what is saved", key)

    def event_taken(self, event):
        for subtask in event.subtasks:
            told = (subtask.phase.label, subtask.attempt)
            require(told == self.known.subtask(subtask.index), "events come from saved statuses", subtask)
        self.reported[event.generation].update(event.phase.label, event.subtasks, "sink")

    def check_decision(self, snapshot, result, slots):
        """What one round may decide from a status that is not stale."""
        status, before = snapshot.status, snapshot.subtasks
        after = before if result.columns is status.columns else list(result.subtasks())
        require(len(after) >= len(before), "the size never shrinks", status, result)
        before = before + [Subtask(new.index, SubtaskPhase.PENDING, 0) for new in after[len(before) :]]
        admitted = {
            self.batch_of(new.index)
            for old, new in zip(before, after, strict=True)
            if new.phase.label == "queued" and (old.phase.label == "pending" or old.attempt < new.attempt)
        }
        require(slots is None or len(admitted) <= slots, "slots bound admissions", admitted, slots)
        for old, new in zip(before, after, strict=True):
            ends = self.failures[old.index]
            exited = old.phase.label in IN_FLIGHT and ends[-1:] == [("user", "fail")]
            exited &= self.last_failed.get(old.index) == old.attempt
            require(not exited or new.attempt == old.attempt, "a retry backs off", old, new)
        failed = sum(each.phase.label == "failed" for each in after)
        hopeless = self.is_hopeless(result, failed) and not (self.spec.keep_going or self.generation)
        require(not hopeless or result.phase.label in FINAL, "a hopeless map fails fast", after)
        left = self.pods | (self.late_pods & self.listed.keys())
        require(not result.done or status.done or not left, "nothing is left", left)

    def needed(self, size):
        spec = self.spec
        if spec.min_success_ratio is not None:
            return math.ceil(Fraction(round(spec.min_success_ratio * 100), 100) * size)
        return size if spec.min_successes is None else spec.min_successes

    def is_hopeless(self, status, lost):
        """An open map's threshold is not judged, if it has one."""
        has_threshold = (self.spec.min_successes, self.spec.min_success_ratio) != (None, None)
        return status.size - lost < self.needed(status.size) and not (status.open and has_threshold)

    def around_round(self, snapshot, run_round):
        result = run_round(status := snapshot.status)
        require(snapshot.is_untouched(), "the given status is untouched")
        shared = snapshot.mutable and snapshot.mutable & Snapshot(result.status).mutable
        require(not shared, "the given status is untouched", "a mutable part is shared")
        require((result.requeue_after == 0) >= (result.status != status), "a change is requeued at once")
        return result

    def status_saved(self, status, subtasks):
        newly = [each for each in subtasks if each.phase.label != self.saved.subtask(each.index)[0]]
        if status.generation != self.generation:
            newly.clear()
            kept = {index: state for index, state in self.saved.subtasks.items() if state[0] == "succeeded"}
            self.generation, self.saved, self.abort_asked = status.generation, Seen(subtasks=kept), False
            self.failures.clear()
            self.evictions_saved.clear()
            self.source.new_generation()
        require(status.size >= self.size, "the size never shrinks", status)
        stays = (status.size, status.open) == (self.size, False)
        require(self.is_open or stays, "a sealed map stays as it is", status)
        is_success = status.phase.label in ("gathering", "succeeded")
        require(not (status.open and is_success), "an open map never succeeds", status)
        self.size, self.is_open = status.size, status.open
        self.source.status_saved(status, subtasks)
        self.saved.update(status.phase.label, subtasks, "status")
        self.history.append(Seen(self.saved.phase, dict(self.saved.subtasks)))
        # A parallelism that was lowered is reached as jobs end.
        require(status.live <= max(self.spec.parallelism, self.slots_held), "parallelism", status.live)
        self.slots_held = status.live
        if self.storage:
            self.storage.status_saved(status, subtasks)
        for subtask in newly:
            if subtask.phase.label == "retrying" and subtask.cause == "evicted":
                self.evictions_saved[subtask.index].add(subtask.attempt)
            self.check_end(subtask)

    def check_end(self, subtask):
        index, phase = subtask.index, subtask.phase.label
        if phase == "succeeded":
            hit = self.storage and self.storage.may_hit(subtask, self.generation)
            is_late = (index, subtask.attempt) in self.late_commits
            is_commit = is_late or self.committed.get(index) == subtask.attempt
            require(hit or is_commit, "a success is that item's commit", subtask)
        elif phase in ("failed", "aborted", "retrying"):
            require(index not in self.committed, "no commit is lost", subtask)
        if phase == "failed":
            ends = self.all_failures(index)
            # An overdue attempt timed out however it ends, and a vanished pod takes its exit status along.
            charged_to_user = ("user", "stopped", "system") if self.spec.timeout_seconds else ("user",)
            user = sum(what in charged_to_user for what, _ in ends)
            user -= (
                min(ends.count(("user", "oom")), self.doublings) if subtask.cause == "out of memory" else 0
            )
            system = sum(end != ("user", "fail") for end in ends)
            spent = user > self.spec.retries or system > self.spec.system_retries
            hopeless = any(what in ("permanent", "fatal") for what, _ in ends)
            hopeless |= self.source.may_fail_unrun(index)
            require(spent or hopeless, "a failure has spent its budget", subtask, ends)

    def finished(self, status, results):
        spec, indexes = self.spec, range(status.size)
        require(status.done, "the map finishes", status)
        require(not (self.pods or self.late_pods), "nothing is left", self.pods, self.late_pods)
        saved, reported = self.saved, self.reported[self.generation]
        states = [saved.subtask(index) for index in indexes]
        require(reported.phase == saved.phase, "the sink agrees", reported.phase, saved.phase)
        require([reported.subtask(index) for index in indexes] == states, "the sink agrees", reported, saved)

        phases = [phase for phase, _ in states]
        require(set(phases) <= FINAL | {"pending"}, "the map finishes", phases)
        if self.storage:
            results = self.storage.check_results(status, results)
        if results is not None:
            places = [(each.index, each.phase.label) for each in results]
            require(places == list(enumerate(phases)), "results in order")
        lost = [index for index in self.committed if phases[index] != "succeeded"]
        require(not lost, "no commit is lost", lost)

        needed = self.needed(status.size)
        successes = phases.count("succeeded")
        fatal = any(what == "fatal" for index in indexes for what, _ in self.all_failures(index))
        fatal |= bool(self.storage and self.storage.is_anothers) or self.source.may_be_unreadable
        justified = {
            "succeeded": successes >= needed
            and (self.generation > 0 or set(phases) <= {"succeeded", "failed"}),
            "failed": fatal
            or self.is_hopeless(status, status.size - successes)
            or (status.open and self.source.may_cut_short),
            "aborted": self.abort_asked,
        }
        require(justified[saved.phase], "the verdict is right", saved.phase, phases)
        goes_on = spec.keep_going or not self.is_hopeless(status, phases.count("failed"))
        if goes_on and saved.phase == "failed" and not fatal and not self.generation:
            require(set(phases) <= {"succeeded", "failed"}, "the verdict is right", phases)
            if not self.is_hopeless(status, phases.count("failed")):
                self.source.was_cut_short(status)
