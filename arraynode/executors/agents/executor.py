"""The executor for maps over agents. It can be imported without the extra `flyte`."""

from arraynode.core.spec import ArraySpec
from arraynode.executors import BackendExecutor
from arraynode.executors.agents.registry import AgentRegistry, needing_the_extra
from arraynode.executors.traits import OnChange


class AgentExecutor(BackendExecutor):
    """Serves many maps. `cwd` is what relative paths among their inputs start from.

    Closing it leaves remote jobs running, for the next executor to adopt, and leaves the registry open.
    """

    def __init__(self, registry: AgentRegistry, *, on_change: OnChange | None = None, cwd: str = ".") -> None:
        with needing_the_extra():
            from arraynode.executors.agents.backend import AgentBackend
        super().__init__(AgentBackend(registry, cwd), on_change=on_change)

    @staticmethod
    def check(spec: ArraySpec) -> None:
        """Raise ValueError for a map that no agent could run."""
        with needing_the_extra():
            from arraynode.executors.agents.submission import check_spec
        check_spec(spec)
