"""The digest of a function and its items that names a file in version 1 of a folder. It must not change."""

import dis
import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
# The interpreter writes these names into a class, or changes them when the class moves or is used.
_CLASS_NOISE = {"__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl"}


def fingerprint(function: Callable[[Any], Any], items: list[Any]) -> str:
    home = getattr(getattr(function, "func", function), "__module__", None)
    try:
        return _Digester(home).digest((function, items)).hex()[:32]
    except RecursionError:
        raise ValueError("the function or an item is nested too deeply to be used with dir") from None


class _Digester:
    def __init__(self, home: str | None) -> None:
        self._home = None if (home or "").partition(".")[0] in sys.stdlib_module_names else home
        self._known: dict[int, tuple[object, bytes]] = {}
        """Each digest by its value's id, with the value, which is held so that its id is not reused."""
        self._depth = 0

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind is int:
            return b"int %x" % value
        if kind is bytes:
            return b"bytes " + hashlib.sha256(value).digest()
        if value is None or kind in (bool, float, complex, str):
            return b"repr " + repr(value).encode()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle %d" % self._depth
            self._depth += 1
            hashed = hashlib.sha256(kind.__qualname__.encode())
            for part in map(self.digest, self._parts(value)):
                hashed.update(b" %d %b" % (len(part), part))
            self._depth -= 1
            self._known[id(value)] = value, hashed.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[object]:
        if type(value) in (list, tuple):
            return tuple(value)
        if type(value) is dict:
            return [part for pair in value.items() for part in pair]
        if isinstance(value, set | frozenset):
            return type(value), getattr(value, "__dict__", None), *sorted(map(self.digest, value))
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, CodeType):
            return _code_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, ModuleType):
            return [value.__name__]
        return [value.func] if isinstance(value, cached_property) else _object_parts(value)

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        code, scope = function.__code__, function.__globals__
        yield from (function.__module__, code, function.__defaults__, function.__kwdefaults__, vars(function))
        used = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable is not yet set.
                used.append(cell.cell_contents)
        instructions = list(_instructions(code)) if self._is_users(scope.get("__name__"), code) else []
        names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        named = {name: scope[name] for name in sorted(names & scope.keys())}
        yield from (used, named)
        attributes = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        for module in (*used, *named.values()):
            if isinstance(module, ModuleType) and self._is_users(module.__name__):
                yield {name: vars(module)[name] for name in sorted(attributes & vars(module).keys())}

    def _class_parts(self, kind: type) -> Iterator[object]:
        yield from (kind.__module__, kind.__qualname__)
        if self._is_users(kind.__module__):
            yield kind.__bases__
            yield {name: member for name, member in sorted(vars(kind).items()) if name not in _CLASS_NOISE}

    def _is_users(self, module: str | None, code: CodeType | None = None) -> bool:
        """Return whether a module is the user's. Installed modules are not, except for the function's own."""
        if module in ("__main__", self._home):
            return True
        if module not in sys.modules:
            return code is None or not code.co_filename.startswith(_INSTALLED)
        file = getattr(sys.modules[module], "__file__", None)
        return bool(file) and not str(file).startswith(_INSTALLED)


def _code_parts(code: CodeType) -> Iterable[object]:
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_code, code.co_consts, code.co_names, code.co_exceptiontable, arguments, flags


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _object_parts(value: Any) -> Iterable[object]:
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        # The object cannot be pickled, as a lock or a connection cannot, so no worker gets its state.
        return [type(value)]
    if isinstance(reduced, str):
        return reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
