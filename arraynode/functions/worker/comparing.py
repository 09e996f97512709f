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
from collections.abc import Callable, Container
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from arraynode.functions.worker.imports import code_digest
from arraynode.functions.worker.own_code import is_own
from arraynode.functions.worker.pickler import (
    CACHED,
    Pickler,
    Place,
    has_identity,
    has_own_class,
    home_of,
    place_of,
)
from arraynode.functions.worker.settings import SCALARS

ABSENT = NotImplemented
_METHODS = (FunctionType, CACHED, property, staticmethod, classmethod, functools.cached_property)
_CONTAINERS = (
    dict,
    list,
    tuple,
    set,
    deque,
    SimpleNamespace,
    argparse.Namespace,
    functools.partial,
    CellType,
)
FOUND_BY_NAME = (ModuleType, enum.Enum, logging.Logger, CellType)
"""A pickle finds these again by name, or holds them only as a part of a function."""


def value_at(place: Place) -> Any:
    top, *rest = place[1].split(".")
    found = vars(sys.modules[place[0]]).get(top, ABSENT)
    for name in rest:
        found = inspect.getattr_static(found, name, ABSENT)
    return found


def attributes_of(kind: type) -> list[str]:
    """The names that a user may have set on a class. What Python or a library makes for it is left to them."""
    is_ordinary = type(kind) in (type, ABCMeta) or has_own_class(kind)

    def is_users(name: str) -> bool:
        value = inspect.getattr_static(kind, name, ABSENT)
        if name[0] == name[-1] == "_" or name.startswith("_abc_"):
            # A library writes such a method as text, and Python 3.14 adds one that evaluates the hints.
            code = getattr(value, "__code__", None) if type(value) is FunctionType else None
            is_set = code and not code.co_filename.startswith("<") and not name.startswith("__annotate")
        elif isinstance(value, _METHODS) or hasattr(type(value), "__get__"):
            is_set = isinstance(value, _METHODS)
        else:
            is_set = is_ordinary or (type(value) in (*SCALARS, tuple, list, dict, set) and name[0] != "_")
        return bool(is_set) and all(
            inspect.getattr_static(b, name, ABSENT) is not value for b in kind.__bases__
        )

    return sorted(filter(is_users, type.__dir__(kind)))


def shape_of(kind: type) -> str:
    """What a class statement fixes for good: its bases, its fields with their defaults, and its members."""
    values = (
        {name: each.value for name, each in kind.__members__.items()}
        if isinstance(kind, enum.EnumType)
        else {}
    )
    with suppress(Exception):
        values |= {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    plain = {name: each if type(each) in SCALARS else None for name, each in values.items()}
    return f"{[each.__qualname__ for each in kind.__mro__]} {plain}"


def is_installed(definition: Any) -> bool:
    place = place_of(definition)
    return place is not None and not is_own(sys.modules[place[0]])


def is_open_file(value: object) -> bool:
    is_standard = value is sys.stdout or value is sys.stderr
    return issubclass(type(value), io.IOBase) and not (
        is_standard or isinstance(value, io.BytesIO | io.StringIO)
    )


def _cannot_be_pickled(value: object) -> bool:
    """Asked only of what is no container, so that a dict with a connection in it still travels."""
    if has_own_class(value) or isinstance(value, (*_CONTAINERS, *_METHODS, MethodType, type)):
        return False
    with suppress(Exception):
        Comparison([value], (), lambda _: False)
        return False
    return True


class Comparison(Pickler):
    """Pickles some values to nowhere, in a form that is the same in every process.

    What cannot be pickled, such as a connection, is a *hole*, and only its type counts. `by_name` has the ids
    of the objects that a pickle only names.
    """

    def __init__(self, values: list[Any], by_name: Container[int], is_hole: Callable[[Any], bool]) -> None:
        self._hash, self._by_name, self._is_hole = hashlib.sha256(), by_name, is_hole
        super().__init__(SimpleNamespace(write=self._add))
        self.size = 0
        self.objects: dict[int, object] = {}
        """All that was met and that another value could share."""
        self.holes: list[object] = []
        self.code: list[CodeType] = []
        self.definitions: list[object] = []
        """The classes and modules that were met."""
        self.dump(values)
        self.digest = self._hash.digest()

    @classmethod
    def of(cls, values: list[Any], by_name: Container[int]) -> "Comparison":
        for is_hole in (lambda _: False), _cannot_be_pickled:
            with suppress(Exception):
                return cls(values, by_name, is_hole)
        return cls(values, by_name, lambda _: True)

    def persistent_id(self, value: Any) -> object:
        """Whether two strings are one object, and the order of a set, differ from process to process."""
        kind = type(value)
        if kind is str:
            return b"s" + value.encode(errors="surrogatepass")
        if kind in SCALARS or kind is tuple:
            return None
        if id(value) in self._by_name:
            return b"named"
        if kind is CodeType:
            self.code.append(value)
            return code_digest(value).encode()
        if issubclass(kind, type | ModuleType):
            self.definitions.append(value)
            if kind is not ModuleType and not place_of(value):
                self.objects[id(value)] = value
            return f"{getattr(value, '__module__', '')}.{value.__name__}".encode()
        if has_identity(value) and not (
            issubclass(kind, FOUND_BY_NAME) or (callable(value) and is_installed(value))
        ):
            self.objects[id(value)] = value
        if kind in (set, frozenset) and all(type(each) in SCALARS for each in value):
            return repr(sorted(map(repr, value))).encode()
        return None

    def reducer_override(self, value: Any) -> Any:
        if is_open_file(value) or (not (callable(value) and is_installed(value)) and self._is_hole(value)):
            self.holes.append(value)
            return str, (type(value).__qualname__,)
        if type(value) in (FunctionType, CACHED) and not is_installed(value):
            return self.copy_of(value, home_of(value) or "nowhere")
        return super().reducer_override(value)

    def annotations_of(self, function: FunctionType) -> dict[str, Any]:
        return {}

    def _add(self, data: Any) -> None:
        self._hash.update(view := pickle.PickleBuffer(data).raw())
        self.size += len(view)
