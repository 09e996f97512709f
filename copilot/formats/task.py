"""What each attempt of a map runs. With this file stored, an index and a number name a whole attempt."""

from collections.abc import Mapping, Sequence
from typing import Self

from attrs import asdict, frozen

from copilot.formats.documents import compact_json, parse_document
from copilot.formats.sizes import stored_limit

VERSION = 3
"""Only a file whose timeout is a placeholder has this version, so that older copilots read the others."""


@frozen
class TaskFile:
    """A map's task as it is stored. The types of the inputs and the constants are in the item table."""

    uid: str
    command: Sequence[str]
    outputs: Mapping[str, str]
    timeout_seconds: float | str | None = None
    function: str | None = None
    """The digest of the function that takes the place of `command`."""

    def encode(self) -> str:
        limit = stored_limit(self.timeout_seconds)
        version = VERSION if isinstance(limit, str) else 2
        return compact_json(
            {"version": version, **asdict(self), "outputs": dict(self.outputs), "timeout_seconds": limit}
        )

    @classmethod
    def decode(cls, data: bytes, what: str) -> Self:
        match {"function": None} | parse_document(data, what, VERSION, oldest=1):
            case {
                "uid": str(uid),
                "command": list(command),
                "outputs": dict(outputs),
                "timeout_seconds": int() | float() | str() | None as timeout_seconds,
                "function": str() | None as function,
            } if all(isinstance(word, str) for word in command):
                return cls(uid, tuple(command), outputs, timeout_seconds, function)
        raise ValueError(f"{what} is damaged: it names no task")
