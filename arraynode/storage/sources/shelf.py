"""The results that a map's earlier tables have left under its prefix, found by their items.

A request that brings a map up to date writes `shelf.json` into the folder of the new claim, before it saves
the new generation. A result stays where it was made, at its *home*. If its item now has another index, a
commit there points to that home.
"""

import hashlib
import json
import logging
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from attrs import Factory, define

from arraynode.core.jobs import Attempt
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.sources.checking import Checker, Finding
from arraynode.storage.sources.named import Row, depends_on_index
from arraynode.storage.sources.pages import DAMAGE, SharedStamps, read_sealed, write_sealed
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.formats import layout
from copilot.formats.types import ValueType
from copilot.formats.values import map_files
from copilot.sources.observer import MadeFrom, stamps_from_json
from copilot.sources.stamps import UNKNOWN
from copilot.sources.tally import Tally

log = logging.getLogger(__name__)

_VERSIONS = 16
"""The most results of equal items that are tried for an item that has none at home."""


class Shelved(NamedTuple):
    item: str
    """The name that `ItemNames` gives the result's item."""
    home: Attempt
    last_index: int
    """The result's index in the last table that had it."""
    age: int
    """How many tables have come and gone since the last table that had the result."""
    is_superseded: bool
    """Whether the result's item has run again since."""
    generation: int
    is_cached: bool
    made_from: MadeFrom


class ItemNames:
    """Gives equal items the same name. Paths in `cwd` count as relative, so that a project can be moved."""

    def __init__(self, spec: ArraySpec, surroundings: Surroundings, cwd: str) -> None:
        task, _ = task_and_prefix(spec)
        self._types = dict(sorted(task.signature.inputs.items()))
        self._mapped = {name: kind for name, kind in self._types.items() if name not in task.constants}
        self._has_index, self._cwd = depends_on_index(spec, surroundings), f"{cwd}/"

    def of(self, index: int, row: Row) -> str:
        return self._digest(row, self._mapped, index if self._has_index else None)

    def facts_of(self, constants: Row) -> dict[str, str]:
        """Return a fact for each constant. Only an upstream's output can differ from table to table."""
        return {
            f"constant:the constant {name}": self._digest(constants, {name: self._types[name]})
            for name in constants
        }

    def _digest(self, values: Row, types: Mapping[str, ValueType], index: int | None = None) -> str:
        plain = [map_files(values[name], kind, self._relative) for name, kind in types.items()]
        return hashlib.sha256(json.dumps([index, plain]).encode()).hexdigest()[:32]

    def _relative(self, path: str, _kind: str) -> str:
        return path.removeprefix(self._cwd)


