"""The backend that makes a function's calls on any executor that runs commands.

Each job is one attempt of a command, under the job's own key. The command is the worker's program in a zip
file, its inputs are the function and the job's items, and its output is their answers.
"""

import io
import pickle
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import cloudpickle
from attrs import evolve

import arraynode
import copilot
from arraynode.core.jobs import OUT_OF_MEMORY, JobReport, Observation, Outcome, Stage, Verdict
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.core.task import Task
from arraynode.executors import Executor, Job, JobState, Submission, Traits, traits_of
from arraynode.executors.table.records import storage_failure
from arraynode.functions.backend import CallBackend, ListedJob
from arraynode.functions.calls import RETURNED, Calls
from arraynode.functions.worker import job as job_program
from arraynode.functions.worker.failures import failure
from arraynode.functions.worker.settings import Packed, Settings
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive
from copilot import storage
from copilot.formats import layout
from copilot.formats.calls import FAILURES, RESULTS, Kind, Message, decode, read_blocks
from copilot.formats.records import ErrorRecord
from copilot.formats.table import ItemTable, start_table
from copilot.job.checkpoints import PackedCheckpoint
from copilot.job.failures import Failure

_OTHER_PYTHON = 78
# Any Python must be able to run this far. Bytecode is not portable between minor versions.
_MAIN = """\
import sys
if sys.version_info[:2] != {version}:
    found = sys.version_info[:2]
    sys.stderr.write("the caller has Python %d.%d, and its jobs have Python %d.%d\\n" % ({version} + found))
    sys.exit({exit_code})
from {module} import main
main()
"""
_OUTAGE_SECONDS = 1.0
_SWEEP_SECONDS = 0.05
_UNREACHABLE_SECONDS = 30.0


def spec_of_jobs(spec: ArraySpec, root: str, python: str) -> ArraySpec:
    """The map of commands, under a prefix of its own in `root`."""
    prefix, inputs = storage.join(root, spec.uid), ("program", "function", "calls")
    task = Task(
        command=[python, *(f"{{{{{name}}}}}" for name in inputs), "{{outputs.answers}}"],
        inputs=dict.fromkeys(inputs, "file"),
        outputs={"answers": "file"},
        constants={name: storage.join(prefix, name) for name in inputs[:2]},
    )
    return evolve(spec, task=task, output_prefix=prefix, open=False, size=MAX_ITEMS, batch=1)


def sweep(executor: Executor, spec: ArraySpec) -> bool:
    """Remove all jobs of a map. Returns False if the executor stays out of reach."""
    last_seen = time.monotonic()
    while (seen := executor.observe(spec)).jobs or not seen.ready:
        if seen.ready and not seen.blocked:
            last_seen = time.monotonic()
        elif seen.refused or time.monotonic() > last_seen + _UNREACHABLE_SECONDS:
            return False
        for key in seen.jobs:
            executor.release(spec, key)
        time.sleep(_SWEEP_SECONDS)
    return True


