"""cloudpickle, taught the decorators that it refuses, and to give a function its own module's globals."""

import functools
import importlib
import inspect
import marshal
import os
import pkgutil
import random
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from arraynode.functions.worker.generators import is_generator
from arraynode.functions.worker.own_code import is_own

CACHED: Any = type(functools.cache(abs))
DEFINITIONS = (type, FunctionType, CACHED)
Place = tuple[str, str]
"""A module's name, and a dotted name in it."""
_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)
_OF_EACH_PROCESS = ("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("os", "environ")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, buffer_callback: Callable[[Any], object] | None = None) -> None:
        super().__init__(file, 5, buffer_callback)
        self.generators: list[Any] = []
        """The random generators that were copied."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            # cloudpickle drops the name of the code's file, and a traceback would then show no source.
            return marshal.loads, (marshal.dumps(value),)
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is random.SystemRandom:
            return kind, ()
        if kind is FunctionType or kind is CACHED:
            if not (place := place_of(value)) or place[0] == "__main__":
                return self.copy_of(value)
        elif is_generator(value) or value is os.environ:
            for module, name in _OF_EACH_PROCESS:
                if value is getattr(sys.modules.get(module), name, None):
                    return pkgutil.resolve_name, (f"{module}:{name}",)
            self.generators.append(value)
        return super().reducer_override(value)

    def copy_of(self, function: Any, home: str | None = None) -> Any:
        """Reduce a function by value. With a `home`, the copy uses that module's globals, and brings none."""
        if type(function) is CACHED:
            return _cache, (function.__wrapped__, function.cache_parameters())
        if function.__code__.co_qualname == "singledispatch.<locals>.wrapper":
            registry = dict(function.registry)
            return functools.singledispatch, (function.__wrapped__,), registry, None, None, _register
        twin = FunctionType(
            function.__code__, {} if home else function.__globals__, closure=function.__closure__
        )
        for name in _ATTRIBUTES:
            setattr(twin, name, getattr(function, name))
        twin.__annotations__ = self.annotations_of(function)
        make, arguments, *rest = super().reducer_override(twin)
        return (_in_module, (home, make, arguments), *rest) if home else (make, arguments, *rest)

    def annotations_of(self, function: FunctionType) -> dict[str, Any]:
        try:
            return inspect.get_annotations(function)
        except NameError:  # From Python 3.14, a hint may name what only a type checker imports.
            lazy = importlib.import_module("annotationlib")
            return dict(lazy.get_annotations(function, format=lazy.Format.STRING))


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _in_module(home: str, make: Callable[..., FunctionType], arguments: tuple[Any, ...]) -> FunctionType:
    blank = make(*arguments)
    return FunctionType(blank.__code__, vars(importlib.import_module(home)), closure=blank.__closure__)


def home_of(function: Any) -> str | None:
    """The name of the module whose globals a function uses, if an import finds that module."""
    scope = getattr(function, "__globals__", {})
    name: str = scope.get("__name__", "")
    is_found = getattr(sys.modules.get(name), "__dict__", None) is scope
    return name if is_found and (name == "__main__" or scope.get("__file__")) else None


def place_of(definition: Any) -> Place | None:
    """Where a class or function is found under its own name."""
    module, name = getattr(definition, "__module__", ""), getattr(definition, "__qualname__", "")
    top, _, rest = name.partition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(top)
    for part in rest.split(".") if rest else ():
        found = getattr(found, part, None) if isinstance(found, type) else None
    return (module, name) if found is definition else None


def has_identity(value: object) -> bool:
    """Whether two references to it can be told from two copies, as those to a string or a date cannot."""
    kind: Any = type(value)
    return kind.__hash__ in (None, object.__hash__) or bool(kind.__dictoffset__)


def has_own_class(value: object) -> bool:
    module = sys.modules.get(type(value).__module__)
    return module is not None and is_own(module)


def is_sentinel(value: Any) -> bool:
    """An object with no state, so that only its identity means anything."""
    kind: Any = type(value)
    if kind is object:
        return True
    is_bare = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    return is_bare and has_own_class(value) and object.__getstate__(value) is None
