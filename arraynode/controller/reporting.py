"""Makes a resource's `status` from the engine's. Equal facts give an equal status, which is not written."""

from datetime import UTC, datetime
from itertools import starmap

from attrs import evolve

from arraynode.controller.waits import reason_of
from arraynode.core.errors import storable
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.status import Status
from arraynode.document.fields import (
    MAX_ERRORS,
    Condition,
    MapDocumentStatus,
    RunningAttempt,
    condition_in,
    to_json,
)
from arraynode.kube.client import Object

_CONDITIONS = ("Succeeded", "Failed", "Complete", "Stalled", "Waiting")
LONG_WAIT_SECONDS = 60


def report(status: Status | None, waiting: str, before: Object, generation: int, now: str) -> Object:
    """Return the status to show in place of `before`. `status` is None while the items are being read."""
    shown = _summary(status) if status else MapDocumentStatus()
    shown = evolve(shown, waiting=storable(shown.waiting or waiting), observed_generation=generation)
    phase = status.phase if status else MapPhase.PENDING
    facts = {
        "Succeeded": phase is MapPhase.SUCCEEDED,
        "Failed": phase in (MapPhase.FAILED, MapPhase.ABORTED),
        "Complete": bool(status and status.done),
        "Stalled": False,
    }
    conditions = [
        _condition(kind, holds, shown.phase, shown.reason if holds else "", before, generation, now)
        for kind, holds in facts.items()
    ]
    return dict(to_json(shown), conditions=[*conditions, _waiting(shown, before, generation, now)])


def report_stall(reason: str, message: str, before: Object, generation: int, now: str) -> Object:
    """Say why the map cannot go on, and keep the rest of its status for whoever mends the map."""
    message, kept = storable(message), ours(before)
    others = [each for each in kept["conditions"] if each["type"] not in ("Stalled", "Waiting")]
    stalled = _condition("Stalled", True, reason, message, before, generation, now)
    return kept | {"waiting": message, "observedGeneration": generation, "conditions": [*others, stalled]}


def log_command(status: Status, namespace: str, name: str) -> str | None:
    index = next(iter(status.columns.phase.find(SubtaskPhase.FAILED.value)), None)
    return None if index is None else f"arraynode logs arraynode/{name} {index} -n {namespace}"


def ours(shown: Object) -> Object:
    """Return the status without the conditions that others have added, and with ours in our order."""
    return shown | {"conditions": [found for kind in _CONDITIONS if (found := condition_in(shown, kind))]}


def _summary(status: Status) -> MapDocumentStatus:
    counts = status.counts()
    ended = sum(count for phase, count in counts.items() if phase.final)
    errors = status.errors()[:MAX_ERRORS] if counts[SubtaskPhase.FAILED] else []
    return MapDocumentStatus(
        phase=status.phase.name.title(),  # type: ignore[arg-type]
        progress=f"{ended}/{status.size}",
        total=status.size,
        succeeded=counts[SubtaskPhase.SUCCEEDED],
        failed=counts[SubtaskPhase.FAILED],
        running=counts[SubtaskPhase.RUNNING],
        pending=status.size - ended - counts[SubtaskPhase.RUNNING],
        reason=storable(status.reason),
        waiting=status.waiting,
        errors=tuple(map(str, errors)),
        longest_running=tuple(starmap(_running, status.running_since)) or None,
        state=status.to_dict(),
    )


def _running(index: int, attempt: int, since_ms: int) -> RunningAttempt:
    start = datetime.fromtimestamp(since_ms // 1000, UTC)
    return RunningAttempt(index=index, attempt=attempt, start_time=f"{start:%Y-%m-%dT%H:%M:%SZ}")


def _waiting(shown: MapDocumentStatus, before: Object, generation: int, now: str) -> Object:
    """Return the Waiting condition. The condition is Unknown until the wait is long, so that any leader can
    read when the wait began.
    """
    reason = reason_of(shown.waiting)
    if reason in ("", "Suspended"):
        return _condition("Waiting", False, reason or shown.phase, "", before, generation, now)
    old = condition_in(before, "Waiting")
    since = old.get("lastTransitionTime", now) if old.get("status") == "Unknown" else now
    waited = datetime.fromisoformat(now) - datetime.fromisoformat(since)
    is_long = old.get("status") == "True" or waited.total_seconds() >= LONG_WAIT_SECONDS
    condition = _condition("Waiting", True, reason, shown.waiting, before, generation, now)
    return condition if is_long else condition | {"status": "Unknown", "lastTransitionTime": since}


def _condition(
    kind: str, holds: bool, reason: str, message: str, before: Object, generation: int, now: str
) -> Object:
    old = condition_in(before, kind)
    since = old.get("lastTransitionTime") if old.get("status") == str(holds) else None
    condition = Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason,
        message=message,
        last_transition_time=since or now,
        observed_generation=generation,
    )
    return dict(to_json(condition))
