"""The caller's picklers. They refer to the user's modules by name, and note which of them a worker needs."""

import functools
import hashlib
import importlib
import io
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Callable, Container
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from arraynode.functions.bytecode import uses_of
from arraynode.functions.packing.buffers import BufferList, SharedFiles, reduce_array
from arraynode.functions.packing.sources import OwnSources, words_of
from arraynode.functions.worker import unpacking
from arraynode.functions.worker.comparing import is_open_file, is_shareable, reduce_whole
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.own_code import is_own, own_globals
from arraynode.functions.worker.pickler import (
    CONTAINERS,
    DEFINITIONS,
    Pickler,
    Place,
    Reduced,
    home_of,
    is_sentinel,
    place_of,
)
from arraynode.functions.worker.settings import SCALARS


class Destination:
    """What the workers of one map or pool have, and so what a pickle need only name."""

    def __init__(self, files: SharedFiles, *, shares_disk: bool) -> None:
        self.files, self.shares_disk, self.sources = files, shares_disk, OwnSources()
        self.script_globals: dict[str, object] = {}
        self._shareable = functools.lru_cache(1)(lambda _: own_globals(is_shareable))
        self.forget_globals = self._shareable.cache_clear

    def global_that_holds(self, value: object) -> Place | None:
        # The user's globals are searched again only when a module or a name of the script has been added.
        sizes = len(sys.modules), len(vars(sys.modules["__main__"]))
        place = self._shareable(sizes).get(id(value))
        return place if place and getattr(sys.modules.get(place[0]), place[1], None) is value else None

    def place_of_class(self, kind: type) -> Place | None:
        """Return the global that holds a class. A factory such as `namedtuple` may name it differently."""
        if place := place_of(kind):
            return place
        place = self.global_that_holds(kind)
        return place if place and place[0] == kind.__module__ != "__main__" else None

    def place_of_imported(self, kind: type) -> Place | None:
        """Return where a worker finds a class as soon as it has imported the modules, or None if nowhere."""
        if not (place := self.place_of_class(kind)) or place[0] == "__main__":
            return None
        if not (source := self.sources.found.get(place[0])):
            return place
        is_defined = place[1].partition(".")[0] in source.outline.top_level_names
        return place if is_defined and source.sent.is_run else None


