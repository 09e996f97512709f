"""docs/examples/temporal_activity.py on Temporal's development server, with its maps in S3."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import CancelledError

from arraynode import MapPhase, PodOptions
from tests.cluster.plugin import read_kubeconfig
from tests.cluster.provider import SETTING
from tests.orchestrators.ledger import Ledger
from tests.orchestrators.processes import free_port, running
from tests.test_docs import blocks
from tests.waiting import until

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
GUIDE = EXAMPLES.parent / "guides/orchestrators.md"
LEASE_SECONDS = 4
SLOW_ITEMS = 150


@pytest.fixture
def temporal(cluster, tmp_path, monkeypatch):
    if not shutil.which("temporal"):
        pytest.skip("temporal is not installed")
    port, (config, _) = free_port(), read_kubeconfig(cluster)
    config["contexts"][0]["context"]["namespace"] = cluster.namespace
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{port}")
    command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
    command.append("--dynamic-config-value=frontend.enableServerVersionCheck=false")
    env = {"PATH": os.environ["PATH"], "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with running(command, tmp_path / "server", env), asyncio.Runner() as runner, ExitStack() as workers:
        yield Temporal(f"127.0.0.1:{port}", tmp_path, runner, workers)


class Temporal:
    def __init__(self, address, folder, runner, stack):
        self._folder, self._await, self._stack = folder, runner.run, stack
        self._workers = {}
        probe = [
            "temporal",
            "operator",
            "namespace",
            "describe",
            "--namespace=default",
            f"--address={address}",
        ]
        until(lambda: subprocess.run(probe, capture_output=True).returncode == 0, pause_seconds=0.2)
        self._client = self._await(Client.connect(address))

    def start_worker(self, name, executor="LocalExecutor"):
        """The worker has a copy of the example, and a folder of its own in place of a machine."""
        (folder := self._folder / name).mkdir()
        for file in ("temporal_activity.py", "temporal_worker.py"):
            (folder / file).write_text((EXAMPLES / file).read_text().replace("LocalExecutor", executor))
        worker = self._stack.enter_context(
            running([sys.executable, "temporal_worker.py"], folder, os.environ)
        )
        self._workers[worker.pid] = worker
        return worker

    def busy_worker(self):
        """The worker that the server last gave the activity to. Its identity starts with its process id."""
        for pending in self._await(self._handle.describe()).raw_description.pending_activities:
            if pending.last_worker_identity:
                return self._workers[int(pending.last_worker_identity.partition("@")[0])]
        return None

    def start(self, spec):
        arguments = [spec.to_dict(), LEASE_SECONDS]
        self._handle = self._await(
            self._client.start_workflow("RunMap", args=arguments, id=spec.name, task_queue="maps")
        )

    def cancel(self):
        self._await(self._handle.cancel())

    def wait(self):
        self._await(asyncio.wait_for(self._handle.result(), 200))


def on_pods(cluster, ledger):
    """The options of pods that have the ledger's folder at its usual path."""
    if os.environ.get(SETTING, "") not in ("", "running"):
        pytest.skip("only the built-in cluster has this machine as its node")
    volume = {"name": "ledger", "hostPath": {"path": str(ledger.folder)}}
    container = {"name": "task", "volumeMounts": [{"name": "ledger", "mountPath": str(ledger.folder)}]}
    return PodOptions(
        image=cluster.copilot_image,
        copilot_image=cluster.copilot_image,
        storage_secret=cluster.storage_secret,
        template={"spec": {"volumes": [volume], "containers": [container]}},
    )


