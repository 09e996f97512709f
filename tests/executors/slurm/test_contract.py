import pytest

from arraynode import SlurmExecutor
from tests.executors.on_this_machine import JobsOnThisMachine, TasksOnThisMachine


class OnSlurm:
    @pytest.fixture(autouse=True)
    def opened(self, slurm, tmp_path):
        self.slurm, self.folder, self.maps = slurm, tmp_path, 0
        self.executor = self.open_executor()
        yield
        self.executor.close()

    def open_executor(self):
        return SlurmExecutor(poll_seconds=0.2)


class TestJobs(OnSlurm, JobsOnThisMachine):
    pass


class TestTasks(OnSlurm, TasksOnThisMachine):
    def leftovers(self):
        return self.slurm.queue()
