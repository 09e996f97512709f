"""Works out, with no I/O, which agents serve a task type, from the configuration and their answers."""

import enum
from collections.abc import Mapping

from attrs import field, frozen

from arraynode.executors.agents.config import Address, Agent, AgentConfig


class State(enum.StrEnum):
    UNKNOWN = "unknown"
    UP = "up"
    DOWN = "down"


class Source(enum.StrEnum):
    """Where a route came from. The strongest source is listed first."""

    DISCOVERY = "discovery"
    AGENT_FOR_TASK_TYPES = "agentForTaskTypes"
    SUPPORTED_TASK_TYPES = "supportedTaskTypes"
    DEFAULT_AGENT = "defaultAgent"


@frozen
class Health:
    """`served` maps each (type, version) that the agent last reported to whether it is synchronous."""

    state: State = State.UNKNOWN
    detail: str = "no answer yet"
    served: Mapping[tuple[str, int], bool] = field(factory=dict, hash=False)


@frozen
class Target:
    agent: Agent
    is_sync: bool


@frozen
class Waiting:
    reason: str


@frozen
class Route:
    """Leads from a task type and version to agents.

    A type or version of None stands for any other. `preferred` is the agent that `agentForTaskTypes` names.
    """

    task_type: str | None
    version: int | None
    source: Source
    targets: tuple[Target, ...]
    preferred: Agent | None = None


class RouteTable:
    """A snapshot of all routes and of each agent's health. The snapshot never changes."""

    def __init__(self, config: AgentConfig, health: Mapping[Address, Health]) -> None:
        self.config = config
        self.health = {agent: health.get(agent.address, Health()) for agent in config.all_agents}
        # A stronger route replaces a weaker one with the same key.
        self._routes = {
            (route.task_type, route.version): route for route in (*self._configured(), *self._discovered())
        }

    def routes(self) -> list[Route]:
        def order(route: Route) -> tuple[bool, str, bool, int]:
            return route.task_type is None, route.task_type or "", route.version is None, route.version or 0

        return sorted(self._routes.values(), key=order)

    def find(self, task_type: str, version: int) -> Route | None:
        routes = self._routes
        return routes.get((task_type, version)) or routes.get((task_type, None)) or routes.get((None, None))

    def usable(self, route: Route) -> list[Target]:
        """Return the targets that take new work: the preferred agent if it is up, else all that are up."""
        up = [target for target in route.targets if self.health[target.agent].state is State.UP]
        return [target for target in up if target.agent == route.preferred] or up

    def _configured(self) -> list[Route]:
        def route(task_type: str | None, source: Source, agent: Agent) -> Route:
            return Route(task_type, None, source, (Target(agent, agent.is_sync),))

        routes = []
        if default := self.config.default_agent:
            routes.append(route(None, Source.DEFAULT_AGENT, default))
            for task_type in self.config.supported_task_types:
                routes.append(route(task_type, Source.SUPPORTED_TASK_TYPES, default))
        for task_type, agent in self.config.agent_for_task_types.items():
            routes.append(route(task_type, Source.AGENT_FOR_TASK_TYPES, agent))
        return routes

    def _discovered(self) -> list[Route]:
        found: dict[tuple[str, int], list[Target]] = {}
        for agent, health in self.health.items():
            for key, is_sync in health.served.items():
                found.setdefault(key, []).append(Target(agent, is_sync))
        named = self.config.agent_for_task_types
        return [
            Route(task_type, version, Source.DISCOVERY, tuple(targets), named.get(task_type))
            for (task_type, version), targets in found.items()
        ]
