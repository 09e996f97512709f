"""Describes the user's own modules as they are in memory, for `worker/modules.py` to compare with."""

import pickle
import pkgutil
import sys
import uuid
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from arraynode.functions.packing.buffers import SharedFile, files_of
from arraynode.functions.packing.sources import words_of
from arraynode.functions.packing.tracer import Destination, Tracer
from arraynode.functions.worker.comparing import (
    Comparison,
    generated_defaults,
    names_in,
    reduce_hole,
    shape_of,
    value_at,
)
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.generators import Label
from arraynode.functions.worker.modules import Group, Snapshot, fill_hole
from arraynode.functions.worker.pickler import Place, has_identity
from arraynode.functions.worker.settings import SCALARS, Pickled

MOST_BUILT_BYTES = 64 << 20
"""The largest value that is sent although the module's import builds it."""
_READS_ANY_NAME = {"getattr", "vars", "globals", "eval", "__dict__"}


class _Values:
    """What some places held when a snapshot was taken."""

    def __init__(self, places: list[Place], installed: dict[int, str]) -> None:
        self.places, self._installed = places, installed
        self.values = list(map(value_at, places))
        self.comparison = Comparison.of(self.values, installed)
        self.words = {name.partition(".")[0] for _, name in places}
        """The names of which code must have at least one in order to use any of the places."""
        self._stateless = self.values[0] if len(places) == 1 and _is_stateless(self.values[0]) else self

    def have_changed(self) -> bool:
        if value_at(self.places[0]) is self._stateless and _is_stateless(self._stateless):
            return False
        now = Comparison.of(list(map(value_at, self.places)), self._installed)
        return now.digest != self.comparison.digest


def _is_stateless(value: Any) -> bool:
    if type(value) is FunctionType:
        return not (value.__defaults__ or value.__kwdefaults__ or value.__closure__ or vars(value))
    return type(value) in SCALARS or type(value) is ModuleType


