"""A loop's executors by name, each with what the loop keeps for it."""

import math
from collections.abc import Mapping

from arraynode.executors import Executor, traits_of
from arraynode.hosting.loop.simulated_time import SimulatedTime
from arraynode.hosting.stores.store import SavedMap
from arraynode.hosting.stores.submitted import EXECUTOR

_POLL_SECONDS = 0.05
"""The time between rounds on an executor that wakes nobody."""


class NamedExecutor:
    def __init__(self, name: str, executor: Executor) -> None:
        self.name, self.executor, self.traits = name, executor, traits_of(executor)
        self.poll_seconds = math.inf if self.traits.subscribe else _POLL_SECONDS
        self.time = SimulatedTime(self.traits.clock, self.traits.advance) if self.traits.advance else None


class NamedExecutors:
    """A host's executors by name. The first is the default, and a lone executor has no name."""

    def __init__(self, given: Executor | Mapping[str, Executor]) -> None:
        if isinstance(given, Mapping) and not (
            given and all(isinstance(name, str) and name for name in given)
        ):
            raise ValueError("a host needs an executor, or several by their names")
        named = given if isinstance(given, Mapping) else {"": given}
        # One executor under two names still has one clock.
        by_id = {id(each): NamedExecutor(name, each) for name, each in reversed(list(named.items()))}
        self._by_name = {name: by_id[id(each)] for name, each in named.items()}
        self.all, self.default = list(by_id.values()), next(iter(self._by_name.values()))

    def named(self, name: str) -> NamedExecutor:
        if name not in self._by_name:
            known = ", ".join(filter(None, self._by_name)) or "only one, with no name"
            raise ValueError(f"this host has no executor {name!r:.60}; it has: {known}")
        return self._by_name[name]

    def has_that_of(self, saved: SavedMap) -> bool:
        return (name := saved.submitted.get(EXECUTOR)) is None or name in self._by_name

    def of(self, saved: SavedMap) -> NamedExecutor:
        return self.named(saved.submitted.get(EXECUTOR, self.default.name))
