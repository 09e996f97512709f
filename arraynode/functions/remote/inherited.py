"""The calls that a killed caller had sent, and that its jobs may have made since. They are matched by key."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from arraynode.functions.remote.jobs import PARCELS
from copilot.formats.calls import Kind, Message, single
from copilot.formats.documents import compact_json, parse_document

VERSION = 1
_OF_NO_CALL = (Kind.IMPORTED, Kind.SOURCES, Kind.DREW, Kind.LOGGED, Kind.WARNED)


def note_keys(home: Path, parcel: int, keys: dict[int, str]) -> None:
    (home / PARCELS / str(parcel)).write_text(compact_json({"version": VERSION, "keys": list(keys.items())}))


def noted_keys(home: Path) -> dict[int, dict[int, str]]:
    """Return, for each parcel whose answers no caller has taken, the key of each call by its index."""
    parcels = {}
    for path in (home / PARCELS).glob("*"):
        with suppress(ValueError):
            parcels[int(path.name)] = dict(parse_document(path.read_bytes(), str(path), VERSION)["keys"])
    return parcels


class InheritedCalls:
    def __init__(self, parcels: dict[int, dict[int, str]]) -> None:
        self.parcels = parcels
        """The inherited parcels that have not ended."""
        self.unclaimed = Counter(key for keys in parcels.values() for key in keys.values())
        self._claims: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        self._answers: defaultdict[str, list[list[Message]]] = defaultdict(list)

    def claim(self, key: str, index: int, attempt: int) -> bool:
        """Claim an inherited call with this key for the item, and return whether there was one."""
        if is_there := key in self.unclaimed:
            self._claims[key].append((index, attempt))
            self.unclaimed[key] -= 1
            if not self.unclaimed[key]:
                del self.unclaimed[key]
        return is_there

    def take(
        self, parcel: int, messages: list[Message], holds: Callable[[Message | None], bool]
    ) -> list[Message]:
        """Keep the results and prints of an ended parcel, and return the messages that belong to no call.

        `holds` tells whether the sources of a result are unchanged. A stale result is dropped.
        """
        of_call, made_from = defaultdict(list), dict[int, Message]()
        for message in messages:
            if message.kind == Kind.RETURNED_MANY:
                for index, value in enumerate(json.loads(message.body), message.index):
                    of_call[index].append(single(message, index, value))
            elif message.kind == Kind.MADE_FROM:
                made_from |= dict.fromkeys(range(message.index, message.index + message.attempt), message)
            elif message.kind in (Kind.RETURNED, Kind.USED, Kind.STDOUT, Kind.STDERR):
                of_call[message.index].append(message)
        for index, key in self.parcels.pop(parcel).items():
            has_result = any(each.kind == Kind.RETURNED for each in of_call[index])
            is_good = has_result and holds(made_from.get(index))
            self._answers[key].append([made_from[index], *of_call[index]] if is_good else [])
        return [each for each in messages if each.kind in _OF_NO_CALL]

    def settled(self) -> Iterator[tuple[int, int, list[Message]]]:
        """Yield each claim whose call has ended, with its messages, which are none if it gave no result."""
        for key in self._claims.keys() & self._answers.keys():
            while self._claims[key] and self._answers[key]:
                (index, attempt), messages = self._claims[key].pop(0), self._answers[key].pop(0)
                # The `attempt` of a record of sources counts its results.
                yield (
                    index,
                    attempt,
                    [
                        each._replace(index=index, attempt=1 if each.kind == Kind.MADE_FROM else attempt)
                        for each in messages
                    ],
                )
            del (self._answers if self._claims[key] else self._claims)[key]
