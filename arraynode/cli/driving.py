"""The commands that drive a map: run, resume, retry, scale and abort."""

import os
import shlex
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

from arraynode.cli.display import Display
from arraynode.cli.dry_run import print_plan
from arraynode.cli.exits import Exit, describe, say
from arraynode.cli.patience import patiently
from arraynode.cli.planning import RunFlags, plan_retry, plan_run
from arraynode.cli.runnable import check_runnable
from arraynode.cli.signals import interrupt_on_signals, interruptions_deferred
from arraynode.cli.spellings import indexes
from arraynode.cli.summary import pods_left, summarize
from arraynode.core.phases import MapPhase
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.hosting.folder import STORE, RunFolder
from arraynode.hosting.folder_loop import rounds
from arraynode.hosting.lock import Busy
from arraynode.hosting.retrying import begin_generation
from arraynode.hosting.setup import start
from arraynode.storage.publish import Publisher

_ABORT_POLL_SECONDS = 0.1


def run(path: Path | None, flags: RunFlags) -> Exit:
    interrupt_on_signals()
    chosen = path or Path(".arraynode", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
    plan, items = plan_run(flags, chosen)
    if flags.dry_run:
        return print_plan(plan, cast(Task, plan.spec.task), items)
    check_runnable(plan)
    with ExitStack() as held:
        try:
            folder = patiently(lambda: held.enter_context(start(chosen, plan, items)))
        except (KeyboardInterrupt, OSError):
            if (chosen / STORE).exists():
                say(f"arraynode: set-up stopped. To go on, repeat this run with --dir {_quoted(chosen)}")
            raise
        if path is None:
            say(f"run folder: {chosen}")
        return _drive(folder)


def resume(path: Path) -> Exit:
    interrupt_on_signals()
    with ExitStack() as held:
        folder = patiently(lambda: held.enter_context(RunFolder.open(path)))
        patiently(lambda: held.enter_context(folder.taken()))
        if not (folder.store.status().phase.final or folder.store.abort_reason()):
            check_runnable(folder.plan)
        return _drive(folder)


def retry(path: Path, ranges: str | None, changes: dict[str, Any]) -> Exit:
    interrupt_on_signals()
    with ExitStack() as held:
        folder = patiently(lambda: held.enter_context(RunFolder.open(path)))
        patiently(lambda: held.enter_context(folder.taken()))
        status = folder.store.status()
        plan, only = plan_retry(folder.plan, changes), indexes(ranges, status.size)
        check_runnable(plan)
        if status.done:
            begin_generation(folder, plan, only)
        elif status.generation and only is None and not (status.partial or folder.store.abort_reason()):
            say("going on with the retry that was stopped")
            folder.store.replace_plan(plan)
            folder.plan = plan
        else:
            raise ValueError(f"the map has not ended. To go on with it: arraynode resume {_quoted(path)}")
        return _drive(folder)


def scale(path: Path, parallelism: int) -> None:
    with RunFolder.open(path, offline=True) as folder:
        folder.store.set_parallelism(parallelism)
        when = "now" if folder.has_runner() else "its next resume or retry"
        say(f"the map runs {parallelism:,} at once from {when}")


def abort(path: Path) -> Exit:
    interrupt_on_signals()
    with RunFolder.open(path, offline=True) as folder:
        if (status := folder.store.status()).done:
            say(f"nothing to abort: the map has {_ended(status.phase)} already")
            return Exit.OK
        folder.store.request_abort("aborted by the user")
        while not (now := folder.store.status()).done and now.generation == status.generation:
            if folder.has_runner():
                time.sleep(_ABORT_POLL_SECONDS)
            else:
                patiently(lambda: _finish_alone(folder))
        say(summarize(folder, folder.store.status(), has_runner=False))
    return Exit.OK


def _finish_alone(folder: RunFolder) -> None:
    try:
        with (
            folder.taken(),
            interruptions_deferred() as check_interrupted,
            closing(rounds(folder)) as statuses,
        ):
            reasons = {""}
            for status in statuses:
                if folder.plan.agents and status.waiting not in reasons:
                    reasons.add(status.waiting)
                    say(f"waiting: {status.waiting}")
                check_interrupted()
    except Busy:
        # A runner came first. It will see the request.
        time.sleep(_ABORT_POLL_SECONDS)


def _drive(folder: RunFolder) -> Exit:
    status = folder.store.status()
    if status.done:
        say(f"the map has {_ended(status.phase)} already, so nothing is run{_how_to_retry(folder, status)}")
    publisher = Publisher(folder.plan.publication, folder.task, folder.prefix, status)
    try:
        with Display(folder, status) as display, publisher:
            with interruptions_deferred() as check_interrupted, closing(rounds(folder)) as statuses:
                for status in statuses:
                    display.show(status)
                    publisher.show(status)
                    check_interrupted()
            publisher.finish()
            display.finish()
    except (KeyboardInterrupt, BrokenPipeError):
        say(f"arraynode: interrupted. {_how_to_resume(folder)}")
        return Exit.INTERRUPTED
    except OSError as error:
        say(f"arraynode: stopped: {describe(error)}. {_how_to_resume(folder)}")
        return Exit.FAILED
    say(summarize(folder, status, has_runner=False))
    return Exit.OK if status.phase is MapPhase.SUCCEEDED else Exit.FAILED


def _ended(phase: MapPhase) -> str:
    return "been aborted" if phase is MapPhase.ABORTED else phase.label


def _how_to_retry(folder: RunFolder, status: Status) -> str:
    if status.phase is MapPhase.SUCCEEDED:
        return ""
    return f". To run what did not succeed: arraynode retry {_quoted(folder.path)}"


def _how_to_resume(folder: RunFolder) -> str:
    advice = f"No result is lost; to go on: arraynode resume {_quoted(folder.path)}"
    return "\n".join([advice, *pods_left(folder, folder.store.status())])


def _quoted(path: Path) -> str:
    return shlex.quote(os.fspath(path))
