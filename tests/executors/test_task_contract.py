import pytest
from attrs import evolve

from arraynode import KubernetesExecutor, LocalExecutor, LostResult, PodOptions
from arraynode.storage.records.archive import Archive
from arraynode.testing import TaskContract
from tests.executors.on_this_machine import TasksOnThisMachine


class TestLocalExecutor(TasksOnThisMachine):
    def open_executor(self):
        return LocalExecutor(processes=2)


class TestKubernetesExecutor(TaskContract):
    @pytest.fixture(autouse=True)
    def opened(self, cluster):
        self.cluster = cluster
        self.executor = self.open_executor()
        yield
        self.executor.close()

    def open_executor(self):
        return KubernetesExecutor(
            namespace=self.cluster.namespace,
            kubeconfig=self.cluster.kubeconfig,
            copilot_image=self.cluster.copilot_image,
            storage_secret=self.cluster.storage_secret,
        )

    def place(self, spec):
        pod = PodOptions(
            image=self.cluster.busybox_image, template={"spec": {"terminationGracePeriodSeconds": 1}}
        )
        return evolve(spec, output_prefix=f"{self.cluster.prefix}/{spec.output_prefix}", pod=pod)

    def restart(self):
        self.executor.close()
        self.executor = self.open_executor()

    def leftovers(self):
        return self.cluster.kubectl("get", "pods", "--output=name").split()


def test_the_contract_fails_an_executor_that_loses_stdout(tmp_path):
    class Forgetful(LocalExecutor):
        def takes_ranges(self, spec):
            return False

        def release(self, spec, key):
            with Archive(spec.output_prefix, spec.uid, writable=True) as archive:
                archive.save(*key, b"", b"", archive.record(*key))
            super().release(spec, key)

    contract = TestLocalExecutor()
    contract.folder = tmp_path
    with Forgetful() as contract.executor, pytest.raises(LostResult, match="has 0 bytes"):
        contract.test_stdout_is_kept_whole_however_long()
