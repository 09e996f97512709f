"""Both contracts, for an executor whose tasks are processes of this machine."""

import os
import time

import psutil
import pytest
from attrs import evolve

from arraynode import ArrayNode, ArraySpec, MapPhase, Status, Task
from arraynode.testing import ExecutorContract, TaskContract
from tests.waiting import until

SCRIPT = "echo {{index}} >> {{log}}; case {{fate}} in fail) exit 3;; hang) sleep 600;; esac"


class OnThisMachine:
    """A subclass defines `open_executor`."""

    @pytest.fixture(autouse=True)
    def opened(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CONTRACT_FOLDER", str(tmp_path))
        self.folder, self.maps = tmp_path, 0
        self.executor = self.open_executor()
        yield
        self.executor.close()

    def restart(self):
        self.executor.close()
        self.executor = self.open_executor()


class JobsOnThisMachine(OnThisMachine, ExecutorContract):
    patience = 6000

    def spec(self, fates):
        self.maps += 1
        name = f"{self.folder.name}-{self.maps}"
        log = self.folder / f"{name}.log"
        log.touch()
        task = Task(
            command=["sh", "-c", SCRIPT], inputs={"fate": "str", "log": "str"}, constants={"log": str(log)}
        )
        spec = ArraySpec(name=name, task=task, items={"fate": fates}, output_prefix=str(self.folder / name))
        node = ArrayNode(spec, executor=self.executor)
        until(lambda: node.reconcile(Status.initial(spec), slots=0).status.phase is MapPhase.RUNNING)
        return spec

    def wait(self):
        time.sleep(0.005)

    def runs(self, spec):
        return list(map(int, (self.folder / f"{spec.name}.log").read_text().split()))


class TasksOnThisMachine(OnThisMachine, TaskContract):
    def place(self, spec):
        return evolve(spec, output_prefix=os.path.join(self.folder, spec.output_prefix))

    def leftovers(self):
        environments = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
        ours = (each for each in environments if each.get("CONTRACT_FOLDER") == str(self.folder))
        return [each for each in ours if "ARRAYNODE_INDEX" in each]
