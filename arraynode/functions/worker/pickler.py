"""cloudpickle, taught what it refuses or loses, and to give a function its own module's globals."""

import enum
import functools
import importlib
import inspect
import marshal
import pkgutil
import random
import re
import sys
import typing
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle

from arraynode.functions.worker.generators import GLOBAL_GENERATORS, is_generator
from arraynode.functions.worker.own_code import is_own

CACHED: Any = type(functools.cache(abs))
DEFINITIONS = (type, FunctionType, CACHED)
CONTAINERS = (dict, list, set)
"""A pickler does not ask `reducer_override` about these."""
Place = tuple[str, str]
"""A module's name, and a dotted name in it."""
_OF_A_FUNCTION = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_OF_A_MODULE = ("__name__", "__package__", "__file__", "__path__")
_OF_EACH_PROCESS = (*GLOBAL_GENERATORS, ("os", "environ"))


class Reduced:
    """Pickles as the given result of `__reduce__`."""

    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, buffer_callback: Callable[[Any], object] | None = None) -> None:
        super().__init__(file, 5, buffer_callback)
        self.generators: list[Any] = []
        """The random generators that were copied."""
        self._blanks: dict[int, tuple[object, object]] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType or kind is CACHED:
            if not (place := place_of(value)) or place[0] == "__main__":
                return self.copy_of(value)
        elif kind in _REDUCERS and (reduced := _REDUCERS[kind](value)):
            return reduced
        elif issubclass(kind, enum.EnumType):
            return _with_member_attributes(value, super().reducer_override(value))
        elif (is_random := is_generator(value)) or kind.__module__ == "os":
            for module, name in _OF_EACH_PROCESS:
                if value is getattr(sys.modules.get(module), name, None):
                    return pkgutil.resolve_name, (f"{module}:{name}",)
            if is_random:
                self.generators.append(value)
        return super().reducer_override(value)

    def copy_of(self, function: Any, home: str | None = None) -> Any:
        """Reduce a function by value. With a `home`, the copy uses that module's globals, and brings none."""
        if type(function) is CACHED:
            return _cache, (function.__wrapped__, function.cache_parameters())
        if is_dispatcher(function):
            registry = dict(function.registry)
            return functools.singledispatch, (function.__wrapped__,), registry, None, None, _register
        code, scope, cells = function.__code__, function.__globals__, function.__closure__
        twin = FunctionType(code, {} if home else scope, closure=cells)
        for name in _OF_A_FUNCTION:
            setattr(twin, name, getattr(function, name))
        twin.__dict__, twin.__annotations__ = vars(function), _annotations_of(function)
        # cloudpickle fills in our blank function, since its own blank would share no variable with others.
        _, _, *filling = super().reducer_override(twin)
        blank_cells = tuple(self._blank_for(cell, Reduced((CellType, ()))) for cell in cells or ())
        blank_scope = home or self._blank_for(
            scope, {key: scope[key] for key in _OF_A_MODULE if key in scope}
        )
        return _blank_function, (code, blank_scope, blank_cells), *filling

    def _blank_for(self, original: object, blank: object) -> object:
        return self._blanks.setdefault(id(original), (original, blank))[1]


def _blank_function(code: CodeType, scope: str | dict[str, Any], cells: tuple[Any, ...]) -> FunctionType:
    scope = vars(importlib.import_module(scope)) if isinstance(scope, str) else scope
    return FunctionType(code, scope, closure=cells)


def _annotations_of(function: FunctionType) -> dict[str, Any]:
    try:
        return inspect.get_annotations(function)
    except NameError:  # From Python 3.14, a hint may name what only a type checker imports.
        lazy = importlib.import_module("annotationlib")
        return dict(lazy.get_annotations(function, format=lazy.Format.STRING))


def _reduce_alias(alias: Any) -> Any:
    """A `NewType` or a `type` statement pickles as its name, which a worker's script lacks."""
    if alias.__module__ != "__main__":
        return None
    meaning = alias.__supertype__ if hasattr(alias, "__supertype__") else alias.__value__
    # An alias that refers to itself cannot be made by a call, and a generic one needs its parameters.
    if re.search(rf"\b{alias.__name__}\b", repr(meaning)):
        meaning = Any
    parameters = {"type_params": alias.__type_params__} if getattr(alias, "__type_params__", ()) else {}
    kind: Any = type(alias)
    return functools.partial(kind, **parameters), (alias.__name__, meaning)


_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    # cloudpickle drops the name of the code's file, and a traceback would then show no source.
    CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    functools.cached_property: lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    random.SystemRandom: lambda it: (type(it), ()),
    typing.ParamSpec: lambda it: (type(it), (it.__name__,)),
    typing.TypeVarTuple: lambda it: (type(it), (it.__name__,)),
    typing.NewType: _reduce_alias,
    getattr(typing, "TypeAliasType", None): _reduce_alias,
}


def _with_member_attributes(kind: Any, reduced: Any) -> Any:
    """cloudpickle's copy of an enum lacks what the class's `__init__` has set on each member."""
    if reduced is NotImplemented:
        return reduced
    make, arguments, state, _, _, fill = reduced
    members = {
        member.name: {key: each for key, each in vars(member).items() if not key.endswith("_")}
        for member in kind
    }
    return make, arguments, (fill, state, members), None, None, _fill_enum


def _fill_enum(kind: Any, parts: tuple[Any, ...]) -> None:
    fill, state, members = parts
    fill(kind, state)
    for name, attributes in members.items():
        vars(kind[name]).update(attributes)


def is_dispatcher(function: FunctionType) -> bool:
    return function.__code__.co_qualname == "singledispatch.<locals>.wrapper"


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def home_of(function: Any) -> str | None:
    """The name of the module whose globals a function uses, if an import finds that module."""
    scope = getattr(function, "__globals__", {})
    name: str = scope.get("__name__", "")
    is_found = getattr(sys.modules.get(name), "__dict__", None) is scope
    return name if is_found and (name == "__main__" or scope.get("__file__")) else None


def place_of(definition: Any) -> Place | None:
    """Where a class or function is found under its own name."""
    try:
        module, name = definition.__module__, definition.__qualname__
        top, _, rest = str.partition(name, ".")
    except Exception:  # A proxy may raise anything.
        return None
    found = getattr(sys.modules.get(module), "__dict__", {}).get(top)
    for part in rest.split(".") if rest else ():
        found = getattr(found, part, None) if isinstance(found, type) else None
    return (module, name) if found is definition else None


def base_of(array: Any) -> Any:
    """The outermost numpy array of which this one is a view, or else itself."""
    while isinstance(array.base, sys.modules["numpy"].ndarray):
        array = array.base
    return array


def has_identity(value: object) -> bool:
    """Whether two references to the value can be told from two copies. For a string or a date they cannot."""
    kind: Any = type(value)
    return kind.__hash__ in (None, object.__hash__) or bool(kind.__dictoffset__)


def has_own_class(value: object) -> bool:
    module = sys.modules.get(type(value).__module__)
    return module is not None and is_own(module)


def is_sentinel(value: Any) -> bool:
    """Whether the value has no state, so that only its identity means anything."""
    kind: Any = type(value)
    if kind is object:
        return True
    is_bare = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    return is_bare and has_own_class(value) and object.__getstate__(value) is None
