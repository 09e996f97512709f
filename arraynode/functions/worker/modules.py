"""Gives a worker the user's own modules as the caller has them.

It imports each from the source that was sent, and compares what that built with the caller's memory. A name
is bound anew only where the two differ, so a module that the caller has not changed is just what its import
leaves.
"""

import importlib
import pkgutil
import random
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from arraynode.functions.worker.comparing import ABSENT, Comparison, attributes_of, shape_of, value_at
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.generators import CapturedGenerator
from arraynode.functions.worker.pickler import Place
from arraynode.functions.worker.settings import Pickled

_LOCKS: dict[str, Callable[[], object]] = {
    type(make()).__qualname__: make for make in (threading.Lock, threading.RLock)
}


class ModuleSource(NamedTuple):
    file: str | None
    folders: list[str] | None
    """A package's `__path__`."""
    text: bytes
    is_run: bool
    """If not, the module is made of the caller's values alone."""


class Group(NamedTuple):
    """Names whose values share objects, and so are compared and replaced together."""

    places: tuple[Place, ...]
    digest: bytes
    values: Pickled | str
    """A list with the value of each place, or why there is none."""
    generators: list[tuple[int, int]]
    is_needed: bool
    """The function is known to use one of the names, and cannot do with what an import leaves."""


class Snapshot(NamedTuple):
    sources: dict[str, ModuleSource]
    imported: list[str]
    """Those that the caller has imported, in its order."""
    installed: list[str]
    """Objects that the modules took from installed packages, as `module:name`. They are never copied."""
    classes: dict[Place, tuple[str, list[str]]]
    """The shape and the attributes of each class."""
    groups: list[Group]


_sources: dict[str, ModuleSource] = {}
_holes: list[Any] = []
"""What could not be pickled in the group that is being replaced."""


class _SentSource(SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        return _sources[self.name].text if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        source = _sources[self.name]
        return compile(source.text if source.is_run else b"", self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        """A module that seeds at import would give every worker the same numbers, so that is undone."""
        state, numpy = random.getstate(), sys.modules.get("numpy.random")
        numpy_state = numpy and numpy.get_state(legacy=False)
        super().exec_module(module)
        random.setstate(state)
        if numpy:
            numpy.set_state(numpy_state)
        elif "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()


class OwnModules:
    """A finder of modules. `load` unpickles."""

    def __init__(self, load: Callable[[Pickled], Any]) -> None:
        self._load = load
        self._digests: dict[Place, bytes | str] = {}
        """Of what the caller last had. While that stays the same, a name keeps what calls made of it."""
        self.generators: dict[int, CapturedGenerator] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := _sources.get(name)) is None:
            return None
        spec = ModuleSpec(name, _SentSource(name, source.file or ""), origin=source.file)
        spec.submodule_search_locations, spec.has_location = source.folders, source.file is not None
        return spec

    def follow(self, snapshot: Snapshot) -> None:
        _sources.update(snapshot.sources)
        for name in snapshot.imported:
            # A module is sent if the function may need it. One that it does need raises again when it is used.
            with suppress(ImportError):
                importlib.import_module(name)
        by_name = set()
        for name in snapshot.installed:
            with suppress(ImportError, AttributeError):
                by_name.add(id(pkgutil.resolve_name(name)))
        for group in snapshot.groups:
            is_new = any(self._digests.get(place) != group.digest for place in group.places)
            if is_new and all(module in sys.modules for module, _ in group.places):
                self._settle(group, by_name)
                self._digests |= dict.fromkeys(group.places, group.digest)
        for place, (shape, attributes) in snapshot.classes.items():
            if place[0] in sys.modules and self._digests.get(place) != (now := repr((shape, attributes))):
                _settle_class(place, shape, attributes)
                self._digests[place] = now

    def _settle(self, group: Group, by_name: set[int]) -> None:
        ours = Comparison.of([value_at(place) for place in group.places], by_name)
        if ours.digest != group.digest:
            _holes[:] = ours.holes
            try:
                if isinstance(group.values, str):
                    raise ValueError(group.values)
                values = self._load(group.values)
            except Exception as error:
                why = str(error) if type(error) is ValueError else f"cannot be unpickled ({describe(error)})"
                problem = f"{'.'.join(group.places[0])} {why}"
                if group.is_needed:
                    raise ImportError(
                        f"{problem}, and an import gives another value: make it in `setup`"
                    ) from None
                warnings.warn(f"{problem}, so workers have it as an import leaves it", RuntimeWarning, 1)
                return
            for (module, name), value in zip(group.places, values, strict=True):
                owner, _, last = name.rpartition(".")
                setattr(value_at((module, owner)) if owner else sys.modules[module], last, value)
            ours = Comparison.of(values, by_name) if group.generators else ours
        for number, generator in zip(group.generators, ours.generators, strict=False):
            self.generators[number[0]] = CapturedGenerator(number, generator)


def _settle_class(place: Place, shape: str, attributes: list[str]) -> None:
    kind = value_at(place)
    for name in set(attributes_of(kind) if kind is not ABSENT else ()).difference(attributes):
        delattr(kind, name)
    if kind is ABSENT or shape_of(kind) != shape:
        raise ImportError(f"the class {'.'.join(place)} was edited after it was imported: reload its module")


def fill_hole(kind: str) -> object:
    """The caller's pickles call this. What cannot be pickled is taken from the value that the import built."""
    for position, hole in enumerate(_holes):
        if type(hole).__qualname__ == kind:
            return _holes.pop(position)
    if kind not in _LOCKS:
        raise ValueError(f"cannot be pickled, as it holds a {kind}")
    return _LOCKS[kind]()
