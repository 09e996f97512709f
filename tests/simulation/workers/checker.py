"""Checks the promises of a map on workers from what the workers did and what was saved."""

from collections import Counter

from arraynode.core.jobs import OUT_OF_MEMORY, Attempt
from copilot import storage
from copilot.formats import layout
from copilot.formats.entries import COMMITTED
from tests.simulation.checker import FINAL, IN_FLIGHT, Seen, require
from tests.simulation.workers.cluster import value_of


class WorkerChecker:
    def __init__(self, world):
        self.world, self.saved, self.generation = world, Seen(), 0
        self.most_workers, self.late = world.spec.parallelism, set()
        self.committed, self.lost_commits, self.recorded_ends = {}, set(), set()
        """What a lost worker commits may count, and need not."""
        self.user_faults, self.system_faults, self.kills, self.hopeless = (
            Counter(),
            Counter(),
            Counter(),
            set(),
        )
        self.failed_starts = 0
        """An item that waits may pay for a worker that never ran any."""

    def others(self, worker):
        return [each for each in self.world.cluster.workers if each is not worker and each.is_alive]

    def created(self, worker, *, is_late):
        if is_late:
            self.late.add(worker)
        counted = [each for each in self.others(worker) if not (each.is_lost or each in self.late)]
        require(is_late or len(counted) < self.most_workers, "parallelism", worker.number)

    def orders_followed(self, worker):
        held = worker.held()
        for other in self.others(worker):
            require(not held & other.held(), "an item has one worker", worker.number, other.number)

    def started(self, worker, attempt):
        running = [each for other in self.others(worker) if not other.is_lost for each in other.running]
        if worker.is_lost:
            return
        require(attempt.index not in [each.index for each in running], "one live attempt", attempt)
        require(attempt.index not in self.committed, "a commit is never run again", attempt)
        require(attempt not in self.recorded_ends, "a recorded attempt is never run again", attempt)
        phase, number = self.saved.subtask(attempt.index)
        require(phase in IN_FLIGHT and number == attempt.number, "launch only what is saved", attempt, phase)
        doublings = worker.job.memory_doublings
        require(doublings <= self.kills[attempt.index], "only a kill earns more memory", attempt)

    def reported(self, worker, report):
        for entry in report.entries:
            self.recorded(worker, entry)

    def recorded(self, worker, entry):
        attempt = Attempt(entry.index, entry.number)
        if entry.verdict in ("", "stopped") or attempt in self.recorded_ends:
            return
        if not worker.is_lost:
            self.recorded_ends.add(attempt)
        if entry.verdict == COMMITTED and worker.is_lost:
            self.lost_commits.add(attempt)
        elif entry.verdict == COMMITTED:
            self.committed[entry.index] = entry.number
        elif entry.verdict == "permanent":
            self.hopeless.add(entry.index)
        else:
            self.user_faults[entry.index] += 1
            self.kills[entry.index] += entry.cause == OUT_OF_MEMORY.cause

    def worker_ended(self, worker, ending, culprit):
        """If an attempt killed the worker, no other may pay. Otherwise only one that had it alone may."""
        running = list(worker.stored.running) if worker.stored else []
        payers = [culprit] if culprit else running if len(running) == 1 else []
        for index, _ in payers:
            is_kill = bool(ending and ending.cause == OUT_OF_MEMORY.cause)
            self.kills[index] += is_kill
            self.user_faults[index] += is_kill
            self.system_faults[index] += 1
        self.failed_starts += not (worker.stored and worker.stored.seconds_each)

    def lost(self):
        self.failed_starts += 1

    def status_saved(self, status):
        subtasks = list(status.subtasks())
        if status.generation != self.generation:
            kept = {index: state for index, state in self.saved.subtasks.items() if state[0] == "succeeded"}
            self.generation, self.saved = status.generation, Seen(subtasks=kept)
            self.saved.update(status.phase.label, subtasks, "status")
        newly = [each for each in subtasks if each.phase.label != self.saved.subtask(each.index)[0]]
        self.saved.update(status.phase.label, subtasks, "status")
        for subtask in newly:
            self.check_end(subtask)

    def check_end(self, subtask):
        index, phase, spec = subtask.index, subtask.phase.label, self.world.spec
        if phase == "succeeded":
            is_commit = self.committed.get(index) == subtask.attempt or subtask[::2] in self.lost_commits
            require(is_commit, "a success is that item's commit", subtask)
        elif phase in ("failed", "aborted", "retrying", "pending"):
            require(index not in self.committed, "no commit is lost", subtask)
        if phase == "failed" and subtask.cause == "aborted":
            require(index in self.world.aborted, "only the user aborts an item", subtask)
            live = [each for each in self.others(None) if not each.is_lost]
            held = {attempt.index for worker in live for attempt in worker.held()}
            require(index not in held, "an aborted item has ended", subtask)
        elif phase == "failed":
            lost = sum(index in {i for i, _ in each} for each in self.world.held_by_lost())
            system = self.system_faults[index] + self.failed_starts + lost
            spent = self.user_faults[index] > spec.retries or system > spec.system_retries
            require(spent or index in self.hopeless, "a failure has spent its budget", subtask)

    def finished(self, status, results):
        prefix = self.world.spec.output_prefix
        require(status.done, "the map finishes", status.phase, list(status.subtasks()))
        left = [each.number for each in self.world.cluster.listed.values() if not each.is_lost]
        require(not left and not status.live, "nothing is left", left, status.live)
        require(not storage.names_in(layout.orders_folder(prefix)), "nothing is left", "orders")
        phases = [self.saved.subtask(index)[0] for index in range(status.size)]
        require(set(phases) <= FINAL | {"pending"}, "the map finishes", phases)
        require(all(phases[index] == "succeeded" for index in self.committed), "no commit is lost", phases)
        for index, result in enumerate(results if status.has_begun else ()):
            require((result.index, result.phase.label) == (index, phases[index]), "results in order", result)
            if phases[index] == "succeeded":
                [value] = result.outputs.values()
                expected = value_of(Attempt(index, self.saved.subtask(index)[1]))
                require(value == expected, "a result is its own", result)
        justified = {
            "succeeded": set(phases) <= {"succeeded"},
            "failed": "failed" in phases,
            "aborted": self.world.was_aborted,
        }
        require(justified[self.saved.phase], "the verdict is right", self.saved.phase, phases)