class Tracer(Pickler):
    """Pickles a function, and notes the modules and words that it needs.

    With `may_detach`, a lambda of a module takes the globals that it uses, and not its whole module. Views of
    the arrays whose ids are in `bases` stay views.
    """

    def __init__(
        self, destination: Destination, may_detach: bool = False, bases: Container[int] = ()
    ) -> None:
        self.file, self.buffers = io.BytesIO(), BufferList(destination.files)
        super().__init__(self.file, self.buffers.take)
        self._destination, self._may_detach, self._bases = destination, may_detach, bases
        self.modules: set[str] = set()
        self.words: set[str] = set()
        """The names and strings of the code that was met."""
        self.detached: set[str] = set()
        """The modules whose lambdas were pickled without the module."""
        self.arrays: list[Any] = []
        self.kinds: set[type] = set()
        self.script_globals: dict[str, object] = {}
        self.script_names: set[str] = set()
        """The script's classes and sentinels, which results can refer to as `__main__:name`."""
        self._named: list[object] = []
        self._generators_in_globals: dict[int, Any] = {}
        self._bindings: dict[str, unpacking.Binding] = {}

    @property
    def captured_generators(self) -> list[Any]:
        return self.generators

    def reducer_override(self, value: Any) -> Any:
        self.kinds.add(kind := type(value))
        if kind is CodeType:
            self.words |= words_of(value)
            self.modules.update(name for name, _, _ in uses_of(value).imports)
        elif issubclass(kind, ModuleType) and sys.modules.get(name := value.__name__) is value:
            self.modules.add(name)
            return importlib.import_module, (name,)
        elif issubclass(kind, DEFINITIONS):
            return self._reduce_definition(value)
        elif value is sys.stdout or value is sys.stderr:
            return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
        elif reduced := self._reduce_global(value):
            return reduced
        elif is_open_file(value) and not self._copies_file(value):
            advice = "Open it in the call or in `setup`"
            raise pickle.PicklingError(f"an open file cannot travel: {value!r}. {advice}")
        elif (numpy := sys.modules.get("numpy")) and kind in (numpy.ndarray, numpy.memmap):
            self.arrays.append(value)
            return reduce_array(value, self._bases, shares_disk=self._destination.shares_disk)
        return super().reducer_override(value)

    def _copies_file(self, file: Any) -> bool:
        return False

    def _can_name(self, value: object) -> bool:
        """Whether the pickle is to name this global of one of the user's modules, and not to copy it."""
        return True

    def _name(self, value: object, module: str, name: str) -> Any:
        self.modules.add(module)
        self.words.update(name.split("."))
        self._named.append(value)
        return pkgutil.resolve_name, (f"{module}:{name}",)

    def _reduce_global(self, value: object) -> Any:
        """Reduce a value that a user's global holds to its name. Return None if it is to be copied."""
        if not (place := self._destination.global_that_holds(value)):
            return None
        module, name = place
        if module != "__main__":
            return self._name(value, module, name) if self._can_name(value) else None
        if is_sentinel(value):
            self.script_names.add(f"{module}:{name}")
            return unpacking.script_sentinel, (name, type(value))
        return None

    def _reduce_definition(self, value: Any) -> Any:
        is_class = isinstance(value, type)
        place = self._destination.place_of_class(value) if is_class else place_of(value)
        if place:
            module, name = place
            if not is_own(sys.modules[module]):
                return super().reducer_override(value)
            is_there = module != "__main__" or self._destination.script_globals.get(name) is value
            if is_there and self._can_name(value):
                return self._name(value, module, name)
            if module == "__main__" and "." not in name:
                self.script_globals[name] = value
            if module == "__main__" and is_class:
                self.script_names.add(f"{module}:{name}")
            elif is_class:
                return _by_value(sys.modules[module], super().reducer_override, value)
        return super().reducer_override(value) if is_class else self._copy_function(value)

    def _copy_function(self, function: Any) -> Any:
        home = home_of(function)
        if home == "__main__":
            return self._copy_script_function(function)
        if home and is_own(sys.modules[home]):
            if self._may_detach:
                self.detached.add(home)
                return self.copy_of(function)
            self.modules.add(home)
        elif home and _can_bring_its_globals(function):
            return self.copy_of(function)
        return self.copy_of(function, home)

    def _copy_script_function(self, function: Any) -> Any:
        """Reduce a function of the script, whose globals a worker then binds in its own `__main__`."""
        make, arguments, state, _, _, fill = self.copy_of(function, "__main__")
        uses, script = uses_of(function.__code__), sys.modules["__main__"]
        names = [name for name in (*uses.globals, *uses.stored_globals) if name in vars(script)]
        if "__subclasses__" in uses.words:
            names += [name for name, each in vars(script).copy().items() if _is_own_subclass(each)]
        used = {name: getattr(script, name) for name in names}  # `getattr` resolves a lazy import.
        packages = tuple(f"{each.__name__}." for each in used.values() if type(each) is ModuleType)
        loaded = [name for name in list(sys.modules) if name.startswith(packages)] if packages else []
        submodules = [name for name in loaded if uses.words.issuperset(name.split(".")[1:])]
        self.modules.update(submodules)
        unsent = [name for name in used if name not in self._destination.script_globals]
        bindings = {name: self._binding(name, used[name]) for name in unsent}
        return (
            make,
            arguments,
            (fill, state, submodules, bindings),
            None,
            None,
            unpacking.fill_script_function,
        )

    def _binding(self, name: str, value: object) -> unpacking.Binding:
        self.script_globals[name] = value
        if name not in self._bindings:
            try:
                self._bindings[name] = self._describe_global(value)
            except Exception as error:
                raise pickle.PicklingError(f"it uses {name}: {describe(error)}") from error
        return self._bindings[name]

    def _describe_global(self, value: object) -> unpacking.Binding:
        if type(value) in SCALARS or type(value) is ModuleType:
            text = value.__name__.encode() if isinstance(value, ModuleType) else pickle.dumps(value)
            return value, hashlib.sha256(text).digest(), []
        if type(value) in CONTAINERS and (reduced := self._reduce_global(value)):
            return (named := Reduced(reduced)), b"", [named]
        probe = _Probe(self._destination, self._may_detach, self._bases)
        probe.buffers.known = self.buffers.known
        probe.dump(value)
        self._generators_in_globals |= {id(each): each for each in probe.generators}
        serials = repr([each.serial for each in probe.buffers.files]).encode()
        digest = hashlib.sha256(probe.file.getvalue() + serials).digest()
        return value, digest, [*probe._named, *probe.generators]


class _Probe(Tracer):
    """Pickles one global of the script, only to tell whether it has changed."""

    def _copy_script_function(self, function: Any) -> Any:
        return self.copy_of(function, "__main__")


class ItemTracer(Tracer):
    """Pickles an item, which is copied with its generators. Only definitions and sentinels keep identity."""

    @property
    def captured_generators(self) -> list[Any]:
        return list(self._generators_in_globals.values())

    def _copies_file(self, file: Any) -> bool:
        return not file.writable()

    def _can_name(self, value: object) -> bool:
        return isinstance(value, DEFINITIONS) or is_sentinel(value)


class ModuleValueTracer(Tracer):
    """Pickles values of the user's modules. `stand_ins` has, by id, what to pickle for certain objects."""

    def __init__(self, stand_ins: dict[int, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stand_ins = stand_ins

    def reducer_override(self, value: Any) -> Any:
        return self._stand_ins.get(id(value)) or reduce_whole(value) or super().reducer_override(value)

    def _can_name(self, value: object) -> bool:
        return isinstance(value, type) and self._destination.place_of_imported(value) is not None


def _can_bring_its_globals(function: Any) -> bool:
    """Return whether the globals of an installed module's lambda are plain data that can travel with it."""
    uses, scope = uses_of(function.__code__), function.__globals__
    values = [scope[name] for name in uses.globals if name in scope]
    try:
        marshal.dumps([each for each in values if not isinstance(each, (ModuleType, *DEFINITIONS))])
    except ValueError:
        return False
    return not uses.stored_globals and uses.globals.keys().isdisjoint({"globals", "eval", "exec"})


def _is_own_subclass(value: Any) -> bool:
    bases = value.__bases__ if issubclass(type(value), type) else ()
    return any(base.__module__ in sys.modules and is_own(sys.modules[base.__module__]) for base in bases)


def _by_value(module: ModuleType, reduce: Callable[[type], Any], kind: type) -> Any:
    cloudpickle.register_pickle_by_value(module)
    try:
        return reduce(kind)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
