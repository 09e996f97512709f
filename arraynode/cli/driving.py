"""The commands that drive a map: run, suspend, resume, retry and scale."""

import logging
import os
import shlex
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from arraynode.cli.detaching import hand_over
from arraynode.cli.exits import Exit
from arraynode.cli.planning import RunFlags, plan_run
from arraynode.cli.refreshing import bring_up_to_date, would_run
from arraynode.cli.signals import HeldEnd, interrupt_on_signals, interruptions_deferred
from arraynode.core.errors import ErrorGroup
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.ranges import indexes_in, ranges_of
from arraynode.core.spec import ArraySpec, Rows
from arraynode.core.status import Status
from arraynode.core.step import SUSPENDED
from arraynode.document.command import item_hint, refuse_line_of_shell
from arraynode.hosting.chains.upstream_run import UpstreamWatch, open_upstream
from arraynode.hosting.loop.runner import drive, when_storage_answers
from arraynode.hosting.places.folder import STORE, UNNAMED_RUNS, RunFolder
from arraynode.hosting.places.place import Place
from arraynode.hosting.places.refs import Ref
from arraynode.hosting.places.setup import earlier_description, replayed, start
from arraynode.hosting.run import Run, amend
from arraynode.hosting.settings.record import RunSettings
from arraynode.hosting.settings.slurm import SlurmSettings
from arraynode.hosting.stores.lock import Busy
from arraynode.hosting.stores.store import LOOK_SECONDS
from arraynode.items.sources import Items
from arraynode.report.ordered_stdout import OrderedStdout
from arraynode.report.streams import describe, open_stdout, say
from arraynode.report.summary import command_line, command_on, how_to_go_on, jobs_left, summarize
from copilot.storage import note_login_has_worked

_NOTICE_SECONDS = 5.0


