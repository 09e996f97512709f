"""A status in words: the counts, the rate, what waits, and the errors by cause with one example each."""

import re
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from attrs import evolve

from arraynode.core.errors import ErrorGroup
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.ranges import ranges_of
from arraynode.core.status import Status, Subtask
from arraynode.hosting.chains.upstream_run import why_waiting
from arraynode.hosting.places.folder import CALL_AGAIN
from arraynode.hosting.places.place import Place
from arraynode.hosting.settings.kubernetes import PodSettings, namespace_of
from arraynode.hosting.settings.record import Launch
from arraynode.report.counts import (
    Estimate,
    clock_time,
    count_hits,
    describe_counts,
    describe_origins,
    is_held_up,
    visible_counts,
)
from arraynode.report.streams import describe, escaped
from arraynode.report.usage import describe_usage
from arraynode.report.waiting import backlog
from arraynode.storage.records.archive import Archive
from copilot.formats.records import ErrorRecord

_MAX_CAUSES = 10
_LONGEST_SHOWN = 3
_TAIL_BYTES = 4096
_TAIL_LINES = 5
_LINE_LENGTH = 200
_COMMAND_LENGTH = 200
# A task's colours and cursor moves are not for this terminal.
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def status_document(place: Place, *, has_runner: bool) -> dict[str, Any]:
    awaited = "" if has_runner else place.awaited_runner()
    status, settings = place.status, place.settings
    estimate = _estimate(place, status) if has_runner else None
    return {
        "name": place.spec.name,
        "phase": status.phase.label,
        "done": status.done,
        "runner": has_runner or bool(awaited),
        "suspended": _is_suspended(place, status),
        "size": status.size,
        **({"open": status.open} if status.source else {}),
        "parallelism": place.spec.parallelism,
        **({"slots": place.spec.slots} if place.spec.slots else {}),
        "counts": _counts(place, status, has_runner=has_runner),
        **({"cached": count_hits(status)} if place.spec.cache or "cached" in status.origins else {}),
        **({"generation": status.generation} if status.generation else {}),
        **({"commands": _commands(place)} if place.settings.replaced else {}),
        "items_per_second": estimate and estimate.per_second,
        "seconds_left": estimate and estimate.seconds_left,
        "longest_running": [each._asdict() for each in place.longest_running(time.time())],
        "reason": status.reason or None,
        "waiting": (_waiting(place, status) if has_runner else awaited or status.waiting) or None,
        **({"abandoned": list(status.abandoned)} if status.abandoned else {}),
        "backlog": (has_runner and backlog(place.spec, status, place.settings.traits.name)) or None,
        "errors": [
            {"cause": group.cause, "count": group.count, "ranges": [[r[0], r[-1]] for r in group.ranges]}
            for group in status.errors()
        ],
        "output_prefix": place.prefix or None,
        "executor": place.settings.traits.name,
        "context": settings.context if isinstance(settings, PodSettings) else None,
        "namespace": namespace_of(place.spec),
    }


def headline(place: Place, status: Status, *, has_runner: bool) -> str:
    state = status.phase.label if status.done or has_runner else "stopped"
    counts = describe_counts(_counts(place, status, has_runner=has_runner))
    size = f"{status.size:,} item{'' if status.size == 1 else 's'}{' so far' if status.open else ''}"
    return f"{'suspended' if _is_suspended(place, status) else state}: {size}" + (counts and f", {counts}")


def summarize(place: Place, *, has_runner: bool) -> str:
    status = place.status
    awaited = "" if has_runner else place.awaited_runner()
    stopped = not (status.done or has_runner or awaited)
    lines = [headline(place, status, has_runner=has_runner or bool(awaited))]
    lines.extend(describe_origins(status))
    lines.extend(describe_launches(place))
    if has_runner and (estimate := _estimate(place, status)):
        lines.append(f"rate: {estimate}")
    lines.extend(_longest_running(place))
    if status.reason:
        lines.append(f"reason: {status.reason}")
    if waiting := _waiting(place, status) if has_runner else awaited:
        lines.append(f"waiting: {waiting}")
    if has_runner and is_held_up(status) and not place.spec.suspend:
        lines.extend(_queued_items(status))
    if has_runner and (ordinary := backlog(place.spec, status, place.settings.traits.name)):
        lines.append(f"backlog: {ordinary}")
    lines.extend(f"abandoned, and may still exist: {name}" for name in status.abandoned)
    lines.extend(describe_usage(place, status))
    lines.extend(_errors(place, status))
    if stopped or (status.phase is MapPhase.FAILED and _is_unended_stream(place) and not has_runner):
        lines.append(f"to go on: {how_to_go_on(place)}")
        lines.extend(jobs_left(place))
    elif _is_suspended(place, status):
        lines.append(f"to go on: {command_on(place, 'resume')}")
    return "\n".join(lines)


def _is_suspended(place: Place, status: Status) -> bool:
    return place.spec.suspend and not status.phase.final


