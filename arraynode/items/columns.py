"""Checks the values of one input, as cells of text or as JSON and Python values."""

import os
import re
from collections.abc import Callable
from typing import Any

from arraynode.items import spellings
from copilot.formats.types import ValueType
from copilot.formats.values import checked, from_text, map_files

URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
# U+DC80 to U+DCFF are left out: they stand for the bytes of a file name that is not UTF-8.
_UNPASSABLE = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}

_SPELLINGS: dict[str, Callable[[str], str]] = {
    "int": spellings.whole,
    "float": spellings.decimal,
    "bool": spellings.boolean,
    "datetime": spellings.moment,
    "duration": spellings.duration,
}


class Column:
    """Reads one input's values in order. Paths are taken as relative to `folder`, and must exist.

    If `folder` is a URL or None, the local disk is never looked at.
    """

    def __init__(self, value_type: ValueType, folder: str | None = "") -> None:
        self._type = value_type
        self._has_files = value_type.has_files
        self._optional = value_type.kind == "optional"
        self._present = value_type.required
        self._respell = _SPELLINGS.get(self._present.kind)
        self._folder = "" if folder == "." else folder
        self._decimal_commas = False
        self._doubtful: str | None = None

    def cell(self, text: str) -> Any:
        if self._present.kind == "str":
            return _passable(from_text(text, self._type))
        if self._optional and text.strip() in ("", "null"):
            return None
        if not text.strip():
            raise ValueError(f"the value is empty; if it may be, type it optional[{self._type}]")
        if self._respell:
            text = text.strip() if text.isascii() else text.strip().translate(_FULL_WIDTH)
            if self._present.kind == "float":
                self._watch_decimal_marks(text)
            text = self._respell(text)
        return self._finish(from_text(text, self._present))

    def value(self, value: Any) -> Any:
        if self._respell and isinstance(value, str):
            return self.cell(value)
        if (
            self._present.kind == "int"
            and isinstance(value, float)
            and value.is_integer()
            and abs(value) < 2**53
        ):
            return int(value)
        return self._finish(checked(value, self._type))

    def _watch_decimal_marks(self, text: str) -> None:
        """Refuse a number such as `1.234` in a column that also has decimal commas, where it is ambiguous."""
        if spellings.THOUSANDS_OR_DECIMALS.fullmatch(text):
            self._doubtful = text
        elif spellings.has_decimal_comma(text):
            self._decimal_commas = True
        if self._decimal_commas and self._doubtful:
            raise ValueError(f"in a column with decimal commas, {spellings.ambiguous_number(self._doubtful)}")

    def _finish(self, value: Any) -> Any:
        _passable(value)
        return map_files(value, self._type, self._locate) if self._has_files else value

    def _locate(self, path: str, kind: str) -> str:
        if URL.match(path) or self._folder is None:
            return path
        if URL.match(self._folder):
            return path if os.path.isabs(path) else _below_url(self._folder, path)
        exists, noun = (os.path.isdir, "folder") if kind == "dir" else (_is_file, "file")
        # A path is tried as written first, and then without stray spaces and with Windows separators turned.
        for spelling in (path, path.strip().replace("\\", "/")):
            if exists(found := os.path.join(self._folder, spelling)):
                return found
        found = os.path.join(self._folder, path)
        raise ValueError(
            f"{found!r} is not a {noun}" if os.path.exists(found) else f"no such {noun}: {found!r}"
        )


def _passable(value: Any) -> Any:
    """Refuse text that no process could be given as an argument."""
    if isinstance(value, str):
        if found := _UNPASSABLE.search(value):
            what = "a NUL character" if found[0] == "\0" else "half of a surrogate pair"
            raise ValueError(f"text cannot hold {what}")
    elif isinstance(value, list | dict):
        for element in [*value, *value.values()] if isinstance(value, dict) else value:
            _passable(element)
    return value


def _below_url(folder: str, path: str) -> str:
    scheme, _, place = folder.partition("://")
    bucket, _, key = place.partition("/")
    return f"{scheme}://{bucket}{os.path.normpath(os.path.join('/', key, path))}"


def _is_file(path: str) -> bool:
    return os.path.exists(path) and not os.path.isdir(path)
