"""Sends a saved status's pending event to a sink."""

import logging

from attrs import evolve

from arraynode.core.events import Delivery, Event, pending_event
from arraynode.core.retries import retry_seconds
from arraynode.core.status import Status
from arraynode.sinks import AlreadyExists, AlreadyTerminal, Sink, SinkError
from copilot.storage import DiskError

log = logging.getLogger(__name__)

VERSION_STEPS = tuple(4**power for power in range(8))
"""How far the version jumps after each AlreadyExists of one round."""
UNKNOWN_PHASE = "unknown"


class Reporter:
    """Reports one map. What a reporter remembers only saves calls, so a new reporter can take over."""

    def __init__(self, sink: Sink | None) -> None:
        self._sink = sink
        self._generation = 0
        self._next_version = 0
        self._failures = 0
        self._failed_at = 0.0
        self.error: SinkError | None = None
        """Why the last try failed, if it did."""

    def deliver(self, status: Status, now: float) -> Delivery:
        if self._sink is None:
            return Delivery(sink_phase=UNKNOWN_PHASE)
        if status.generation != self._generation:
            self._generation, self._next_version = status.generation, 0
        # A sink that is down may be slow to say so, and must not slow every round.
        if self.error and 0 <= now - self._failed_at < retry_seconds(self._failures):
            return Delivery()
        if (event := pending_event(status)) is None:
            return Delivery()
        try:
            delivery = self._send(self._sink, event)
        except AlreadyTerminal as answer:
            delivery = Delivery(sink_phase=answer.phase.label if answer.phase else UNKNOWN_PHASE)
            if answer.phase is not status.phase:
                log.warning(
                    "map %s is %s, but its sink closed it as %s",
                    status.uid,
                    status.phase.label,
                    delivery.sink_phase,
                )
        except Exception as cause:
            self._failures, self._failed_at = self._failures + 1, now
            # Any error but our own may quote a secret, so only its type is shown.
            why = (
                f"{cause.filename}: {cause.strerror}"
                if isinstance(cause, DiskError)
                else type(cause).__name__
            )
            self.error = SinkError(f"the sink did not take an event of map {status.uid}: {why}")
            self.error.__cause__ = cause
            log.warning("%s", self.error)
            return Delivery(next_version=self._next_version)
        self.error, self._failures = None, 0
        return delivery

    def _send(self, sink: Sink, event: Event) -> Delivery:
        if event.phase.final:
            try:
                sink.send(event)
            except AlreadyExists:
                log.debug("the sink had the final phase of map %s already", event.uid)
            return Delivery(taken=event, sink_phase=event.phase.label)

        # AlreadyExists means that the sink has this version, but perhaps with other content.
        self._next_version = max(self._next_version, event.version)
        for version_step in VERSION_STEPS:
            event = evolve(event, version=self._next_version)
            try:
                sink.send(event)
            except AlreadyExists:
                self._next_version += version_step
            else:
                self._next_version += 1
                return Delivery(taken=event, next_version=self._next_version)
        return Delivery(next_version=self._next_version)
