"""A worker's side of `packing`: it rebuilds the function and the items, and pickles what goes back."""

import atexit
import functools
import importlib
import io
import mmap
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from arraynode.functions.worker.errors import describe, reduce_error
from arraynode.functions.worker.generators import CapturedGenerator, Loaded, adopt_generators, adopted
from arraynode.functions.worker.modules import OwnModules
from arraynode.functions.worker.own_code import own_globals, own_modules
from arraynode.functions.worker.pickler import DEFINITIONS, Pickler, is_sentinel, place_of
from arraynode.functions.worker.settings import Pickled
from arraynode.functions.worker.surroundings import TakenSurroundings, after_import

_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn", "loky.backend.spawn")
_replaced_main = sys.modules["__main__"]
"""Held so that the worker's own program is not collected."""
Binding = tuple[Any, bytes, list[Any]]
"""A global of the script: its value, a digest of that, and the objects in it whose identity counts.

Those objects are the generators that were loaded for a call, and what the user's modules hold.
"""
_bindings: dict[str, tuple[bytes, list[Any]]] = {}
"""The digest and the objects of each `Binding` that the caller last sent."""
_callers_names: set[str] = set()
"""The classes and sentinels that the caller has by name, as `module:name`."""


class Package(NamedTuple):
    """What a worker needs before its first item."""

    python: str
    path: list[str]
    argv: list[str]
    script: dict[str, Any]
    functions: Pickled
    """The function, `setup`, and what comes with a function: see `Unpacker.load_function`."""