class ModuleSnapshots:
    """Keeps one snapshot, and takes another when more is needed, or when a value in use has changed."""

    def __init__(
        self,
        destination: Destination,
        dump: Callable[[list[Any], dict[int, Any]], tuple[Pickled, Tracer]],
        label_of: Callable[[Any], Label],
    ) -> None:
        self._destination, self._sources = destination, destination.sources
        self._dump, self._label_of = dump, label_of
        self._snapshot = Snapshot({}, [], [], {}, {}, [], [])
        self._installed: dict[int, str] = {}
        self._watched: list[_Values] = []
        self._sizes: list[tuple[Any, int]] = []
        self._unwatched_words: set[str] = set()
        self.has_setup = False
        self.latest: tuple[str, SharedFile] | None = None
        self.words: set[str] = set()
        """The names and strings of all the code that the functions can reach."""

    def cover(self, modules: set[str], words: set[str]) -> None:
        """Make `latest` serve a pickle that refers to these modules, and whose code has these words."""
        self.words |= words
        self._sources.add(modules, words)
        if words & self._unwatched_words:
            self._take()
        # The values in a snapshot may refer to further modules.
        while len(self._snapshot.sources) < len(self._sources.found):
            self._take()

    def add_script_classes(self, classes: Pickled) -> None:
        self._snapshot.script_classes.append(classes)
        self._publish()

    def renew(self) -> bool:
        """Take another snapshot if the caller has changed something in use, and return whether it has."""
        has_changed = (
            len(self._snapshot.imported) != len(self._sources.found.keys() & sys.modules.keys())
            or any(len(vars(owner)) != size for owner, size in self._sizes)
            or any(each.have_changed() for each in self._watched)
        )
        if has_changed:
            self._take()
        return has_changed

    def _take(self) -> None:
        sources = {name: each.sent for name, each in self._sources.found.items()}
        imported = [name for name in sys.modules.copy() if name in sources]
        self._installed = dict(self._taken_from_installed())
        installed, script_classes = list(self._installed.values()), self._snapshot.script_classes
        snapshot = self._snapshot = Snapshot(sources, imported, installed, {}, {}, [], script_classes)
        joined = self._joined([place for name in imported for place in self._places_in((name, ""))])
        unreached = self._unreached(joined)
        reads_any_name = bool(self.words & _READS_ANY_NAME)
        self._watched, self._unwatched_words = [], set() if reads_any_name else set(_READS_ANY_NAME)
        for each in joined:
            group, watched = self._group(each, is_reached=each not in unreached)
            snapshot.groups.append(group)
            if each in unreached:
                self._unwatched_words |= each.words
            if reads_any_name or each not in unreached:
                self._watched.append(watched)
        self._sizes = [(owner, len(vars(owner))) for owner in map(value_at, snapshot.names)]
        self._publish()

    def _publish(self) -> None:
        snapshot = self._snapshot
        file = self._destination.files.share(memoryview(pickle.dumps(snapshot)), must=True)
        assert file is not None
        pickles = *(group.values for group in snapshot.groups), *snapshot.script_classes
        file.needs = [each for pickled in pickles for each in files_of(pickled)]
        self.latest = uuid.uuid4().hex, file

    def _taken_from_installed(self) -> Iterator[tuple[int, str]]:
        """Yield the id and name of each object that a module may have imported from an installed package."""
        found = self._sources.found
        for source in found.values():
            for home in sorted(source.outline.imports_from):
                if home in sys.modules and home not in found and home != "__main__":
                    for name, value in vars(sys.modules[home]).copy().items():
                        if name in source.outline.words and has_identity(value) and not callable(value):
                            yield id(value), f"{home}:{name}"

    def _places_in(self, owner: Place) -> Iterator[Place]:
        """Yield the names in a module or a class, with each class's attributes in place of the class."""
        module, prefix = owner
        self._snapshot.names[owner] = names_in(value_at(owner))
        for name in self._snapshot.names[owner]:
            value = value_at(place := (module, f"{prefix}.{name}" if prefix else name))
            if issubclass(type(value), type) and self._destination.place_of_imported(value) == place:
                self._snapshot.shapes[place] = shape_of(value)
                yield from self._places_in(place)
                yield from ((module, f"{place[1]}.{each}") for each in generated_defaults(value))
            else:
                yield place

    def _joined(self, places: list[Place]) -> list[_Values]:
        """Group the places so that no two groups share an object."""
        alone = {place: _Values([place], self._installed) for place in places}
        group_of = {place: [place] for place in places}
        first_holder: dict[int, Place] = {}
        for place in places:
            for key in alone[place].comparison.objects:
                ours, theirs = group_of[place], group_of[first_holder.setdefault(key, place)]
                if ours is not theirs:
                    theirs += ours
                    group_of |= dict.fromkeys(ours, theirs)
        groups = [group for place, group in group_of.items() if group[0] == place]
        return [alone[group[0]] if len(group) == 1 else _Values(group, self._installed) for group in groups]

    def _unreached(self, joined: list[_Values]) -> set[_Values]:
        """Return the groups that no reachable code names, and add the reachable code's words to `words`."""
        unreached = set(joined)
        while reached := [each for each in unreached if not each.words.isdisjoint(self.words)]:
            unreached.difference_update(reached)
            for each in reached:
                self.words.update(*map(words_of, each.comparison.code))
                for kind in each.comparison.classes:
                    self.words.update(base.__qualname__.partition(".")[0] for base in kind.__mro__)
        return unreached

    def _group(self, held: _Values, *, is_reached: bool) -> tuple[Group, _Values]:
        """Return the group to send, and what to watch: its values, and the script's globals that they use."""
        comparison, found = held.comparison, self._sources.found
        is_built = any(name in found[module].built for module, name in held.places)
        is_rebound = any(name in found[module].outline.rebound for module, name in held.places)
        values: Pickled | str = "is too large to send"
        watched = held
        if comparison.size <= MOST_BUILT_BYTES or not is_built:
            stand_ins: dict[int, Any] = {
                key: (pkgutil.resolve_name, (self._installed[key],)) for key in comparison.named
            }
            stand_ins |= {id(each): reduce_hole(each, fill_hole) for each in comparison.holes}
            try:
                values, tracer = self._dump(held.values, stand_ins)
            except Exception as error:
                values = f"cannot be pickled ({describe(error)})"
            else:
                self._sources.add(tracer.modules, tracer.words)
                if of_script := [("__main__", name) for name in tracer.script_globals]:
                    watched = _Values(held.places + of_script, self._installed)
        labels = list(map(self._label_of, comparison.generators))
        # A setup or a function may set the name anew.
        is_needed = is_reached and not (is_rebound or self.has_setup)
        return Group(held.places, watched.comparison.digest, values, labels, is_needed), watched
