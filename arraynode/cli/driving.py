"""The commands that drive a map: run, suspend, resume, retry, scale and abort."""

import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from attrs import evolve

from arraynode.cli.exits import Exit
from arraynode.cli.planning import RunFlags, check_retry_flags, plan_run
from arraynode.cli.signals import HeldEnd, interrupt_on_signals, interruptions_deferred
from arraynode.cli.spellings import indexes
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import Rows
from arraynode.core.step import SUSPENDED
from arraynode.document.command import item_hint
from arraynode.hosting.chains.upstream_run import UpstreamWatch, open_upstream
from arraynode.hosting.executors import kind_of
from arraynode.hosting.folder_run import run_in
from arraynode.hosting.loop.runner import drive, when_storage_answers
from arraynode.hosting.places.folder import STORE, UNNAMED_RUNS, RunFolder
from arraynode.hosting.places.place import Place
from arraynode.hosting.places.refs import Ref
from arraynode.hosting.places.setup import earlier_plan, replayed, start
from arraynode.hosting.plan import Plan
from arraynode.hosting.run import LOOK_SECONDS, amend
from arraynode.hosting.stores.lock import Busy
from arraynode.items.sources import Items
from arraynode.report.ordered_stdout import OrderedStdout
from arraynode.report.streams import describe, open_stdout, say
from arraynode.report.summary import command_line, command_on, how_to_go_on, jobs_left, summarize
from copilot.storage import is_local, note_login_has_worked

_NOTICE_SECONDS = 5.0


