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

from arraynode.functions.worker.comparing import (
    ABSENT,
    Comparison,
    names_in,
    set_value_at,
    shape_of,
    value_at,
)
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.generators import CapturedGenerator, Label, Loaded, adopt_generators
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
    """Whether the source is run. If not, the module is made of the caller's values alone."""


class Group(NamedTuple):
    """Names whose values share objects, and so are compared and replaced together."""

    places: list[Place]
    digest: bytes
    values: Pickled | str
    """A list with the value of each place, or why there is none."""
    generators: list[Label]
    is_needed: bool
    """The function is known to use one of the names, and cannot do with what an import leaves."""


class Snapshot(NamedTuple):
    sources: dict[str, ModuleSource]
    imported: list[str]
    """The modules that the caller has imported, in its order."""
    installed: list[str]
    """Objects that the modules took from installed packages, as `module:name`. They are never copied."""
    names: dict[Place, list[str]]
    """The names in each module and class."""
    shapes: dict[Place, str]
    groups: list[Group]
    script_classes: list[Pickled]
    """Classes of the script that many items need."""


_sources: dict[str, ModuleSource] = {}
_holes: list[Any] = []
"""What could not be pickled in the group that is being replaced."""


class _SentSource(SourceFileLoader):
    is_new_to_the_caller = False

    def get_data(self, path: str) -> bytes:
        return _sources[self.name].text if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        source = _sources[self.name]
        return compile(source.text if source.is_run else b"", self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        """Run a module, and undo any seeding, which would give every worker the same numbers."""
        state, numpy = random.getstate(), sys.modules.get("numpy.random")
        numpy_state = numpy and numpy.get_state(legacy=False)
        super().exec_module(module)
        random.setstate(state)
        if numpy:
            numpy.set_state(numpy_state)
        elif "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        if self.is_new_to_the_caller:
            adopt_generators(vars(module).values())


class OwnModules:
    """An import finder for the user's modules that were sent. `load` unpickles their values."""

    def __init__(self, load: Callable[[Pickled], Loaded]) -> None:
        self._load = load
        self._imported: list[str] = []
        self._digests: dict[Place, bytes] = {}
        """Digests of the caller's last values. While a digest holds, its name keeps what calls made of it."""
        self._names: dict[Place, list[str]] = {}
        """What the caller last had in each module and class."""
        self._script_classes_loaded = 0
        self.generators: dict[int, CapturedGenerator] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := _sources.get(name)) is None:
            return None
        loader = _SentSource(name, source.file or "")
        loader.is_new_to_the_caller = name not in self._imported
        spec = ModuleSpec(name, loader, origin=source.file)
        spec.submodule_search_locations, spec.has_location = source.folders, source.file is not None
        return spec

    def follow(self, snapshot: Snapshot) -> None:
        _sources.update(snapshot.sources)
        self._imported = snapshot.imported
        for name in snapshot.imported:
            # A module is sent in case the function needs it. A real use raises the error again.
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
        for owner, names in snapshot.names.items():
            if owner[0] in sys.modules and names != self._names.get(owner):
                self._settle_names(owner, names, snapshot.shapes.get(owner))
        for pickled in snapshot.script_classes[self._script_classes_loaded :]:
            self._take(pickled)
            self._script_classes_loaded += 1

    def _take(self, pickled: Pickled) -> Any:
        loaded = self._load(pickled)
        self.generators |= {each.number: each for each in loaded.generators}
        return loaded.value

    def _settle(self, group: Group, by_name: set[int]) -> None:
        ours = Comparison.of(list(map(value_at, group.places)), by_name)
        _holes[:] = ours.holes
        if ours.digest == group.digest or not self._replace(group):
            for label, generator in zip(group.generators, ours.generators, strict=False):
                self.generators[label.number] = CapturedGenerator(label, generator)

    def _replace(self, group: Group) -> bool:
        """Give a group's names the caller's values, and return whether that worked."""
        if isinstance(group.values, str):
            return _give_up(group, group.values)
        try:
            values = self._take(group.values)
        except _UnfilledHole as error:
            return _give_up(group, f"cannot be pickled, as it holds a {error}")
        except Exception as error:
            return _give_up(group, f"cannot be unpickled ({describe(error)})")
        for place, value in zip(group.places, values, strict=True):
            set_value_at(place, value)
        return True

    def _settle_names(self, place: Place, names: list[str], shape: str | None) -> None:
        """Remove what the caller has removed. A class that has another shape here cannot be mended."""
        if (owner := value_at(place)) is not ABSENT:
            for name in set(self._names.get(place) or names_in(owner)).difference(names):
                with suppress(AttributeError):
                    delattr(owner, name)
        if shape and (owner is ABSENT or shape_of(owner) != shape):
            problem = f"an import gives the class {'.'.join(place)} other bases, fields or defaults"
            raise ImportError(f"{problem}: if its file was edited, reload its module")
        self._names[place] = names


def _give_up(group: Group, why: str) -> bool:
    problem = f"{'.'.join(group.places[0])} {why}"
    if group.is_needed:
        raise ImportError(f"{problem}, and an import gives another value: make it in `setup`") from None
    warnings.warn(f"{problem}, so workers have it as an import leaves it", RuntimeWarning, 1)
    return False


class _UnfilledHole(Exception):
    """An import has built no object of this type."""


def fill_hole(kind: str) -> object:
    """Return an imported object in place of an unpicklable one. The caller's pickles call this."""
    for position, hole in enumerate(_holes):
        if type(hole).__qualname__ == kind:
            return _holes.pop(position)
    if kind not in _LOCKS:
        raise _UnfilledHole(kind)
    return _LOCKS[kind]()