class Unpacker:
    """Unpickles a process's function and items on one thread, and pickles results on any thread."""

    def __init__(self, packed: bytes, folder: str = "") -> None:
        package: Package = pickle.loads(packed)
        sys.argv[:] = package.argv
        if package.python == sys.executable:
            sys.path[:] = [*(each for each in sys.path if os.path.isfile(each)), *package.path]
        # The script's functions share a module, where the pickles of a nested pool find them by name.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(package.script)
        atexit.register(self._let_go)  # Before the user's own handlers, so that it runs after them.
        self._packed, self._folder, self._token = packed, folder, ""
        self._surroundings, self._modules = TakenSurroundings(), OwnModules(self.load)
        sys.meta_path.insert(0, self._modules)
        for name in _SPAWNERS:
            after_import(name, self._extend_spawner)
        self.loaded = self.load_function(package.functions)
        self.function, self.setup = self.loaded.value
        self.made: list[Any] = []
        self._globals = functools.lru_cache(1)(lambda _: own_globals(_is_known_by_its_global))

    def load(self, pickled: Pickled) -> Loaded:
        if pickled.modules and pickled.modules[0] != self._token:
            self._token = ""
            snapshot = pickle.loads(self._mapped(pickled.modules[1]))
            self._modules.follow(snapshot)
            _callers_names.update(":".join(place) for group in snapshot.groups for place in group.places)
            _callers_names.update(map(":".join, snapshot.shapes))
            self._token = pickled.modules[0]
        data = self._mapped(pickled.data) if isinstance(pickled.data, str) else io.BytesIO(pickled.data)
        unpickler = pickle.Unpickler(data, buffers=map(self._mapped, pickled.buffers))
        value = unpickler.load()
        generators, reads_state, names, definitions = unpickler.load()
        _callers_names.update(names)
        for name, definition in definitions.items():
            vars(sys.modules["__main__"]).setdefault(name, definition)
        return Loaded(value, [CapturedGenerator(*each) for each in generators], reads_state)

    def load_function(self, pickled: Pickled) -> Loaded:
        """Load a function, and take on the caller's settings and logging, which come with it."""
        loaded = self.load(pickled)
        functions, surroundings, self.listeners = loaded.value
        self._surroundings.take_on(surroundings)
        return loaded._replace(value=functions)

    def keep(self, made: list[Any]) -> None:
        """After `setup`: hold what it has made until the exit handlers have run."""
        self.made = made
        if self.setup:
            scopes = [vars(module).copy() for module in own_modules().values()]
            of_modules = (value for scope in scopes for name, value in scope.items() if name[:2] != "__")
            adopt_generators([*made, *of_modules])

    def generators(self, *loaded: Loaded) -> list[CapturedGenerator]:
        """Return the generators of the modules, of `setup`, and of the pickles loaded for a call."""
        of_pickles = (each for one in (self.loaded, *loaded) for each in one.generators)
        return [*self._modules.generators.values(), *adopted, *dict.fromkeys(of_pickles)]

    def dump_result(self, value: object) -> bytes:
        """Pickle a result for `pickle.loads` in the caller, or in a later process with the same code."""
        return _ResultPickler.dumps(value, self._name_of_global, set())

    def dump_error(self, error: Exception) -> bytes:
        """Pickle an exception, or else a built-in exception with its description. This never raises."""
        with suppress(Exception):
            pickle.loads(pickled := self.dump_result(error))
            return pickled
        builtin = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
        with suppress(Exception):
            return pickle.dumps(builtin(describe(error)))
        return pickle.dumps(RuntimeError(describe(error)))

    def _mapped(self, name: str) -> mmap.mmap:
        """Map a shared file as copy-on-write, so that what a call writes there reaches no other call."""
        with open(os.path.join(self._folder, name), "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def _name_of_global(self, value: object) -> str:
        sizes = len(sys.modules), len(vars(sys.modules["__main__"])), self._token
        return ":".join(self._globals(sizes).get(id(value), ()))

    def _extend_spawner(self, spawn: Any) -> None:
        """Make the fresh interpreters that multiprocessing or joblib start here unpack the function too."""
        original: Callable[..., dict[str, Any]] = spawn.get_preparation_data

        def get_preparation_data(*args: Any, **options: Any) -> dict[str, Any]:
            data = original(*args, **options)
            return {key: data[key] for key in data if not key.startswith("init_main")} | {"arraynode": self}

        spawn.get_preparation_data = get_preparation_data

    def __reduce__(self) -> Any:
        # A spawned child reads this before it is told the path on which this file is found.
        code = f"import sys; sys.path[:] = path; from {__name__} import Unpacker; Unpacker(*arguments)"
        return exec, (code, {"path": sys.path, "arguments": (self._packed, self._folder)})

    def _let_go(self) -> None:
        """Close what is open from the outside in. The garbage collector may close a file before its gzip."""
        vars(self).clear()
        _bindings.clear()
        # An object's `__del__` may need any of these.
        kept = (*DEFINITIONS, ModuleType, str, int)
        for scope in map(vars, own_modules().values()):
            for name in reversed(list(scope)):
                if not (name.startswith("__") or issubclass(type(scope[name]), kept)):
                    scope[name] = None


def _is_known_by_its_global(value: Any) -> bool:
    """Whether only a global names the value, as with a sentinel or a class that a factory made."""
    return not place_of(value) if issubclass(type(value), type) else is_sentinel(value)


class _ResultPickler(Pickler):
    name_of_global: Callable[[object], str]
    on_trial: set[int]
    """The exceptions whose attributes are being tried, which may refer back to them."""

    @classmethod
    def dumps(cls, value: object, name_of_global: Callable[[object], str], on_trial: set[int]) -> bytes:
        pickler = cls(file := io.BytesIO())
        pickler.name_of_global, pickler.on_trial = name_of_global, on_trial
        pickler.dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        name = ""
        if isinstance(value, BaseException):
            return self._reduce_error(value)
        if _is_known_by_its_global(value):
            name = self.name_of_global(value)
        if isinstance(value, type) and name not in _callers_names:
            # By value, a stored result would come back to a later process as an instance of a lookalike.
            name = f"{value.__module__}:{value.__qualname__}"
        return (pkgutil.resolve_name, (name,)) if name in _callers_names else super().reducer_override(value)

    def _reduce_error(self, error: BaseException) -> Any:
        if id(error) in self.on_trial:
            return str, ()

        def travels(value: object) -> bool:
            with suppress(Exception):
                pickle.loads(self.dumps(value, self.name_of_global, self.on_trial | {id(error)}))
                return True
            return False

        # A class's own `__reduce__` may carry state that only it can see, but often drops attributes.
        owner = next(each for each in type(error).__mro__ if "__reduce__" in vars(each))
        if owner.__module__ != "builtins":
            with suppress(Exception):
                own: Any = error.__reduce__()
                if travels(own) and str(own[0](*own[1])) == str(error):
                    _, _, attributes, *rest = reduce_error(error, travels)
                    return own if own[2:] else (*own, attributes, *rest)
        return reduce_error(error, travels)


# The caller's pickles call the functions below.


def script_sentinel(name: str, kind: type) -> Any:
    return vars(sys.modules["__main__"]).setdefault(name, object.__new__(kind))


def fill_script_function(function: FunctionType, parts: tuple[Any, ...]) -> None:
    """Fill in a script's function. An unchanged global keeps what `setup` or a call made of it."""
    fill, state, submodules, bindings = parts
    fill(function, state)
    for name in submodules:
        importlib.import_module(name)
    for name, (value, digest, objects) in bindings.items():
        old_digest, old_objects = _bindings.get(name, (None, []))
        if digest != old_digest or list(map(id, objects)) != list(map(id, old_objects)):
            function.__globals__[name], _bindings[name] = value, (digest, objects)


def view_of(base: Any, kind: type, shape: Any, dtype: Any, start: int, strides: Any, writeable: bool) -> Any:
    """Return a view of a part of a numpy array or memmap."""
    view = sys.modules["numpy"].ndarray.__new__(kind, shape, dtype, base, start, strides)
    view.__array_finalize__(base)
    view.flags.writeable &= writeable
    return view
