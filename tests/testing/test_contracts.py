"""The simulated pods and the sinks keep the same contracts as real ones."""

import time

import pytest

from arraynode import ArraySpec, Task
from arraynode.sinks.duplicates import DuplicateFilter
from arraynode.sinks.sqlite import SqliteSink
from arraynode.testing import ExecutorContract, MemorySink, SimulatedPods, SinkContract
from tests.storage.driving import stage


class TestSimulatedPods(ExecutorContract):
    def setup_method(self):
        self.fates, self.started = {}, []
        self.executor = SimulatedPods(lambda spec, index, _: self.fates[spec.uid][index], trace=self.trace)

    def trace(self, what, attempt):
        if what == "started":
            self.started.append(attempt.index)

    def spec(self, fates):
        name = f"map-{len(self.fates)}"
        self.fates[name] = fates
        return ArraySpec(name=name, size=len(fates))

    def wait(self):
        self.executor.tick(0.25)

    def clock(self):
        return self.executor.clock()

    def restart(self):
        self.executor.restart()

    def runs(self, spec):
        return self.started


class TestSimulatedPodsWithATask(TestSimulatedPods):
    @pytest.fixture(autouse=True, params=[({}, ""), ({"y": "int"}, ""), ({"y": "int"}, "memory://pods")])
    def opened(self, request, tmp_path):
        self.outputs, self.folder = request.param[0], f"{request.param[1]}{tmp_path}"
        self.restart()

    def spec(self, fates):
        name = super().spec(fates).name
        task = Task(command=["act"], inputs={"fate": "str"}, outputs=self.outputs)
        spec = ArraySpec(name=name, task=task, items={"fate": fates}, output_prefix=f"{self.folder}/{name}")
        stage(spec)
        return spec

    def restart(self):
        self.executor = SimulatedPods(
            lambda spec, index, _: "hang" if self.fates[spec.uid][index] == "hang" else "succeed",
            run=lambda spec, index, inputs: {"succeed": {"y": index}}[inputs["fate"]],
            trace=self.trace,
        )

    def wait(self):
        time.sleep(0.001)  # A node stages and gathers on other threads.
        super().wait()


class TestMemorySink(SinkContract):
    def setup_method(self):
        self.sink = self.memory = MemorySink()

    def held(self, uid, generation, index):
        reported = self.memory.of(uid, generation)
        return reported.phase, reported.subtask(index)


class TestDuplicateFilter(TestMemorySink):
    def setup_method(self):
        self.memory = MemorySink()
        self.sink = DuplicateFilter(self.memory)


class TestSqliteSink(SinkContract):
    @pytest.fixture(autouse=True)
    def open_sink(self, tmp_path):
        with SqliteSink(tmp_path / "events") as self.sink:
            yield

    def held(self, uid, generation, index):
        return self.sink.phase_of(uid, generation), self.sink.subtask_of(uid, index, generation)


def test_the_executor_contract_fails_an_executor_that_ignores_commit_records():
    contract = TestSimulatedPods()
    contract.setup_method()
    launch = contract.executor.launch
    contract.executor.launch = lambda spec, job, inherited: launch(spec, job, inherited=False)
    with pytest.raises(AssertionError, match=r"expected \[0, 1\], got \[0, 0, 1\]"):
        contract.test_a_commit_outlives_its_job_and_the_executor()
