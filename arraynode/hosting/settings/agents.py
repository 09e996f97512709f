"""A map on agents' jobs. gRPC is imported only when it is used."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attrs import evolve, frozen

from arraynode.core.agent import AgentOptions
from arraynode.core.spec import ArraySpec
from arraynode.executors import Executor, Traits
from arraynode.executors.agents.executor import AgentExecutor
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.hosting.settings.record import RunSettings

_ASKED_OF_AGENT = ("task_type", "custom", "route_timeout_seconds")


@frozen(kw_only=True)
class AgentSettings(RunSettings):
    traits = Traits(name="agent", needs_uploads=True)
    keywords = ("agents", *_ASKED_OF_AGENT)
    jobs_left = "jobs (up to {count:,}) keep running at their agents"
    clock_note = "An agent's job is timed up to the poll that saw it end."

    agents: str = ""
    """The path of the file that says where the agents are."""

    @classmethod
    def _adapted(cls, spec: ArraySpec, options: dict[str, Any]) -> ArraySpec:
        agent = agent_options(spec.agent, options)
        if spec.pod and spec.pod.env:
            agent = evolve(agent, env=spec.pod.env)
        if (path := options.get("agents")) is None:
            raise ValueError("a map over agents needs --agents FILE, which says where they are")
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"--agents {path} must be a plain file, as it is read again on a resume")
        options["agents"] = os.path.abspath(path)
        return evolve(spec, pod=None, agent=agent)

    @contextmanager
    def open(self, spec: ArraySpec, work_dir: str = "") -> Iterator[Executor]:
        with AgentRegistry(self.agents) as registry, AgentExecutor(registry, cwd=self.cwd) as executor:
            yield executor

    def check(self, spec: ArraySpec) -> None:
        spec.refuse_slot()
        if spec.slots:
            raise ValueError("slots are for pods and Slurm's jobs, and this map runs on agents")
        AgentRegistry(self.agents).close()


def agent_options(base: AgentOptions | None, options: dict[str, Any]) -> AgentOptions:
    """Move the agent's options out of `options` and onto `base`. `task_type` is a type and its version."""
    asked = {name: options.pop(name) for name in _ASKED_OF_AGENT if name in options}
    if "task_type" in asked:
        asked["task_type"], asked["version"] = asked["task_type"]
    elif base is None:
        raise ValueError("--executor agent needs --task-type TYPE[:VERSION]")
    return evolve(base, **asked) if base else AgentOptions(**asked)
