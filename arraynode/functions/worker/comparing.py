"""Tells whether an import has built what the caller has in memory, by a digest that both can compute."""

import argparse
import enum
import functools
import hashlib
import inspect
import io
import logging
import pickle
import sys
from abc import ABCMeta
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from arraynode.functions.worker.imports import code_digest
from arraynode.functions.worker.own_code import is_own
from arraynode.functions.worker.pickler import (
    CACHED,
    Pickler,
    Place,
    base_of,
    has_identity,
    has_own_class,
    home_of,
    is_dispatcher,
    place_of,
)
from arraynode.functions.worker.settings import SCALARS

ABSENT = NotImplemented
_METHODS = (FunctionType, CACHED, property, staticmethod, classmethod, functools.cached_property)
_COLLECTIONS = (dict, list, tuple, set, deque)
_HOLDERS = (*_COLLECTIONS, SimpleNamespace, argparse.Namespace, functools.partial, CellType, MethodType)
_FOUND_BY_NAME = (ModuleType, enum.Enum, logging.Logger)
_SET_BY_IMPORT = {"__name__", "__package__", "__file__", "__path__", "__spec__", "__loader__", "__cached__"}
_SET_BY_PYTHON = {"__builtins__", "__annotations__", "__annotate__", "__conditional_annotations__"}
_digest_of = functools.lru_cache(1 << 14)(code_digest)


def value_at(place: Place) -> Any:
    """Return the value at a place. An empty name is the module, and a name in a function is a default."""
    module, (top, *rest) = sys.modules[place[0]], place[1].split(".")
    found = vars(module).get(top, ABSENT) if top else module
    for name in rest:
        if function := _function_of(found):
            found = _defaults_of(function).get(name, ABSENT)
        else:
            found = inspect.getattr_static(found, name, ABSENT)
    return found


def set_value_at(place: Place, value: object) -> None:
    path, _, name = place[1].rpartition(".")
    owner = value_at((place[0], path))
    if not (function := _function_of(owner)):
        setattr(owner, name, value)
    elif name in (function.__kwdefaults__ or {}):
        function.__kwdefaults__[name] = value
    elif name in (defaults := _defaults_of(function)):
        function.__defaults__ = tuple((defaults | {name: value}).values())[: len(function.__defaults__)]


def _function_of(method: Any) -> Any:
    function = method.__func__ if type(method) is staticmethod else method
    return function if type(function) is FunctionType else None


def _defaults_of(function: FunctionType) -> dict[str, Any]:
    code, positional = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(positional) : code.co_argcount]
    return dict(zip(names, positional, strict=False)) | (function.__kwdefaults__ or {})


def generated_defaults(kind: type) -> Iterator[str]:
    """Names, for `value_at`, of the defaults in a constructor that a library wrote, as for a dataclass."""
    for method in ("__init__", "__new__"):
        function = _function_of(inspect.getattr_static(kind, method))
        if function and function.__code__.co_filename.startswith("<"):
            yield from (f"{method}.{name}" for name in _defaults_of(function))


def names_in(owner: Any) -> list[str]:
    """The names that a user may have set on a module or a class, unlike Python or a library."""
    if isinstance(owner, type):
        return sorted(name for name in type.__dir__(owner) if _is_users_attribute(owner, name))
    left_out = {*_SET_BY_IMPORT, *_SET_BY_PYTHON, "__warningregistry__"}
    return [
        name
        for name, value in vars(owner).copy().items()
        # An import binds each submodule in its package.
        if name not in left_out and value is not sys.modules.get(f"{owner.__name__}.{name}", ABSENT)
    ]


def _is_users_attribute(kind: type, name: str) -> bool:
    is_special = name[0] == name[-1] == "_" or name.startswith("_abc_")
    if is_special and type(getattr(kind, name, None)) is not FunctionType:
        return False
    value = inspect.getattr_static(kind, name, ABSENT)
    if any(inspect.getattr_static(base, name, ABSENT) is value for base in kind.__bases__):
        return False
    if is_special:
        # A library writes such a method as text, and Python 3.14 adds one that evaluates the hints.
        is_from_a_file = type(value) is FunctionType and not value.__code__.co_filename.startswith("<")
        return is_from_a_file and not name.startswith("__annotate")
    if hasattr(type(value), "__get__"):
        return isinstance(value, _METHODS)
    if type(kind) in (type, ABCMeta) or has_own_class(kind):
        return True
    # A library's metaclass keeps its own objects on the class.
    return type(value) in (*SCALARS, *_COLLECTIONS) and not name.startswith("_")


