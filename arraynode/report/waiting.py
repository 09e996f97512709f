"""Says what a map is waiting for when nothing is amiss. Whatever is amiss is in `status.waiting`."""

from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.report.counts import describe_counts


def backlog(spec: ArraySpec, status: Status, executor: str) -> str:
    if status.phase is MapPhase.PENDING:
        return "the items are being prepared"
    if status.phase is MapPhase.GATHERING:
        return "the results are being gathered"
    if status.done or (spec.suspend and not status.phase.final):
        return ""
    if status.phase.final:
        return _for_the_end(status)
    counts = status.counts()
    waiting = {
        _for_a_start(spec, status, executor): counts[SubtaskPhase.QUEUED],
        "waiting for a retry": counts[SubtaskPhase.RETRYING],
    }
    reason = _for_admission(spec, status, executor)
    waiting[reason] = (
        waiting.get(reason, 0) + status.columns.due.count(1) - status.columns.due_retries().count()
    )
    words = [describe_counts(waiting), "more items may come from the source" if status.open else ""]
    if any(words) or counts[SubtaskPhase.RUNNING]:
        return ", ".join(filter(None, words))
    return "the last jobs are ending"


def _for_a_slot(spec: ArraySpec) -> str:
    return f"waiting for a slot ({spec.items_at_once:,} at once)"


def _for_a_start(spec: ArraySpec, status: Status, executor: str) -> str:
    """Say why admitted items wait. They are in an executor's queue, or behind others in a batch or worker."""
    if status.counts()[SubtaskPhase.RUNNING] >= spec.items_at_once:
        return _for_a_slot(spec)
    if spec.rate and executor == "local":
        return f"waiting for the rate of {spec.rate}"
    return "waiting for their start" if executor == "local" else f"waiting for {executor} to start them"


def _for_admission(spec: ArraySpec, status: Status, executor: str) -> str:
    if status.live >= spec.parallelism:
        return _for_a_slot(spec)
    if spec.upstreams:
        return "waiting for their upstream items"
    return f"waiting for the rate of {spec.rate}" if spec.rate else _for_a_start(spec, status, executor)


def _for_the_end(status: Status) -> str:
    if status.live:
        return f"waiting for {status.live:,} job{'s' * (status.live > 1)} to stop"
    return (
        "the last jobs are being removed"
        if status.sink_phase
        else "waiting for the sink to take the last event"
    )
