"""What every executor and every sink must do. Subclass a contract in a test module, and pytest runs it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

from attrs import evolve

from arraynode.core.jobs import Attempt, Job, JobReport, Stage, Verdict
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.executors import Executor
from arraynode.node import ArrayNode
from arraynode.sinks import AlreadyExists, AlreadyTerminal, Event, Sink


def expect(actual: object, expected: object) -> None:
    # `assert` is avoided, because pytest explains it only in test modules, and `python -O` drops it.
    if actual != expected:
        raise AssertionError(f"expected {expected!r}, got {actual!r}")


def until(holds: Callable[[], object], wait: Callable[[], None], tries: int) -> None:
    for _ in range(tries):
        if holds():
            return
        wait()
    raise AssertionError("the executor did not get there in time")


def _job(*indexes: int) -> Job:
    return Job(tuple(Attempt(index, 0) for index in indexes))


class ExecutorContract(ABC):
    """A subclass sets `self.executor` before each test, and fills in the four abstract methods."""

    executor: Executor
    patience = 1200
    """How many calls of `wait` a test allows for any one change."""

    @abstractmethod
    def spec(self, fates: Sequence[str]) -> ArraySpec:
        """Return a new map with its items staged. Item i does `fates[i]`: `succeed`, `fail` or `hang`."""

    @abstractmethod
    def wait(self) -> None:
        """Let a little time pass."""

    @abstractmethod
    def restart(self) -> None:
        """Replace `self.executor` with the one that a restarted host would make."""

    @abstractmethod
    def runs(self, spec: ArraySpec) -> list[int]:
        """Return the index of every attempt that really began, without asking the executor."""

    def test_a_job_is_listed_from_its_launch_until_its_release(self) -> None:
        spec, job = self._ready("succeed"), _job(0)
        self.executor.launch(spec, job, inherited=False)
        expect(list(self.executor.observe(spec).jobs), [job.key])
        expect(self._verdicts(spec, job), {0: Verdict.COMMITTED})
        self.wait()
        expect(list(self.executor.observe(spec).jobs), [job.key])
        self._release(spec, job)

    def test_a_failed_task_is_the_users_failure_and_has_a_cause(self) -> None:
        spec, job = self._ready("fail"), _job(0)
        self.executor.launch(spec, job, inherited=False)
        expect(self._verdicts(spec, job), {0: Verdict.USER})
        expect(bool(self._report(spec, job).outcomes[0].cause), True)
        self._release(spec, job)

    def test_repeated_calls_change_nothing(self) -> None:
        spec, job = self._ready("succeed"), _job(0)
        for inherited in (False, False, True):
            self.executor.launch(spec, job, inherited=inherited)
        self._verdicts(spec, job)
        self.executor.launch(spec, job, inherited=False)
        self.executor.stop(spec, job)
        expect((self._verdicts(spec, job), self.runs(spec)), ({0: Verdict.COMMITTED}, [0]))
        self._release(spec, job)
        self._release(spec, job)

    def test_a_stopped_attempt_does_not_commit(self) -> None:
        spec, job = self._ready("hang"), _job(0)
        self._start(spec, job, current=0)
        self.executor.stop(spec, job)
        expect(self._verdicts(spec, job), {0: Verdict.STOPPED})
        self._release(spec, job)

    def test_release_removes_a_job_that_still_runs(self) -> None:
        spec, job = self._ready("hang"), _job(0)
        self._start(spec, job, current=0)
        self._release(spec, job)

    def test_stopping_a_job_that_never_was_starts_nothing(self) -> None:
        spec, job = self._ready("succeed"), _job(0)
        self.executor.stop(spec, job)
        expect((self._verdicts(spec, job), self.runs(spec)), ({}, []))
        self._release(spec, job)

    def test_an_inherited_job_that_never_ran_is_run(self) -> None:
        spec, job = self._ready("succeed"), _job(0)
        self.executor.launch(spec, job, inherited=True)
        expect((self._verdicts(spec, job), self.runs(spec)), ({0: Verdict.COMMITTED}, [0]))
        self._release(spec, job)

    def test_a_commit_outlives_its_job_and_the_executor(self) -> None:
        spec, launched, stopped = self._ready("succeed", "succeed"), _job(0), _job(1)
        for job in (launched, stopped):
            self.executor.launch(spec, job, inherited=False)
            self._verdicts(spec, job)
            self._release(spec, job)
        self.restart()
        self._until(lambda: self.executor.observe(spec).ready)
        self.executor.launch(spec, launched, inherited=True)
        self.executor.stop(spec, stopped)
        for job in (launched, stopped):
            expect(self._verdicts(spec, job), {job.key.index: Verdict.COMMITTED})
            self._release(spec, job)
        expect(sorted(self.runs(spec)), [0, 1])

    def test_a_batch_goes_on_past_a_failure_and_not_past_a_stop(self) -> None:
        spec, job = self._ready("succeed", "fail", "hang", "succeed"), _job(0, 1, 2, 3)
        self._start(evolve(spec, batch=4), job, current=2)
        self.executor.stop(spec, job)
        expect(self._verdicts(spec, job), {0: Verdict.COMMITTED, 1: Verdict.USER, 2: Verdict.STOPPED})
        expect(sorted(self.runs(spec)), [0, 1, 2])
        self._release(spec, job)

    def test_maps_are_kept_apart(self) -> None:
        good, bad, job = self._ready("succeed"), self._ready("fail"), _job(0)
        self.executor.launch(good, job, inherited=False)
        expect(dict(self.executor.observe(bad).jobs), {})
        self.executor.launch(bad, job, inherited=True)
        for spec, verdict in ((good, Verdict.COMMITTED), (bad, Verdict.USER)):
            expect(self._verdicts(spec, job), {0: verdict})
            self._release(spec, job)

    def test_a_node_runs_a_map_on_it(self) -> None:
        spec = evolve(self._ready("succeed", "fail", "succeed"), retries=1, min_successes=2)
        node, status = ArrayNode(spec, executor=self.executor, clock=self.clock), Status.initial(spec)

        def is_done() -> bool:
            nonlocal status
            status = node.reconcile(status).status
            return status.done

        self._until(is_done)
        expect([each.phase.label for each in status.subtasks()], ["succeeded", "failed", "succeeded"])
        expect((status.phase, sorted(self.runs(spec))), (MapPhase.SUCCEEDED, [0, 1, 1, 2]))

    def clock(self) -> float:
        """Return the time on the clock that the executor's reports use."""
        return time.time()

    def _until(self, holds: Callable[[], object]) -> None:
        until(holds, self.wait, self.patience)

    def _ready(self, *fates: str) -> ArraySpec:
        spec = self.spec(fates)
        self._until(lambda: self.executor.observe(spec).ready)
        return spec

    def _report(self, spec: ArraySpec, job: Job) -> JobReport:
        return self.executor.observe(spec).jobs[job.key]

    def _start(self, spec: ArraySpec, job: Job, current: int) -> None:
        self.executor.launch(spec, job, inherited=False)
        self._until(lambda: self._report(spec, job).current == current and current in self.runs(spec))
        expect(self._report(spec, job).stage, Stage.RUNNING)

    def _verdicts(self, spec: ArraySpec, job: Job) -> dict[int, Verdict]:
        self._until(lambda: self._report(spec, job).stage is Stage.ENDED)
        return {index: outcome.verdict for index, outcome in self._report(spec, job).outcomes.items()}

    def _release(self, spec: ArraySpec, job: Job) -> None:
        self.executor.release(spec, job.key)
        self._until(lambda: job.key not in self.executor.observe(spec).jobs)


