"""A filter that spares a remote sink the events that it is known to have."""

import threading
from collections import OrderedDict

from arraynode.sinks import AlreadyExists, Event, Sink


class DuplicateFilter:
    """Remembers the keys of the last `capacity` events that `sink` took.

    The filter answers a repeat with AlreadyExists, as the sink would. Keeping quiet would tell the node that
    the content was taken, and the content may differ.
    """

    def __init__(self, sink: Sink, capacity: int = 50_000) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, not {capacity}")
        self._sink = sink
        self._capacity = capacity
        self._taken: OrderedDict[object, None] = OrderedDict()
        self._lock = threading.Lock()

    def send(self, event: Event) -> None:
        with self._lock:
            if event.key in self._taken:
                raise AlreadyExists(f"version {event.version} of {event.phase.label} was sent before")
        self._sink.send(event)
        with self._lock:
            self._taken[event.key] = None
            if len(self._taken) > self._capacity:
                self._taken.popitem(last=False)
