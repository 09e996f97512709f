"""Keeps track of which agent takes which task. No method waits for an agent to answer."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from arraynode.background import Again, Background, Chore
from arraynode.executors.agents.config import Address, Agent, AgentConfig
from arraynode.executors.agents.config_file import read_config
from arraynode.executors.agents.routes import Health, Route, RouteTable, Source, State, Target, Waiting

if TYPE_CHECKING:
    import grpc

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0
FILE_CHECK_SECONDS = 0.25
_CLOSE_SECONDS = 10.0


class AgentRegistry:
    """Watches the agents and their file, from when it is made until it is closed.

    `config_error` says why the file's present content is not in use.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with needing_the_extra():
            from arraynode.executors.agents.watcher import Watcher
        # The pool has no limit, so an agent that hangs delays no other agent's poll.
        self._background = Background("agent-watchers", None)
        self._new_watcher = partial(Watcher, background=self._background, on_change=self._refresh)
        self._path = os.path.abspath(path)
        self._read_stamp = self._seen_stamp = _stamp(self._path)
        self.config_error: str | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._lock, self._is_closed = threading.RLock(), False
        self._turns: Counter[tuple[str | None, int | None]] = Counter()
        # An agent that has left the file keeps an idle watcher, because it may still hold jobs.
        self._watchers: dict[Address, Watcher] = {}
        self._grace_end = 0.0
        self._adopt(read_config(path))
        Chore(self._background, self._check_file).wake(FILE_CHECK_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for watcher in self._watchers.values():
            watcher.close()
        self._background.close(_CLOSE_SECONDS)

    @property
    def ready(self) -> bool:
        """Whether each agent's first poll has ended, or a short grace has passed.

        Until then `pick` holds back configured routes, so that the first jobs do not go to the default
        agent while the right agent is about to answer.
        """
        with self._lock:
            return time.monotonic() >= self._grace_end or all(
                health.state is not State.UNKNOWN for health in self._table.health.values()
            )

    def pick(self, task_type: str, version: int = 0) -> Target | Waiting:
        """Choose the agent for one new job. The agents that serve a route take turns."""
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
        """Return the agent that holds a stored job, even if that agent has since left the file."""
        with self._lock:
            former = (watcher.agent for watcher in reversed(self._watchers.values()))
            known = (*self._table.config.all_agents, *former)
        bare = endpoint.removeprefix("dns:///")
        return next((agent for agent in known if agent.endpoint.removeprefix("dns:///") == bare), None)

    def channel(self, agent: Agent) -> "grpc.Channel":
        """Return the agent's channel. Ask before each call, since a recovered agent gets a new one."""
        return self._watchers[agent.address].channel

    def note_failure(self, agent: Agent) -> None:
        """Pass over an agent that a call could not reach, until a poll reaches it. A poll starts now."""
        self._watchers[agent.address].note_failure()

    def subscribe(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Have `callback` called, from any thread, whenever `pick` may answer differently.

        Returns a function that ends the subscription.
        """
        self._callbacks.append(callback)
        return partial(self._callbacks.remove, callback)

    def routes(self) -> list[Route]:
        return self._table.routes()

    def health(self) -> dict[Agent, Health]:
        return dict(self._table.health)

    def _adopt(self, config: AgentConfig) -> None:
        with self._lock:
            if self._is_closed:
                return
            wanted = {agent.address: agent for agent in config.all_agents}
            for address, agent in wanted.items():
                if address not in self._watchers:
                    self._watchers[address] = self._new_watcher(agent)
                    self._grace_end = time.monotonic() + GRACE_SECONDS
                    self._background.submit(self._refresh, GRACE_SECONDS)
                self._watchers[address].agent = agent
            self._tabulate(config)
            for address, watcher in self._watchers.items():
                watcher.poll_every(config.poll_seconds if address in wanted else None)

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

    def _check_file(self) -> Again:
        # Only a file that has stopped changing is read, since half a file may well be valid.
        previous, self._seen_stamp = self._seen_stamp, _stamp(self._path)
        if self._seen_stamp == previous != self._read_stamp:
            self._read_stamp = previous
            self._reload()
        return Again(FILE_CHECK_SECONDS)

    def _reload(self) -> None:
        try:
            config = read_config(self._path)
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
    """Return a stamp that changes when the file does, even behind a mounted ConfigMap's links.

    A pipe or a missing file has no stamp, so a pipe is read only once.
    """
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