class CommandBackend(CallBackend):
    traits = Traits()

    def __init__(
        self,
        calls: Calls,
        pack: Callable[[range], list[Packed]],
        settings: Settings,
        executor: Executor,
        spec: ArraySpec,
    ) -> None:
        super().__init__(calls)
        self._pack, self._settings, self._executor, self._spec = pack, settings, executor, spec
        self._task, self._prefix = task_and_prefix(spec)
        traits_of(executor).check(spec)

    def remove(self, jobs: Sequence[Submission]) -> None:
        for listed in filter(None, (self._jobs.get(job.name) for job in jobs)):
            listed.is_removed = True

    def work(self, seconds: float) -> bool:
        seen, before = self._observe(), self.poll()
        for name, listed in self._jobs.copy().items():
            report, waiting = seen.jobs.get(listed.job.key), seen.blocked
            try:
                if seen.ready and listed.is_removed and not report:
                    del self._jobs[name]
                elif seen.ready and listed.is_removed:
                    self._executor.release(self._spec, listed.job.key)
                elif seen.ready and listed.state.stage is not Stage.ENDED:
                    self._advance(listed, report)
            except storage.StorageUnavailable as error:
                waiting, seconds = error.reason, _OUTAGE_SECONDS
            except (PermissionError, storage.NoSuchBucket) as error:
                ending = storage_failure(error, self._prefix)
                raise ValueError(ending.cause if ending else str(error)) from error
            if waiting and listed.state.stage is not Stage.ENDED:
                listed.state = evolve(listed.state, waiting=waiting, blocks_map=True)
            if seconds == _OUTAGE_SECONDS:
                break
        if has_news := self.poll() != before:
            self.wake()
        time.sleep(seconds if seconds == _OUTAGE_SECONDS or not has_news else 0)
        return has_news

    def _observe(self) -> Observation:
        if (seen := self._executor.observe(self._spec)).refused and not seen.ready:
            raise RuntimeError(f"the function cannot run on this executor: {seen.blocked}")
        return seen

    def _advance(self, listed: ListedJob, report: JobReport | None) -> None:
        job = listed.job
        if listed.inherited:
            storage.note_login_has_worked(self._prefix)
        command = Job((job.key,), job.spot, job.memory_doublings, job.started, job.follows_success)
        if report and report.stage is Stage.ENDED:
            if ending := report.outcomes.get(job.key.index):
                self._collect(listed, ending)
            listed.state = JobState(Stage.ENDED, outcomes=self._outcomes(listed))
        elif listed.is_cancelled and (report or listed.inherited):
            self._executor.stop(self._spec, command)
        elif report:
            current = job.key.index if report.stage is Stage.RUNNING else None
            listed.state = JobState(report.stage, report.since, report.waiting, current=current, outcomes={})
        elif listed.is_cancelled or not any(self._unanswered(job)):
            listed.state = JobState(Stage.ENDED, outcomes=self._outcomes(listed))
        elif not self._calls.is_paused(job.indexes):
            self._store_calls(job)
            self._executor.launch(self._spec, command, inherited=listed.inherited)

    def _store_calls(self, job: Job) -> None:
        calls: dict[int, tuple[int, Packed]] = {}
        for run, attempt in self._unanswered(job):
            while run:
                items = self._pack(run)
                calls |= {index: (attempt, item) for index, item in enumerate(items, run.start)}
                run = run[len(items) :]
        url = storage.join(self._prefix, "calls", str(job.key.index))
        storage.write_bytes(url, pickle.dumps(calls))
        self._table.add({job.key.index: {"calls": url}})

    @cached_property
    def _table(self) -> ItemTable:
        constants = self._task.constants
        storage.write_bytes(constants["program"], _program())
        storage.write_bytes(constants["function"], pickle.dumps(self._settings))
        return start_table(self._prefix, self._task.signature.inputs, constants)

    def _collect(self, listed: ListedJob, ending: Outcome) -> None:
        """Answers stand. If the command failed, the first call that has none ended as it did."""
        calls, job = self._calls, listed.job
        is_whole, numbers = ending.verdict is Verdict.COMMITTED, dict(job.attempts)
        detail = "its answers are missing or damaged" if is_whole else self._detail(job, ending)
        if ending.verdict is Verdict.FATAL or ending.cause == f"exit code {_OTHER_PYTHON}":
            raise RuntimeError(f"the function cannot run on this executor: {detail}")
        messages = [each for each in self._messages(job, is_whole) if self._is_new(each, numbers)]
        # The kernel may kill only the worker, and the job then goes on with the other calls.
        killed = [each for each in messages if each.kind == Kind.DIED and ending == OUT_OF_MEMORY]
        calls.take(each for each in messages if each not in killed)
        left = sorted(numbers.keys() - self._outcomes(listed).keys())
        for index in [each.index for each in killed] or left[:1]:
            if ending.verdict is not Verdict.STOPPED:
                error = ChildProcessError(f"its job ended: {detail}")
                calls.take(
                    [failure(Kind.DIED, index, numbers[index], error, "" if is_whole else ending.cause)]
                )
            # `retry_on` has its say only where a retry would be spent.
            if ending.verdict is not Verdict.USER or ending == OUT_OF_MEMORY:
                calls.unreported[index] = Outcome(Verdict.SYSTEM, detail) if is_whole else ending

    def _is_new(self, message: Message, numbers: dict[int, int]) -> bool:
        """A checkpoint may be an earlier attempt's, and an earlier caller may have taken these answers."""
        if message.kind in FAILURES:
            return numbers.get(message.index) == message.attempt
        return message.kind not in RESULTS or self._calls.states[message.index] != RETURNED

    def _detail(self, job: Job, ending: Outcome) -> str:
        with suppress(ValueError), Archive(self._prefix, self._spec.uid) as archive:
            if isinstance(record := archive.record(*job.key), ErrorRecord) and record.message:
                return (
                    record.message if ending.cause in record.message else f"{ending.cause}: {record.message}"
                )
        return ending.cause

    def _messages(self, job: Job, is_whole: bool) -> list[Message]:
        prefix, (index, number) = self._prefix, job.key
        with tempfile.TemporaryDirectory() as scratch, suppress(FileNotFoundError, Failure):
            if is_whole:
                url = storage.join(
                    layout.attempt_prefix(prefix, index, number), layout.OUTPUTS_FOLDER, "answers"
                )
            elif storage.is_local(prefix):
                url = storage.join(layout.checkpoint_folders(prefix), str(index), job_program.ANSWERS)
            else:
                (checkpoint := PackedCheckpoint(prefix, self._spec.uid, index, number, scratch)).restore()
                url = storage.join(checkpoint.folder, job_program.ANSWERS)
            blocks = read_blocks(io.BytesIO(storage.read_bytes(url)))
            return [message for _, data in blocks for message in decode(data)[0]]
        return []


def _program() -> bytes:
    """Our own source and cloudpickle's, so that an image needs neither."""
    main = _MAIN.format(version=sys.version_info[:2], exit_code=_OTHER_PYTHON, module=job_program.__name__)
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", main)
        for folder in (Path(package.__path__[0]) for package in (arraynode, copilot, cloudpickle)):
            for file in folder.rglob("*.py"):
                archive.writestr(str(file.relative_to(folder.parent)), file.read_bytes())
    return data.getvalue()