def describe_launches(place: Place) -> list[str]:
    """What the generations ran, if a retry changed that. Variables may be secret, so they are left out."""
    spec, settings = place.spec, place.settings
    firsts = [0, *(last + 1 for last in settings.replaced)] if settings.replaced else []
    lines, env = [], settings.launch_of(spec, 0).env
    for first in firsts:
        launch = settings.launch_of(spec, first)
        variables = " (with other variables)" if launch.env != env else ""
        lines.append(f"since generation {first}: {command_line(launch)}{variables}")
        env = launch.env
    return lines


def command_line(launch: Launch) -> str:
    text = escaped(shlex.join(launch.command) + "".join(f" [{image}]" for image in launch.images), keep="")
    return text if len(text) <= _COMMAND_LENGTH else text[:_COMMAND_LENGTH] + "..."


def _commands(place: Place) -> list[tuple[str, ...]]:
    return [place.settings.launch_of(place.spec, each).command for each in range(place.status.generation + 1)]


def how_to_go_on(place: Place) -> str:
    if place.settings.function:
        return CALL_AGAIN
    if _is_unended_stream(place):
        return f"repeat its `arraynode run` with --dir {place.ref}, and the stream from its start"
    return command_on(place, "resume")


def _is_unended_stream(place: Place) -> bool:
    return place.status.open and not place.spec.upstreams


def command_on(place: Place, verb: str) -> str:
    return f"arraynode {verb} {place.ref}"


def jobs_left(place: Place) -> Iterator[str]:
    """A line about the jobs that outlive their runner, if there can be any."""
    if place.settings.traits.outlives_host and (count := place.status.live):
        jobs = place.settings.jobs_left.format(count=count, spec=place.spec)
        jobs += ", as workers that get no new items" if place.spec.batch == "auto" else ""
        yield f"its {jobs}: a resume adopts them, and `{command_on(place, 'abort')}` ends them"


def _waiting(place: Place, status: Status) -> str:
    with suppress(ValueError, OSError):  # The runner names an upstream that is gone.
        if not status.phase.final and (why := why_waiting(place.spec)):
            return why
    return status.waiting


def _counts(place: Place, status: Status, *, has_runner: bool) -> dict[str, int]:
    return visible_counts(status, tasks_live=has_runner or place.settings.traits.outlives_host)


def _estimate(place: Place, status: Status) -> Estimate | None:
    if status.phase is not MapPhase.RUNNING or place.spec.suspend:
        return None
    rate = place.recent_rate(status)
    left = sum(count for phase, count in status.counts().items() if not phase.final)
    oldest_seconds = max((each.seconds for each in place.longest_running(time.time())), default=0)
    return (
        Estimate(rate, None if status.open or is_held_up(status) else left, oldest_seconds) if rate else None
    )


def _queued_items(status: Status) -> Iterator[str]:
    if queued := ranges_of(status.columns.phase.find(SubtaskPhase.QUEUED.value)):
        yield str(ErrorGroup("queued", tuple(queued)))


def _longest_running(place: Place) -> Iterator[str]:
    running = [each for each in place.longest_running(time.time()) if each.seconds >= 1][:_LONGEST_SHOWN]
    if ages := [f"item {each.index} for {clock_time(each.seconds)}" for each in running]:
        yield f"longest running: {', '.join(ages)}"


def _errors(place: Place, status: Status) -> Iterator[str]:
    if not (groups := status.errors()):
        return
    readable = True
    with place.open_archive() as archive:
        for group in groups[:_MAX_CAUSES]:
            yield str(evolve(group, cause="for that reason") if group.cause == status.reason else group)
            try:
                example = status.subtask(group.ranges[0][0])
                lines = last_words(archive, example, _TAIL_LINES) if readable else []
                yield from (f"  item {example.index} | {line}" for line in lines if line != group.cause)
            except OSError as error:
                readable = False
                yield f"  no detail: {describe(error)}"
    if len(groups) > _MAX_CAUSES:
        yield f"and {len(groups) - _MAX_CAUSES} more causes, which `arraynode status --json` lists"


def last_words(archive: Archive, subtask: Subtask, max_lines: int) -> list[str]:
    """The end of a failed subtask's stderr, and what its record adds to that."""
    index, attempt = subtask.index, subtask.attempt
    tail = archive.log_tail(index, attempt, "stderr", _TAIL_BYTES)
    logged = [line for line in tail.decode(errors="replace").splitlines() if line.strip()]
    lines = logged[-max_lines:]
    if isinstance(record := archive.record(index, attempt), ErrorRecord):
        message = [line for line in record.message.splitlines() if line.strip()]
        # A message may only repeat the log. Its first line adds something if it begins with the cause.
        if logged:
            message = message[:1] if record.message.startswith(record.cause) else []
        else:
            del message[1:-max_lines]
        known = {"", *map(str.strip, logged)}
        lines += [line for line in message if known.isdisjoint(_readings(line, record.cause))]
    return [_CONTROLS.sub("", line)[:_LINE_LENGTH] for line in lines]


def _readings(line: str, cause: str) -> tuple[str, str]:
    """The line as it is, and without a cause that was put before it."""
    return line.strip(), line.removeprefix(cause).removeprefix(":").strip()
