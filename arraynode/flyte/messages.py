"""Reads the protobuf files that Flyte and flytekit write."""

import os
from contextlib import suppress
from typing import Any

from flyteidl.admin.task_pb2 import TaskSpec
from flyteidl.core.literals_pb2 import Literal, LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from copilot.storage import chunks_of

MAX_BYTES = 1 << 30

Location = str | os.PathLike[str]


def read_template(url: Location) -> TaskTemplate:
    """Read a TaskTemplate, alone or inside the TaskSpec that `pyflyte package` writes."""
    data = _read(url)
    for kind in (TaskSpec, TaskTemplate):
        with suppress(DecodeError):
            message = kind.FromString(data)
            template = message.template if kind is TaskSpec else message
            if template.WhichOneof("target") or template.HasField("interface"):
                return template
    raise ValueError(f"{url} is not a serialised TaskTemplate or TaskSpec")


def read_literals(url: Location) -> LiteralMap:
    return _parse(LiteralMap, url)


def inlined(literal: Literal) -> Literal:
    """Return the literal itself, or read it from the file in which Flyte keeps a large literal."""
    return (
        _parse(Literal, literal.offloaded_metadata.uri) if literal.HasField("offloaded_metadata") else literal
    )


def _parse(kind: Any, url: Location) -> Any:
    with suppress(DecodeError):
        message = kind.FromString(_read(url))
        if not len(UnknownFieldSet(message)):
            return message
    raise ValueError(f"{url} is not a serialised {kind.DESCRIPTOR.name}")


def _read(url: Location) -> bytes:
    data = bytearray()
    for chunk in chunks_of(os.fspath(url)):
        data += chunk
        if len(data) > MAX_BYTES:
            raise ValueError(f"{url} is larger than {MAX_BYTES >> 30} GiB")
    return bytes(data)
