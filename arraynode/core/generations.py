"""A finished map's next generation.

In a retry, successes stay, budgets start afresh, and attempt numbers go on. A *renewal* starts from nothing
with a new table, and the results that it can keep are then *placed* in it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attrs import evolve

from arraynode.core.draft import Draft
from arraynode.core.errors import OTHER_CAUSES, intern_cause
from arraynode.core.packed import PackedArray
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.selection import Selection
from arraynode.core.spec import ArraySpec
from arraynode.core.status import RENEWED, Status

_FORCED = "retried by force"
_UNSUCCESSFUL = [phase.value for phase in SubtaskPhase if phase is not SubtaskPhase.SUCCEEDED]
_STARTED = [phase.value for phase in SubtaskPhase if phase is not SubtaskPhase.PENDING]


class Placed(NamedTuple):
    """The number of a due item's next attempt, or of the earlier attempt whose result the item keeps."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    attempt: int
    is_kept: bool = False
    generation: int = 0
    is_cached: bool = False


def renewed(status: Status, spec: ArraySpec, renewal: str) -> Status:
    if not status.done:
        raise ValueError("only a map that is done can be brought up to date")
    following = evolve(Status.initial(spec), revision=status.revision + 1, generation=status.generation + 1)
    return evolve(following, claim=RENEWED + renewal, abandoned=status.abandoned)


def place(draft: Draft, placed: Sequence[Placed]) -> None:
    """Apply the placements, whose indexes ascend. Skip those that the status shows already."""
    columns, indexes = draft.columns, [each.index for each in placed]
    rows = zip(
        placed, columns.due.take(indexes), columns.phases(indexes), columns.attempt.take(indexes), strict=True
    )
    attempts, kept = {}, []
    for each, is_due, phase, attempt in rows:
        if is_due and each.is_kept and phase is SubtaskPhase.PENDING:
            attempts[each.index] = each.attempt
            kept.append(each)
        elif is_due and not each.is_kept:
            # A retry takes the number after its last, and a first attempt takes the number that it has.
            attempts[each.index] = max(attempt, each.attempt - (phase is SubtaskPhase.RETRYING))
    draft.columns = evolve(
        columns,
        attempt=columns.attempt.put(attempts),
        generation=columns.generation.put({each.index: each.generation for each in kept}),
        cached=columns.cached.put({each.index: each.is_cached for each in kept}),
    )
    draft.move_all(successes := draft.select(each.index for each in kept), SubtaskPhase.QUEUED, due=False)
    draft.move_all(successes, SubtaskPhase.SUCCEEDED)


def with_placed(status: Status, placed: Sequence[Placed]) -> Status:
    """Return a preview of the status with the placements applied. The preview must not be saved."""
    if not placed:
        return status
    place(draft := Draft(status), placed)
    return draft.freeze()


def next_generation(status: Status, only: Iterable[int] | None = None, *, force: bool = False) -> Status:
    """Return the status that starts a retry. With `force`, the successes among `only` run again too."""
    if not status.done:
        raise ValueError("only a map that is done can be retried")
    if not force:
        return taken_over(status, only)
    if only is None:
        raise ValueError("a forced retry needs the items to run again")
    asked = Selection.of(status.size, indexes := _checked(status, only))
    successes = status.columns.phase.where(asked, SubtaskPhase.SUCCEEDED.value)
    following = taken_over(without_successes(status, successes), indexes)
    causes = list(following.causes)
    columns = evolve(
        following.columns, cause=following.columns.cause.fill(successes, intern_cause(causes, _FORCED))
    )
    return evolve(following, causes=tuple(causes), columns=columns)


def forced_items(status: Status) -> list[int]:
    """Return the items that wait to replace a success which a user has called wrong."""
    # A full list of causes has no room for _FORCED, so the items under OTHER_CAUSES count too.
    numbers = [number for number, cause in enumerate(status.causes) if cause in (_FORCED, OTHER_CAUSES)]
    if not (numbers and status.generation):
        return []
    return list(status.columns.cause.where(status.columns.due_retries(), *numbers))


def without_successes(status: Status, lost: Iterable[int]) -> Status:
    """Return a status in which the `lost` successes are failures, to retry from but never to save."""
    phase = status.columns.phase.put(dict.fromkeys(lost, SubtaskPhase.FAILED.value))
    return evolve(status, columns=evolve(status.columns, phase=phase))


def taken_over(status: Status, only: Iterable[int] | None = None) -> Status:
    """The next generation of a map that may have stopped midway. The jobs that it has go on."""
    columns, blank = status.columns, PackedArray.flags(status.size)
    unsuccessful = columns.phase.among(_UNSUCCESSFUL)
    due = unsuccessful if only is None else blank.put(dict.fromkeys(_unsuccessful(status, only), True))

    # A final phase is left here and nowhere else, which is why this does not ask the table of moves.
    tried = [
        index
        for phase in (SubtaskPhase.RETRYING, SubtaskPhase.FAILED, SubtaskPhase.ABORTED)
        for index in columns.phase.find(phase.value)
    ]
    tried.sort()
    again = [index for index, is_due in zip(tried, due.take(tried), strict=True) if is_due]
    causes = list(status.causes) if len(again) < len(tried) else []
    cause = intern_cause(causes, f"retried after generation {status.generation}")
    columns = evolve(
        columns,
        phase=columns.phase.put(dict.fromkeys(again, SubtaskPhase.RETRYING.value)),
        cause=columns.cause.put(dict.fromkeys(again, cause)),
        due=due.put(dict.fromkeys(columns.held.nonzero(), False)),
        user_failures=blank,
        system_failures=blank,
        off_spot=blank,
        memory_doublings=blank,
        # The sink keeps each generation apart, so the new one must hear of the successes too.
        unreported=columns.phase.among(_STARTED),
    )
    return Status(
        uid=status.uid,
        size=status.size,
        batch=status.batch,
        revision=status.revision + 1,
        generation=status.generation + 1,
        phase=MapPhase.PENDING,
        partial=due != unsuccessful,
        claim=status.claim,
        abandoned=status.abandoned,
        source=status.source,
        causes=tuple(causes),
        columns=columns,
    )


def _checked(status: Status, only: Iterable[int]) -> list[int]:
    try:
        status.columns.phases(indexes := sorted(set(only)))
    except IndexError as error:
        raise ValueError(str(error)) from None
    return indexes


def _unsuccessful(status: Status, only: Iterable[int]) -> list[int]:
    if SubtaskPhase.SUCCEEDED in (phases := status.columns.phases(indexes := _checked(status, only))):
        index = indexes[phases.index(SubtaskPhase.SUCCEEDED)]
        raise ValueError(f"item {index} succeeded, so it is not retried without force")
    return indexes
