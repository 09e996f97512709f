"""A worker's side of `packing`: it rebuilds the function and the items, and pickles what goes back."""

import functools
import io
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from arraynode.functions.worker import modules
from arraynode.functions.worker.errors import describe, reduce_error
from arraynode.functions.worker.imports import ImportWatcher
from arraynode.functions.worker.pickler import Pickler, dumps, is_sentinel, own_modules, places, reseed

_replaced_main = sys.modules["__main__"]
"""Held so that the worker's own program is not collected."""


class Unpacker:
    """One to a process. Its methods are called from several threads."""

    def __init__(self, packed: bytes) -> None:
        path, sys.argv[:], script, self._main_classes, copies, not_sent, pickled = pickle.loads(packed)
        sys.path[:] = path or sys.path
        # The script's functions share a module, where the pickles of a nested pool find them by name.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(script)
        modules.copies.update(copies)
        modules.not_sent.update(not_sent)
        sys.meta_path[:0] = [modules.Finder(), _NestedPools(packed)]
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        self.function, self.setup = unpickler.load()
        definitions, generators = unpickler.load()
        vars(main).update(definitions)
        for generator in generators:
            reseed(generator)
        self._sentinels = functools.lru_cache(1)(lambda _: places(own_modules(), is_sentinel))
        self._imports = ImportWatcher()  # Last: the caller's fingerprint covers what is loaded until now.

    def load_item(self, pickled: bytes) -> Any:
        return pickle.loads(pickled)

    def dump_result(self, value: object) -> bytes:
        """For `pickle.loads` in the caller, or in a later process that runs the same code."""
        return dumps(value, lambda file: _ResultPickler(file, self, set()))

    def dump_error(self, error: Exception) -> bytes:
        """The same for an exception. It never raises."""
        with suppress(Exception):
            pickle.loads(pickled := self.dump_result(error))
            return pickled
        builtin = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
        with suppress(Exception):
            return pickle.dumps(builtin(describe(error)))
        return pickle.dumps(RuntimeError(describe(error)))

    def new_imports(self) -> dict[str, str]:
        """The user's own files that were imported from disk since the last call, with their digests."""
        return self._imports.take()


class _ResultPickler(Pickler):
    def __init__(self, file: io.BytesIO, unpacker: Unpacker, on_trial: set[int]) -> None:
        super().__init__(file)
        self._unpacker = unpacker
        self._on_trial = on_trial
        """The exceptions whose attributes are being tried, which may refer back to them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            # By value, a stored result would come back to a later process as an instance of a lookalike.
            name = value.__qualname__
            is_named = name.partition(".")[0] in self._unpacker._main_classes and "<locals>" not in name
            if value.__module__ == "__main__" and is_named:
                return pkgutil.resolve_name, (f"__main__:{name}",)
        elif isinstance(value, BaseException):
            return self._reduce_error(value)
        elif is_sentinel(value) and (found := self._find_sentinel(value)):
            return pkgutil.resolve_name, (found,)
        return super().reducer_override(value)

    def _find_sentinel(self, value: object) -> str | None:
        sizes = len(sys.modules), len(vars(sys.modules["__main__"]))
        if found := self._unpacker._sentinels(sizes).get(id(value)):
            module, name = found[0]
            copy = modules.copies.get(module)
            if module == "__main__" or (copy and name in (copy.values or {})):
                return f"{module}:{name}"
        return None

    def _reduce_error(self, error: BaseException) -> Any:
        if id(error) in self._on_trial:
            return str, ()

        def travels(value: object) -> bool:
            on_trial = self._on_trial | {id(error)}
            try:
                pickle.loads(dumps(value, lambda file: _ResultPickler(file, self._unpacker, on_trial)))
            except Exception:
                return False
            return True

        # A class's own way may carry state that only it can see, but often drops attributes.
        owner = next(each for each in type(error).__mro__ if "__reduce__" in vars(each))
        if owner.__module__ != "builtins":
            with suppress(Exception):
                own: Any = error.__reduce__()
                if travels(own) and str(own[0](*own[1])) == str(error):
                    _, _, attributes, *rest = reduce_error(error, travels)
                    return own if own[2:] else (*own, attributes, *rest)
        return reduce_error(error, travels)


class _NestedPools:
    """Makes the fresh interpreters that multiprocessing or joblib start here unpack the function too."""

    _SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn", "loky.backend.spawn")

    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        for name in self._SPAWNERS:
            if name in sys.modules:
                self._extend(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self._SPAWNERS else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._extend(module, execute)
        return spec  # type: ignore[no-any-return]

    def _extend(self, spawn: Any, execute: Callable[[Any], object] = id) -> None:
        execute(spawn)
        original: Callable[..., dict[str, Any]] = spawn.get_preparation_data

        def get_preparation_data(*args: Any, **options: Any) -> dict[str, Any]:
            data = original(*args, **options)
            return {key: data[key] for key in data if not key.startswith("init_main")} | {"arraynode": self}

        spawn.get_preparation_data = get_preparation_data

    def __reduce__(self) -> Any:
        # The child reads this before it is told the path on which this file is found.
        code = f"import sys; sys.path[:] = path; from {__name__} import Unpacker; Unpacker(packed)"
        return exec, (code, {"path": sys.path, "packed": self._packed})


def load_with_modules(copies: bytes, pickled: bytes) -> Any:
    """An item that needs modules which the function does not."""
    _add_copies(copies)
    return pickle.loads(pickled)


@functools.cache
def _add_copies(pickled: bytes) -> None:
    for name, copy in pickle.loads(pickled).items():
        modules.copies.setdefault(name, copy)
