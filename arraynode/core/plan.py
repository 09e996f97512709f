"""The first half of a round: what to ask of the executor so that the world agrees with a saved status."""

from attrs import Factory, define, evolve

from arraynode.core.assignment import Assignment, Shape
from arraynode.core.jobs import Attempt, Job, Observation, Stage
from arraynode.core.phases import SubtaskPhase
from arraynode.core.selection import Selection
from arraynode.core.sizes import NO_SIZES, ItemSizes
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from copilot.formats.attempts import NO_ATTEMPTS


@define
class JobActions:
    stop: list[Job] = Factory(list)
    release: list[Attempt] = Factory(list)
    launch: list[Job] = Factory(list)


def plan(
    spec: ArraySpec, status: Status, seen: Observation, ahead: int = 0, sizes: ItemSizes = NO_SIZES
) -> JobActions:
    if not seen.ready:
        return JobActions()
    columns, batch = status.columns, spec.batch_size
    wanted = status.job_keys
    # Jobs that the status does not want take room too, for as long as they live.
    alive = {key for key, report in seen.jobs.items() if report.stage is not Stage.ENDED}
    busy = {key.index // batch for key in alive}
    overdue = {index // batch for index in columns.overdue.nonzero()}

    to_stop, to_launch, to_claim = [], [], []
    for key in wanted:
        if status.phase.final or key.index // batch in overdue:
            if key in alive or key not in seen.jobs:
                to_stop.append(key)
        elif key not in seen.jobs:
            if key.index // batch not in busy and not spec.suspend:
                to_launch.append(key)
        elif seen.jobs[key].unclaimed:
            to_claim.append(key)
    room = max(0, spec.parallelism + ahead - len(alive))
    launch = _jobs(spec, status, sorted(to_claim + to_launch[:room]))
    return JobActions(
        stop=_jobs(spec, status, to_stop),
        release=sorted(seen.jobs.keys() - wanted),
        launch=[evolve(job, size=sizes.of(job.indexes)) for job in launch] if sizes.count else launch,
    )


def _jobs(spec: ArraySpec, status: Status, keys: list[Attempt]) -> list[Job]:
    """Describe each job by its first subtask, which runs first and asks for the same pod as the others."""
    if not keys:
        return []
    columns = status.columns
    firsts = [key.index for key in keys]
    shapes = zip(columns.off_spot.take(firsts), columns.memory_doublings.take(firsts), strict=True)
    has_worked = _has_worked(status)
    return [
        Job(
            columns.attempts_of(key, spec.batch_size),
            spot=spec.interruptible and not off_spot,
            memory_doublings=memory_doublings,
            started=phase is not SubtaskPhase.QUEUED,
            follows_success=has_worked,
        )
        for key, phase, (off_spot, memory_doublings) in zip(keys, columns.phases(firsts), shapes, strict=True)
    ]


def assignment(
    spec: ArraySpec, status: Status, *, launching: bool, fewer_workers: int = 0, sizes: ItemSizes = NO_SIZES
) -> Assignment:
    """Return what a status admits, for an executor whose workers take ranges. This replaces `plan`."""
    columns = status.columns
    odd = columns.held.where_nonzero(columns.off_spot.selected() | columns.memory_doublings.selected())
    if larger := sizes.too_large(columns.held.nonzero()):
        odd |= Selection.of(status.size, larger)
    return Assignment(
        attempts=status.in_flight,
        shapes={
            Attempt(row.index, row.attempt): Shape(
                spec.interruptible and not row.off_spot, row.memory_doublings, sizes.of([row.index])
            )
            for row in columns.rows(list(odd))
        },
        slot_size=sizes.of_slot,
        size_of=sizes.of,
        to_stop=columns.attempts_at(columns.overdue.selected()) if columns.overdue.largest() else NO_ATTEMPTS,
        workers=max(status.workers - fewer_workers, min(status.workers, 1)),
        expects_more=status.open or bool(columns.due.count(1)),
        may_start=launching and not (spec.suspend or status.phase.final),
        is_over=status.phase.final,
        follows_success=_has_worked(status),
    )


def _has_worked(status: Status) -> bool:
    return status.columns.phase.count(SubtaskPhase.SUCCEEDED.value) > status.columns.cached.count(1)
