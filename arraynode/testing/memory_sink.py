"""A sink in memory that keeps flyteadmin's version rules."""

from array import array

from attrs import Factory, define

from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.status import Subtask
from arraynode.sinks import Event, check_order


@define
class Reported:
    """What the sink has been told of one generation of one map."""

    generation: int = 0
    phase: MapPhase = MapPhase.PENDING
    version: int = -1
    reason: str = ""
    _phases: bytearray = Factory(bytearray)
    _attempts: "array[int]" = Factory(lambda: array("I"))
    _causes: dict[int, str] = Factory(dict)

    def subtask(self, index: int) -> Subtask:
        if not 0 <= index < len(self._phases):
            return Subtask(index, SubtaskPhase.PENDING, 0)
        phase = SubtaskPhase(self._phases[index])
        return Subtask(index, phase, self._attempts[index], self._causes.get(index, ""))

    def take(self, event: Event) -> None:
        check_order(event, self.phase, self.version)
        self.phase, self.version, self.reason = event.phase, event.version, event.reason
        growth = max((subtask.index + 1 for subtask in event.subtasks), default=0) - len(self._phases)
        if growth > 0:
            self._phases.extend(bytes(growth))
            self._attempts.extend(bytes(growth))
        for index, phase, attempt, cause in event.subtasks:
            self._phases[index], self._attempts[index] = phase._value_, attempt
            if cause:
                self._causes[index] = cause
            else:
                self._causes.pop(index, None)


class MemorySink:
    """A sink whose `phase`, `version` and `subtask` are those of the last event's map and generation. `of`
    gives any other.
    """

    def __init__(self) -> None:
        self._reported: dict[tuple[str, int], Reported] = {}
        self._latest = Reported()

    def send(self, event: Event) -> None:
        reported = self.of(event.uid, event.generation)
        reported.take(event)
        self._latest = reported

    def of(self, uid: str, generation: int = 0) -> Reported:
        return self._reported.setdefault((uid, generation), Reported(generation))

    @property
    def generation(self) -> int:
        return self._latest.generation

    @property
    def phase(self) -> MapPhase:
        return self._latest.phase

    @property
    def version(self) -> int:
        return self._latest.version

    def subtask(self, index: int) -> Subtask:
        return self._latest.subtask(index)
