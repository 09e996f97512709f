"""What a call's results depend on, as digests that are the same in every process.

Each global of the user's own modules that the function can reach is one part. A module is taken whole, unless
the bytecode proves that only certain attributes are read. In case of doubt two digests differ, which costs
only a second run.
"""

import builtins
import ctypes
import enum
import functools
import gc
import hashlib
import importlib.util
import logging
import os
import pickle
import pkgutil
import runpy
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from itertools import chain, islice
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from arraynode.functions.bytecode import Chain, Uses, uses_of
from arraynode.functions.worker.imports import code_digest, file_digest, is_unchanged
from arraynode.functions.worker.own_code import is_own, is_own_file

_Global = tuple[str, str]
"""A module's name, and a name in it or `_FILE`."""
_FILE = "<file>"
_SCALARS = {type(None), bool, float, complex, str}
_MAX_DEPTH = 1_000_000
_IMMUTABLE_TYPE = 1 << 8
_LOADERS = (importlib.import_module, importlib.util.spec_from_file_location, runpy.run_module, runpy.run_path)
_FINDS_MODULES = {id(each) for each in (sys.modules, __import__, pkgutil.resolve_name, *_LOADERS)}
_READS_SCOPE = {id(each) for each in (globals, eval, exec)}
_STATELESS = (type(threading.Lock()), type(threading.RLock()), threading.local, logging.Handler, os._Environ)
# Python and libraries write these names into modules and classes. They differ by process, or with use.
_NOISE = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__", "__warningregistry__"),
    *("__dict__", "__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl", "_value2member_map_"),
    *("__pydantic_core_schema__", "__pydantic_parent_namespace__", "__pydantic_serializer__"),
    *("__pydantic_setattr_handlers__", "__pydantic_validator__", "__signature__"),
}
# Objects of these classes are defined by the listed attributes. The rest of their state is noise.
_DEFINED_BY = {
    "functools.singledispatchmethod": ("dispatcher", "func"),
    "loguru._logger.Logger": (),
    "pydantic._internal._decorators.Decorator": ("func", "info"),
    "pydantic.type_adapter.TypeAdapter": ("_type", "_config"),
    "sklearn.callback._callback_context.CallbackContext": ("_callbacks",),
    "sklearn.utils.parallel._FuncWrapper": ("function", "config"),
}


class Fingerprint:
    def __init__(self, function: Callable[..., Any] | None, setup: Callable[[], Any] | None) -> None:
        home = getattr(getattr(function, "func", function), "__module__", None) or ""
        self._home = "" if home.partition(".")[0] in sys.stdlib_module_names else home
        self._classes: dict[_Global, str] = {}
        self.parts: dict[str, str] = {}
        """The digest of each part, by a name that a person would know."""
        self.installed: set[str] = set()
        """The installed modules that the function, `setup` and the items so far reach."""
        reached: set[_Global] = set()
        for name, value in {"the function": function, "the setup": setup}.items():
            if value is not None:
                self.parts[name] = _Walk(self._home, reached, self.installed).digest(value)
        self.parts |= self._parts_from(reached)

    def of_item(self, item: object, hash_buffer: Callable[[memoryview], str] | None = None) -> str:
        """Return a digest that is equal only for items that the function could not tell apart.

        If the item carries the user's code, a line end and the digest of that code follow.
        """
        reached: set[_Global] = set()
        walk = _Walk(self._home, reached, self.installed, is_item=True)
        walk.hash_buffer = hash_buffer or walk.hash_buffer
        digest = walk.digest(item)
        return f"{digest}\n{_hash(map(self._of_carried, sorted(reached)))}" if reached else digest

    def changes_since(self, parts: Mapping[str, str], imports: Mapping[str, str]) -> list[str]:
        """Name what differs from an earlier call's `parts`, and from its workers' `new_imports`."""
        changed = [name for name in {**self.parts, **parts} if self.parts.get(name) != parts.get(name)]
        changed += [name for name, digest in imports.items() if not is_unchanged(name, digest)]
        return list(dict.fromkeys(changed))

    def _of_carried(self, name: _Global) -> str:
        digest = self._classes.get(name) or _hash([repr(self._parts_from({name}))])
        if isinstance(vars(sys.modules[name[0]]).get(name[1]), type):  # A million items may share one class.
            self._classes[name] = digest
        return digest

    def _parts_from(self, reached: set[_Global]) -> dict[str, str]:
        parts, done = {}, set[_Global]()
        while waiting := reached - done:
            done |= waiting
            for module, name in waiting:
                scope = vars(sys.modules[module])
                if name == _FILE:
                    parts[f"the file of {module}"] = file_digest(Path(scope["__file__"]))
                else:
                    label = name if module == "__main__" else f"{module}.{name}"
                    parts[label] = _Walk(self._home, reached, self.installed).digest(scope.get(name))
        return dict(sorted(parts.items()))


