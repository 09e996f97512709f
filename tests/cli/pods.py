"""The real `arraynode` command, with its pods on the test cluster."""

import json

from tests import waiting
from tests.cli.shell import sh

# The script of an item whose first attempt runs until it is ended, and then exits 0.
FIRST_HANGS = "trap 'exit 0' TERM; echo up; [ $ARRAYNODE_ATTEMPT = 0 ] && { sleep 600 & wait; }"
# The script of an item that waits until the test calls `go`.
HELD = "trap 'exit 1' TERM; echo up; while [ ! -e /tmp/go ]; do sleep 0.1; done"


def until(condition):
    """Each look starts a process, which the cluster would have to share its CPUs with."""
    waiting.until(condition, pause_seconds=0.7)


class Pods:
    def __init__(self, cli, cluster):
        self.cli, self.cluster = cli, cluster
        self.plain = (
            f"run --dir run --executor kubernetes --namespace {cluster.namespace}"
            f" --image {cluster.busybox_image}"
        )
        self.with_copilot = (
            f"{self.plain} --output-prefix {cluster.prefix} --copilot-image {cluster.copilot_image}"
            f" --storage-secret {cluster.storage_secret}"
        )

    def start(self, flags, script):
        return self.cli.start(flags, *sh(script))

    def names(self):
        return sorted(pod["metadata"]["name"] for pod in self.cluster.pods())

    def running(self, count):
        """Wait until that many pods have printed `up`, and return their names."""
        until(lambda: sum(map(self._is_up, self.names())) >= count)
        return self.names()

    def go(self, name):
        self.cluster.kubectl("exec", name, "--", "sh", "-c", "(sleep 0.3; touch /tmp/go) >/dev/null 2>&1 &")

    def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.cluster.namespace}/pods/{name}/eviction"
        self.cluster.kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))

    def waits_for(self, runner, reason):
        """Wait until `status` gives the reason."""

        def named():
            assert runner.poll() is None, runner.communicate()
            lines = self.cli.start("status run").communicate()[0].splitlines()
            return any(line.startswith("waiting:") and reason in line for line in lines)

        until(named)

    def ended(self, runner, code=0):
        """Wait for the runner, check that it left no pod, and return its stdout and stderr."""
        stdout, stderr = runner.communicate(timeout=240)
        assert (runner.returncode, "Traceback" in stderr) == (code, False), stderr
        assert self.names() == []
        return stdout, stderr

    def attempts(self):
        return [result["attempts"] for result in self.cli.results()]

    def _is_up(self, name):
        try:
            return "up" in self.cluster.kubectl("logs", name).split()
        except RuntimeError:
            return False
