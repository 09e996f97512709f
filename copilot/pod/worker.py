"""A pod that is one of its map's workers."""

import math
import os

from copilot.formats.entries import SMALL_LOG_BYTES
from copilot.job import failures
from copilot.job.control import Stopped
from copilot.job.failures import blame
from copilot.job.memory_kills import KillCounter
from copilot.job.steps import Steps
from copilot.pod.pod import LAST_WORDS_SECONDS, PodLife
from copilot.pod.workplace import PodWorkplace
from copilot.worker.serving import Worker
from copilot.worker.slots import KeepsEntries


def run_worker(pod: PodLife, steps: Steps, number: int) -> None:
    """Return once the worker has left in good order. Raise Stopped, Failure or OSError otherwise."""
    plan = pod.plan
    worker = Worker(
        _WorkersPod(pod),
        steps,
        number=number,
        slots=plan.slots,
        ends_at=os.path.getmtime(f"{plan.folder}/born") + (plan.life_seconds or math.inf),
        kills=KillCounter(lambda: pod.memory_kills, is_shared=False),
        stop_seconds=plan.grace_seconds + LAST_WORDS_SECONDS,
    )
    pod.attach(worker)
    # A worker that reports is handed items, which must not wait here for the task's image.
    pod.await_wrappers(worker)
    with blame(failures.of_upload):
        worker.serve()
    if pod.reason:
        raise Stopped


class _WorkersPod(KeepsEntries, PodWorkplace):
    small_log_bytes = SMALL_LOG_BYTES
