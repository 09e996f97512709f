"""What an executor that runs real commands must do, beyond keeping track of its jobs."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from typing import Any

from arraynode.core.jobs import Attempt, Job, Stage, Verdict
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.executors import Executor
from arraynode.hosting.host import Host
from arraynode.hosting.run import Run
from arraynode.node import ArrayNode
from arraynode.testing.contracts import expect, until
from copilot import storage
from copilot.formats import layout

_TEXTS = ["it's", '$(touch x) `id` "$HOME" $$', "two\nlines", " -n * ", "{{index}} \\ naïve ✓"]
_VALUES = {"int": -7, "float": 0.1, "bool": True, "str": "a b", "json": {"k": [1, None]}, "duration": 90.0}
_FIRST = Job((Attempt(0, 0),))


class TaskContract(ABC):
    """A subclass sets `self.executor` before each test, and fills in the three abstract methods.

    The tasks need `sh`, `cat`, `cp`, `seq` and `sleep`.
    """

    executor: Executor
    patience_seconds = 120.0
    """How long a test allows for any one change."""

    @abstractmethod
    def place(self, spec: ArraySpec) -> ArraySpec:
        """Return the spec with a real `output_prefix` for its bare name, and all else that it needs."""

    @abstractmethod
    def restart(self) -> None:
        """Replace `self.executor` with the one that a restarted host would make."""

    @abstractmethod
    def leftovers(self) -> Sized:
        """Return the test's tasks or pods that still exist, without asking the executor."""

    def test_typed_values_and_files_make_the_round_trip(self) -> None:
        script = "".join(f'cp "$ARRAYNODE_INPUTS/{name}" "$ARRAYNODE_OUTPUTS"; ' for name in _VALUES)
        types = {name: name for name in _VALUES}
        task = Task(
            command=["sh", "-c", script + "echo {{n}} > {{outputs.copy}}"],
            inputs=types | {"n": "int"},
            outputs=types | {"copy": "file"},
            constants=_VALUES,
        )
        outputs = self._outputs(self._spec(task, {"n": [10, 11]}))
        expect([storage.read_bytes(each.pop("copy")) for each in outputs], [b"10\n", b"11\n"])
        expect(outputs, [_VALUES] * 2)

    def test_a_missing_or_mistyped_output_fails_its_item(self) -> None:
        task = _task("test {{n}} = 0 || echo many > {{outputs.y}}", y="int")
        status = self._finished(self._spec(task, keep_going=True)).status
        expect(
            [each.cause for each in status.subtasks()], ["output 'y' is missing", "output 'y' is not an int"]
        )

    def test_stdout_is_kept_whole_however_long(self) -> None:
        printed = ["".join(f"{line}\n" for line in range(1, count + 1)) for count in (0, 1, 40_000)]
        for batch in (1, 3):
            spec = self._spec(_task("seq 1 {{n}}"), {"n": [0, 1, 40_000]}, batch=batch)
            expect([each["stdout"] for each in self._outputs(spec)] == printed, True)

    def test_each_failed_attempt_keeps_its_log_and_its_cause(self) -> None:
        task = _task('echo "said $ARRAYNODE_ATTEMPT"; echo "warned $ARRAYNODE_ATTEMPT" >&2; exit 3')
        run = self._finished(self._spec(task, {"n": [0]}, retries=1))
        expect(run.status.subtask(0).cause, "exit code 3")
        for attempt in (0, 1):
            expect(sorted(run.log(0, attempt=attempt).splitlines()), [f"said {attempt}", f"warned {attempt}"])

    def test_text_stays_text_in_placeholders_and_input_files(self) -> None:
        script = (
            'printf "%s|%s|%s|%s|" {{index}} "$ARRAYNODE_INDEX" {{text}} "$1"; cat "$ARRAYNODE_INPUTS/text"'
        )
        task = Task(command=["sh", "-c", script, "sh", "{{text}}"], inputs={"text": "str"})
        expect(
            [each["stdout"] for each in self._outputs(self._spec(task, {"text": _TEXTS}))],
            [f"{index}|{index}|{text}|{text}|{text}" for index, text in enumerate(_TEXTS)],
        )

    def test_a_timeout_ends_only_the_item_that_is_too_slow(self) -> None:
        spec = self._spec(_task("sleep {{n}}"), {"n": [600, 0]}, batch=2, timeout_seconds=2, min_successes=1)
        status = self._finished(spec).status
        expect(
            [(each.phase.label, each.cause) for each in status.subtasks()],
            [("failed", "timed out"), ("succeeded", "")],
        )

    def test_a_cause_that_every_item_shares_fails_the_map_at_once(self) -> None:
        task = Task(command=["no-such-program"], inputs={"n": "int"})
        status = self._finished(
            self._spec(task, {"n": range(20)}, parallelism=1, retries=3, keep_going=True)
        ).status
        expect(
            (status.phase, status.counts()[SubtaskPhase.FAILED], status.subtask(0).attempt),
            (MapPhase.FAILED, 1, 0),
        )

    def test_a_fatal_verdict_is_still_fatal_after_a_restart(self) -> None:
        spec = self._staged(self._spec(Task(command=["no-such-program"], inputs={"n": "int"})))
        expect(self._verdict(spec, inherited=False), Verdict.FATAL)
        self.restart()
        expect(self._verdict(spec, inherited=True), Verdict.FATAL)

    def test_a_damaged_record_is_no_commit_and_its_attempt_does_not_run_again(self) -> None:
        for damage in (
            b'{"version":1,"outp',
            b'{"version":1,"outputs":{},"uid":"other","index":0,"attempt":0}',
        ):
            spec = self._staged(self._spec(_task("echo 1 > {{outputs.y}}", y="int")))
            storage.write_bytes(url := layout.commit_url(str(spec.output_prefix), 0, 0), damage)
            expect((self._verdict(spec, inherited=True), storage.read_bytes(url)), (Verdict.SYSTEM, damage))

    def test_maps_of_one_uid_are_kept_apart_by_their_prefixes(self) -> None:
        specs = [self._spec(_task(f"echo {word}"), {"n": [0]}, uid="nightly") for word in ("first", "second")]
        with Host(self.executor) as one, Host(self.executor) as other:
            runs = [one.submit(specs[0]), other.submit(specs[1])]
            expect([run.wait(self.patience_seconds).phase for run in runs], [MapPhase.SUCCEEDED] * 2)
        expect([run.log(0) for run in runs], ["first\n", "second\n"])

    def test_a_retry_runs_the_mended_task(self) -> None:
        with Host(self.executor) as host:
            run = host.submit(self._spec(_task("exit 1"), {"n": [0]}))
            run.wait(self.patience_seconds)
            run.retry(task=_task("echo mended"))
            expect((run.wait(self.patience_seconds).phase, run.log(0)), (MapPhase.SUCCEEDED, "mended\n"))

    def test_nothing_is_left_after_an_abort(self) -> None:
        with Host(self.executor) as host:
            run = host.submit(self._spec(_task("sleep 600 & sleep 600")))
            self._until(lambda: run.status.counts()[SubtaskPhase.RUNNING] and len(self.leftovers()))
            run.abort()
            expect((run.wait(self.patience_seconds).phase, len(self.leftovers())), (MapPhase.ABORTED, 0))

    def _spec(self, task: Task, items: dict[str, Sequence[Any]] | None = None, **fields: Any) -> ArraySpec:
        name = f"map-{secrets.token_hex(4)}"
        return self.place(
            ArraySpec(name=name, task=task, items=items or {"n": [0, 1]}, output_prefix=name, **fields)
        )

    def _finished(self, spec: ArraySpec) -> Run:
        with Host(self.executor) as host:
            run = host.submit(spec)
            run.wait(self.patience_seconds)
        expect((dict(self.executor.observe(spec).jobs), len(self.leftovers())), ({}, 0))
        return run

    def _outputs(self, spec: ArraySpec) -> list[dict[str, Any]]:
        results = list(self._finished(spec).results())
        expect([result.error for result in results], [None] * spec.size)
        return [result.outputs or {} for result in results]

    def _staged(self, spec: ArraySpec) -> ArraySpec:
        node, status = ArrayNode(spec, executor=self.executor), Status.initial(spec)
        self._until(lambda: node.reconcile(status, slots=0).status.phase is MapPhase.RUNNING)
        return spec

    def _verdict(self, spec: ArraySpec, *, inherited: bool) -> Verdict:
        executor, key = self.executor, _FIRST.key
        self._until(lambda: executor.observe(spec).ready)
        executor.launch(spec, _FIRST, inherited=inherited)
        self._until(lambda: executor.observe(spec).jobs[key].stage is Stage.ENDED)
        verdict = executor.observe(spec).jobs[key].outcomes[0].verdict
        executor.release(spec, key)
        self._until(lambda: not executor.observe(spec).jobs)
        return verdict

    def _until(self, holds: Callable[[], object]) -> None:
        until(holds, lambda: time.sleep(0.01), int(self.patience_seconds * 100))


def _task(script: str, **outputs: str) -> Task:
    return Task(command=["sh", "-c", script], inputs={"n": "int"}, outputs=outputs)
