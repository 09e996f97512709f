"""Turns a function and its items into pickles from which a worker rebuilds them."""

import functools
import hashlib
import importlib
import io
import os
import pickle
import pkgutil
import sys
import threading
from collections.abc import Container, Iterable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from arraynode.functions.bytecode import uses_of
from arraynode.functions.packing.buffers import SharedFile, SharedFiles, files_of, reduce_array
from arraynode.functions.packing.snapshots import ModuleSnapshots, Needs
from arraynode.functions.packing.sources import words_of
from arraynode.functions.worker import generators, unpacking
from arraynode.functions.worker.comparing import FOUND_BY_NAME, Comparison, is_open_file
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.forwarding import describe_listeners
from arraynode.functions.worker.modules import fill_hole
from arraynode.functions.worker.own_code import is_own, own_globals
from arraynode.functions.worker.pickler import (
    DEFINITIONS,
    Pickler,
    Place,
    has_identity,
    home_of,
    is_sentinel,
    place_of,
)
from arraynode.functions.worker.settings import SCALARS, Pickled
from arraynode.functions.worker.surroundings import describe_surroundings

_open_maps: dict[int, list[int]] = {}
"""For each captured generator, by id: how many open maps have it, and how many have had it since none did."""


class Packer:
    """For one map or pool. With `is_live`, each function is packed with the user's values as they are then."""

    def __init__(self, *, is_local: bool, shares_disk: bool, is_live: bool = False) -> None:
        self.files = SharedFiles(by_digest=not is_local)
        self.shares_disk, self._is_local, self._is_live = shares_disk, is_local, is_live
        self.snapshots = ModuleSnapshots(self.files, self._dump_group, self.number_of)
        self.sent: dict[str, object] = {}
        """The script's globals that every worker has from the start."""
        self._captured: dict[int, tuple[tuple[int, int], object]] = {}
        self._lock = threading.RLock()
        self._named = functools.lru_cache(1)(lambda _: own_globals(_is_worth_a_name))

    def package(self, function: object, setup: object) -> tuple[bytes, list[SharedFile]]:
        """For `Unpacker`, with the files that it names."""
        pickled = self.dump_function((function, setup))
        script = {
            name: each for name, each in vars(sys.modules["__main__"]).copy().items() if name in _OF_A_SCRIPT
        }
        package = unpacking.Package(sys.executable, sys.path, sys.argv, script, pickled)
        return pickle.dumps(package), list(files_of(pickled))

    def dump_function(self, function: object) -> Pickled:
        try:
            with self._lock:
                pickler = self._dump(
                    (function, describe_surroundings(is_local=self._is_local), describe_listeners())
                )
                pickled = pickler.finish(pickler.generators)
                self.sent = {} if self._is_live else pickler.script_globals
                return pickled
        except Exception as error:
            raise pickle.PicklingError(f"the function cannot be pickled: {describe(error)}") from error

    def dump_item(self, item: object) -> Pickled:
        with self._lock:
            pickler = self._dump(item, is_item=True)
            return pickler.finish(pickler.generators_in_globals)

    def place_of(self, value: object) -> Place | None:
        """Where an object is a global of the user's, other than as the definition of that name."""
        place = self._named((len(sys.modules), len(vars(sys.modules["__main__"])))).get(id(value))
        return place if place and getattr(sys.modules.get(place[0]), place[1], None) is value else None

    def number_of(self, generator: object) -> tuple[int, int]:
        """What workers know a captured generator by, and what tells its streams from another open map's."""
        if id(generator) not in self._captured:
            counts = _open_maps.setdefault(id(generator), [0, 0])
            self._captured[id(generator)] = (len(self._captured), counts[1]), generator
            counts[:] = counts[0] + 1, counts[1] + 1
        return self._captured[id(generator)][0]

    def close(self, drawn: Container[int] = ()) -> None:
        """Advance the generators that calls have drawn from, which are given by their numbers."""
        for key, ((number, _), generator) in self._captured.items():
            if number in drawn:
                generators.advance(generator)
            _open_maps[key][0] -= 1
            if not _open_maps[key][0]:
                del _open_maps[key]
        self._captured = {}

    def _dump(self, value: object, *, is_item: bool = False) -> "_Tracer":
        """A lambda takes only the globals that it uses, unless they cannot travel or its module does too."""
        pickler = _Tracer(self, is_item=is_item, may_detach=True)
        try:
            pickler.dump(value)
            is_whole = not any(
                name in pickler.needs.modules or name in self.snapshots.found for name in pickler.detached
            )
        except Exception:
            if is_whole := not pickler.detached:
                raise
        if not is_whole:
            (pickler := _Tracer(self, is_item=is_item)).dump(value)
        if pickler.has_needs:
            self.snapshots.cover(pickler.needs, looks_again=self._is_live)
        return pickler

    def _dump_group(
        self, values: list[Any], comparison: Comparison, installed: dict[int, str]
    ) -> tuple[Pickled, Needs]:
        pickler = _Tracer(self, copies=True)
        pickler.stand_ins = {id(each): (fill_hole, (type(each).__qualname__,)) for each in comparison.holes}
        pickler.stand_ins |= {key: (pkgutil.resolve_name, (name,)) for key, name in installed.items()}
        pickler.dump(
            [_Reduced(pickler.stand_ins[id(each)]) if id(each) in installed else each for each in values]
        )
        return pickler.finish(())._replace(modules=None), pickler.needs


