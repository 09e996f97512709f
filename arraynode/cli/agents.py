"""The command `agents`."""

from typing import TYPE_CHECKING, Any

import click

from arraynode.report.streams import table

if TYPE_CHECKING:
    from arraynode.executors.agents.registry import AgentRegistry

_PATIENCE_SECONDS = 3


@click.command()
@click.option("--agents", "path", metavar="FILE", required=True, help="Flyte's agent-service configuration.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def agents(path: str, as_json: bool) -> None:
    """Show which agent serves each task type, and each agent's health."""
    import json
    import time

    from arraynode.executors.agents.registry import AgentRegistry
    from arraynode.executors.agents.routes import State

    with AgentRegistry(path) as registry:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline and State.UNKNOWN in (h.state for h in registry.health().values()):
            time.sleep(0.02)
        survey = _survey(registry)
    click.echo(json.dumps(survey) if as_json else _as_text(survey))


def _survey(registry: "AgentRegistry") -> dict[str, Any]:
    routes = [
        {
            "task_type": route.task_type,
            "version": route.version,
            "agent": target.agent.id,
            "is_sync": target.is_sync,
            "source": route.source,
            "preferred": target.agent == route.preferred,
        }
        for route in registry.routes()
        for target in route.targets
    ]
    health = [
        {
            "id": agent.id,
            "endpoint": agent.endpoint,
            "tls": not agent.insecure,
            "health": health.state,
            "detail": health.detail,
        }
        for agent, health in registry.health().items()
    ]
    return {"routes": routes, "agents": health}


def _as_text(survey: dict[str, Any]) -> str:
    routes = [
        (
            route["task_type"] or "*",
            "*" if route["version"] is None else str(route["version"]),
            route["agent"] + (" (preferred)" if route["preferred"] else ""),
            "sync" if route["is_sync"] else "async",
            route["source"],
        )
        for route in survey["routes"]
    ]
    health = [
        (agent["id"], agent["endpoint"], "yes" if agent["tls"] else "no", agent["health"], agent["detail"])
        for agent in survey["agents"]
    ]
    above = table([("TYPE", "VERSION", "AGENT", "MODE", "SOURCE"), *routes]) if routes else "No routes."
    below = table([("AGENT", "ENDPOINT", "TLS", "HEALTH", "DETAIL"), *health]) if health else "No agents."
    return f"{above}\n\n{below}"
