"""The records of a simulated map that has no task: in memory, and small enough for ten million subtasks."""

from array import array
from collections import defaultdict
from functools import cache

from arraynode.core.jobs import COMMITTED, Attempt, Job, Outcome
from arraynode.core.spec import ArraySpec
from arraynode.executors import Ending
from arraynode.executors.table.records import JobLog, MapRecords, record_of
from arraynode.testing.tasks import error_record
from copilot.formats.records import Commit, Record

_COMMIT = Commit({})
_shared_error_record = cache(error_record)


class PackedRecords(MapRecords):
    """Records in memory. Pods write with `finish`, and the job table uses them as it does a prefix."""

    def __init__(self, spec: ArraySpec) -> None:
        super().__init__(spec)
        self._committed = array("i")
        # Errors are kept by attempt number, then index, since a tuple for each would slow garbage collection.
        self._errors: defaultdict[int, dict[int, Record | None]] = defaultdict(dict)

    def finish(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        if outcome is COMMITTED:
            if (lacking := attempt.index + 1 - len(self._committed)) > 0:
                self._committed += array("i", [-1]) * lacking
            self._committed[attempt.index] = max(attempt.number, self._committed[attempt.index])
        else:
            self._errors[attempt.number][attempt.index] = _shared_error_record(outcome)
        return outcome

    def _load(self, attempt: Attempt) -> Record | None:
        if attempt.index < len(self._committed) and self._committed[attempt.index] == attempt.number:
            return _COMMIT
        return self._errors[attempt.number].get(attempt.index)

    def _store(
        self, job: Job, attempt: Attempt, ending: Ending, log: JobLog | None, *, is_bare: bool
    ) -> None:
        self._errors[attempt.number][attempt.index] = record_of(ending, log)
