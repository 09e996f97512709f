"""The copilot's process in a pod, from its plan to its exit code."""

import gc
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from copilot.formats.types import Signature
from copilot.job.control import Stopped
from copilot.job.failures import Failure
from copilot.job.steps import Steps
from copilot.pod.batch import reason_for, run_batch
from copilot.pod.plan import SHARED_CAUSE, STOPPED, TRANSFER_FAILED, UNREADABLE_PLAN, PodPlan, decode_plan
from copilot.pod.pod import LAST_WORDS_SECONDS, GiveUp, PodLife
from copilot.pod.worker import run_worker
from copilot.pod.wrapper_v1_v2 import replace_wrappers
from copilot.storage import StorageUnavailable

# Kubernetes shares 12 KiB among the messages of all containers, and keeps the end of one that is too long.
_MESSAGE_BYTES = 1024


def serve(encoded_plan: str, message_file: str | None) -> NoReturn:
    """Be the copilot's process, to its end."""
    # The task is another user. Nobody but the pod's containers sees the shared folder.
    os.umask(0)
    # Loading the S3 client makes many objects that stay, and the default would scan them again and again.
    gc.set_threshold(100_000)
    # Each slot holds several pipes.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        plan = decode_plan(encoded_plan)
    except ValueError as error:
        _exit(GiveUp(SHARED_CAUSE, UNREADABLE_PLAN, error), message_file)
    if plan.version < 3:
        replace_wrappers(plan)
    pod = PodLife(plan)

    def on_stop(*_: object) -> None:
        signal.alarm(plan.grace_seconds + LAST_WORDS_SECONDS)
        # A task that got the same signal may have ended first.
        pod.give_up(told := GiveUp(STOPPED, "told to stop"))
        pod.reason = told

    signal.signal(signal.SIGTERM, on_stop)
    signal.signal(signal.SIGINT, on_stop)
    signal.signal(signal.SIGALRM, lambda *_: _exit(pod.reason, message_file))
    _exit(_work(pod, plan), message_file)


def _work(pod: PodLife, plan: PodPlan) -> GiveUp | None:
    steps = Steps(
        plan.prefix, plan.uid, plan.command, Signature.parse({}, plan.outputs).outputs, plan.function
    )
    if plan.follows_success:
        steps.note_success()
    try:
        if plan.worker is None:
            run_batch(pod, steps)
        else:
            run_worker(pod, steps, plan.worker)
    except Stopped:
        return pod.reason
    except GiveUp as reason:
        return reason
    except Failure as failure:
        return reason_for(failure.record)
    except StorageUnavailable as error:
        return GiveUp(TRANSFER_FAILED, error.reason, error)
    except OSError as error:
        return GiveUp(TRANSFER_FAILED, "the pod's volume cannot be used", error)
    return None


def _exit(reason: GiveUp | None, message_file: str | None) -> NoReturn:
    if reason:
        print(reason, file=sys.stderr, flush=True)
        if message_file:
            with suppress(OSError):
                Path(message_file).write_bytes(str(reason).encode(errors="replace")[:_MESSAGE_BYTES])
    # A plain exit would wait for a thread that is stuck in a transfer.
    os._exit(reason.exit_code if reason else 0)
