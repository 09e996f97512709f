"""Tells whether the sources of a function's stored results still hold. `Kind.SOURCES` has their format."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from copilot.formats.calls import UNCHECKED, Kind, Message
from copilot.sources.observer import Observer, described, stamps_from_json
from copilot.sources.stamps import Stamp

_DAMAGED = ("the record of sources",)
_ENOUGH_CHANGES = 8
"""A state with this many changes is stale whatever follows it, and a message names fewer than this."""
_MANY_STATES = 1000
_REST_PER_CHECK = 10


class SourceChanges(NamedTuple):
    """What has changed for one result, in a user's words."""

    shared: list[str]
    own: list[str]
    made_from: Message
    """The record to store with a copy of the result. Its present marks spare the next check a read."""


class _SharedState(NamedTuple):
    parent: bytes
    delta: dict[str, Stamp | None]


class Freshness:
    """Checks results for one call of a map. A result that lacks a path in `depends_on` is stale."""

    def __init__(self, observer: Observer, depends_on: Iterable[str]) -> None:
        self._observer = observer
        self.given = {label: observer.stamp(label) for label in depends_on}
        self.has_new_marks = False
        """Whether a source was found touched or copied, with its content unchanged."""
        self.stored: set[bytes] = set()
        """The states that are already in the journal that is being written."""
        self._states: dict[bytes, _SharedState] = {}
        self._changed: dict[bytes, tuple[str, ...]] = {}
        self._checked_at, self._check_seconds = time.monotonic(), 0.0

    def learn(self, messages: Iterable[Message]) -> None:
        """Take the states among these messages. A damaged state is left out, and so is missing."""
        for message in messages:
            if message.kind == Kind.SOURCES:
                with suppress(ValueError, TypeError, AttributeError):
                    parent, delta = json.loads(message.body)
                    stamps = {label: Stamp(*each) if each else None for label, each in delta.items()}
                    self._states[message.shown] = _SharedState(parent.encode(), stamps)

    def look_again(self) -> None:
        """Forget earlier verdicts, since sources may change under an open stream or pool. With very many
        states, this is done less often.
        """
        rest = _REST_PER_CHECK * self._check_seconds * (len(self._changed) > _MANY_STATES)
        if time.monotonic() >= self._checked_at + rest:
            self._observer.forget_verdicts()
            self._changed, self._check_seconds = {}, 0.0

    def changes(self, made_from: Message | None) -> SourceChanges:
        if made_from is None:
            return SourceChanges([*_DAMAGED], [], Message(Kind.MADE_FROM, body=b"lost"))
        shared = list(map(described, self.changed_in(made_from.body)))
        if not made_from.shown:
            return SourceChanges(shared, [], made_from)
        try:
            own = stamps_from_json(json.loads(made_from.shown))
        except (ValueError, TypeError, AttributeError):
            return SourceChanges([*_DAMAGED], [], made_from)
        changed = self._check(own)
        return SourceChanges(
            shared, list(map(described, changed)), made_from._replace(shown=json.dumps(own).encode())
        )

    def holds(self, made_from: Message | None) -> bool:
        return not any(self.changes(made_from)[:2])

    def changed_in(self, state: bytes) -> tuple[str, ...]:
        """Return the labels of the state's shared sources that have changed."""
        if state in self._changed:
            return self._changed[state]
        began, chain = time.monotonic(), dict[bytes, _SharedState]()
        while state in self._states and state not in self._changed and state not in chain:
            chain[state], state = self._states[state], self._states[state].parent
        changed = self._changed.get(state, tuple(self.given) if state in (b"", UNCHECKED) else _DAMAGED)
        for state, (parent, delta) in reversed(chain.items()):
            if len(changed) < _ENOUGH_CHANGES or not parent:
                stamps = {label: stamp for label, stamp in delta.items() if stamp}
                changed = (*(label for label in changed if label not in delta), *self._check(stamps))
                delta.update(stamps)
            self._changed[state] = changed
        self._checked_at = time.monotonic()
        self._check_seconds += self._checked_at - began
        return changed

    def with_states(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Yield the messages for a journal, with each state that they need and that the journal lacks."""
        for message in messages:
            if message.kind == Kind.SOURCES:
                self.learn([message])
                yield from self._unstored(message.shown)
                continue
            if message.kind == Kind.MADE_FROM:
                yield from self._unstored(message.body)
            yield message

    def _unstored(self, state: bytes) -> Iterator[Message]:
        while state in self._states and state not in self.stored:
            self.stored.add(state)
            parent, delta = self._states[state]
            yield Message(Kind.SOURCES, body=json.dumps([parent.decode(), delta]).encode(), shown=state)
            state = parent

    def _check(self, stamps: dict[str, Stamp]) -> list[str]:
        """Return the labels that have changed, and give the other stamps their present marks."""
        changed = []
        for label, stamp in stamps.items():
            if (now := self._observer.confirmed_label(label, stamp)) is None:
                changed.append(label)
            elif now != stamp:
                stamps[label], self.has_new_marks = now, True
        return changed
