"""The live answer to "which agent takes this task?". Every method answers from what is already known."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from arraynode.executors.agents.config import Address, Agent, AgentConfig
from arraynode.executors.agents.config_file import read_config
from arraynode.executors.agents.routes import Health, Route, RouteTable, Source, State, Target, Waiting

if TYPE_CHECKING:
    import grpc

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0
FILE_CHECK_SECONDS = 0.25


class AgentRegistry:
    """Watches the agents, and their file if it is given one, from when it is made until it is closed.

    `poll_seconds` overrides the file's `pollInterval`. `on_change` is called, from any thread, whenever
    `pick` may answer differently. `config_error` says why the file's present content is not in use.
    """

    def __init__(
        self,
        path_or_config: str | os.PathLike[str] | AgentConfig,
        *,
        poll_seconds: float | None = None,
        on_change: Callable[[], object] | None = None,
    ) -> None:
        if poll_seconds is not None and not 0 < poll_seconds < threading.TIMEOUT_MAX:
            raise ValueError(f"poll_seconds must be more than 0, not {poll_seconds}")
        with needing_the_extra():
            from arraynode.executors.agents.watcher import Watcher
        self._new_watcher = Watcher
        if isinstance(path_or_config, AgentConfig):
            self._path, self._stamp, config = None, None, path_or_config
        else:
            self._path = os.path.abspath(path_or_config)
            self._stamp = _stamp(self._path)
            config = read_config(path_or_config)
        self.config_error: str | None = None
        self._poll_seconds = poll_seconds
        self._callbacks = [on_change] if on_change else []
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._turns: Counter[tuple[str | None, int | None]] = Counter()
        # An agent that has left the file keeps its watcher, idle, for the sake of the jobs it still holds.
        self._watchers: dict[Address, Watcher] = {}
        self._grace_end: float | None = None
        self._adopt(config)
        self._thread = threading.Thread(target=self._run, name="arraynode-agent-registry", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        for watcher in self._watchers.values():
            watcher.close()

    @property
    def ready(self) -> bool:
        """Whether each agent's first poll has ended, or a short grace has passed."""
        with self._lock:
            return self._grace_end is None or all(
                health.state is not State.UNKNOWN for health in self._table.health.values()
            )

    def pick(self, task_type: str, version: int = 0) -> Target | Waiting:
        """Where one new job goes. Successive calls take turns among the agents that serve the route."""
        with self._lock:
            table = self._table
            route = table.find(task_type, version)
            if not self.ready and not (route and _is_settled(route)):
                return Waiting("the agents have not answered yet")
            if route is None:
                return Waiting(f"no agent serves task type {task_type!r}, version {version}")
            if not (targets := table.usable(route)):
                names = ", ".join(f"{each.agent.id} at {each.agent.endpoint}" for each in route.targets)
                return Waiting(f"every agent for task type {task_type!r} is down: {names}")
            key = route.task_type, route.version
            self._turns[key] += 1
            return targets[(self._turns[key] - 1) % len(targets)]

    def agent_at(self, endpoint: str) -> Agent | None:
        """The agent that holds a stored job, even if it has since left the file."""
        with self._lock:
            former = (watcher.agent for watcher in reversed(self._watchers.values()))
            known = (*self._table.config.all_agents, *former)
        bare = endpoint.removeprefix("dns:///")
        return next((agent for agent in known if agent.endpoint.removeprefix("dns:///") == bare), None)

    def channel(self, agent: Agent) -> "grpc.Channel":
        """The shared channel. Ask for it at each call: it is replaced when the agent comes back."""
        return self._watchers[agent.address].channel

    def note_failure(self, agent: Agent) -> None:
        """A call could not reach the agent. It is passed over until a poll, which is made now, does."""
        self._watchers[agent.address].note_failure()

    def subscribe(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Add a callback like `on_change`. Returns what removes it again."""
        self._callbacks.append(callback)
        return partial(self._callbacks.remove, callback)

    def routes(self) -> list[Route]:
        return self._table.routes()

    def health(self) -> dict[Agent, Health]:
        return dict(self._table.health)

    def _adopt(self, config: AgentConfig) -> None:
        with self._lock:
            wanted = {agent.address: agent for agent in config.all_agents}
            for address, agent in wanted.items():
                if address not in self._watchers:
                    self._watchers[address] = self._new_watcher(agent, self._refresh)
                    self._grace_end = time.monotonic() + GRACE_SECONDS
                self._watchers[address].agent = agent
            self._tabulate(config)
            for address, watcher in self._watchers.items():
                watcher.poll_every((self._poll_seconds or config.poll_seconds) if address in wanted else None)

    def _tabulate(self, config: AgentConfig) -> None:
        health = {address: watcher.health for address, watcher in self._watchers.items()}
        self._table = RouteTable(config, health)

    def _refresh(self) -> None:
        with self._lock:
            before = self._table.health
            self._tabulate(self._table.config)
            after = self._table.health
        for agent, health in after.items():
            if health.state is not before[agent].state:
                log.info("agent %s at %s is %s. %s", agent.id, agent.endpoint, health.state, health.detail)
        for callback in list(self._callbacks):
            try:
                callback()
            except Exception:  # One subscriber's fault must not end the polling for all.
                log.exception("a subscriber to the agent registry failed")

    def _run(self) -> None:
        seen = self._stamp
        while not self._closed.wait(FILE_CHECK_SECONDS):
            if self._grace_end is not None and time.monotonic() >= self._grace_end:
                self._grace_end = None
                self._refresh()
            if self._path is not None:
                # Only a file that has stopped changing is read: half of one may well be valid.
                previous, seen = seen, _stamp(self._path)
                if seen == previous != self._stamp:
                    self._stamp = seen
                    self._reload(self._path)

    def _reload(self, path: str) -> None:
        try:
            config = read_config(path)
        except (ValueError, OSError) as error:
            self.config_error = str(error)
            log.warning("%s; the last good configuration stays in use", error)
        else:
            self._adopt(config)
            self.config_error = None
            self._refresh()


def _is_settled(route: Route) -> bool:
    """Whether the route is right whatever the agents that have yet to answer will say."""
    agents = [target.agent for target in route.targets]
    return route.source is Source.DISCOVERY and route.preferred in (None, *agents)


def _stamp(path: str) -> tuple[int, ...] | None:
    """Changes when a file does, also behind the links of a mounted ConfigMap. A pipe never changes."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return (
        (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) if os.path.isfile(path) else None
    )


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(f"agents need {error.name}: pip install 'arraynode[flyte]'") from None
