"""Imports the user's own modules from the copies that the caller sent."""

import builtins
import functools
import importlib
import marshal
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from arraynode.functions.worker.state import ABSENT, Overlay, Value, warn


class Copy(NamedTuple):
    file: str | None
    folders: list[str] | None
    """A package's `__path__`."""
    source: bytes = b""
    code: bytes | None = None
    """Marshalled. Without it the module is made of `values` alone."""
    values: dict[str, Value] | None = None
    """None if the caller has not imported the module."""
    submodules: tuple[str, ...] = ()
    """Those that the caller has imported. Here they are imported when they are first used."""


copies: dict[str, Copy] = {}
not_sent: set[str] = set()
"""The caller's other own modules."""
_overlay = Overlay()


class _Imports(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.waiting: dict[str, dict[str, Value]] = {}
        """By module, the caller's values that are still to be applied."""


_imports = _Imports()


class Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in copies:
            if name in not_sent:
                warn(f"the function does not name the module {name}")
            return None
        copy = copies[name]
        spec = ModuleSpec(name, Loader(name, copy.file or ""), origin=copy.file)
        spec.submodule_search_locations, spec.has_location = copy.folders, copy.file is not None
        return spec


class Loader(SourceFileLoader):
    def get_source(self, fullname: str) -> str:
        return decode_source(copies[self.name].source)

    def get_data(self, path: str) -> bytes:
        return copies[self.name].source if path == self.path else super().get_data(path)

    def exec_module(self, module: ModuleType) -> None:
        copy, namespace, waiting = copies[self.name], vars(module), _imports.waiting
        _imports.depth += 1
        try:
            if copy.code:
                with _keeping_random_state():
                    exec(marshal.loads(copy.code), namespace)
            if copy.submodules:
                namespace.setdefault("__getattr__", functools.partial(_submodule, self.name))
            waiting[self.name] = dict(copy.values or {})
            # Values refer to other modules, so they wait until none is half imported.
            while _imports.depth == 1 and waiting:
                name = next(iter(waiting))
                while waiting[name] and name in sys.modules:
                    _apply(name, next(iter(waiting[name])))
                del waiting[name]
        finally:
            _imports.depth -= 1


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """A module that seeds at import would give every worker the same numbers."""
    state, numpy = random.getstate(), sys.modules.get("numpy.random")
    numpy_state = numpy and numpy.get_state(legacy=False)
    yield
    random.setstate(state)
    if numpy:
        numpy.set_state(numpy_state)
    elif "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _submodule(package: str, name: str) -> ModuleType:
    if name not in copies[package].submodules:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


def _apply(module: str, name: str) -> None:
    if value := _imports.waiting.get(module, {}).pop(name, None):
        namespace = vars(sys.modules[module])
        if (new := _overlay.apply(value, namespace.get(name, ABSENT), f"{module}.{name}")) is not ABSENT:
            namespace[name] = new


# The caller's pickles call the functions below.


def find(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    _apply(module, name.partition(".")[0])
    return functools.reduce(getattr, name.split("."), found)


def make_sentinel(module: str, name: str, kind: type) -> Any:
    return vars(importlib.import_module(module)).setdefault(name, object.__new__(kind))


def make_function(code: CodeType, module: str) -> Callable[..., Any]:
    cells = tuple(CellType() for _ in code.co_freevars)
    namespace = vars(importlib.import_module(module))
    # C code that imports, such as strptime, looks this name up in its caller's globals. Only `exec` sets it.
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, closure=cells)


def fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    attributes, cells, used_globals, _submodules = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for position, value in cells.items():
        (function.__closure__ or ())[position].cell_contents = value
    for name, value in used_globals.items():
        # An item's functions must not undo what `setup` or an earlier call has set.
        function.__globals__.setdefault(name, value)
