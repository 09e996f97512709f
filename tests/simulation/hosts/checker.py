"""Checks two hosts from the outside: by their requests, the files that these leave, and what the pods do."""

import json
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from tests.simulation import bucket
from tests.simulation.checker import require

ACTS = {"launch", "stop", "release", "create", "write", "remove"}
REQUEST_FILE = ".host/request.json"


class SentRequest(NamedTuple):
    host: Any
    verb: str
    target: Any
    term: int
    """The host's term when the request was sent, or 0 for a request that any host may make."""


def is_lease(target):
    return isinstance(target, str) and target.endswith(".lease")


class HostsChecker:
    """Terms are counted in the order in which their lease files were created, whatever those are called."""

    def __init__(self, spec, fate):
        self.spec, self.fate, self.files = spec, fate, bucket.files(bucket.PREFIX)
        self.saved = None
        self.may_abort, self.most_at_once = False, spec.parallelism
        self.late = Counter()
        """The requests that were sent in one term and landed in a later one."""
        self.excused = Counter()
        """What came of the known limits."""
        self.aborted_alone = set()
        """The stores whose map was aborted before it had begun there, with the prefix out of reach."""
        self._terms, self._created, self._begun = {}, 0, 0
        self._own_lease = {}
        self._is_landing_late, self._late_pods, self._repeats = False, set(), set()
        self._launched, self._alive, self._endings = set(), set(), defaultdict(dict)
        self._successes, self._done = {}, {}

    # Who acts.

    def sent(self, host, verb, target):
        if verb not in ACTS or (verb, target) == ("write", REQUEST_FILE):
            return SentRequest(host, verb, target, 0)
        if is_lease(target) and (verb == "create" or (verb, target) == ("write", self._own_lease.get(host))):
            return SentRequest(host, verb, target, 0)
        term = self._terms.get(host, 0)
        require(term, "only a host that has taken a lease acts", host, verb, target)
        require(term >= self._begun, "no host acts once another's term has begun", host, verb, target)
        self._begun = term
        return SentRequest(host, verb, target, term)

    def land(self, request, effect):
        host, verb, target, term = request
        self._is_landing_late = 0 < term < self._begun
        if self._is_landing_late:
            self.late[verb] += 1
        result = effect()
        if verb == "create" and is_lease(target):
            self._created += 1
            self._terms[host], self._own_lease[host] = self._created, target
        return result

    # What runs.

    def pod_event(self, what, attempt):
        index, number = attempt
        if what == "created" and self._is_landing_late:
            self._created_late(attempt)
        elif attempt in self._repeats:
            return
        elif what == "created":
            require(attempt not in self._launched, "no attempt is launched twice", attempt)
            require("committed" not in self._endings[index].values(), "a success never runs again", attempt)
            require(all(each.index != index for each in self._alive), "an item has one live attempt", attempt)
            self._launched.add(attempt)
            self._alive.add(attempt)
            require(len(self._alive) <= self.most_at_once, "the parallelism holds", self._alive)
        elif what == "ended":
            self._alive.discard(attempt)
        elif what not in ("started", "deleted"):
            self._endings[index][number] = what

    def _created_late(self, attempt):
        """A late pod may repeat an attempt, exceed the parallelism, and outlast the map."""
        self._late_pods.add(attempt)
        if attempt in self._launched:
            self._repeats.add(attempt)
            self.excused["an attempt was launched twice"] += 1
        self._launched.add(attempt)

    # What is saved.

    def status_saved(self, store, saved, *, is_cut_off):
        self.saved = status = saved.status
        if done := self._done.get(store):
            require(shown(status) == done, "a final status never changes", done, status)
        elif status.done:
            self._done[store] = shown(status)
            if is_cut_off and saved.abort_reason and not status.has_begun:
                self.aborted_alone.add(store)
                self.excused["an abort reached no other store"] = 1
        if status.phase.label == "aborted":
            require(self.may_abort, "the verdict is right", status)
        for index, phase, number, cause in status.subtasks():
            endings = self._endings[index]
            if phase.label == "succeeded":
                require(endings.get(number) == "committed", "a success was committed", index, number)
                self._successes[store, index] = number
            else:
                require((store, index) not in self._successes, "a saved success is never lost", index, status)
            for each in range(number + (phase.label in ("retrying", "failed"))):
                is_at_fault = endings.get(each) in ("user", "system")
                require(is_at_fault, "no item is blamed for a takeover", index, each, endings, cause)

    def finished(self, hosts, pods):
        statuses = [host.saved.status for host in hosts]
        require(all(each.done for each in statuses), "the map ends", statuses)
        in_touch = [host.saved.status for host in hosts if host.store not in self.aborted_alone]
        first, *others = in_touch or statuses[:1]
        require(all(shown(each) == shown(first) for each in others), "both hosts show one status", statuses)
        left = {pod.job.key for pod in pods.values()}
        require(left <= self._late_pods, "no job is left", left)
        if left:
            self.excused["a job was left"] = 1
        expected = [self._end_by_fate(index) for index in range(self.spec.size)]
        has_failure = any(phase == "failed" for phase, _ in expected)
        if first.phase.label != "aborted":
            verdict = "failed" if has_failure else "succeeded"
            require(first.phase.label == verdict, "the verdict is right", first, expected)
        may_cut_short = first.phase.label == "aborted" or (has_failure and not self.spec.keep_going)
        for subtask, end in zip(first.subtasks(), expected, strict=True):
            phase = subtask.phase.label
            is_late = (subtask.index, subtask.attempt) in self._late_pods - self._repeats
            if "committed" in self._endings[subtask.index].values() and not (is_late and may_cut_short):
                require(phase == "succeeded", "a committed success is never lost", subtask)
            is_cut_short = may_cut_short and phase not in ("succeeded", "failed")
            require(
                is_cut_short or (phase, subtask.attempt) == end, "each item ends by its fate", subtask, end
            )
        if self.spec.task:
            self._check_files(first)

    def _end_by_fate(self, index):
        left = {"fail": self.spec.retries, "evict": self.spec.system_retries}
        for number in range(99):
            if (fate := self.fate(index, number).replace("hang", "evict")) == "succeed":
                return "succeeded", number
            left[fate] -= 1
            if left[fate] < 0:
                return "failed", number
        raise AssertionError("the budgets are small")

    def _check_files(self, status):
        successes = [each for each in status.subtasks() if each.phase.label == "succeeded"]
        for each in successes:
            name = f"{each.index}/{each.attempt}/outputs.json"
            require(name in self.files, "a committed success is never lost", name)
        if status.phase.label == "succeeded":
            require("results.jsonl" in self.files, "the results are gathered")
            outputs = [json.loads(line)["outputs"] for line in self.files["results.jsonl"].splitlines()]
            require(
                outputs == [{"y": f"of {100 + each.index}"} for each in successes], "the results are right"
            )


def shown(status):
    """All that a user sees of a status."""
    return status.phase, status.done, status.reason, list(status.subtasks())
