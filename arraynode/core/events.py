"""What a map tells its sink. An event is a function of a saved status, so a lost save cannot lose one."""

from itertools import islice

from attrs import frozen

from arraynode.core.phases import MapPhase
from arraynode.core.status import Status, Subtask

MAX_UPDATES = 10_000


@frozen(kw_only=True)
class Event:
    uid: str
    phase: MapPhase
    """RUNNING, except in the last event of a generation, which has the final phase."""
    version: int
    generation: int = 0
    subtasks: tuple[Subtask, ...] = ()
    """The present state of the subtasks that changed. News of an attempt closes the earlier attempts."""
    reason: str = ""

    @property
    def key(self) -> tuple[str, int, MapPhase, int]:
        """The key by which a receiver recognises a duplicate."""
        return self.uid, self.generation, self.phase, self.version


@frozen(kw_only=True)
class Delivery:
    """What became of the event that a status held."""

    taken: Event | None = None
    next_version: int = 0
    """The lowest version that is still worth sending."""
    sink_phase: str = ""
    """Set when the sink wants no more of this generation. See `Status.sink_phase`."""


def pending_event(status: Status) -> Event | None:
    if status.sink_phase:
        return None
    unreported = list(islice(status.columns.unreported.find(1), MAX_UPDATES + 1))
    last = status.phase.final and len(unreported) <= MAX_UPDATES and not status.columns.held.count(1)
    if not unreported and not last:
        return None
    return Event(
        uid=status.uid,
        generation=status.generation,
        phase=status.phase if last else MapPhase.RUNNING,
        # Nothing changes once the last event is due, so it needs only one version.
        version=0 if last else status.phase_version,
        subtasks=tuple(status.subtasks_at(unreported[:MAX_UPDATES])),
        reason=status.reason if last else "",
    )
