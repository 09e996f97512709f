"""The agents that a user has configured."""

from collections.abc import Mapping

from attrs import field, frozen

DEFAULT_AGENT_ID = "defaultAgent"
POLL_SECONDS = 10.0
CALL_SECONDS = 10.0
SYNC_CALL_SECONDS = 300.0
LIST_SECONDS = 5.0


@frozen
class Address:
    """The settings that a connection depends on. Agents with equal addresses share a connection."""

    endpoint: str
    insecure: bool
    service_config: str


@frozen
class Agent:
    """One agent's settings.

    `timeouts` is keyed by the call's name in lower case. `is_sync` applies to the task types that the agent
    does not report.
    """

    id: str
    endpoint: str
    insecure: bool = False
    is_sync: bool = False
    default_timeout_seconds: float | None = None
    timeouts: Mapping[str, float] = field(factory=dict, hash=False)
    service_config: str = ""

    @property
    def address(self) -> Address:
        return Address(self.endpoint, self.insecure, self.service_config)

    def timeout_seconds(self, call_name: str) -> float:
        """Return the time limit on a call such as `CreateTask`."""
        call = call_name.lower()
        if call in self.timeouts:
            return self.timeouts[call]
        if call == "listagents":  # A limit that suits a slow query would hide a hung agent for as long.
            return min(self.default_timeout_seconds or LIST_SECONDS, LIST_SECONDS)
        return self.default_timeout_seconds or (
            SYNC_CALL_SECONDS if call == "executetasksync" else CALL_SECONDS
        )


@frozen
class AgentConfig:
    """The settings of the agents' file. `agents` does not include the default agent."""

    default_agent: Agent | None = None
    agents: tuple[Agent, ...] = ()
    agent_for_task_types: Mapping[str, Agent] = field(factory=dict, hash=False)
    supported_task_types: tuple[str, ...] = ()
    poll_seconds: float = POLL_SECONDS

    @property
    def all_agents(self) -> tuple[Agent, ...]:
        return (*self.agents, self.default_agent) if self.default_agent else self.agents
