"""The connection to one agent, and the polls that ask the agent what it serves."""

import os
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
from attrs import evolve
from flyteidl.admin.agent_pb2 import ListAgentsRequest
from flyteidl.service.agent_pb2_grpc import AgentMetadataServiceStub

from arraynode.background import Again, Background, Chore
from arraynode.core.errors import MAX_CAUSE_LENGTH
from arraynode.executors.agents.config import Address, Agent
from arraynode.executors.agents.routes import Health, State

# However many calls fail, an agent is not polled more often than this.
MIN_GAP_SECONDS = 0.25

OUT_OF_REACH = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
_CALLS = ("CreateTask", "GetTask", "DeleteTask", "ExecuteTaskSync")
_PLAIN_HTTP = "http2 header with status"
"""gRPC turns a proxy's 404 page into UNIMPLEMENTED, with these words. Such a page is not from an agent."""


class Watcher:
    """Polls one agent, and calls `on_change`, with no lock held, after `health` has changed."""

    def __init__(self, agent: Agent, background: Background, on_change: Callable[[], None]) -> None:
        self.agent, self.health, self.channel = agent, Health(), _connect(agent.address)
        self._on_change, self._polls = on_change, Chore(background, self._poll_once)
        self._lock, self._is_closed = threading.RLock(), False
        self._poll_seconds: float | None = None
        self._spare_channels: dict[grpc.Channel, float] = {}
        """The other channels that are open, each with the time after which no call can be using it."""

    def poll_every(self, seconds: float | None) -> None:
        """Poll now, and then at this interval. None ends the polling, and leaves the channel open."""
        self._poll_seconds = seconds
        self._polls.wake()

    def note_failure(self) -> None:
        with self._lock:
            if self.health.state is not State.UP:
                return
            self.health = evolve(self.health, state=State.DOWN, detail="a call to it failed")
        self._polls.wake()
        self._on_change()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for channel in {self.channel, *self._spare_channels}:
            channel.close()  # This also ends a poll that hangs.

    def _poll_once(self) -> Again:
        began = time.monotonic()
        with self._lock:
            if self._is_closed or (gap := self._poll_seconds) is None:
                return Again()
            channel = self.channel
            if self.health.state is State.DOWN:
                # A channel that has failed backs off, from connecting and from DNS, for up to two minutes,
                # and no option shortens the wait for DNS. A new channel tries at once.
                self._spare_channels[channel := _connect(self.agent.address)] = began
        try:
            health = _poll(channel, self.agent.timeout_seconds("ListAgents"), self.health)
        except ValueError:
            if self._is_closed:  # gRPC raises ValueError for a call on a closed channel.
                return Again()
            raise
        if self._record(health, channel):
            self._on_change()
        spent = time.monotonic() - began
        return Again(gap - spent, pause_seconds=min(gap, MIN_GAP_SECONDS) - spent)

    def _record(self, health: Health, channel: grpc.Channel) -> bool:
        """Keep what a poll on `channel` found. Returns whether the health has changed."""
        now, spares = time.monotonic(), self._spare_channels
        with self._lock:
            if self._is_closed:
                return False
            if health.state is State.UP and channel in spares:
                # Calls may be in flight on the old channel, and their jobs would be lost if it closed.
                spares[self.channel] = now + 60 + max(map(self.agent.timeout_seconds, _CALLS))
                del spares[channel]
                self.channel = channel
            for unused in [each for each, expiry in spares.items() if expiry <= now]:
                del spares[unused]
                unused.close()
            is_news, self.health = health != self.health, health
            return is_news


def _poll(channel: grpc.Channel, timeout_seconds: float, last: Health) -> Health:
    try:
        answer = AgentMetadataServiceStub(channel).ListAgents(ListAgentsRequest(), timeout=timeout_seconds)
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNIMPLEMENTED and _PLAIN_HTTP not in (error.details() or ""):
            return Health(State.UP, "no metadata service")
        words = "".join(char if char.isprintable() else " " for char in error.details() or "").split()
        detail = f"{error.code().name}: {' '.join(words)}"[:MAX_CAUSE_LENGTH]
        return Health(State.DOWN if error.code() in OUT_OF_REACH else State.UP, detail, last.served)
    return Health(State.UP, "", {key: each.is_sync for each in answer.agents for key in _categories(each)})


def _categories(reported: Any) -> list[tuple[str, int]]:
    """Return the task types and versions that an agent reports.

    flytekit repeats every type in the older list, which has no versions. Such a repeat is not version 0.
    """
    versioned = [(category.name, category.version) for category in reported.supported_task_categories]
    names = {name for name, _ in versioned}
    return versioned + [(name, 0) for name in reported.supported_task_types if name not in names]


def _connect(address: Address) -> grpc.Channel:
    options: list[tuple[str, int | str]] = [
        ("grpc.use_local_subchannel_pool", 1),  # Else a new channel inherits the old one's back-off.
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.max_metadata_size", 4 << 20),  # flytekit sends tracebacks, which exceed the default 8 KiB.
    ]
    if address.service_config:
        options.append(("grpc.service_config", address.service_config))
    if address.insecure:
        return grpc.insecure_channel(address.endpoint, options)
    return grpc.secure_channel(address.endpoint, grpc.ssl_channel_credentials(_trusted_roots()), options)


def _trusted_roots() -> bytes | None:
    """Return the system's certificates, which Flyte trusts too. Given None, gRPC uses its own."""
    path = os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") or ssl.get_default_verify_paths().cafile
    try:
        return Path(path).read_bytes() if path else None
    except OSError:
        return None