class _Walk:
    """Digests one value. Globals that it refers to are only named, and added to `reached`."""

    def __init__(
        self, home: str, reached: set[_Global], installed: set[str], *, is_item: bool = False
    ) -> None:
        self._installed = installed
        self._home, self._reached, self._is_item = home, reached, is_item
        self._root: object = None
        self._is_sorting = False
        self.hash_buffer: Callable[[Any], str] = lambda data: hashlib.sha256(data).hexdigest()

    def digest(self, value: object) -> str:
        self._root = value
        try:
            return _hash(self._tokens(value))
        except Exception:  # Any object's own methods may fail. The digest then matches nothing.
            return os.urandom(16).hex()

    def _tokens(self, root: object) -> Iterator[str]:
        seen: dict[int, tuple[int, object]] = {}  # Values are held so that no id is reused.
        stack = [iter([root])]
        while stack:
            for value in stack[-1]:
                kind = type(value)
                if kind in _SCALARS:
                    yield repr(value)
                elif kind is int:
                    yield hex(value)  # type: ignore[arg-type]
                elif kind in (bytes, pickle.PickleBuffer):
                    yield "b" + self.hash_buffer(pickle.PickleBuffer(value).raw())  # type: ignore[arg-type]
                elif id(value) in seen:
                    yield f"@{seen[id(value)][0]}"
                elif len(stack) > _MAX_DEPTH:
                    raise RecursionError
                else:
                    if kind is not tuple:
                        seen[id(value)] = len(seen), value
                    yield f"({kind.__name__}"
                    stack.append(iter(self._contents(value)))
                    break
            else:
                stack.pop()
                yield ")"

    def _contents(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if id(value) in _FINDS_MODULES:
            self._reach_all()
            return [getattr(value, "__name__", None)]
        if kind is list or kind is tuple:
            return tuple(value)
        if kind is dict:
            return list(chain.from_iterable(value.items()))
        if issubclass(kind, set | frozenset):
            return kind, getattr(value, "__dict__", None), *self._sorted(value)
        if kind is FunctionType or issubclass(kind, type):
            return self._definition(value)
        if issubclass(kind, ModuleType):
            return self._whole(value)
        known = _known_contents(value)
        return self._object(value) if known is None else (kind, *known)

    def _sorted(self, members: Iterable[object]) -> list[object]:
        """Sort a set's members by their first tokens. Any order is safe, so a tie or a cycle does no harm."""
        if self._is_sorting:
            return sorted((each for each in members if type(each) in _SCALARS or type(each) is int), key=repr)
        walk = _Walk(self._home, set(), set(), is_item=self._is_item)
        walk._is_sorting = True
        return sorted(members, key=lambda member: list(islice(walk._tokens(member), 200)))

    def _definition(self, value: Any) -> Iterable[object]:
        name = value.__module__, value.__qualname__
        module = sys.modules.get(value.__module__)
        is_global = getattr(module, "__dict__", {}).get(value.__qualname__) is value
        if module and self._is_own(module):
            if self._reach_extension(module):
                return name
            if is_global and (value is not self._root or self._is_item):
                self._reached.add(name)
                return name
        elif isinstance(value, type):
            if is_global or value.__flags__ & _IMMUTABLE_TYPE:
                return name
        elif is_global and not hasattr(value, "registry"):
            return name
        return (*name, *(_class_contents(value) if isinstance(value, type) else self._function(value)))

    def _function(self, function: Any) -> Iterator[object]:
        code, scope = function.__code__, function.__globals__
        # The function comes from singledispatch.
        if scope is vars(functools) and hasattr(function, "registry"):
            yield dict(function.registry)
            return
        # attrs salts this function's hash.
        if code.co_name == "__hash__" and code.co_filename.startswith("<attrs"):
            return
        uses, cells = uses_of(code), {}
        yield from (uses.digest, function.__defaults__, function.__kwdefaults__, function.__doc__)
        yield from (function.__annotations__, vars(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not yet set.
                cells[name] = cell.cell_contents
        # The function that evaluates a class's hints holds the class's namespace, with all its `_NOISE`.
        cells.pop("__classdict__", None)
        module = sys.modules.get(scope.get("__name__"))
        module = module if module and vars(module) is scope else None
        if module and not self._is_own(module):
            yield cells
            return
        reads_locals = {"locals", "vars", "eval", "exec"} & uses.globals.keys() or "f_locals" in uses.words
        local_chains = {} if reads_locals else uses.locals
        for name, value in cells.items():
            yield from (self._follow(value, each) for each in local_chains.get(name, [()]))
        yield from self._imports(uses, scope, local_chains)
        yield from self._globals(uses, scope, module)

    def _imports(self, uses: Uses, scope: dict[str, Any], chains: dict[str, list[Chain]]) -> Iterator[object]:
        """Yield what the code imports. A module that is not loaded here is left to the workers'
        `new_imports`, and is taken to use every loaded module of the user's.
        """
        for name, path, local in uses.imports:
            with suppress(ImportError):
                name = importlib.util.resolve_name(name, scope.get("__package__"))
                top = name.partition(".")[0]
                spec = None if top in sys.modules else importlib.util.find_spec(top)
                yield top in sys.modules or spec is not None
                package = sys.modules.get(top) or (spec and _outline(spec))
                if name not in sys.modules and package and self._is_own(package):
                    self._reach_all()
                for each in chains.get(local or "", [()]):
                    found = self._follow(sys.modules.get(name), path + each, only_own=True)
                    yield from () if found is None else [found]

    def _globals(self, uses: Uses, scope: dict[str, Any], module: ModuleType | None) -> Iterator[object]:
        reads_scope = bool(uses.words & {"__globals__", "f_globals"})
        for name, chains in uses.globals.items():
            for each in chains:
                if module and name in scope and not isinstance(scope[name], ModuleType):
                    self._reached.add((module.__name__, name))
                    found = scope[name]
                else:
                    yield (found := self._follow(scope.get(name, vars(builtins).get(name)), each))
                reads_scope |= id(found) in _READS_SCOPE
        if uses.words & {"modules", "import_module", "__import__"}:
            reads_scope |= "__name__" in uses.globals
            yield sys.modules["__main__"] if "__main__" in uses.words else None
        if reads_scope:
            yield module or _members(scope)
        if "__subclasses__" in uses.words:
            self._reach_subclasses()

    def _follow(self, value: Any, attributes: Chain, *, only_own: bool = False) -> object:
        """Return what stands for `value.a.b` in the digest. Only the attributes of modules are followed."""
        for at, name in enumerate(attributes):
            if not isinstance(value, ModuleType):
                break
            if not self._is_own(value):
                found = functools.reduce(_member, attributes[at:], value)
                return found if id(found) in _FINDS_MODULES | _READS_SCOPE else None if only_own else value
            if type(value) is not ModuleType or name not in vars(value):
                if "__path__" in vars(value):  # An unloaded submodule may use any loaded module.
                    self._reach_all()
                break
            found = vars(value)[name]
            if _is_loaded(value) and not isinstance(found, ModuleType):
                if not self._reach_extension(value):
                    self._reached.add((value.__name__, name))
                return value.__name__
            value = found
        return None if only_own and isinstance(value, ModuleType) and not self._is_own(value) else value

    def _whole(self, module: ModuleType) -> Iterable[object]:
        if not self._is_own(module) or self._reach_extension(module):
            return [module.__name__]
        if not _is_loaded(module):
            return module.__name__, type(module), _members(vars(module))
        self._reached.update((module.__name__, name) for name in _members(vars(module)))
        return module.__name__, type(module)

    def _object(self, value: Any) -> Iterable[object]:
        kind, state = type(value), getattr(value, "__dict__", None)
        home = sys.modules.get(getattr(value, "__module__", None) or "") if callable(value) else None
        if home and self._is_own(home):
            self._reach_extension(home)
        reducer = cloudpickle.Pickler.dispatch_table.get(kind)
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
            if isinstance(reduced, str):
                is_own_state = (home and self._is_own(home)) or self._is_own_class(kind)
                if "__wrapped__" in (state or ()) or (is_own_state and state):
                    return kind, reduced, state
                return kind, pickle.dumps(value, 5)
        except Exception:
            if self._is_item:
                raise
            # Workers rebuild an unpicklable object, such as a connection, by import, so the files define it.
            files = [module for module in self._own_modules() if vars(module).get("__file__")]
            self._reached.update((module.__name__, _FILE) for module in files)
            return kind, state, [each for each in gc.get_referents(value) if type(each) is FunctionType]
        # An object that is rebuilt by import also has the state that its pickle leaves out.
        hidden = state if not self._is_item and self._is_own_class(kind) else None
        return kind, *reduced[:3], *(list(each or ()) for each in reduced[3:5]), *reduced[5:], hidden

    def _reach_extension(self, module: ModuleType) -> bool:
        if is_extension := str(vars(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES)):
            self._reached.add((module.__name__, _FILE))
        return is_extension

    def _reach_all(self) -> None:
        for module in self._own_modules():
            self._whole(module)

    def _reach_subclasses(self) -> None:
        for module in (sys.modules["__main__"], *self._own_modules()):
            for name, value in _members(vars(module)).items():
                if isinstance(value, type) and any(map(self._is_own_class, value.__bases__)):
                    self._reached.add((module.__name__, name))

    def _own_modules(self) -> list[ModuleType]:
        """Return the user's own loaded modules, except for the script."""
        modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
        return [
            each
            for each in modules
            if self._counts_as_own(each) and _is_loaded(each) and each.__name__ != "__main__"
        ]

    def _is_own_class(self, kind: type) -> bool:
        return kind.__module__ not in sys.modules or self._is_own(sys.modules[kind.__module__])

    def _is_own(self, module: ModuleType) -> bool:
        """Return whether a module that the walk has reached is the user's, and note it if it is installed."""
        name = object.__getattribute__(module, "__dict__").get("__name__", "")
        if not (is_own := self._counts_as_own(module)) or name == self._home:
            self._installed.add(name)
        return is_own

    def _counts_as_own(self, module: ModuleType) -> bool:
        """Return whether a module counts as the user's. The function's module does even if it is installed,
        and so does a module that was made with no file.
        """
        scope = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
        name = scope.get("__name__", "")
        if name in (self._home, "__main__"):
            return True
        if file := scope.get("__file__"):
            return is_own_file(str(file)) and is_own(module)
        if name.partition(".")[0] in sys.stdlib_module_names:
            return False
        if "__path__" in scope:
            return any(map(is_own_file, scope["__path__"]))
        return not scope.get("__spec__") and "." not in name and "cython" not in name


def _known_contents(value: Any) -> Iterable[object] | None:
    """Return the contents of an object whose pickle says too much or too little, or else None."""
    kind = type(value)
    if (names := _DEFINED_BY.get(f"{kind.__module__}.{kind.__qualname__}")) is not None:
        return [getattr(value, name) for name in names]
    # Workers reseed the global generators.
    reseeded = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))
    if isinstance(value, _STATELESS) or any(
        value is getattr(sys.modules.get(m), n, None) for m, n in reseeded
    ):
        return ()
    if isinstance(value, logging.Logger):
        return [value.name]
    if isinstance(value, TypeVar):
        return value.__name__, value.__bound__, value.__constraints__
    if isinstance(value, enum.Enum):
        return value._name_, value._value_, {k: v for k, v in vars(value).items() if not k.endswith("_")}
    if isinstance(value, ctypes.CDLL):
        return [file_digest(Path(value._name)) if os.path.isfile(value._name or "") else value._name]
    if isinstance(value, weakref.ref):
        return [value()]
    return [code_digest(value)] if kind is CodeType else None


def _class_contents(kind: type) -> Iterable[object]:
    members = _members(vars(kind))
    if "__dataclass_fields__" in members and str(kind.__doc__).startswith(f"{kind.__name__}("):
        members.pop("__doc__", None)  # A generated docstring shows the addresses of defaults.
    # Reading a class's annotations stores an empty dict in it.
    return type(kind), kind.__bases__, members.pop("__annotations__", None) or None, members


def _outline(spec: ModuleSpec) -> ModuleType:
    """Return a stand-in that says where a module is, since importing the module would run its code."""
    module = ModuleType(spec.name)
    vars(module).update(
        __file__=spec.has_location and spec.origin, __path__=spec.submodule_search_locations or ()
    )
    return module


def _member(value: Any, name: str) -> Any:
    return vars(value).get(name) if isinstance(value, ModuleType) else value


def _members(scope: Mapping[str, Any]) -> dict[str, Any]:
    return {name: scope[name] for name in sorted(scope.keys() - _NOISE)}


def _is_loaded(module: ModuleType) -> bool:
    return sys.modules.get(module.__name__) is module


def _hash(tokens: Iterable[str]) -> str:
    hashed, rest = hashlib.sha256(), iter(tokens)
    while some := "\n".join(islice(rest, 4096)):
        hashed.update(f"{some}\n".encode())
    return hashed.hexdigest()[:32]
