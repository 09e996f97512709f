import time

import pytest

from arraynode import ArraySpec, LocalExecutor, Task
from arraynode.storage.staging import stage
from arraynode.testing import ExecutorContract

SCRIPT = "echo {{index}} >> {{log}}; case {{fate}} in fail) exit 3;; hang) sleep 600;; esac"


class TestLocalExecutor(ExecutorContract):
    @pytest.fixture(autouse=True)
    def open_executor(self, tmp_path):
        self.folder, self.maps = tmp_path, 0
        self.executor = LocalExecutor(processes=2)
        yield
        self.executor.close()

    def spec(self, fates):
        self.maps += 1
        name = f"{self.folder.name}-{self.maps}"
        log = self.folder / f"{name}.log"
        log.touch()
        task = Task(
            command=["sh", "-c", SCRIPT], inputs={"fate": "str", "log": "str"}, constants={"log": str(log)}
        )
        spec = ArraySpec(name=name, task=task, items={"fate": fates}, output_prefix=str(self.folder / name))
        stage(spec)
        return spec

    def wait(self):
        time.sleep(0.02)

    def restart(self):
        self.executor.close()
        self.executor = LocalExecutor(processes=2)

    def runs(self, spec):
        return list(map(int, (self.folder / f"{spec.name}.log").read_text().split()))
