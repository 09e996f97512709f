"""The protocol between a node and whatever records its events."""

from typing import Protocol

from arraynode.core.events import Event
from arraynode.core.phases import MapPhase
from copilot.errors import Error

__all__ = ["AlreadyExists", "AlreadyTerminal", "Event", "Sink", "SinkError", "check_order"]


class Sink(Protocol):
    def send(self, event: Event) -> None:
        """Record the event, or raise AlreadyExists or AlreadyTerminal as `check_order` does.

        Any other exception means that the sink is down, and may or may not have the event.
        A round waits for this call, so keep its time-out short.
        """


class AlreadyExists(Error):
    """The sink has passed this version of this phase, and discarded the event."""


class AlreadyTerminal(Error):
    """The sink holds a final phase for this generation, and takes nothing more."""

    def __init__(self, phase: MapPhase | None = None) -> None:
        super().__init__(phase)
        self.phase = phase


class SinkError(Error):
    """An event was not delivered. The sink's own exception is the `__cause__`."""


def check_order(event: Event, phase: MapPhase, version: int) -> None:
    """Raise AlreadyExists or AlreadyTerminal if flyteadmin's rules would refuse the event.

    `phase` and `version` are those that the sink last took for the event's generation.
    """
    if event.phase is phase and event.version <= version:
        raise AlreadyExists(f"version {event.version} of {phase.label} is not above {version}")
    if phase.final:
        raise AlreadyTerminal(phase)
