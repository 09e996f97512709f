"""The connection to one agent, and the thread that asks it what it serves."""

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

from arraynode.core.errors import MAX_CAUSE_LENGTH
from arraynode.executors.agents.config import Address, Agent
from arraynode.executors.agents.routes import Health, State

# However many calls fail, an agent is not polled more often than this.
MIN_GAP_SECONDS = 0.25

OUT_OF_REACH = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
_CALLS = ("CreateTask", "GetTask", "DeleteTask", "ExecuteTaskSync")
_PLAIN_HTTP = "http2 header with status"
"""gRPC turns a proxy's 404 page into UNIMPLEMENTED, with these words. That says nothing of what is served."""


class Watcher:
    """`on_change` is called, with no lock held, after `health` has changed."""

    def __init__(self, agent: Agent, on_change: Callable[[], None]) -> None:
        self.agent = agent
        self.health = Health()
        self.channel = _connect(agent.address)
        self._on_change = on_change
        self._condition = threading.Condition()
        self._poll_seconds: float | None = None
        self._is_due = self._is_closed = False
        self._probe: grpc.Channel | None = None
        self._retired: dict[grpc.Channel, float] = {}
        self._thread = threading.Thread(target=self._run, name="arraynode-agent-watcher", daemon=True)
        self._thread.start()

    def poll_every(self, seconds: float | None) -> None:
        """Start with a poll now. None ends the polling, and leaves the channel open."""
        with self._condition:
            self._poll_seconds, self._is_due = seconds, True
            self._condition.notify()

    def note_failure(self) -> None:
        with self._condition:
            if self.health.state is not State.UP:
                return
            self.health = evolve(self.health, state=State.DOWN, detail="a call to it failed")
            self._is_due = True
            self._condition.notify()
        self._on_change()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
            channels = [self.channel, self._probe, *self._retired]
        for channel in filter(None, channels):
            channel.close()  # This also ends a poll that hangs.
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        began = -MIN_GAP_SECONDS + time.monotonic()
        while channel := self._await_turn(began):
            began = time.monotonic()
            try:
                health = _poll(channel, self.agent.timeout_seconds("ListAgents"), self.health)
            except ValueError:
                if self._is_closed:  # gRPC's word for a call on a closed channel.
                    return
                raise
            if self._record(health):
                self._on_change()

    def _await_turn(self, began: float) -> grpc.Channel | None:
        """The channel for the next poll, once that is due; None when closed."""
        with self._condition:
            while not self._is_closed:
                if (gap := self._poll_seconds) is None:
                    self._condition.wait()
                elif (
                    left := began + (min(gap, MIN_GAP_SECONDS) if self._is_due else gap) - time.monotonic()
                ) > 0:
                    self._condition.wait(left)
                else:
                    self._is_due = False
                    # A channel that has failed backs off, from connecting and from DNS, for up to two
                    # minutes, and no option shortens the latter. A new one tries at once.
                    if self.health.state is State.DOWN:
                        self._probe = _connect(self.agent.address)
                    return self._probe or self.channel
            return None

    def _record(self, health: Health) -> bool:
        """Returns whether it is news."""
        now = time.monotonic()
        with self._condition:
            if self._is_closed:
                return False
            if self._probe and health.state is State.UP:
                # Calls may be in flight on the old channel, and their jobs would be lost if it closed.
                self._retired[self.channel] = now + 60 + max(map(self.agent.timeout_seconds, _CALLS))
                self.channel = self._probe
            elif self._probe:
                self._probe.close()
            self._probe = None
            for channel in [channel for channel, expiry in self._retired.items() if expiry < now]:
                del self._retired[channel]
                channel.close()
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
    """flytekit repeats every type in the older list, which has no versions: that is no claim to version 0."""
    versioned = [(category.name, category.version) for category in reported.supported_task_categories]
    names = {name for name, _ in versioned}
    return versioned + [(name, 0) for name in reported.supported_task_types if name not in names]


def _connect(address: Address) -> grpc.Channel:
    options: list[tuple[str, int | str]] = [
        ("grpc.use_local_subchannel_pool", 1),  # Or a new channel would inherit an old one's back-off.
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.max_metadata_size", 4 << 20),  # flytekit puts a whole traceback there. The default is 8 KiB.
    ]
    if address.service_config:
        options.append(("grpc.service_config", address.service_config))
    if address.insecure:
        return grpc.insecure_channel(address.endpoint, options)
    return grpc.secure_channel(address.endpoint, grpc.ssl_channel_credentials(_trusted_roots()), options)


def _trusted_roots() -> bytes | None:
    """The system's certificates, which Flyte trusts too. With None, gRPC uses those it was built with."""
    path = os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") or ssl.get_default_verify_paths().cafile
    try:
        return Path(path).read_bytes() if path else None
    except OSError:
        return None
