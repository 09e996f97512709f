"""A pod as the place of an attempt: folders in the shared volume, and the wrapper as the way to spawn."""

import itertools
import os
import time
from functools import partial
from typing import Literal

from copilot import storage
from copilot.command.placeholders import SLOT
from copilot.formats import layout
from copilot.formats.records import Record, Span
from copilot.job import failures
from copilot.job.control import JobControl, Stopped
from copilot.job.failures import Failure
from copilot.job.logs import Log
from copilot.job.resident import Sinks
from copilot.job.steps import Steps
from copilot.job.workplace import Execution, Workplace
from copilot.pod.channel import SlotReport
from copilot.pod.pod import PodLife
from copilot.pod.resident import PYTHON, WrappedResident
from copilot.pod.workspace import UnpackedCheckpoint, Workspace, WrappedCheckpoint
from copilot.pod.wrapped_task import WrappedTask

_MAX_ARGUMENT_BYTES = 128 << 10


class PodWorkplace(Workplace):
    small_log_bytes = 4 << 10

    def __init__(self, pod: PodLife) -> None:
        super().__init__(pod.plan.prefix, pod.plan.uid, pod.plan.folder)
        self.pod = pod
        self.spares: dict[int | None, Workspace] = {}
        """The folders that each slot's last attempt left fit for the next."""
        self.looked_up: set[int] = set()
        """The items that may have begun before. Any other has no checkpoint at its first attempt."""
        self._numbers = itertools.count()

    def execution(self, control: JobControl, steps: Steps, index: int, attempt: int) -> Execution:
        plan = self.pod.plan
        space = Workspace(plan, f"{plan.folder}/{next(self._numbers)}", self.spares.pop(control.slot, None))
        return _WrappedExecution(self, control, steps, index, attempt, space)

    def record(self, index: int, attempt: int) -> Record | None:
        self.looked_up.add(index)
        return super().record(index, attempt)

    def discard_checkpoint(self, index: int) -> None:
        """Leave the file, since removing it would take a request for each item that has committed."""


class _WrappedExecution(Execution):
    checkpoint: WrappedCheckpoint

    def __init__(
        self,
        place: PodWorkplace,
        control: JobControl,
        steps: Steps,
        index: int,
        number: int,
        space: Workspace,
    ) -> None:
        self._place, self._control, self._steps, self._space = place, control, steps, space
        self._plan, self._index, self._number = place.pod.plan, index, number
        self.inputs, self.outputs = space.inputs, space.outputs
        kind = UnpackedCheckpoint if steps.function else WrappedCheckpoint
        self.checkpoint = kind(place.prefix, place.uid, index, number, space.folder)
        self.checkpoint.may_exist = number > 0 or index in place.looked_up
        self._logs = {
            name: [
                Log(place.small_log_bytes, partial(self._locate, name, each)) for each in ("stdout", "stderr")
            ]
            for name in self._plan.containers
        }
        self.stdout, self.stderr = self._logs[self._plan.containers[0]]
        self._can_be_spare = False

    def clear_folders(self) -> None:
        self._space.clear_inputs()

    def run(self, argv: list[str]) -> int:
        self._write_orders(argv)
        if self._control.is_stopped:
            raise Stopped
        sinks = {container: [log.write for log in logs] for container, logs in self._logs.items()}
        task, started_at = WrappedTask(self._place.pod, self._control, self._space, sinks), time.time()
        self._place.pod.begun.add(self._control.slot)
        self._control.note_running(self._index, started_at)
        try:
            failed = task.run()
        except TimeoutError:
            raise failures.of_timeout(self._control.timeout_seconds() or 0, self.stderr.tail) from None
        finally:
            self.span = task.measured(Span.since(started_at))
            self.checkpoint.is_in_use = not task.has_ended
            self._control.note_not_running()
            for log in itertools.chain(*self._logs.values()):
                log.close()
        if failed and failed[0] == self._plan.containers[0] and failed[1].how == "out-of-memory":
            # Only the control can tell whether another slot's task may have been the one that was killed.
            self._place.pod.memory_kills += 1
            return failed[1].code
        if failed:
            raise self._failure_of(*failed)
        self._can_be_spare = task.is_quiet and not self._steps.outputs and self._space.is_as_new()
        return 0

    def spawn_python(self, arguments: list[str], folder: str, sinks: Sinks) -> WrappedResident:
        space = Workspace(self._plan, f"{folder}/wrapper", None)
        space.write_resident_orders([PYTHON, *arguments, folder], self._slot_variables())
        resident = WrappedResident(self._place.pod, self._control, space, {self._plan.containers[0]: sinks})
        resident.start()
        return resident

    def note_call(self) -> None:
        os.mkdir(self.outputs)
        self._place.pod.begun.add(self._control.slot)

    def may_have_outputs(self) -> bool:
        return not self._can_be_spare

    def close(self) -> None:
        self._place.pod.begun.discard(self._control.slot)
        if self._can_be_spare and not (self.stdout.is_big or self.stderr.is_big):
            self._place.spares[self._control.slot] = self._space
        else:
            self._space.remove()

    def _slot_variables(self) -> dict[str, str]:
        slot = str(self._control.slot)
        return {name: text.replace(SLOT, slot) for name, text in self._plan.slot_variables.items()}

    def _write_orders(self, argv: list[str]) -> None:
        index, of_slot = self._index, self._slot_variables()
        variables = {
            "ARRAYNODE_INDEX": index,
            "ARRAYNODE_ATTEMPT": self._number,
            "FLYTE_K8S_ARRAY_INDEX": index,
        }
        try:
            if any(len(os.fsencode(word)) >= _MAX_ARGUMENT_BYTES for word in argv):
                raise failures.of_long_command("read $ARRAYNODE_INPUTS")
            self._space.write_orders(argv, variables, of_slot, self._steps.output_folders, self.checkpoint)
        except ValueError as error:
            raise failures.of_value(error) from error

    def _failure_of(self, container: str, report: SlotReport) -> Failure:
        is_task, tail = container == self._plan.containers[0], self._logs[container][1].tail
        whose = "" if is_task else f"container {container!r}: "
        if report.how == "not-found":
            program = self._plan.command[0]
            return (
                failures.of_program(program, tail)
                if is_task
                else Failure("fatal", f"{whose}command not found")
            )
        if report.how == "out-of-memory":
            return Failure("user", f"{whose}out of memory", tail)
        failure = (
            failures.of_exit(report.code, tail) if report.how == "exited" else failures.of_cut_result(tail)
        )
        return Failure(failure.record.verdict, whose + failure.record.cause, failure.record.message)

    def _locate(self, container: str, stream: Literal["stdout", "stderr"]) -> tuple[str, str]:
        url = layout.log_url(self._place.prefix, self._index, self._number, stream)
        if container != self._plan.containers[0]:
            # Only the end of another container's output is kept, for the record of its failure.
            return os.devnull, url
        return storage.local_path(url) if self._place.is_local else f"{self._space.folder}/{stream}", url
