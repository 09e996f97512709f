"""What each attempt of a map runs. With it under the prefix, an index and a number name a whole attempt."""

from collections.abc import Mapping, Sequence
from typing import Self

from attrs import asdict, frozen

from copilot.formats.documents import compact_json, parse_document

VERSION = 1


@frozen
class TaskFile:
    """The types of the inputs and the constants are in the item table."""

    uid: str
    command: Sequence[str]
    outputs: Mapping[str, str]
    timeout_seconds: float | None = None

    def encode(self) -> str:
        limit = self.timeout_seconds and float(self.timeout_seconds)
        return compact_json(
            {"version": VERSION, **asdict(self), "outputs": dict(self.outputs), "timeout_seconds": limit}
        )

    @classmethod
    def decode(cls, data: bytes, what: str) -> Self:
        match parse_document(data, what, VERSION):
            case {
                "uid": str(uid),
                "command": list(command),
                "outputs": dict(outputs),
                "timeout_seconds": int() | float() | None as timeout_seconds,
            } if all(isinstance(word, str) for word in command):
                return cls(uid, tuple(command), outputs, timeout_seconds)
        raise ValueError(f"{what} is damaged: it names no task")
