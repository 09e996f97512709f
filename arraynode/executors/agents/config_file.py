"""Reads the `agent-service` section from whichever of Flyte's files holds that section."""

import difflib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from arraynode.executors.agents.config import DEFAULT_AGENT_ID, POLL_SECONDS, Agent, AgentConfig
from arraynode.items.yaml_file import read_document
from copilot.formats.values import parse_duration

MAX_AGENTS = 256
MAX_SECONDS = 7 * 24 * 3600.0
MIN_POLL_SECONDS = 0.01

_WHAT = "the agents' configuration"
_SECTION_KEYS = ("defaultAgent", "agents", "agentForTaskTypes", "supportedTaskTypes", "pollInterval")
_CALLS = ("CreateTask", "GetTask", "DeleteTask", "ExecuteTaskSync", "ListAgents", "GetAgent")
_EMBEDDED_SECTION = re.compile(r"""(agent|connector)-service["']?\s*:""", re.IGNORECASE)
_ENDPOINT = re.compile(r"(dns:///)?([\w.-]+|\[[0-9a-fA-F:.]+\])(:(?P<port>\d{1,5}))?|unix:\S+", re.ASCII)


def read_config(path: str | os.PathLike[str]) -> AgentConfig:
    """Read the agents' file. Raises a ValueError that names the file and the line or key at fault."""
    return _config(read_settings(path))


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Merge and check the file's sections, and leave out the keys that are not ours."""
    document = read_document(path, _WHAT)
    with _within(os.fspath(path)):
        sections = list(_sections(document))
        if not sections and isinstance(document, dict) and _fields(document, _SECTION_KEYS):
            sections = [document]
        if not sections:
            raise ValueError("there is no agent-service or connector-service section")
        settings: dict[str, Any] = {}
        for section in sections:
            _overlay(settings, _fields(section, _SECTION_KEYS))
        _config(settings)
        return settings


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place:.200}: {error}") from None


def _sections(value: Any, *, is_embedded: bool = False) -> Iterator[Any]:
    """Yield each `agent-service` section of a document.

    Helm's values nest the section at a depth that depends on the chart, and a ConfigMap holds it as text.
    """
    if isinstance(value, list):
        for child in value:
            yield from _sections(child, is_embedded=is_embedded)
    elif isinstance(value, dict):
        for key, child in value.items():
            if _fold(key) == "agentservice":
                yield child
            elif isinstance(child, str) and not is_embedded and _EMBEDDED_SECTION.search(child):
                yield from _sections(_embedded(key, child), is_embedded=True)
            else:
                yield from _sections(child, is_embedded=is_embedded)


def _embedded(name: str, text: str) -> Any:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        try:
            return read_document(file.name, _WHAT)
        except ValueError as error:
            raise ValueError(str(error).replace(file.name, name)) from None


def _overlay(settings: dict[str, Any], later: dict[str, Any]) -> None:
    """Merge `later` into `settings`, as Flyte does with settings that are split over several files."""
    for key, value in later.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            _overlay(settings[key], value)
        else:
            settings[key] = value


def _fold(key: str) -> str:
    return re.sub("[-_]", "", key.strip().lower()).replace("connector", "agent")


def _mapping(value: Any) -> dict[str, Any]:
    """Return a mapping, or merge a list of mappings, which is the form that Flyte's docs use."""
    parts = value if isinstance(value, list) else [value]
    if not all(part is None or isinstance(part, dict) for part in parts):
        raise ValueError("expected lines of the form `key: value`")
    return {key: child for part in parts for key, child in (part or {}).items()}


