"""The calls that a killed caller had sent, and that its jobs may have made since. They are matched by key."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from arraynode.functions.remote.jobs import PARCELS
from copilot.formats.calls import Kind, Message, single


def note_keys(home: Path, parcel: int, keys: dict[int, str]) -> None:
    (home / PARCELS / str(parcel)).write_text(json.dumps(list(keys.items())))


def noted_keys(home: Path) -> dict[int, dict[int, str]]:
    """For each parcel whose answers no caller has taken: the key of each call, by its index."""
    parcels = {}
    for path in (home / PARCELS).glob("*"):
        with suppress(ValueError):
            parcels[int(path.name)] = dict(json.loads(path.read_bytes()))
    return parcels


class InheritedCalls:
    def __init__(self, parcels: dict[int, dict[int, str]]) -> None:
        self.parcels = parcels
        """Those that have not ended."""
        self.unclaimed = Counter(key for keys in parcels.values() for key in keys.values())
        self._claims: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        self._answers: defaultdict[str, list[list[Message]]] = defaultdict(list)

    def claim(self, key: str, index: int, attempt: int) -> bool:
        """Returns whether an inherited call stands for this one."""
        if is_there := key in self.unclaimed:
            self._claims[key].append((index, attempt))
            self.unclaimed[key] -= 1
            if not self.unclaimed[key]:
                del self.unclaimed[key]
        return is_there

    def take(self, parcel: int, messages: list[Message]) -> list[Message]:
        """Keep the results and prints of a parcel that has ended, and return what is of no one call."""
        of_call = defaultdict(list)
        for message in messages:
            if message.kind == Kind.RETURNED_MANY:
                for index, value in enumerate(json.loads(message.body), message.index):
                    of_call[index].append(single(message, index, value))
            elif message.kind in (Kind.RETURNED, Kind.STDOUT, Kind.STDERR):
                of_call[message.index].append(message)
        for index, key in self.parcels.pop(parcel).items():
            has_result = any(each.kind == Kind.RETURNED for each in of_call[index])
            self._answers[key].append(of_call[index] if has_result else [])
        return [
            each for each in messages if each.kind in (Kind.IMPORTED, Kind.DREW, Kind.LOGGED, Kind.WARNED)
        ]

    def settled(self) -> Iterator[tuple[int, int, list[Message]]]:
        """Each claim whose call has ended, with its messages. It has none if the call gave no result."""
        for key in self._claims.keys() & self._answers.keys():
            while self._claims[key] and self._answers[key]:
                (index, attempt), messages = self._claims[key].pop(0), self._answers[key].pop(0)
                yield index, attempt, [each._replace(index=index, attempt=attempt) for each in messages]
            del (self._answers if self._claims[key] else self._claims)[key]
