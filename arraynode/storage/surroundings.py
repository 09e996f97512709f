"""Where a map's tasks run, as far as the work on its storage must know."""

import os
from collections.abc import Mapping

from attrs import frozen

from arraynode.core.spec import ArraySpec


@frozen(kw_only=True)
class Surroundings:
    """Where tasks run. Each field but the last two is the executor's trait of the same name."""

    cwd: str = ""
    env: Mapping[str, str] | None = None
    adds_pod_env: bool = False
    needs_uploads: bool = False
    outlives_host: bool = True
    serves_requests: bool = False
    """Whether the host may be asked to bring the map up to date. If not, only a cache needs its sources."""
    owns_variables: bool = False
    """Whether the variables that the map adds are a part of its task, which only a retry can change."""

    @property
    def shares_machine(self) -> bool:
        """Whether tasks see the host's files and inherit its environment."""
        return self.env is not None and not self.needs_uploads

    def added_variables(self, spec: ArraySpec) -> dict[str, str]:
        """Return the variables that tasks get on top of the host's own."""
        return {**(self.env or {}), **(spec.pod.env if spec.pod and self.adds_pod_env else {})}

    def variables(self, spec: ArraySpec) -> dict[str, str]:
        return {**os.environ, **self.added_variables(spec)}