# Local processes make three requests to S3 for each item, so 10,000 of them would take minutes.
# On pods the test takes a minute alone, but over four minutes if other tests' pods take most of the CPUs.
@pytest.mark.timeout(720)
@pytest.mark.parametrize(("executor", "size"), [("KubernetesExecutor", 10_000), ("LocalExecutor", 250)])
def test_no_committed_item_runs_again_after_a_killed_and_a_paused_worker(
    executor, size, temporal, cluster, tmp_path
):
    ledger = Ledger(tmp_path / "ledger", cluster.prefix, size)
    pod = on_pods(cluster, ledger) if executor == "KubernetesExecutor" else None
    # Both faults fall among the slow items, where most of the map is committed and the rest is in flight.
    brakes = [*map(ledger.slow_down, range(size - SLOW_ITEMS, size)), ledger.hold(size - 1)]
    for name in ("a", "b"):
        temporal.start_worker(name, executor)
    temporal.start(ledger.spec(pod=pod))
    executions_at_commit = {}

    def strike(signal_number):
        """Signal the worker that has the activity, and return it once another worker drives the map."""
        at_least = max(len(executions_at_commit) + 1, size - SLOW_ITEMS)
        until(lambda: ledger.executions().total() >= at_least, 540, pause_seconds=0.5)
        until(lambda: len(ledger.committed()) >= at_least, pause_seconds=0.2)
        worker = temporal.busy_worker()
        committed, executions = ledger.committed(), ledger.executions()
        worker.send_signal(signal_number)
        assert len(committed) < size - 1
        for n in committed:
            executions_at_commit.setdefault(n, executions[n])
        until(lambda: temporal.busy_worker() not in (None, worker), pause_seconds=0.2)
        revision = ledger.status().revision
        until(lambda: ledger.status().revision > revision, pause_seconds=0.2)
        return worker

    strike(signal.SIGKILL)
    temporal.start_worker("restarted", executor)
    paused = strike(signal.SIGSTOP)
    paused.send_signal(signal.SIGCONT)
    until(lambda: not paused.children())
    for brake in brakes:
        brake.unlink()
    temporal.wait()

    ledger.check_results()
    executions = ledger.executions()
    assert [n for n, count in executions_at_commit.items() if executions[n] != count] == []
    assert paused.poll() is None
    print(f"{len(executions_at_commit)} were committed at a fault, and {executions.total()} ran in all")


def test_a_shutdown_leaves_the_map_to_the_next_worker_and_a_cancellation_aborts_it(
    temporal, cluster, tmp_path
):
    ledger = Ledger(tmp_path / "ledger", cluster.prefix, 3)
    ledger.hold(2)
    first = temporal.start_worker("first")
    temporal.start(ledger.spec())
    until(lambda: ledger.committed() == {0, 1} and ledger.executions()[2], pause_seconds=0.2)

    temporal.start_worker("second")
    first.terminate()
    assert first.wait(60) == 0
    until(lambda: ledger.executions()[2] == 2)
    # An abort would have ended generation 0, and the next try's refresh would have hidden that.
    assert (ledger.status().phase, ledger.status().generation) == (MapPhase.RUNNING, 0)

    temporal.cancel()
    with pytest.raises(WorkflowFailureError) as raised:
        temporal.wait()
    assert isinstance(raised.value.cause, CancelledError)
    assert (ledger.status().phase, ledger.status().done) == (MapPhase.ABORTED, True)
    assert ledger.executions() == {0: 1, 1: 1, 2: 2}


def test_a_failed_map_fails_the_activity_and_the_next_try_runs_only_what_failed(temporal, cluster, tmp_path):
    ledger = Ledger(tmp_path / "ledger", cluster.prefix, 3)
    fault = ledger.break_(1)
    temporal.start_worker("only")
    temporal.start(ledger.spec())
    until(lambda: ledger.executions()[1] >= 2)
    fault.unlink()
    temporal.wait()
    ledger.check_results()
    assert (ledger.executions()[0], ledger.executions()[2]) == (1, 1)


def test_the_guides_client_prints_the_results(temporal, cluster):
    temporal.start_worker("only")
    program = blocks(GUIDE, "py")[0].replace("s3://results", cluster.prefix)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "[{'stdout': '3\\n'}, {'stdout': '4\\n'}]\n"