_OF_A_SCRIPT = ("__file__", "__package__")


def _is_worth_a_name(value: object) -> bool:
    return type(value) not in SCALARS and has_identity(value) and not issubclass(type(value), FOUND_BY_NAME)


def _share(
    files: SharedFiles, shared: list[SharedFile], known: dict[int, Any], buffer: pickle.PickleBuffer
) -> bool:
    """Returns whether the pickle must hold the buffer itself. `known` saves a second look at one."""
    data = buffer.raw()
    if id(data.obj) not in known:
        known[id(data.obj)] = files.share(data), data
    shared += filter(None, [file := known[id(data.obj)][0]])
    return file is None


class _Reduced:
    """Stands in a pickle for a list or a dict, about which a pickler does not ask."""

    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class _Tracer(Pickler):
    """Refers to the user's modules by name, and notes which of them a worker needs.

    With `copies`, it pickles values of those modules themselves. With `probes_for`, it serves only to tell
    whether a value has changed, and leaves out the globals of functions.
    """

    def __init__(
        self,
        packer: Packer,
        *,
        is_item: bool = False,
        copies: bool = False,
        may_detach: bool = False,
        probes_for: "_Tracer | None" = None,
    ) -> None:
        self._file, self._buffers = io.BytesIO(), list[SharedFile]()
        self._known_buffers: dict[int, Any] = probes_for._known_buffers if probes_for else {}
        super().__init__(
            self._file, functools.partial(_share, packer.files, self._buffers, self._known_buffers)
        )
        self._packer, self._is_item, self._copies = packer, is_item, copies
        self._may_detach, self._is_shallow = may_detach, probes_for is not None
        self.needs, self.detached, self.stand_ins = Needs(), set[str](), dict[int, Any]()
        self.script_globals: dict[str, object] = {}
        self.generators_in_globals: list[Any] = []
        self._versions: dict[str, bytes] = {}
        self._names: set[str] = set()

    @property
    def has_needs(self) -> bool:
        return bool(self.needs.modules or self.needs.words)

    def finish(self, captured: Iterable[Any]) -> Pickled:
        packer, main = self._packer, vars(sys.modules["__main__"])
        numbered = [(packer.number_of(each), each) for each in captured]
        reads_state = not generators.READS_STATE.isdisjoint(packer.snapshots.words)
        definitions = {
            name: each for name, each in self.script_globals.items() if isinstance(each, DEFINITIONS)
        }
        self.dump(
            (numbered, reads_state, self._names, {n: e for n, e in definitions.items() if main.get(n) is e})
        )
        data = packer.files.share(self._file.getbuffer()) or self._file.getvalue()
        return Pickled(data, [*self._buffers], packer.snapshots.latest if self.has_needs else None)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if reduced := self.stand_ins.get(id(value)):
            return reduced
        if kind is CodeType:
            self.needs.words |= words_of(value)
            self.needs.modules |= {name for name, _, _ in uses_of(value).imports}
        elif kind is ModuleType and sys.modules.get(value.__name__) is value:
            self.needs.modules.add(value.__name__)
            return importlib.import_module, (value.__name__,)
        elif issubclass(kind, DEFINITIONS):
            return self._reduce_definition(value)
        elif value is sys.stdout or value is sys.stderr:
            return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
        elif reduced := self._by_name(value):
            return reduced
        elif is_open_file(value) and not (self._is_item and not value.writable()):
            raise pickle.PicklingError(
                f"an open file cannot travel: {value!r}. Open it in the call or in `setup`"
            )
        elif (numpy := sys.modules.get("numpy")) and kind in (numpy.ndarray, numpy.memmap):
            return reduce_array(numpy, value, shares_disk=self._packer.shares_disk)
        return super().reducer_override(value)

    def _by_name(self, value: object) -> Any:
        """An item is a copy, but for a sentinel."""
        if not (place := self._packer.place_of(value)):
            return None
        if place[0] == "__main__" and is_sentinel(value):
            self._names.add(":".join(place))
            return unpacking.script_sentinel, (place[1], type(value))
        is_named = place[0] != "__main__" and not self._copies and (not self._is_item or is_sentinel(value))
        return self._named(*place) if is_named else None

    def _named(self, module: str, name: str) -> Any:
        self.needs.modules |= {module} - {"__main__"}
        self.needs.words.update(name.split("."))
        return pkgutil.resolve_name, (f"{module}:{name}",)

    def _reduce_definition(self, value: Any) -> Any:
        packer, is_class = self._packer, isinstance(value, type)
        module, name = place = place_of(value) or ("", "")
        if module and not is_own(sys.modules[module]):
            return super().reducer_override(value)
        if is_class and not module:  # A factory may have made it, under another name.
            place = packer.place_of(value) or place
            module, name = place if place[0] == value.__module__ != "__main__" else ("", "")
        if module == "__main__":
            if packer.sent.get(name) is value and not self._copies:
                return self._named(module, name)
            self.script_globals |= {} if "." in name else {name: value}
            self._names |= {f"{module}:{name}"} if is_class else set()
        elif module and not (self._copies and (not is_class or packer.snapshots.is_by_value(module))):
            return self._named(module, name)
        elif module and is_class:
            cloudpickle.register_pickle_by_value(sys.modules[module])
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(sys.modules[module])
        return super().reducer_override(value) if is_class else self._copy_function(value)

    def _copy_function(self, function: Any) -> Any:
        home = home_of(function)
        if home and home != "__main__" and is_own(sys.modules[home]):
            if self._may_detach:
                self.detached.add(home)
                return self.copy_of(function)
            self.needs.modules.add(home)
        reduced = self.copy_of(function, home)
        if home != "__main__" or self._is_shallow:
            return reduced
        uses, scope = uses_of(function.__code__), function.__globals__
        used = {name: scope[name] for name in uses.globals if name in scope and name not in self._packer.sent}
        packages = tuple(f"{each.__name__}." for each in used.values() if type(each) is ModuleType)
        loaded = [name for name in list(sys.modules) if name.startswith(packages)] if packages else []
        submodules = [name for name in loaded if uses.words.issuperset(name.split(".")[1:])]
        used_globals = {name: self._script_global(name, value) for name, value in used.items()}
        parts = reduced[5], reduced[2], used_globals, submodules
        return *reduced[:2], parts, None, None, unpacking.fill_script_function

    def _script_global(self, name: str, value: object) -> tuple[bytes, object]:
        """Its version, and what to pickle for it. A worker binds the name anew if the version is new."""
        self.script_globals[name] = value
        reduced = self._by_name(value)
        if name not in self._versions:
            probe = _Tracer(self._packer, probes_for=self)
            try:
                probe.dump(None if reduced else value)
            except Exception as error:
                raise pickle.PicklingError(f"it uses {name}: {describe(error)}") from error
            self.generators_in_globals += [g for g in probe.generators if g not in self.generators_in_globals]
            contents = probe._file.getvalue() + repr([each.serial for each in probe._buffers]).encode()
            # A call must get the very generator that was loaded for it, and what a module holds by now.
            is_renewed = (
                probe.generators or reduced or (isinstance(value, DEFINITIONS) and probe.needs.modules)
            )
            self._versions[name] = os.urandom(8) if is_renewed else hashlib.sha256(contents).digest()
        return self._versions[name], _Reduced(reduced) if reduced and type(value) in (
            dict,
            list,
            set,
        ) else value
