from contextlib import ExitStack
from functools import partial

import pytest

from arraynode import ArraySpec
from arraynode.executors import BackendExecutor
from arraynode.functions.calls import STARTED, UNSTARTED, Calls
from arraynode.functions.in_workers import WorkerBackend
from arraynode.functions.items import Encoder, ListedItems
from arraynode.functions.packing import Packer
from arraynode.functions.worker.forwarding import describe_listeners
from arraynode.functions.worker.pool import WorkerPool
from arraynode.functions.worker.settings import Settings
from arraynode.report.progress import ProgressLine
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
        self.pools = {}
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

        packer = Packer(meet, None, elsewhere=False)
        settings = Settings(function=packer.packed, listeners=describe_listeners())
        items = ListedItems(list(enumerate(fates)), Encoder(packer.dump_item, None, spreads=False))
        self.pools[name] = partial(WorkerPool, settings, items.pack)
        self.calls[name] = Calls(lambda error: True, ProgressLine(bar=False))
        self.calls[name].states += bytes(len(fates))
        self.open(name)
        return ArraySpec(name=name, size=len(fates))

    def open(self, name):
        calls = self.calls[name]
        calls.states[:], calls.unreported = calls.states.replace(bytes([STARTED]), bytes([UNSTARTED])), {}
        self.backends[name] = WorkerBackend(calls, self.pools[name]())
        self.executor[name] = self.stack.enter_context(BackendExecutor(self.backends[name]))

    def wait(self):
        for backend in self.backends.values():
            backend.work(0.005)

    def restart(self):
        self.stack.close()
        for name in self.calls:
            self.open(name)

    def runs(self, spec):
        return list(map(int, (self.folder / spec.name).read_text().split()))
