"""The types of a task's inputs and outputs, and their names. A resident imports this, and has no attrs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

SCALARS = ("int", "float", "bool", "str", "datetime", "duration", "json")
PATHS = ("file", "dir")
COLLECTIONS = ("list", "map")
MAX_TYPE_DEPTH = 8
MAX_NAME_BYTES = 100

_NAME = re.compile(r"\w(?:[\w -]*[\w-])?")
_WRAPPER = re.compile(r"(list|map|optional)\s*\[(.*)\]")


@dataclass(frozen=True, slots=True)
class ValueType:
    """A type such as `int` or `list[file]`. Only list, map and optional have an `inner`."""

    kind: str
    inner: "ValueType | None" = None

    @property
    def has_files(self) -> bool:
        return self.inner.has_files if self.inner else self.kind in PATHS

    @property
    def element(self) -> "ValueType":
        """The `inner` type, for a caller that knows that this type has one."""
        if self.inner is None:
            raise TypeError(f"{self} has no elements")
        return self.inner

    @property
    def required(self) -> "ValueType":
        """This type without its `optional`."""
        return self.element.required if self.kind == "optional" else self

    @property
    def noun(self) -> str:
        """The type with its article, such as `an int`, for messages."""
        return f"{'an' if self.kind in ('int', 'optional') else 'a'} {self}"

    def __str__(self) -> str:
        return f"{self.kind}[{self.inner}]" if self.inner else self.kind


def parse_type(text: str) -> ValueType:
    if not isinstance(text, str):
        raise ValueError(f"a type is text such as 'int' or 'list[file]', not {text!r:.60}")
    if text.count("[") > MAX_TYPE_DEPTH:
        raise ValueError(f"a type may be nested at most {MAX_TYPE_DEPTH} deep")
    wrappers, rest = [], text.strip()
    while match := _WRAPPER.fullmatch(rest):
        wrappers.append(match[1])
        rest = match[2].strip()
    if rest not in SCALARS + PATHS:
        known = ", ".join(SCALARS + PATHS)
        raise ValueError(f"unknown type {text!r:.60}: use {known}, list[T], map[T] or optional[T]")
    parsed = ValueType(rest)
    for kind in reversed(wrappers):
        parsed = ValueType(kind, parsed)
    return parsed


def check_name(name: str) -> None:
    """Refuse a name unless it is safe as one file name and as a placeholder."""
    if not (isinstance(name, str) and _NAME.fullmatch(name) and len(name.encode()) <= MAX_NAME_BYTES):
        raise ValueError(
            f"{name!r:.60} cannot be a name: use letters, digits, '_', and after the first also '-' or "
            f"inner spaces, in at most {MAX_NAME_BYTES} bytes"
        )


@dataclass(frozen=True, slots=True)
class Signature:
    """What a task reads and writes."""

    inputs: Mapping[str, ValueType]
    outputs: Mapping[str, ValueType]

    @classmethod
    def parse(cls, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Self:
        for name in (*inputs, *outputs):
            check_name(name)
        return cls(_parse_all("input", inputs), _parse_all("output", outputs))


def _parse_all(role: str, texts: Mapping[str, str]) -> dict[str, ValueType]:
    types = {}
    for name, text in texts.items():
        try:
            types[name] = parse_type(text)
        except ValueError as error:
            raise ValueError(f"{role} {name!r}: {error}") from None
    return types
