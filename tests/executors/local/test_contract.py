from arraynode import LocalExecutor
from tests.executors.on_this_machine import JobsOnThisMachine


class TestLocalExecutor(JobsOnThisMachine):
    def open_executor(self):
        return LocalExecutor(processes=2)
