"""Calls a function with a task's plain values, and names what it returns as the task's outputs."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from copilot.formats.types import ValueType, parse_type

_FROM_PLAIN: dict[str, Callable[[Any], Any]] = {
    "datetime": datetime.fromisoformat,
    "duration": lambda seconds: timedelta(seconds=seconds),
    "file": Path,
    "dir": Path,
}


class CallShape(NamedTuple):
    """What a signature says, as plain values, so that no annotation is evaluated where the function runs."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    positional_only: list[str]
    returns_fields: bool


class TypedCall:
    """A function that takes a task's inputs and returns its outputs. The constructor runs `setup`."""

    def __init__(
        self, shape: CallShape, function: Callable[..., Any], setup: Callable[[], Any] | None
    ) -> None:
        self._shape, self._function = shape, function
        self._types = {name: parse_type(text) for name, text in shape.inputs.items()}
        self._state = [] if setup is None else [self._awaited(setup())]

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        # A stream's row holds None for a parameter that it leaves to its default.
        values = {
            name: _typed(inputs[name], type)
            for name, type in self._types.items()
            if name in inputs and (inputs[name] is not None or type.kind in ("optional", "json"))
        }
        positional = [
            values.pop(name) for name in takewhile(values.__contains__, self._shape.positional_only)
        ]
        result = self._awaited(self._function(*self._state, *positional, **values))
        if not self._shape.returns_fields:
            return dict.fromkeys(self._shape.outputs, result)
        if isinstance(result, Mapping):
            return dict(result)
        return {name: getattr(result, name) for name in self._shape.outputs if hasattr(result, name)}

    def _awaited(self, value: Any) -> Any:
        return self._loop.run_until_complete(value) if inspect.iscoroutine(value) else value

    @cached_property
    def _loop(self) -> Any:
        """One event loop serves all calls, since what `setup` has opened may belong to it."""
        import asyncio  # Most functions do without this slow import.

        weakref.finalize(self, (loop := asyncio.new_event_loop()).close)
        return loop


def _typed(value: Any, type: ValueType) -> Any:
    if value is None:
        return None
    if (type := type.required).kind == "list":
        return [_typed(each, type.element) for each in value]
    if type.kind == "map":
        return {key: _typed(each, type.element) for key, each in value.items()}
    return _FROM_PLAIN[type.kind](value) if type.kind in _FROM_PLAIN else value
