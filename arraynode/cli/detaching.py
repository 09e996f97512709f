"""`--detach`: handing a run folder, which is set up and checked, to a runner that outlasts this shell."""

import os
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

from arraynode.cli.exits import Exit
from arraynode.hosting.places.folder import RUNNER_LOG, RunFolder
from arraynode.report.streams import say
from arraynode.report.summary import command_on, how_to_go_on
from copilot.limits.backoff import Backoff


def check_stream(paths: Sequence[str]) -> None:
    """Refuse a stream that is not a file, since the detached runner must read it again from its start."""
    for path in paths:
        if path == "-" or path.startswith("/dev/") or (os.path.exists(path) and not os.path.isfile(path)):
            raise ValueError("--detach cannot go with a stream from stdin or a pipe: leave out --stream")


def hand_over(folder: RunFolder, held: ExitStack, run_arguments: Sequence[str] = ()) -> Exit:
    """Start a runner and release the folder's lock, which `held` has. `run_arguments` give it a stream."""
    runner, log = folder.settings.detached_runner(folder.spec), folder.home / RUNNER_LOG
    command = [sys.executable, "-P", "-m", "arraynode", "runner", "--", str(folder.home), *run_arguments]
    log.touch()
    logged_before = log.stat().st_size
    name = runner.start(command, log)
    held.close()
    deadline, pauses = time.monotonic() + runner.start_seconds, Backoff(first=0.05, longest=1)
    while True:
        time.sleep(pauses.next())
        # The runner is asked first, so that it is not taken for lost if it finishes the map in between.
        why = runner.why_not_started()
        if folder.has_runner() or folder.status.done:
            break
        if not why:
            said = log.read_bytes()[logged_before:].decode(errors="replace").strip()
            said = said or f"It logged nothing: can its machine see {folder.home}?"
            say(f"arraynode: the runner, {name}, has stopped. {said}\nto go on: {how_to_go_on(folder)}")
            return Exit.FAILED
        if time.monotonic() > deadline:
            say(f"waiting: {why}")
            break
    say(f"the map goes on under {name}, which logs to {shlex.quote(str(folder.path / RUNNER_LOG))}")
    say(f"to follow it: {command_on(folder, 'status')}\nto end it: {command_on(folder, 'abort')}")
    return Exit.OK
