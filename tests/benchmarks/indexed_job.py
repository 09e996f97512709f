"""A map with no data to move, beside the Indexed Job that runs the same pods."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import closing, contextmanager

from tests.benchmarks.harness import Pair, timed
from tests.cluster.provider import Provider
from tests.cluster.sandbox import Sandbox

SIZE = 40
PARALLELISM = 10


@contextmanager
def indexed_job():
    with closing(Provider(os.getpid())) as provider, Sandbox(provider.connect()) as cluster:
        yield Pair(
            work=f"{SIZE} pods that echo their index, {PARALLELISM} at a time",
            peer_name="Indexed Job",
            ours=lambda: run_map(cluster),
            peer=lambda: run_job(cluster),
            target_ratio=1.15,
        )


def run_map(cluster, size=SIZE, parallelism=PARALLELISM, *more_flags):
    """Timed from the command's start to its exit, when the logs are stored and the pods are gone."""

    def arraynode(*arguments):
        command = [sys.executable, "-m", "arraynode", *arguments]
        done = subprocess.run(command, env=os.environ | cluster.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with tempfile.TemporaryDirectory() as scratch:
        folder = f"{scratch}/run"
        flags = [
            *(f"--dir={folder}", f"--range={size}", f"-j{parallelism}", "--executor=kubernetes"),
            *(f"--image={cluster.busybox_image}", f"--namespace={cluster.namespace}"),
            f"--output-prefix={cluster.prefix}-{uuid.uuid4().hex}",
        ]
        seconds = timed(lambda: arraynode("run", *flags, *more_flags, "--", "echo", "{{index}}"))
        results = [json.loads(line) for line in arraynode("results", folder).splitlines()]
    assert [(result["phase"], result["attempts"]) for result in results] == [("succeeded", 1)] * size
    assert cluster.pods() == []
    return seconds


def run_job(cluster, parallelism=PARALLELISM):
    """Timed from the Job's creation until it is complete. Deleting its pods is not counted."""
    container = {
        "name": "task",
        "image": cluster.busybox_image,
        "command": ["echo", "$(JOB_COMPLETION_INDEX)"],
    }
    spec = {
        "completionMode": "Indexed",
        "completions": SIZE,
        "parallelism": parallelism,
        "backoffLimit": 0,
        "template": {"spec": {"restartPolicy": "Never", "containers": [container]}},
    }

    def complete():
        cluster.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "peer"}, "spec": spec})
        cluster.kubectl("wait", "job/peer", "--for=condition=Complete", "--timeout=10m")

    seconds = timed(complete)
    assert [pod["status"]["phase"] for pod in cluster.pods()] == ["Succeeded"] * SIZE
    cluster.kubectl("delete", "job/peer", "--cascade=foreground")
    return seconds