def shape_of(kind: type) -> str:
    """What a class statement fixes for good: its bases, its fields with their defaults, and its members."""
    members: Any = kind.__members__ if isinstance(kind, enum.EnumType) else {}
    values = {name: each.value for name, each in members.items()}
    with suppress(Exception):
        values |= {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    plain = {name: each if type(each) in SCALARS else None for name, each in values.items()}
    return f"{[each.__qualname__ for each in kind.__mro__]} {plain}"


def _is_installed(value: Any) -> bool:
    """Whether the value is a function or the like that an installed package has under its name."""
    place = place_of(value) if callable(value) else None
    return place is not None and not is_own(sys.modules[place[0]])


def is_shareable(value: object) -> bool:
    """Whether the value's identity matters, so that its holders would notice a copy."""
    return type(value) not in SCALARS and has_identity(value) and not issubclass(type(value), _FOUND_BY_NAME)


def is_open_file(value: object) -> bool:
    if not issubclass(type(value), io.IOBase) or isinstance(value, io.BytesIO | io.StringIO):
        return False
    return value is not sys.stdout and value is not sys.stderr


def reduce_whole(value: Any) -> Any:
    """Reduce an object of the user's that pickle would not rebuild, or return None.

    Its `__getstate__` may drop attributes that nothing restores, and its `__getattr__` may need its state.
    """
    kind: Any = type(value)
    is_unusual = kind.__getstate__ is not object.__getstate__ or hasattr(kind, "__getattr__")
    if not is_unusual or hasattr(kind, "__setstate__") or not has_own_class(value):
        return None
    is_plain = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    if not is_plain or type(state := kind.__getstate__(value)) is not dict:
        return None
    dropped = {name: each for name, each in vars(value).items() if not hasattr(kind, name)}
    return object.__new__, (kind,), dropped | state, None, None, _set_state


def _set_state(value: object, state: dict[str, Any]) -> None:
    vars(value).update(state)


def reduce_hole(hole: object, fill: Callable[[str], object]) -> Any:
    """Reduce an unpicklable object to its type. A context variable also keeps its value, if plain."""
    reduced = fill, (type(hole).__qualname__,)
    if isinstance(hole, ContextVar) and type(value := hole.get(ABSENT)) in SCALARS:
        return *reduced, [value], None, None, _set_variable
    return reduced


def _set_variable(variable: ContextVar[Any], values: list[Any]) -> None:
    variable.set(*values)


def _cannot_be_pickled(value: object) -> bool:
    """Whether a value is a hole. A container never is, so a dict that holds a connection still travels."""
    if has_own_class(value) or isinstance(value, (*_HOLDERS, *_METHODS, type)) or _is_installed(value):
        return False
    with suppress(Exception):
        Comparison([value], (), lambda _: False)
        return False
    return True


class _HashedFile:
    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hash.update(view)
        self.size += len(view)


class Comparison(Pickler):
    """Pickles some values to nowhere, in a form that is the same in every process.

    What cannot be pickled, such as a connection, is a *hole*, and only its type counts. `by_name` has the ids
    of the objects that a pickle only names.
    """

    def __init__(self, values: list[Any], by_name: Container[int], is_hole: Callable[[Any], bool]) -> None:
        self._by_name, self._is_hole = by_name, is_hole
        super().__init__(file := _HashedFile())
        self.objects: dict[int, object] = {}
        """The objects that were met and that another value could share, by id."""
        self.named: set[int] = set()
        """The ids in `by_name` that were met."""
        self.holes: list[object] = []
        self.code: list[CodeType] = []
        self.classes: list[type] = []
        self.dump(values)
        self.digest, self.size = file.hash.digest(), file.size

    @classmethod
    def of(cls, values: list[Any], by_name: Container[int]) -> "Comparison":
        """Compare some values. The slow search for holes is made only if they cannot be pickled whole."""
        for is_hole in (lambda _: False), _cannot_be_pickled:
            with suppress(Exception):
                return cls(values, by_name, is_hole)
        return cls(values, by_name, lambda value: not _is_installed(value))

    def persistent_id(self, value: Any) -> object:
        """Return a stable stand-in, since strings' identities and sets' orders differ between processes."""
        kind = type(value)
        if kind is str:
            return b"s" + value.encode(errors="surrogatepass")
        if kind in SCALARS or kind is tuple:
            return None
        if id(value) in self._by_name:
            self.named.add(id(value))
            return b"named"
        if kind is CodeType:
            self.code.append(value)
            return _digest_of(value).encode()
        if issubclass(kind, ModuleType):
            return f"module {value.__name__}".encode()
        if issubclass(kind, type):
            self.classes.append(value)
            if not place_of(value):
                self.objects[id(value)] = value
            return f"{value.__module__}.{value.__name__}".encode()
        self._note_object(value)
        if kind in (set, frozenset) and all(type(each) in SCALARS for each in value):
            return repr(sorted(map(repr, value))).encode()
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in (FunctionType, CACHED) and not _is_installed(value):
            if kind is CACHED or is_dispatcher(value):
                return self.copy_of(value)
            defaults = value.__defaults__, value.__kwdefaults__
            return str, (), (value.__code__, home_of(value), defaults, value.__closure__, vars(value))
        if is_open_file(value) or self._is_hole(value):
            self.holes.append(value)
            return reduce_hole(value, str)
        return reduce_whole(value) or super().reducer_override(value)

    def _note_object(self, value: object) -> None:
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            value = base_of(value)
        if is_shareable(value) and not _is_installed(value):
            self.objects[id(value)] = value
