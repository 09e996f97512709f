"""Describes the user's own modules as they are in memory, for `worker/modules.py` to compare with."""

import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from arraynode.functions.packing.buffers import SharedFile, SharedFiles, files_of
from arraynode.functions.packing.sources import OwnSources, words_of
from arraynode.functions.worker.comparing import Comparison, attributes_of, shape_of, value_at
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.modules import Group, Snapshot
from arraynode.functions.worker.pickler import Place, has_identity, place_of
from arraynode.functions.worker.settings import Pickled

MOST_BUILT_BYTES = 64 << 20
"""A larger value is not sent if the module's import builds it."""
_SET_BY_PYTHON = {
    *(
        "__builtins__",
        "__cached__",
        "__file__",
        "__loader__",
        "__path__",
        "__spec__",
        "__package__",
        "__name__",
    ),
    *("__annotations__", "__annotate__", "__conditional_annotations__", "__warningregistry__"),
}
_READS_ANY_NAME = {"getattr", "vars", "globals", "eval", "__dict__"}


@dataclass
class Needs:
    """What a pickle refers to."""

    modules: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)


DumpGroup = Callable[[list[Any], Comparison, dict[int, str]], tuple[Pickled, Needs]]


class ModuleSnapshots:
    """Keeps one snapshot, and takes another when more is needed, or when a value in use has changed."""

    def __init__(
        self, files: SharedFiles, dump: DumpGroup, number_of: Callable[[Any], tuple[int, int]]
    ) -> None:
        self._files, self._dump, self._number_of = files, dump, number_of
        self._sources = OwnSources()
        self.found = self._sources.found
        self._installed: dict[int, str] = {}
        self._watched: list[tuple[list[Place], list[Any], Comparison]] = []
        self._sizes: list[tuple[Any, int]] = []
        self._imported: set[str] = set()
        self._covered = 0
        self._unreached: set[str] = set()
        self.latest: tuple[str, SharedFile] | None = None
        self.words: set[str] = set()
        """Those of all the code that the functions can reach."""

    def cover(self, needs: Needs, *, looks_again: bool) -> None:
        self.words |= needs.words
        self._sources.add(needs.modules, needs.words)
        is_outdated = needs.words & self._unreached or (looks_again and self._has_changed())
        while is_outdated or self._covered < len(self.found):
            is_outdated, self._covered = False, 0
            more = self._take()
            self._covered = len(self.found)
            self._sources.add(more.modules, more.words)

    def is_by_value(self, module: str) -> bool:
        """Whether workers do not run the module's source, so that its classes must be copied."""
        return module in self.found and not self.found[module].sent.is_run

    def _has_changed(self) -> bool:
        if self._imported != self.found.keys() & sys.modules.keys():
            return True
        if any(len(vars(owner)) != size for owner, size in self._sizes):
            return True
        for places, values, then in self._watched:
            now = [value_at(place) for place in places]
            is_bare_code = type(now[0]) is FunctionType and not (now[0].__defaults__ or now[0].__closure__)
            if (
                not (is_bare_code and now == values)
                and Comparison.of(now, self._installed).digest != then.digest
            ):
                return True
        return False

    def _take(self) -> Needs:
        """Returns what the values refer to, which the snapshot has to cover as well."""
        more, found = Needs(), self.found.copy()
        imported = [name for name in sys.modules.copy() if name in found]
        self._imported = set(imported)
        self._installed = {
            id(value): f"{home}:{name}"
            for source in found.values()
            for home in sorted(source.imports_from & sys.modules.keys() - found.keys() - {"__main__"})
            for name, value in vars(sys.modules[home]).copy().items()
            if name in source.words and has_identity(value) and not callable(value)
        }
        classes: dict[Place, tuple[str, list[str]]] = {}
        joined = self._joined([place for name in imported for place in self._places_in(name, classes)])
        reached = self._reached(joined)
        groups = [self._group(places, each, id(each) in reached, more) for places, each in joined]
        watches_all = self.words & _READS_ANY_NAME
        self._watched = [
            (p, list(map(value_at, p)), each) for p, each in joined if watches_all or id(each) in reached
        ]
        self._sizes = [
            (each, len(vars(each))) for each in (*map(sys.modules.get, imported), *map(value_at, classes))
        ]
        self._unreached = {n.partition(".")[0] for p, each in joined if id(each) not in reached for _, n in p}
        self._unreached |= set() if watches_all else _READS_ANY_NAME
        sources = {name: each.sent for name, each in found.items()}
        data = pickle.dumps(Snapshot(sources, imported, list(self._installed.values()), classes, groups))
        file = self._files.share(memoryview(data), must=True)
        assert file is not None
        file.needs = [each for group in groups for each in files_of(group.values)]
        self.latest = uuid.uuid4().hex, file
        return more

    def _places_in(self, module: str, classes: dict[Place, tuple[str, list[str]]]) -> Iterator[Place]:
        """Its globals, with the attributes of each of its classes in place of that class."""
        scope, is_run = vars(sys.modules[module]).copy(), self.found[module].sent.is_run
        names = [name for name in scope if name not in _SET_BY_PYTHON]
        for name in names:
            value = value_at(place := (module, name))
            if is_run and issubclass(type(value), type) and place_of(value) == place:
                classes[place] = shape_of(value), attributes_of(value)
                names += [f"{name}.{each}" for each in classes[place][1]]
            elif value is not sys.modules.get(f"{module}.{name}", self):  # An import binds a submodule.
                yield place

    def _joined(self, places: list[Place]) -> list[tuple[list[Place], Comparison]]:
        """The places in groups that share no object."""
        alone = {place: Comparison.of([value_at(place)], self._installed) for place in places}
        groups, holders = {place: [place] for place in places}, dict[int, Place]()
        for place, comparison in alone.items():
            for other in {holders.setdefault(each, place) for each in comparison.objects}:
                if (ours := groups[place]) is not (theirs := groups[other]):
                    theirs += ours
                    groups |= dict.fromkeys(ours, theirs)
        return [
            (each, Comparison.of(list(map(value_at, each)), self._installed) if each[1:] else alone[each[0]])
            for each in {id(each): each for each in groups.values()}.values()
        ]

    def _reached(self, joined: list[tuple[list[Place], Comparison]]) -> set[int]:
        """The ids of the comparisons whose names the functions' code has among its words, directly or not."""
        reached: set[int] = set()
        while new := [
            each
            for places, each in joined
            if id(each) not in reached and any(name.partition(".")[0] in self.words for _, name in places)
        ]:
            reached.update(map(id, new))
            for each in new:
                self.words.update(*map(words_of, each.code))
                kinds = (kind for one in each.definitions for kind in getattr(one, "__mro__", ()))
                self.words.update(kind.__qualname__.partition(".")[0] for kind in kinds)
        return reached

    def _group(self, places: list[Place], comparison: Comparison, is_reached: bool, more: Needs) -> Group:
        sources = [(self.found[module], name) for module, name in places]
        values: Pickled | str = "is too large to send"
        if comparison.size <= MOST_BUILT_BYTES or not any(s.sent.is_run and n in s.built for s, n in sources):
            try:
                values, needs = self._dump(list(map(value_at, places)), comparison, self._installed)
                more.modules |= needs.modules
                more.words |= needs.words
            except Exception as error:
                values = f"cannot be pickled ({describe(error)})"
        is_needed = is_reached and not any(name in source.rebound for source, name in sources)
        return Group(
            tuple(places),
            comparison.digest,
            values,
            list(map(self._number_of, comparison.generators)),
            is_needed,
        )
