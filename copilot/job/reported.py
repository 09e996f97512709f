"""A failure that a task reports in a file, though it exits 0: Flyte's `error.pb`, or `_ERROR`."""

import os
from collections.abc import Container, Iterator

from copilot.formats.records import Verdict
from copilot.job.outputs import BadOutput

MAX_BYTES = 1 << 20
_MAX_CODE_LENGTH = 100
# The numbers of flyteidl's ErrorDocument and ContainerError.
_ERROR, _CODE, _MESSAGE, _KIND, _ORIGIN = 1, 1, 2, 3, 4
_RECOVERABLE, _SYSTEM = 1, 2
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def raise_reported(folder: str, output_names: Container[str]) -> None:
    """Raise BadOutput if the task left `error.pb` or `_ERROR`, and no output claims that name."""
    if "error" not in output_names and (data := _contents(folder, "error.pb")) is not None:
        raise error_document(data)
    if "_ERROR" not in output_names and (data := _contents(folder, "_ERROR")) is not None:
        raise _failure("user", "the task wrote _ERROR", data)


def _contents(folder: str, name: str) -> bytes | None:
    path = os.path.join(folder, name)
    if not os.path.lexists(path):
        return None
    if os.path.islink(folder) or os.path.islink(path) or not os.path.isfile(path):
        raise _failure("user", f"{name} is not a regular file")
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES)
    except PermissionError:
        raise _failure("user", f"{name} cannot be read") from None


def error_document(data: bytes) -> BadOutput:
    try:
        error = dict(_fields(_bytes(dict(_fields(data))[_ERROR])))
        code, message = _bytes(error.get(_CODE, b"")), _bytes(error.get(_MESSAGE, b""))
    except (ValueError, KeyError):
        return _failure("user", f"error.pb is damaged, or larger than {MAX_BYTES >> 20} MiB")
    kind: Verdict = "permanent"
    if error.get(_KIND) == _RECOVERABLE:
        kind = "system" if error.get(_ORIGIN) == _SYSTEM else "user"
    return _failure(kind, code.decode(errors="replace")[:_MAX_CODE_LENGTH] or "error.pb", message)


def _failure(kind: Verdict, cause: str, detail: bytes = b"") -> BadOutput:
    text = detail.decode("utf-8-sig", errors="replace").strip()
    return BadOutput(kind, cause, f"{cause}: {text}" if text else cause)


def _bytes(value: int | bytes) -> bytes:
    if isinstance(value, int):
        raise ValueError("a number in place of text")
    return value


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Each field of a protobuf message. Reading these few by hand keeps flyteidl out of the copilot."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            value, at = _varint(data, at)
            yield number, value
            continue
        size, at = _varint(data, at) if wire_type == _DELIMITED else (_FIXED_BYTES[wire_type], at)
        if at + size > len(data):
            raise ValueError("a field is cut short")
        yield number, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut short")