def run(path: Path | None, flags: RunFlags) -> Exit:
    interrupt_on_signals()
    chosen = path or Path(UNNAMED_RUNS, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
    spec, settings, items = plan_run(flags, chosen)
    if flags.dry_run:
        refuse_line_of_shell(settings.launch(spec).command)
        with open_stdout(sys.getfilesystemencoding()) as out:
            lines = would_run(chosen, spec, settings, items)
            out.writelines(settings.preview(spec, items) if lines is None else lines)
        return Exit.OK
    settings.check(spec)
    detached_as = flags.arguments if flags.detach else ()
    return run_in_folder(chosen, spec, settings, items, names_folder=path is None, detached_as=detached_as)


def run_in_folder(
    path: Path,
    spec: ArraySpec,
    settings: RunSettings,
    items: Items,
    *,
    names_folder: bool = False,
    detached_as: Sequence[str] = (),
) -> Exit:
    """Set up the folder and run its map. Given `detached_as`, this `run`'s arguments, detach the runner."""
    earlier = earlier_description(path)
    with ExitStack() as held:
        try:
            folder = when_storage_answers(lambda: held.enter_context(start(path, spec, settings, items)), say)
        except (KeyboardInterrupt, OSError):
            if (path / STORE).exists():
                quoted = shlex.quote(os.fspath(path))
                say(f"arraynode: set-up stopped. To go on, repeat this run with --dir {quoted}")
            raise
        if names_folder:
            say(f"run folder: {path}")
        if earlier and isinstance(earlier[1], SlurmSettings) and earlier[1].differs_for_sbatch(settings):
            say("the new options for Slurm hold for every job from now on, also in a retry")
        if settings.launch(spec) != folder.launch:
            say(f"a retry has changed this run's task, and that stays: {command_line(folder.launch)}")
        rows = bring_up_to_date(folder, spec, settings, items)
        if rows is None:
            return _go_on(folder, held, detach=bool(detached_as))
        if _can_go_on(folder):
            say("going on with the stream that was cut short")
            Run(folder).retry(folder.status.columns.phase.find(SubtaskPhase.PENDING.value))
        if detached_as and not folder.status.done:
            return hand_over(folder, held, detached_as)
        return _show_until_done(folder, rows)


def run_detached(path: Path, flags: RunFlags | None) -> Exit:
    """Be the detached runner. Unlike `resume`, keep a suspension, and wait for the folder's lock."""
    interrupt_on_signals()
    folder = RunFolder.open(path)
    say(f"{time.strftime('%Y-%m-%d %H:%M:%S')}: the runner is process {os.getpid()} on {os.uname().nodename}")
    while not folder.status.done:
        with suppress(Busy), _taken(folder):
            rows = replayed(folder, plan_run(flags, path)[2].rows()) if flags else None
            return _show_until_done(folder, rows)
    return Exit.OK


def _can_go_on(folder: RunFolder) -> bool:
    """Whether the map failed for want of the rest of its stream. Failed items are left to `retry`."""
    status = folder.status
    has_failed_fast = not folder.spec.keep_going and status.counts()[SubtaskPhase.FAILED]
    return status.done and status.open and status.phase is MapPhase.FAILED and not has_failed_fast


def to_steer(ref: Ref) -> Place:
    interrupt_on_signals()
    (place := ref.open()).check_steerable()
    return place


def suspend(ref: Ref) -> None:
    if has_ended(place := to_steer(ref), "suspend"):
        return
    Run(place).suspend()
    deadline = time.monotonic() + _NOTICE_SECONDS
    while place.has_runner() and (now := place.status).phase is MapPhase.RUNNING and now.waiting != SUSPENDED:
        if time.monotonic() > deadline:
            say("its runner has not yet confirmed this, and may still start items until it does")
            break
        time.sleep(LOOK_SECONDS / 4)
    say(summarize(place, has_runner=place.has_runner()))


def resume(ref: Ref, *, detach: bool) -> Exit:
    if (place := to_steer(ref)).spec.suspend:
        has_runner = place.has_runner()
        Run(place).resume()
        if has_runner:
            say("the map goes on under its runner")
            return Exit.OK
    with _taken(place) as held:
        return _go_on(place, held, detach=detach)


def retry(ref: Ref, ranges: str | None, changes: dict[str, Any], *, force: bool, detach: bool) -> Exit:
    had_runner = (place := to_steer(ref)).has_runner()
    if force and not changes and isinstance(place, RunFolder) and place.settings.function:
        return _discard_results(place, ranges)
    if had_runner and isinstance(place, RunFolder) and not place.status.phase.final:
        raise Busy(f"{place.path} is in use: a retry has to wait until its map has ended, or is aborted")
    with _taken(place) as held:
        before, status = place.saved, place.status
        if "memory" in changes and before.spec.pod is None:
            executor = before.settings.traits.name
            raise ValueError(f"--memory is for pods and Slurm, and this run has the {executor} executor")
        only, asked = indexes_in("--only", ranges, status.size), place.changed(before, changes, is_retry=True)
        is_new_task = asked.settings.replaced != before.settings.replaced
        if status.done:
            Run(place).retry(only, force=force, **changes)
            if status.phase is MapPhase.SUCCEEDED and place.status.generation == status.generation:
                advice = ", so the task is not changed: use another --dir to run them all"
                say(f"no item is left to retry{advice if is_new_task and ref.folder else ''}")
            elif "command" in changes and before.spec.task and asked.spec.task and not before.spec.agent:
                had_no_item = bool(item_hint(before.spec.task, may_repeat=False))
                if hint := item_hint(asked.spec.task, may_repeat=had_no_item):
                    say(f"arraynode: {hint}")
        elif is_new_task:
            advice = f"To end it: {command_on(place, 'abort')}"
            raise ValueError(f"the map has not ended, so its task cannot change. {advice}")
        elif status.generation and only is None and not (had_runner or status.partial or before.abort_reason):
            say("going on with the retry that was stopped")
            amend(Run(place), **changes)
        else:
            verb = "wait for" if had_runner else "go on with"
            raise ValueError(f"the map has not ended. To {verb} it: {command_on(place, 'resume')}")
        return _go_on(place, held, detach=detach)


def _discard_results(folder: RunFolder, ranges: str | None) -> Exit:
    from arraynode.functions.discarding import discard_results

    discard_results(folder, indexes := indexes_in("--only", ranges, folder.status.size) or set())
    dropped = ErrorGroup("result dropped", tuple(ranges_of(sorted(indexes))))
    say(f"{dropped}. To go on: {how_to_go_on(folder)}")
    return Exit.OK


def scale(ref: Ref, parallelism: int) -> None:
    Run(place := to_steer(ref)).scale(parallelism)
    when = "now" if place.has_runner() else "its next resume or retry"
    each = f", each with {slots:,} slots," if (slots := place.spec.slots) else ""
    say(f"the map runs {parallelism:,} at once{each} from {when}")


@contextmanager
def _taken(place: Place) -> Iterator[ExitStack]:
    """Become the runner of a folder. A resource's runner is the controller."""
    with ExitStack() as held:
        if isinstance(place, RunFolder):
            place.check_commands()
            note_login_has_worked(place.prefix)
            when_storage_answers(place.check_data, say)
            if (status := place.status).open or status.counts()[SubtaskPhase.SUCCEEDED] < status.size:
                open_upstream(place.spec)
            when_storage_answers(lambda: held.enter_context(place.taken()), say)
        yield held


def _go_on(place: Place, held: ExitStack, *, detach: bool) -> Exit:
    if not detach or place.status.done:
        return _show_until_done(place)
    if isinstance(place, RunFolder):
        return hand_over(place, held)
    say(f"the map goes on under its controller\nto follow it: {command_on(place, 'status')}")
    return Exit.OK


def _show_until_done(place: Place, rows: Rows | None = None) -> Exit:
    """Drive a folder that was taken, or watch a resource, and print the items' stdout in order."""
    if (status := place.status).done:
        advice = f". To run what did not succeed: {command_on(place, 'retry')}"
        advice = "" if status.phase is MapPhase.SUCCEEDED else advice
        say(f"the map has {_ended(status.phase)} already, so nothing is run{advice}")
    elif place.spec.suspend:
        say(f"{SUSPENDED}, and waits for: {command_on(place, 'resume')}")
    stream, watch = HeldEnd(rows or ()), UpstreamWatch(place.spec, say)
    try:
        with _warnings_said(), OrderedStdout(place) as stdout:
            with interruptions_deferred() as sleep:
                statuses = (
                    drive(place, sleep, rows and stream)
                    if isinstance(place, RunFolder)
                    else _watch(place, sleep)
                )
                with closing(statuses):
                    for status in statuses:
                        stdout.show(status)
                        stream.release_after(partial(sleep, 0))
                        if not status.phase.final:
                            watch.look()
            stdout.finish()
    except (KeyboardInterrupt, BrokenPipeError):
        say(f"arraynode: interrupted. {_what_now(place)}")
        return Exit.INTERRUPTED
    except OSError as error:
        say(f"arraynode: stopped: {describe(error)}. {_what_now(place)}")
        return Exit.FAILED
    say(summarize(place, has_runner=False))
    return Exit.OK if status.phase is MapPhase.SUCCEEDED else Exit.FAILED


@contextmanager
def _warnings_said() -> Iterator[None]:
    """Print the engine's warnings with `say`, like all other text for a terminal: they name users' files."""
    handler, logger = logging.Handler(logging.WARNING), logging.getLogger("arraynode")
    handler.emit = lambda record: say(handler.format(record))  # type: ignore[method-assign]
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _watch(place: Place, sleep: Callable[[float], None]) -> Generator[Status, None, None]:
    say_once = waiting_notes()
    while not (status := place.status).done:
        yield status
        say_once(status.waiting)
        sleep(LOOK_SECONDS)
    yield status


def _what_now(place: Place) -> str:
    if not isinstance(place, RunFolder):
        return f"The map goes on, until: {command_on(place, 'abort')}"
    return "\n".join([f"No result is lost; to go on: {how_to_go_on(place)}", *jobs_left(place)])


def waiting_notes() -> Callable[[str], None]:
    said = {""}

    def say_once(reason: str) -> None:
        if reason not in said:
            said.add(reason)
            say(f"waiting: {reason}")

    return say_once


def has_ended(place: Place, verb: str) -> bool:
    if (status := place.status).done:
        say(f"nothing to {verb}: the map has {_ended(status.phase)} already")
    return status.done


def _ended(phase: MapPhase) -> str:
    return "been aborted" if phase is MapPhase.ABORTED else phase.label