def run(path: Path | None, flags: RunFlags) -> Exit:
    interrupt_on_signals()
    chosen = path or Path(UNNAMED_RUNS, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
    plan, items = plan_run(flags, chosen)
    if flags.dry_run:
        if is_local(prefix := str(plan.spec.output_prefix)):
            plan = evolve(plan, spec=evolve(plan.spec, output_prefix=os.path.abspath(chosen / prefix)))
        with open_stdout(sys.getfilesystemencoding()) as out:
            out.writelines(kind_of(plan).preview(plan, items))
        return Exit.OK
    kind_of(plan).check(plan)
    return run_plan(chosen, plan, items, names_folder=path is None)


def run_plan(path: Path, plan: Plan, items: Items, *, names_folder: bool = False) -> Exit:
    earlier = earlier_plan(path)
    with ExitStack() as held:
        try:
            folder = when_storage_answers(lambda: held.enter_context(start(path, plan, items)), say)
        except (KeyboardInterrupt, OSError):
            if (path / STORE).exists():
                quoted = shlex.quote(os.fspath(path))
                say(f"arraynode: set-up stopped. To go on, repeat this run with --dir {quoted}")
            raise
        if names_folder:
            say(f"run folder: {path}")
        if earlier and earlier.slurm != folder.plan.slurm:
            say("the new options for Slurm hold for every job from now on, also in a retry")
        if plan.launch != folder.plan.launch:
            say(f"a retry has changed this run's task, and that stays: {command_line(folder.plan.launch)}")
        if plan.is_listed or plan.upstream:
            return _drive(folder)
        rows = replayed(folder, items.rows())
        if _can_go_on(folder):
            say("going on with the stream that was cut short")
            status = folder.status
            run_in(folder).retry(status.columns.phase.find(SubtaskPhase.PENDING.value))
        return _drive(folder, rows)


def _can_go_on(folder: RunFolder) -> bool:
    """Whether the map failed for want of the rest of its stream. Failed items are left to `retry`."""
    status = folder.status
    has_failed_fast = not folder.spec.keep_going and status.counts()[SubtaskPhase.FAILED]
    return status.done and status.open and status.phase is MapPhase.FAILED and not has_failed_fast


def _to_steer(ref: Ref) -> Place:
    (place := ref.open()).check_steerable()
    return place


def suspend(ref: Ref) -> None:
    folder = _to_steer(ref)
    if (status := folder.status).done:
        say(f"nothing to suspend: the map has {_ended(status.phase)} already")
        return
    run_in(folder).suspend()
    deadline = time.monotonic() + _NOTICE_SECONDS
    while (
        folder.has_runner() and (now := folder.status).phase is MapPhase.RUNNING and now.waiting != SUSPENDED
    ):
        if time.monotonic() > deadline:
            say("its runner has not yet confirmed this, and may still start items until it does")
            break
        time.sleep(LOOK_SECONDS / 4)
    say(summarize(folder, has_runner=folder.has_runner()))


def resume(ref: Ref) -> Exit:
    if (folder := _to_steer(ref)).spec.suspend:
        has_runner = folder.has_runner()
        run_in(folder).resume()
        if has_runner:
            say("the map goes on under its runner")
            return Exit.OK
    if ref.folder is None:
        return _watch(folder)
    with ExitStack() as held:
        return _drive(_taken(ref.folder, held))


def retry(ref: Ref, ranges: str | None, changes: dict[str, Any]) -> Exit:
    if (path := ref.folder) is None:
        return _retry_resource(_to_steer(ref), ranges, changes)
    with ExitStack() as held:
        folder = _taken(path, held)
        saved = folder.store.saved()
        check_retry_flags(folder.plan, changes)
        status, only = saved.status, indexes(ranges, saved.status.size)
        before = folder.plan
        asked = before.with_spec(folder.kind.changed(saved.spec, **changes), status.generation)
        if status.done:
            run_in(folder).retry(only, **changes)
            if asked.launch != folder.plan.launch:
                say("no item is left to retry, so the task is not changed: use another --dir to run them all")
            elif "command" in changes and not before.spec.agent:
                had_no_item = bool(item_hint(before.task, may_repeat=False))
                if hint := item_hint(asked.task, may_repeat=had_no_item):
                    say(f"arraynode: {hint}")
        elif asked.launch != before.launch:
            raise ValueError(
                f"the map has not ended, so its task cannot change. To end it: {command_on(folder, 'abort')}"
            )
        elif status.generation and only is None and not (status.partial or saved.abort_reason):
            say("going on with the retry that was stopped")
            amend(run_in(folder), **changes)
        else:
            raise ValueError(f"the map has not ended. To go on with it: {command_on(folder, 'resume')}")
        return _drive(folder)


def _retry_resource(place: Place, ranges: str | None, changes: dict[str, Any]) -> Exit:
    check_retry_flags(place.plan, changes)
    if not (before := place.status).done:
        raise ValueError(f"the map has not ended. To wait for it: {command_on(place, 'resume')}")
    run_in(place).retry(indexes(ranges, before.size), **changes)
    if before.phase is MapPhase.SUCCEEDED and place.status.generation == before.generation:
        say("no item is left to retry")
    return _watch(place)


def _watch(place: Place) -> Exit:
    """As `_drive`, for a map that the controller drives."""
    interrupt_on_signals()
    say_once, status = _waiting_notes(), place.status
    try:
        with OrderedStdout(place) as stdout:
            while not status.done:
                time.sleep(LOOK_SECONDS)
                stdout.show(status := place.status)
                say_once(status.waiting)
            stdout.finish()
    except (KeyboardInterrupt, BrokenPipeError):
        say(f"arraynode: interrupted. The map goes on, until: {command_on(place, 'abort')}")
        return Exit.INTERRUPTED
    say(summarize(place, has_runner=False))
    return Exit.OK if status.phase is MapPhase.SUCCEEDED else Exit.FAILED


def _waiting_notes() -> Callable[[str], None]:
    said = {""}

    def say_once(reason: str) -> None:
        if reason not in said:
            said.add(reason)
            say(f"waiting: {reason}")

    return say_once


def scale(ref: Ref, parallelism: int) -> None:
    folder = _to_steer(ref)
    run_in(folder).scale(parallelism)
    when = "now" if folder.has_runner() else "its next resume or retry"
    say(f"the map runs {parallelism:,} at once from {when}")


def abort(ref: Ref) -> Exit:
    interrupt_on_signals()
    folder = _to_steer(ref)
    if (status := folder.status).done:
        say(f"nothing to abort: the map has {_ended(status.phase)} already")
        return Exit.OK
    if folder.plan.function and not (folder.has_runner() or folder.kind.outlives_host):
        say("nothing to abort: its Python call has stopped")
        return Exit.OK
    run_in(folder).abort("aborted by the user")
    say_once = _waiting_notes()
    while not (now := folder.status).done and now.generation == status.generation:
        if folder.has_runner():
            say_once(now.waiting if now.phase.final or now.waiting != status.waiting else "")
            time.sleep(LOOK_SECONDS / 2)
        elif isinstance(folder, RunFolder):
            when_storage_answers(partial(_finish_alone, folder, say_once), say)
    say(summarize(folder, has_runner=False))
    return Exit.OK


def _taken(path: Path, held: ExitStack) -> RunFolder:
    interrupt_on_signals()
    folder = RunFolder.open(path)
    if folder.plan.function:
        folder.refuse_for_function()
    note_login_has_worked(folder.prefix)
    when_storage_answers(folder.check_data, say)
    status = folder.status
    if folder.plan.upstream and (status.open or status.counts()[SubtaskPhase.SUCCEEDED] < status.size):
        open_upstream(folder.plan.upstream)
    when_storage_answers(lambda: held.enter_context(folder.taken()), say)
    return folder


def _finish_alone(folder: RunFolder, on_waiting: Callable[[str], None]) -> None:
    """A runner that comes first will see the request to abort."""
    with (
        suppress(Busy),
        folder.taken(),
        interruptions_deferred() as check_interrupted,
        closing(drive(folder)) as statuses,
    ):
        for status in statuses:
            on_waiting(status.waiting)
            check_interrupted()


def _drive(folder: RunFolder, rows: Rows | None = None) -> Exit:
    if (status := folder.status).done:
        advice = f". To run what did not succeed: {command_on(folder, 'retry')}"
        advice = "" if status.phase is MapPhase.SUCCEEDED else advice
        say(f"the map has {_ended(status.phase)} already, so nothing is run{advice}")
    elif folder.spec.suspend:
        say(f"{SUSPENDED}, and waits for: {command_on(folder, 'resume')}")
    stream, watch = HeldEnd(rows or ()), UpstreamWatch(folder.plan.upstream, say)
    try:
        with OrderedStdout(folder) as stdout, folder.publisher() as publisher:
            with (
                interruptions_deferred() as check_interrupted,
                closing(drive(folder, rows and stream)) as statuses,
            ):
                for status in statuses:
                    stdout.show(status)
                    publisher.show(status)
                    stream.release_after(check_interrupted)
                    if not status.phase.final:
                        watch.look()
            publisher.finish()
            stdout.finish()
    except (KeyboardInterrupt, BrokenPipeError):
        say(f"arraynode: interrupted. {_how_to_resume(folder)}")
        return Exit.INTERRUPTED
    except OSError as error:
        say(f"arraynode: stopped: {describe(error)}. {_how_to_resume(folder)}")
        return Exit.FAILED
    say(summarize(folder, has_runner=False))
    return Exit.OK if status.phase is MapPhase.SUCCEEDED else Exit.FAILED


def _ended(phase: MapPhase) -> str:
    return "been aborted" if phase is MapPhase.ABORTED else phase.label


def _how_to_resume(folder: RunFolder) -> str:
    return "\n".join([f"No result is lost; to go on: {how_to_go_on(folder)}", *jobs_left(folder)])
