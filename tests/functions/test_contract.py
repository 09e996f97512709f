from contextlib import ExitStack

import pytest

from arraynode import ArraySpec
from arraynode.executors import BackendExecutor
from arraynode.functions.backend import WorkerBackend
from arraynode.functions.calls import Calls
from arraynode.testing import ExecutorContract


class OnePerMap(dict):
    """The contract has several maps, and a WorkerBackend serves one."""

    traits = WorkerBackend.traits

    def __getattr__(self, method):
        return lambda spec, *args, **kwargs: getattr(self[spec.uid], method)(spec, *args, **kwargs)


class TestWorkerBackend(ExecutorContract):
    @pytest.fixture(autouse=True)
    def open_executors(self, tmp_path):
        self.folder, self.calls, self.backends, self.executor = tmp_path, {}, {}, OnePerMap()
        with ExitStack() as self.stack:
            yield

    def spec(self, fates):
        name = f"map-{len(self.calls)}"
        (self.folder / name).touch()
        log = str(self.folder / name)

        def meet(item):
            import time

            with open(log, "a") as file:
                print(item[0], file=file)
            time.sleep(600 * (item[1] == "hang"))
            return 1 / (item[1] != "fail")

        self.calls[name] = Calls(meet, list(enumerate(fates)))
        self.open(name)
        return ArraySpec(name=name, size=len(fates))

    def open(self, name):
        self.backends[name] = WorkerBackend(self.calls[name], processes=1, show=print)
        self.executor[name] = self.stack.enter_context(BackendExecutor(self.backends[name]))

    def wait(self):
        for backend in self.backends.values():
            backend.work()

    def restart(self):
        self.stack.close()
        for name in self.calls:
            self.open(name)

    def runs(self, spec):
        return list(map(int, (self.folder / spec.name).read_text().split()))
