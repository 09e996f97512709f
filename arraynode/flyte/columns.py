"""Turns a Flyte task's inputs into the columns and constants of an item table.

item, bound     the two halves of the attempt's inputs.pb, in base64
file-NAME       a raw container's input, laid out as files
arg-NAME        what {{.inputs.NAME}} becomes
"""

import base64
from collections.abc import Callable
from typing import Any

from flyteidl.core.literals_pb2 import Literal, LiteralMap

from arraynode.flyte import spelling
from arraynode.flyte.messages import inlined
from arraynode.flyte.slicing import Slices
from arraynode.storage.results.flyte_literals import value_type
from copilot.formats.types import ValueType

MARK = "@arraynode:"
"""This mark starts each word that launch.sh replaces, as only that script knows the attempt's number."""


class LiteralColumns:
    def __init__(self, slices: Slices) -> None:
        self._slices = slices
        self.types = {"item": "str"}
        self.items: dict[str, list[Any]] = {"item": [encoded(slices.item(at)) for at in range(slices.size)]}
        self.constants: dict[str, Any] = {}
        self.add_text("bound", encoded(LiteralMap(literals=slices.bound)))

    def add_text(self, column: str, text: str) -> str:
        """Add a constant, and return its placeholder."""
        self.types[column], self.constants[column] = "str", text
        return "{{" + column + "}}"

    def add_argument(self, name: str) -> str:
        """Add the column that `{{.inputs.NAME}}` stands for, and return the column's placeholder."""
        if name not in self._slices.types:
            raise ValueError(f"the task's command names the input {name!r:.60}, which it does not have")
        self._add(f"arg-{name}", name, spelling.argument_type, _unmarked_argument)
        return "{{arg-" + name + "}}"

    def add_files(self) -> list[str]:
        """Add every input, and return the names of the lists of files."""
        for name in self._slices.types:
            self._add(f"file-{name}", name, spelling.file_type, spelling.as_file)
        return [name for name in self._slices.types if self.types[f"file-{name}"] == "list[file]"]

    def _add(
        self,
        column: str,
        name: str,
        retype: Callable[[ValueType], ValueType],
        convert: Callable[[Literal, ValueType], Any],
    ) -> None:
        place = f"the input {name!r}"
        try:
            type = value_type(self._slices.types[name])
            self.types[column] = str(retype(type))
            if name in self._slices.bound:
                self.constants[column] = convert(self._slices.bound[name], type)
                return
            values = self.items[column] = []
            for index, literal in enumerate(self._slices.mapped[name]):
                place = f"the input {name!r} of item {index}"
                values.append(convert(inlined(literal), type))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None


def encoded(message: Any) -> str:
    # The same inputs must give the same items, or a run could not be resumed.
    return base64.b64encode(message.SerializeToString(deterministic=True)).decode()


def _unmarked_argument(literal: Literal, type: ValueType) -> Any:
    value = spelling.as_argument(literal, type)
    if MARK in str(value):
        raise ValueError(f"an argument cannot hold {MARK!r}")
    return value