@define
class Shelf:
    results: list[Shelved] = Factory(list)
    """The shelved results, the newest first."""
    first_attempts: list[int] = Factory(list)
    """By index, the first number that no attempt has had."""
    first_attempt_beyond: int = 0
    garbage: list[Attempt] = Factory(list)
    """The attempts that nothing needs any more."""
    written: list[str] = Factory(list)
    keeps_stale: bool = False
    is_lost: bool = False

    @classmethod
    def read(cls, prefix: str, status: Status) -> Self:
        """Read the shelf of the status's table. If it is lost, all items run again under unused numbers."""
        if not status.renewal:
            return cls()
        try:
            stored = read_sealed(_url(prefix, status.renewal))
            shared = list(map(stamps_from_json, stored["shared"]))
            results = [
                Shelved(item, Attempt(*home), *rest, MadeFrom(shared[number], stamps_from_json(own)))  # type: ignore[call-arg]
                for item, home, *rest, number, own in stored["results"]
            ]
            garbage = [Attempt(*each) for each in stored["garbage"]]
            numbers = stored["first_attempts"], stored["first_attempt_beyond"]
            return cls(results, *numbers, garbage, stored["written"], stored["keeps_stale"])
        except (*DAMAGE, FileNotFoundError) as error:
            log.warning("the earlier results of the map %s cannot be kept: %s", status.uid, error)
            return cls(first_attempt_beyond=int(status.renewal.partition("-")[0]), is_lost=True)

    def write(self, prefix: str) -> str:
        """Store the shelf and return the renewal's name. In case the shelf is lost, the name begins with an
        unused attempt number.
        """
        unused = max([self.first_attempt_beyond, *self.first_attempts])
        renewal, shared = f"{unused}-{os.urandom(6).hex()}", SharedStamps()
        results = [
            (*each[:-1], shared.number_of(each.made_from.shared), each.made_from.own) for each in self.results
        ]
        document = {
            "shared": shared.sets,
            "results": results,
            "garbage": self.garbage,
            "written": self.written,
        }
        document |= {"first_attempts": self.first_attempts, "first_attempt_beyond": self.first_attempt_beyond}
        write_sealed(_url(prefix, renewal), document | {"keeps_stale": self.keeps_stale})
        return renewal

    def changed_under_attempts(self) -> set[str]:
        """Return the labels of the shared sources that changed during attempts of the previous table."""
        sets = {id(each.made_from.shared): each.made_from.shared for each in self.results if not each.age}
        return {label for shared in sets.values() for label, stamp in shared.items() if stamp == UNKNOWN}

    def first_attempt(self, index: int) -> int:
        return self.first_attempts[index] if index < len(self.first_attempts) else self.first_attempt_beyond


class Matching:
    """Gives each item a result of an equal item, and no result twice. Results of its own index come first."""

    def __init__(self, shelf: Shelf) -> None:
        self._keeps_stale = shelf.keeps_stale
        self._at_home: defaultdict[tuple[str, int], list[Shelved]] = defaultdict(list)
        self._anywhere: defaultdict[str, deque[Shelved]] = defaultdict(deque)
        for each in shelf.results:
            self._at_home[each.item, each.home.index].append(each)
            self._anywhere[each.item].append(each)
        self._taken: dict[Attempt, int] = {}

    def take(self, item: str, index: int, row: Row, checker: Checker, tally: Tally) -> Shelved | None:
        stale: list[tuple[Shelved, Finding]] = []
        for each in self._candidates(item, index):
            # A later attempt has overwritten the files that this result left outside the prefix.
            if each.is_superseded and checker.has_written_files(each.made_from, index, row):
                continue
            if not (finding := checker.check(each.made_from, index, row)).is_stale:
                return self._give(each, index, finding, tally)
            stale.append((each, finding))
        stale.sort(key=lambda pair: pair[0].age)
        for each, finding in stale if self._keeps_stale else ():
            if not finding.is_of_another:
                return self._give(each, index, finding, tally)
        if stale:
            stale[0][1].count_in(tally, is_kept=False)
        else:
            tally.new += 1
        return None

    def _candidates(self, item: str, index: int) -> Iterator[Shelved]:
        """Yield the results that an item may take, including any that it took in an earlier look-up."""
        at_home, anywhere = self._at_home.get((item, index), []), self._anywhere.get(item, deque())
        yield from (each for each in at_home if self._taken.get(each.home, index) == index)
        while len(anywhere) > _VERSIONS and self._taken.get(anywhere[0].home, index) != index:
            anywhere.popleft()
        others = (each for each in anywhere if self._taken.get(each.home, index) == index)
        # Many equal items must not each go through all the others' stale results.
        for each, _ in zip(others, range(_VERSIONS), strict=False):
            if each not in at_home:
                yield each

    def _give(self, shelved: Shelved, index: int, finding: Finding, tally: Tally) -> Shelved:
        self._taken[shelved.home] = index
        finding.count_in(tally, is_kept=True)
        return shelved._replace(made_from=finding.made_from)


def _url(prefix: str, renewal: str) -> str:
    return storage.join(layout.sources_folder(prefix, renewal), "shelf.json")
