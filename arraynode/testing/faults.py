"""Fault injection: wrappers that make a store, an executor or a sink misbehave as real ones do."""

import enum
import json
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from attrs import evolve

from arraynode.core.jobs import Attempt, Job, JobReport, Observation, Stage
from arraynode.core.spec import ArraySpec
from arraynode.executors import Executor, traits_of
from arraynode.sinks import Event, Sink


class Fault(enum.Enum):
    SAVE_LOST = enum.auto()
    SAVE_UNCONFIRMED = enum.auto()
    """The save lands, and is reported lost."""
    STALE_READ = enum.auto()
    CALL_LOST = enum.auto()
    """A launch, stop or release raises, and did not happen."""
    CALL_UNCONFIRMED = enum.auto()
    LATE_REPORTS = enum.auto()
    """An observation has earlier reports of its jobs, so that they come late, twice and out of order."""
    NOT_READY = enum.auto()
    SINK_DOWN = enum.auto()
    SINK_UNCONFIRMED = enum.auto()
    CRASH = enum.auto()
    """The host dies just before or just after an effect."""


class Crash(BaseException):
    """The host died. Catch it, and go on with a new node and a fresh read."""


class Faults:
    """Decides when a fault strikes: when it is armed, and at random at `rate`."""

    def __init__(self, rate: float = 0.0, seed: int = 0, kinds: Iterable[Fault] = Fault) -> None:
        self.random = Random(seed)
        self._rates = dict.fromkeys(kinds, rate)
        self._armed: dict[Fault, list[bool]] = {}

    def arm(self, fault: Fault, times: int = 1, after: int = 0) -> None:
        """Let `after` chances pass, then strike at the next `times`."""
        self._armed[fault] = [False] * after + [True] * times

    def stop(self) -> None:
        self._rates.clear()
        self._armed.clear()

    def strikes(self, fault: Fault) -> bool:
        if script := self._armed.get(fault):
            return script.pop(0)
        return self.random.random() < self._rates.get(fault, 0)

    def around(self, effect: Callable[[], None], lost: Fault, unconfirmed: Fault) -> None:
        self._before_or_after(lost)
        effect()
        self._before_or_after(unconfirmed)

    def _before_or_after(self, fault: Fault) -> None:
        if self.strikes(Fault.CRASH):
            raise Crash
        if self.strikes(fault):
            raise ConnectionError(f"injected fault: {fault.name}")


class FaultyStore:
    """Keeps one status as JSON, with compare-and-swap saves."""

    def __init__(self, initial: dict[str, Any], faults: Faults) -> None:
        self._history = [json.dumps(initial)]
        self._faults = faults

    def read(self, *, fresh: bool = False) -> tuple[int, dict[str, Any]]:
        """Return a token for `save`, and a status that was saved at some time: the latest, if `fresh`."""
        token = len(self._history) - 1
        if not fresh and self._faults.strikes(Fault.STALE_READ):
            token = self._faults.random.randint(0, token)
        return token, json.loads(self._history[token])

    def save(self, token: int, saved: dict[str, Any]) -> None:
        """Save a status. Raises ConnectionError if the token is stale, or if the save is or seems lost."""
        if token != len(self._history) - 1:
            raise ConnectionError("the status changed since it was read")
        text = json.dumps(saved)
        self._faults.around(lambda: self._history.append(text), Fault.SAVE_LOST, Fault.SAVE_UNCONFIRMED)


class FaultyExecutor:
    def __init__(self, executor: Executor, faults: Faults) -> None:
        self.traits = traits_of(executor)
        self._executor = executor
        self._faults = faults
        self._history: dict[str, dict[Attempt, list[JobReport]]] = {}

    def observe(self, spec: ArraySpec) -> Observation:
        seen = self._executor.observe(spec)
        before = self._history.get(spec.uid, {})
        history = {key: before.get(key, [JobReport(Stage.QUEUED)]) for key in seen.jobs}
        for key, reports in history.items():
            if reports[-1] != seen.jobs[key]:
                reports.append(seen.jobs[key])
        self._history[spec.uid] = history
        if self._faults.strikes(Fault.NOT_READY):
            return Observation(ready=False)
        if self._faults.strikes(Fault.LATE_REPORTS):
            return evolve(seen, jobs={key: self._faults.random.choice(history[key]) for key in history})
        return seen

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        self._call(lambda: self._executor.launch(spec, job, inherited=inherited))

    def stop(self, spec: ArraySpec, job: Job) -> None:
        self._call(lambda: self._executor.stop(spec, job))

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        self._call(lambda: self._executor.release(spec, key))

    def _call(self, effect: Callable[[], None]) -> None:
        self._faults.around(effect, Fault.CALL_LOST, Fault.CALL_UNCONFIRMED)


class FaultySink:
    def __init__(self, sink: Sink, faults: Faults) -> None:
        self._sink = sink
        self._faults = faults

    def send(self, event: Event) -> None:
        self._faults.around(lambda: self._sink.send(event), Fault.SINK_DOWN, Fault.SINK_UNCONFIRMED)