class SinkContract(ABC):
    """A subclass sets `self.sink` to an empty sink before each test, and fills in `held`."""

    sink: Sink

    @abstractmethod
    def held(self, uid: str, generation: int, index: int) -> tuple[MapPhase, Subtask]:
        """Return what the sink holds of a map's phase and of one of its subtasks."""

    def test_a_later_event_replaces_what_it_names_and_keeps_the_rest(self) -> None:
        retrying, other = Subtask(0, SubtaskPhase.RETRYING, 0, "evicted"), Subtask(1, SubtaskPhase.RUNNING, 0)
        self._send(1, retrying, other)
        expect(self.held("map", 0, 0), (MapPhase.RUNNING, retrying))
        self._send(7, succeeded := Subtask(0, SubtaskPhase.SUCCEEDED, 1))
        expect([self.held("map", 0, index)[1] for index in (0, 1)], [succeeded, other])

    def test_a_version_that_was_passed_already_exists_and_is_discarded(self) -> None:
        self._send(5, running := Subtask(0, SubtaskPhase.RUNNING, 0))
        for version in (5, 4):
            self._refused(AlreadyExists, version, MapPhase.RUNNING)
        expect(self.held("map", 0, 0), (MapPhase.RUNNING, running))

    def test_a_final_phase_never_changes(self) -> None:
        self._send(5)
        self._send(0, aborted := Subtask(0, SubtaskPhase.ABORTED, 0), phase=MapPhase.ABORTED)
        self._refused(AlreadyExists, 0, MapPhase.ABORTED)
        self._refused(AlreadyTerminal, 6, MapPhase.RUNNING)
        self._refused(AlreadyTerminal, 0, MapPhase.SUCCEEDED)
        expect(self.held("map", 0, 0), (MapPhase.ABORTED, aborted))

    def test_maps_and_generations_are_kept_apart(self) -> None:
        self._send(0, failed := Subtask(0, SubtaskPhase.FAILED, 0, "oom"), phase=MapPhase.FAILED)
        for uid, generation in (("map", 1), ("other", 0)):
            running = Subtask(0, SubtaskPhase.RUNNING, generation)
            self.sink.send(
                Event(uid=uid, generation=generation, phase=MapPhase.RUNNING, version=1, subtasks=(running,))
            )
            expect(self.held(uid, generation, 0), (MapPhase.RUNNING, running))
        expect(self.held("map", 0, 0), (MapPhase.FAILED, failed))

    def _send(self, version: int, *subtasks: Subtask, phase: MapPhase = MapPhase.RUNNING) -> None:
        self.sink.send(Event(uid="map", phase=phase, version=version, subtasks=subtasks))

    def _refused(self, answer: type[Exception], version: int, phase: MapPhase) -> None:
        with suppress(answer):
            self._send(version, Subtask(0, SubtaskPhase.SUCCEEDED, 9), phase=phase)
            raise AssertionError(f"version {version} of {phase.label} should raise {answer.__name__}")
