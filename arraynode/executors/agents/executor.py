"""The executor for maps over agents. This module can be imported without the extra `flyte`."""

from arraynode.executors import BackendExecutor
from arraynode.executors.agents.registry import AgentRegistry, needing_the_extra
from arraynode.executors.traits import OnChange


class AgentExecutor(BackendExecutor):
    """Runs any number of maps on the registry's agents. Relative paths among the inputs start from `cwd`.

    Closing the executor leaves remote jobs running for the next executor, and leaves the registry open.
    """

    def __init__(self, registry: AgentRegistry, *, on_change: OnChange | None = None, cwd: str = ".") -> None:
        with needing_the_extra():
            from arraynode.executors.agents.backend import AgentBackend
        super().__init__(AgentBackend(registry, cwd), on_change=on_change)
