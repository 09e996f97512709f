"""The flags of `run` that are about agents."""

import json
import os
import re
from typing import Any

from attrs import asdict, evolve, frozen

from arraynode.cli.spellings import time_limit
from arraynode.core.agent import AgentOptions
from arraynode.hosting.plan import Plan

_TASK_TYPE = re.compile(r"([^:]+)(?::([0-9]{1,10}))?")


@frozen(kw_only=True)
class AgentFlags:
    """Each is named as its flag is."""

    agents: str | None
    task_type: str | None
    custom: str | None
    route_timeout: str | None

    def refuse_any(self) -> None:
        for name, value in asdict(self).items():
            if value is not None:
                raise ValueError(f"--{name.replace('_', '-')} is for agents: add --executor agent")

    def applied_to(self, plan: Plan) -> Plan:
        spec = evolve(plan.spec, agent=self.options(plan.spec.agent))
        return evolve(plan, spec=spec, agents=self._agents_file())

    def options(self, base: AgentOptions | None = None) -> AgentOptions:
        """What no flag sets stays as `base` has it."""
        options = self._typed(base)
        return evolve(
            options,
            custom=options.custom if self.custom is None else _custom(self.custom),
            route_timeout_seconds=time_limit(
                "--route-timeout", self.route_timeout, options.route_timeout_seconds
            ),
        )

    def _agents_file(self) -> str:
        if self.agents is None:
            raise ValueError("a map over agents needs --agents FILE, which says where they are")
        if os.path.exists(self.agents) and not os.path.isfile(self.agents):
            raise ValueError(f"--agents {self.agents} must be a plain file, as it is read again on a resume")
        return os.path.abspath(self.agents)

    def _typed(self, base: AgentOptions | None) -> AgentOptions:
        if self.task_type is None:
            if base is None:
                raise ValueError("--executor agent needs --task-type TYPE[:VERSION]")
            return base
        if not (match := _TASK_TYPE.fullmatch(self.task_type)):
            raise ValueError(
                f"--task-type takes TYPE[:VERSION], such as sensor:1, not {self.task_type!r:.60}"
            )
        return evolve(base or AgentOptions(match[1]), task_type=match[1], version=int(match[2] or 0))


def _custom(text: str) -> dict[str, Any]:
    try:
        custom = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--custom takes a JSON object: {error}") from None
    if not isinstance(custom, dict):
        raise ValueError(f"--custom takes a JSON object, not {text!r:.60}")
    return custom
