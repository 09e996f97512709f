"""Decides, once an attempt has succeeded, which state of each source that attempt saw.

A source whose mark is as it was before the attempt needs no more proof. Otherwise the file's time of change
is set against the time that the attempt ran. Where that leaves a doubt, the stamp is `UNKNOWN`, and the
result counts as stale.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from arraynode.storage.sources.named import HostObserver, NamedPath
from arraynode.storage.sources.pages import OwnMarks
from arraynode.storage.surroundings import Surroundings
from copilot.formats.records import Span
from copilot.sources.observer import Stamps
from copilot.sources.stamps import ABSENT, UNKNOWN, Sighting, Stamp, lines_added

_TICK_SECONDS = 0.02
_SKEW_SECONDS = 2.0
"""How far the clocks of a cluster's nodes and of their file server are taken to differ."""
_NEVER_WRITTEN = re.compile(r"program:|tree:|.*\.(awk|bash|jl|js|lua|m|pl|py|[rR]|rb|sed|sh|sql|zsh)$")

SpanOf = Callable[[], Span | None]
"""A function that reads an attempt's span from its record, which is needed only if a source has changed."""


class Writes:
    """Tells a file that every task writes, such as a log or a database, from one that the user has edited.

    A file counts as written only if it changed during every attempt. One change is no proof: the file must
    have gained a line for each of several attempts, or have changed again, or be among the `suspects`, which
    also changed during attempts of the previous generation.
    """

    def __init__(self, written: set[str]) -> None:
        self.written, self.suspects = written, set[str]()
        self._steady: set[str] = set()
        self._lines: defaultdict[str, dict[str, int]] = defaultdict(dict)
        """By label and by mark, the lines that the file had gained."""
        self._attempts: Counter[str] = Counter()

    def note_steady(self, label: str) -> None:
        self._steady.add(label)
        self.written.discard(label)

    def note_change(self, label: str, before: Stamp, now: Sighting) -> None:
        if label in self._steady or label in self.written or _NEVER_WRITTEN.match(label):
            return
        if now.mark not in (lines := self._lines[label]):
            lines[now.mark] = lines_added(before, now)
        self._attempts[label] += 1
        if len(lines) > 1 or lines[now.mark] >= self._attempts[label] > 1 or label in self.suspects:
            self.written.add(label)


class Settling:
    """One look at the shared sources, which must come after the attempts that it settles have ended."""

    def __init__(
        self, observer: HostObserver, surroundings: Surroundings, paths: dict[str, NamedPath], writes: Writes
    ) -> None:
        self._observer, self._paths, self._writes = observer, paths, writes
        self._sees_same_file = not surroundings.needs_uploads
        self._skew = _SKEW_SECONDS if surroundings.outlives_host else 0.0
        self._sightings: dict[str, Sighting] = {}
        self._changed: dict[int, tuple[Stamps, list[str]]] = {}

    def shared(self, before: Stamps, span_of: SpanOf) -> Stamps:
        """Return the shared stamps that the attempt saw. If none has changed, return `before` itself."""
        if id(before) not in self._changed:
            self._changed[id(before)] = before, list(self._changed_among(before))
        if not (labels := self._changed[id(before)][1]):
            return before
        stamps, span = dict(before), span_of()
        for label in labels:
            named = self._paths.get(label) or NamedPath(self._observer.path_of(label))
            if self._was_so_from_start(named, now := self._sightings[label], span):
                stamps[label] = self._observer.with_content(now)
                self._writes.note_steady(label)
            else:
                stamps[label] = UNKNOWN
                self._writes.note_change(label, before[label], now)
        return stamps

    def own(self, marks: OwnMarks, span_of: SpanOf, count_marks: Callable[[], Counter[str]]) -> Stamps:
        """Return the stamps of an item's own files. A file that the attempt edited or removed is stamped as
        it was left, unless other items name that file too.
        """
        stamps = {}
        for label, (named, mark) in marks.items():
            now = self._observer.look_at_named(named)
            is_known = now.mark == mark or self._was_so_from_start(named, now, span_of())
            is_known = is_known or (count_marks()[mark] <= 1 and self._was_left_so(now, span_of()))
            stamps[label] = self._observer.with_content(now) if mark and is_known else UNKNOWN
        return stamps

    def _changed_among(self, before: Stamps) -> Iterable[str]:
        for label, stamp in before.items():
            if not stamp.mark:  # Only a file has a mark.
                continue
            if label not in self._sightings:
                named, observer = self._paths.get(label), self._observer
                self._sightings[label] = observer.look_at_named(named) if named else observer.look(label)
            if self._sightings[label].mark == stamp.mark:
                self._writes.note_steady(label)
            else:
                yield label

    def _was_so_from_start(self, named: NamedPath, now: Sighting, span: Span | None) -> bool:
        changed_at = now.changed_at
        # A link that was turned to an older file has a time of its own.
        with suppress(OSError, ValueError):
            changed_at = max(changed_at, os.lstat(os.path.join(self._observer.cwd, named.path)).st_ctime)
        slack = self._skew + _TICK_SECONDS
        return self._sees_same_file and span is not None and changed_at + slack < span.started_at

    def _was_left_so(self, now: Sighting, span: Span | None) -> bool:
        if not (self._sees_same_file and span):
            return False
        return now.mark == ABSENT.mark or now.changed_at <= span.started_at + span.seconds + self._skew + 1e-3
