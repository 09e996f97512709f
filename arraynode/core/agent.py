"""What a map asks of an agent: a gRPC service that runs one type of task elsewhere."""

import math
from collections.abc import Mapping
from typing import Any

from attrs import NOTHING, field, frozen

from arraynode.core.pod import check_variables
from arraynode.core.settings import ABOVE_ZERO, PYTHON_ONLY, about, setting

ROUTE_TIMEOUT_SECONDS = 300.0
NO_FUNCTIONS = "an agent cannot run a Python function: give it a command, or use another executor"
MAX_VERSION = 2**31 - 1
MAX_EXACT_INTEGER = 2**53


def _check_custom(value: object, place: str) -> None:
    """`custom` travels as a protobuf Struct, which is JSON with only floats for numbers."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        for key, member in value.items():
            _check_custom(member, f"{place}.{key}")
    elif isinstance(value, list | tuple):
        for position, member in enumerate(value):
            _check_custom(member, f"{place}[{position}]")
    elif isinstance(value, int | float):
        if isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER:
            raise ValueError(f"{place} would be rounded on its way to the agent: give it as text")
        if not math.isfinite(value):
            raise ValueError(f"{place} must be a finite number")
    elif not isinstance(value, str | None):
        raise ValueError(f"{place} must be JSON, not a {type(value).__name__}")


@frozen
class AgentOptions:
    """The options of a map on agents. The task's type picks the agent: a map never gives an address."""

    task_type: str = setting(NOTHING, "The type of task, which picks the agent.", minLength=1)
    version: int = setting(0, "The version of that type.", minimum=0, maximum=MAX_VERSION)
    custom: Mapping[str, Any] = field(
        factory=dict, repr=False, metadata=about("The task template's custom settings.")
    )
    template: bytes | None = field(default=None, repr=False, metadata=PYTHON_ONLY)
    """A serialised TaskTemplate, to send in place of one made from the map's task."""
    env: Mapping[str, str] | None = field(default=None, repr=False, kw_only=True, metadata=PYTHON_ONLY)
    """Variables for the agent to give the job. A document has them in `spec.env`."""
    route_timeout_seconds: float | None = setting(
        ROUTE_TIMEOUT_SECONDS, "How long an item waits for an agent to take it; 0 is for ever.", **ABOVE_ZERO
    )
    """From Python, None is for ever."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.custom, Mapping):
            raise ValueError(f"custom must be a mapping, not a {type(self.custom).__name__}")
        _check_custom(self.custom, "custom")
        check_variables(self.env or {})
        if not isinstance(self.template, bytes | None):
            raise ValueError("template must be the bytes of a TaskTemplate")
        if self.template is not None and self.custom:
            raise ValueError("give template or custom, not both: a template has its own")
