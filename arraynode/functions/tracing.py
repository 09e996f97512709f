"""The caller's pickler. It refers to the user's modules by name, and notes which of them a worker needs."""

import enum
import functools
import io
import pickle
import sys
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from arraynode.functions.worker import modules
from arraynode.functions.worker.own_code import is_own
from arraynode.functions.worker.pickler import (
    DEFINITIONS,
    LOCKS,
    Pickler,
    is_dispatcher,
    is_generator,
    is_sentinel,
    own_modules,
    place_of,
    places,
)

_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)


@dataclass
class Needs:
    modules: set[str] = field(default_factory=set)
    code: set[CodeType] = field(default_factory=set)
    """It may import more."""


class OwnObjects:
    """The user's modules, and those of their globals whose identity matters."""

    def __init__(self) -> None:
        self.modules = own_modules()
        has_identity: Any = functools.cache(self._has_identity)
        self.places = places(self.modules, lambda each: has_identity(type(each)) or is_generator(each))

    def _has_identity(self, kind: type) -> bool:
        is_own = kind.__module__ in self.modules and not issubclass(kind, type | enum.Enum | tuple)
        return is_own or kind is object or kind in LOCKS


class TracingPickler(Pickler):
    """Functions of the `attached` modules use that module's globals in a worker, and not a copy."""

    def __init__(
        self, file: Any, own: OwnObjects, *, attached: Container[str], is_item: bool = False
    ) -> None:
        super().__init__(file)
        self._own, self._attached, self._is_item = own, attached, is_item
        self.needs = Needs()
        self.detached: set[str] = set()
        self.script_definitions: dict[str, object] = {}
        """The script's classes and functions that were copied."""
        self.known: dict[str, object] = {}
        """Those that the worker has already."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            self.needs.code.add(value)
        elif kind is ModuleType and value in (sys.modules.get(value.__name__),):
            self.needs.modules.add(value.__name__)
        elif issubclass(kind, DEFINITIONS):
            return self._reduce_definition(value)
        elif found := self._own.places.get(id(value)):
            module, name = found[0]
            if module == "__main__" and is_sentinel(value):
                return modules.make_sentinel, (module, name, kind)
            if module != "__main__" and (not self._is_item or is_sentinel(value)):
                return self.by_name(module, name)
        return super().reducer_override(value)

    def by_name(self, module: str, name: str) -> Any:
        self.needs.modules.add(module)
        return modules.find, (module, name)

    def _reduce_definition(self, value: Any) -> Any:
        if place := place_of(value):
            module, name = place
            if module not in self._own.modules and not has_own_module(value):
                return super().reducer_override(value)
            if module != "__main__" or self.known.get(name) is value:
                return self.by_name(module, name)
            if "." not in name:
                self.script_definitions[name] = value
        return self.by_value(value) if type(value) is FunctionType else super().reducer_override(value)

    def by_value(self, value: Any) -> Any:
        if type(value) is not FunctionType or is_dispatcher(value):
            return super().by_value(value)
        name = value.__globals__.get("__name__")
        if name not in self._own.modules or vars(self._own.modules[name]) is not value.__globals__:
            return super().by_value(value)
        if name != "__main__" and name not in self._attached:
            self.detached.add(name)
            return super().by_value(value)
        self.needs.modules.add(name)
        attributes = {each: getattr(value, each) for each in (*_ATTRIBUTES, "__annotations__")}
        cells = {}
        for position, cell in enumerate(value.__closure__ or ()):
            with suppress(ValueError):
                cells[position] = cell.cell_contents
        _, slots = super().by_value(value)[2]
        used = slots["__globals__"] if name == "__main__" else {}
        state = attributes, cells, used, slots["_cloudpickle_submodules"]
        return modules.make_function, (value.__code__, name), state, None, None, modules.fill_function


def has_own_module(definition: Any) -> bool:
    """An item may be of a module that was imported after the call began."""
    return is_own(sys.modules[definition.__module__])


class ValuePickler(TracingPickler):
    """For one value of a module: a copy of that value, even if it has a name."""

    def __init__(self, file: Any, own: OwnObjects, value: object, *, renews_locks: bool) -> None:
        super().__init__(file, own, attached=own.modules)
        self._value, self._renews_locks = value, renews_locks

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            # cloudpickle would turn an open file into its text.
            if value is not sys.stdout and value is not sys.stderr:
                raise pickle.PicklingError("an open file")
        elif (
            kind in LOCKS
            and self._renews_locks
            and (value is self._value or id(value) not in self._own.places)
        ):
            return LOCKS[kind], ()
        elif issubclass(kind, DEFINITIONS) and (value is self._value or self._is_member(value)):
            return self.by_value(value)
        elif value is self._value and id(value) in self._own.places:
            return Pickler.reducer_override(self, value)
        return super().reducer_override(value)

    def _is_member(self, definition: object) -> bool:
        """A class that is copied cannot get its methods from itself."""
        outer = place_of(self._value) if isinstance(self._value, type) else None
        inner = outer and place_of(definition)
        return bool(outer and inner and inner[0] == outer[0] and inner[1].startswith(f"{outer[1]}."))
