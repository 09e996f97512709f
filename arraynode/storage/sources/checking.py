"""Compares what a result was made from with what is there now."""

import os
from collections.abc import Container, Mapping
from typing import NamedTuple

from arraynode.core.spec import ArraySpec
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.sources.named import (
    BY_VALUE,
    FUNCTION,
    INDEX,
    UNCHECKED,
    HostObserver,
    NamedPath,
    NamedSources,
    Row,
)
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.sources.observer import MadeFrom, Stamps, described
from copilot.sources.stamps import UNKNOWN, Stamp
from copilot.sources.tally import Tally

_OBSERVED = ("file:", "tree:", "word:", "program:", "variable:", "package:")


class Finding(NamedTuple):
    made_from: MadeFrom
    """The same sources with their present marks, so that a file that was only touched is read just once."""
    shared: list[str]
    inputs: list[str]
    """The changed sources of the item's own, in a user's words. `shared` has those that all items share."""
    is_of_another: bool = False
    """Whether the result belongs to another index or constant, so that it is unusable even as a stale one."""

    @property
    def is_stale(self) -> bool:
        return bool(self.shared or self.inputs)

    def count_in(self, tally: Tally, *, is_kept: bool) -> None:
        if self.is_stale:
            tally.note_stale(self.shared, self.inputs, kept=is_kept)
        else:
            tally.kept += 1
        tally.unchecked += is_kept and UNCHECKED in self.made_from.shared


class Checker:
    """Checks results for one request, and looks at each shared source once. `facts` are the present facts."""

    def __init__(
        self,
        spec: ArraySpec,
        surroundings: Surroundings,
        constants: Row,
        written: Container[str] = (),
        facts: Mapping[str, str] | None = None,
    ) -> None:
        self._named, self._observer = NamedSources(spec, surroundings), HostObserver(spec, surroundings)
        self._paths, self._written = self._named.shared(constants), written
        self._facts = {FUNCTION: task_and_prefix(spec)[0].digest, **(facts or {})}
        owned = surroundings.added_variables(spec) if surroundings.owns_variables else ()
        self._passed_over = {INDEX, UNCHECKED, *(f"variable:{name}" for name in owned)}
        self._declared = self._named.declared(self._observer)
        self._shared: dict[int, tuple[Stamps, Finding]] = {}
        self._by_value: dict[tuple[str, Stamp], Stamp | None] = {}

    def check(self, made_from: MadeFrom, index: int, row: Row | None) -> Finding:
        """Compare a result's sources with the present. `row` is needed only if it has sources of its own."""
        if id(made_from.shared) not in self._shared:
            self._shared[id(made_from.shared)] = made_from.shared, self._check_shared(made_from.shared)
        finding = self._shared[id(made_from.shared)][1]
        if made_from.shared.get(INDEX, UNKNOWN).content not in ("", str(index)):
            finding = finding._replace(shared=[*finding.shared, described(INDEX)], is_of_another=True)
        if not made_from.own:
            return finding
        paths, own, changed = self._named.own(index, row) if row else {}, dict(made_from.own), []
        for label, stamp in made_from.own.items():
            if named := paths.get(label):
                now = self._observer.confirmed(stamp, self._observer.look_at_named(named))
            else:
                now = self._confirmed(label, stamp)
            if now is None:
                changed.append(self._name_of(label, named))
            else:
                own[label] = now
        return Finding(
            MadeFrom(finding.made_from.shared, own), finding.shared, changed, finding.is_of_another
        )

    def has_written_files(self, made_from: MadeFrom, index: int, row: Row) -> bool:
        """Whether the command names a file of the item's own that exists, and that is no source."""
        paths = self._named.own(index, row, with_targets=True)
        others = (named for label, named in paths.items() if label not in made_from.own and not named.kind)
        return any(
            os.path.exists(os.path.join(self._observer.cwd, named.path)) for named in others if named.path
        )

    def _check_shared(self, stamps: Stamps) -> Finding:
        renewed, changed = dict(stamps), [label for label in self._declared if label not in stamps]
        for label, stamp in stamps.items():
            if label in self._passed_over or (stamp == UNKNOWN and label in self._written):
                continue
            if (now := self._confirmed(label, stamp)) is None:
                changed.append(label)
            else:
                renewed[label] = now
        names = [self._name_of(label, self._paths.get(label)) for label in changed]
        is_of_another = any(label.startswith("constant:") for label in changed)
        return Finding(MadeFrom(stamps if renewed == stamps else renewed, {}), names, [], is_of_another)

    def _confirmed(self, label: str, stamp: Stamp) -> Stamp | None:
        if label.startswith(_OBSERVED):
            return self._observer.confirmed_label(label, stamp)
        if not label.startswith(BY_VALUE):
            return stamp if stamp.content == self._facts.get(label) else None
        if (named := self._paths.get(label)) is None:
            return stamp  # A retry has given the map a command that no longer has this word.
        if (label, stamp) not in self._by_value:
            self._by_value[label, stamp] = self._observer.confirmed(
                stamp, self._observer.look_at_named(named)
            )
        return self._by_value[label, stamp]

    def _name_of(self, label: str, named: NamedPath | None) -> str:
        return self._observer.relative(storage.without_secrets(named.path)) if named else described(label)


def for_keeping(made_from: MadeFrom, index: int, written: Container[str]) -> MadeFrom:
    """Return the sources as kept apart from their map: with the index if it matters, and without logs."""
    shared = made_from.shared
    if shared.get(INDEX) == UNKNOWN:
        shared = {**shared, INDEX: Stamp("", str(index))}
    if any(stamp == UNKNOWN and label in written for label, stamp in shared.items()):
        shared = {label: each for label, each in shared.items() if each != UNKNOWN or label not in written}
    return made_from if shared is made_from.shared else MadeFrom(shared, made_from.own)
