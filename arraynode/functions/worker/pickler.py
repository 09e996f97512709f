"""cloudpickle, taught the decorators that it refuses, and to keep the identity of the user's objects."""

import functools
import io
import marshal
import random
import sys
import threading
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from arraynode.functions.worker.own_code import is_own

CACHED: Any = type(functools.cache(abs))
DEFINITIONS = (type, FunctionType, CACHED)
LOCKS: dict[type, Any] = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
Place = tuple[str, str]
"""A module's name, and a dotted name in it."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.generators: list[Any] = []
        """The random generators that were copied."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            # cloudpickle drops the name of the code's file, and a traceback would then show no source.
            return marshal.loads, (marshal.dumps(value),)
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is CACHED and not is_importable(value):
            return self.by_value(value)
        if is_dispatcher(value) and not is_importable(value):
            return self.by_value(value)
        if is_generator(value):
            for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
                if value is getattr(sys.modules.get(module), name, None):
                    return getattr, (sys.modules[module], name)
            self.generators.append(value)
        return super().reducer_override(value)

    def by_value(self, value: Any) -> Any:
        if isinstance(value, type):
            return cloudpickle.cloudpickle._dynamic_class_reduce(value)
        if type(value) is CACHED:
            return _cache, (value.__wrapped__, value.cache_parameters())
        if is_dispatcher(value):
            return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register
        return self._dynamic_function_reduce(value)


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def is_dispatcher(value: Any) -> bool:
    return type(value) is FunctionType and value.__code__.co_qualname == "singledispatch.<locals>.wrapper"


def place_of(definition: Any) -> Place | None:
    """Where a class or function is found under its own name."""
    module, name = getattr(definition, "__module__", ""), getattr(definition, "__qualname__", "")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return (module, name) if found is definition else None


def is_importable(definition: Any) -> bool:
    return place_of(definition) is not None and definition.__module__ != "__main__"


def own_modules() -> dict[str, ModuleType]:
    """The script is among them, last."""
    main = sys.modules["__main__"]
    loaded = [(name, each) for name, each in sys.modules.copy().items() if type(each) is ModuleType]
    return {name: each for name, each in loaded if each is not main and is_own(each)} | {"__main__": main}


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


def places(modules: dict[str, ModuleType], test: Callable[[Any], bool]) -> dict[int, tuple[Place, Any]]:
    """The globals that pass `test`, by id, each in the module that was first to hold it."""
    found: dict[int, tuple[Place, Any]] = {}
    for module_name, module in modules.items():
        for name, value in vars(module).copy().items():
            if test(value):
                found.setdefault(id(value), ((module_name, name), value))
    return found


def is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = [getattr(numpy, name, random.Random) for name in ("Generator", "RandomState", "BitGenerator")]
    return issubclass(type(value), (random.Random, *kinds))


def reseed(generator: Any) -> None:
    if isinstance(generator, random.Random):
        generator.seed()
    elif hasattr(generator, "set_state"):
        generator.set_state(type(generator)(type(generator._bit_generator)()).get_state(legacy=False))
    else:
        bits = getattr(generator, "bit_generator", generator)
        # Unlike a new state, this also renews the seed from which `spawn` makes children.
        type(bits).__init__(bits)


def dumps(value: object, pickler: Callable[[io.BytesIO], Pickler] = Pickler) -> bytes:
    pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