def _fields(value: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the values of those `names` that are set, in any spelling.

    Any other key is taken for one of Flyte's and ignored, unless the key looks like a misspelt name.
    """
    known = {_fold(name): name for name in names}
    fields: dict[str, Any] = {}
    for key, child in _mapping(value).items():
        name = known.get(_fold(key))
        if name is None:
            if close := difflib.get_close_matches(_fold(key)[:60], known, n=1, cutoff=0.8):
                raise ValueError(f"unknown key {key!r:.60}; did you mean {known[close[0]]}?")
        elif child is not None:
            if name in fields:
                raise ValueError(f"{name} is given twice, the second time as {key!r:.60}")
            fields[name] = child
    return fields


def _config(settings: dict[str, Any]) -> AgentConfig:
    with _within("defaultAgent"):
        default = _agent(DEFAULT_AGENT_ID, settings.get("defaultAgent"))
    with _within("agents"):
        agents = _agents(_mapping(settings.get("agents")))
    with _within("agentForTaskTypes"):
        choices = {agent.id: agent for agent in (default, *agents) if agent}
        named = {
            task_type: _named(_text(name), choices)
            for task_type, name in _mapping(settings.get("agentForTaskTypes")).items()
        }
    with _within("supportedTaskTypes"):
        listed = settings.get("supportedTaskTypes", [])
        supported = tuple(map(_text, listed if isinstance(listed, list) else _text(listed).split(",")))
    with _within("pollInterval"):
        poll_seconds = _seconds(settings.get("pollInterval", POLL_SECONDS))
        if poll_seconds < MIN_POLL_SECONDS:
            raise ValueError("must be at least 10ms")
    return AgentConfig(default, agents, named, supported, poll_seconds)


def _agents(entries: dict[str, Any]) -> tuple[Agent, ...]:
    if len(entries) > MAX_AGENTS:
        raise ValueError(f"there are {len(entries):,}, and the limit is {MAX_AGENTS}")
    agents = []
    for name, entry in entries.items():
        with _within(name):
            if (agent := _agent(name, entry)) is None:
                raise ValueError("there is no endpoint")
            agents.append(agent)
    return tuple(agents)


def _named(name: str, agents: dict[str, Agent]) -> Agent:
    alike = (agent for agent in agents.values() if _fold(agent.id) == _fold(name))
    if agent := agents.get(name) or next(alike, None):
        return agent
    raise ValueError(f"no agent is named {name!r:.60} (there are: {', '.join(agents) or 'none':.200})")


def _agent(name: str, entry: Any) -> Agent | None:
    """Return the agent, or None if it has no endpoint, which is how Flyte's defaults say "no agent"."""
    readers: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "endpoint": ("endpoint", _endpoint),
        "insecure": ("insecure", _boolean),
        "isSync": ("is_sync", _boolean),
        "defaultTimeout": ("default_timeout_seconds", _timeout),
        "timeouts": ("timeouts", _timeouts),
        "defaultServiceConfig": ("service_config", _service_config),
    }
    values = {}
    for key, value in _fields(entry, tuple(readers)).items():
        field, read = readers[key]
        with _within(key):
            values[field] = read(value)
    return Agent(name, **values) if values.get("endpoint") else None


def _text(value: Any) -> str:
    if isinstance(value, dict | list | bool | None):
        raise ValueError(f"expected text, not {json.dumps(value):.60}")
    return str(value).strip()


def _endpoint(value: Any) -> str:
    # Flyte's charts write k8s://service.namespace:port, which is also the Service's name in DNS.
    endpoint = re.sub("^(k8s|kubernetes):///?", "dns:///", _text(value))
    match = _ENDPOINT.fullmatch(endpoint)
    if endpoint and (not match or endpoint.isdigit() or not 0 < int(match["port"] or 443) < 1 << 16):
        # The value is not echoed, since a URL may hold a password.
        raise ValueError("expected host:port or dns:///host:port, with no http:// or https://")
    return endpoint


def _boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError(f"{value!r:.60} is neither true nor false")
    return word in ("true", "1")


def _seconds(value: Any) -> float:
    seconds = parse_duration(_text(value))
    if not 0 <= seconds <= MAX_SECONDS:
        raise ValueError(f"{value!r:.60} is not between 0s and 168h")
    return seconds


def _timeout(value: Any) -> float:
    """Return a time limit in seconds. Zero means no limit to Flyte, so zero becomes our longest limit."""
    return _seconds(value) or MAX_SECONDS


def _timeouts(value: Any) -> dict[str, float]:
    timeouts = {}
    for call, limit in _fields(value, (*_CALLS, "GetTaskLogs", "GetTaskMetrics")).items():
        with _within(call):
            timeouts[call.lower()] = _timeout(limit)
    return timeouts


def _service_config(value: Any) -> str:
    try:
        config = json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        config = None
    if config != "" and not isinstance(config, dict):
        raise ValueError("expected a JSON object")
    return json.dumps(config) if config else ""
