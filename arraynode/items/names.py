"""How a header or key becomes the name of an input."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from copilot.formats.types import ValueType, check_name, parse_type

LONE_INPUT = "item"


def plain(header: str) -> str:
    """Return the header in lower case, with `_` for each run of spaces and punctuation."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", header).lower()).strip("_")


def usable_name(key: str) -> str:
    """Return the key as it is spelt if that is a valid name for an input, and otherwise its plain form."""
    try:
        check_name(key)
    except ValueError:
        return plain(key)
    return key


def same_name(header: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that the header spells, ignoring letter case, spaces and punctuation."""
    if header in names:
        return header
    letters = plain(header).replace("_", "")
    return next((name for name in names if letters and plain(name).replace("_", "") == letters), None)


def refuse_results(names: Iterable[str], source: str) -> None:
    if {"index", "phase", "attempts", "error"} <= set(names):
        raise ValueError(
            f"{source} holds a run's results: take its outputs with --items-from DIR, "
            "one of them with `arraynode results DIR --field NAME`, or its items with --field inputs"
        )


def declared_types(names: Iterable[str], types: Mapping[str, str]) -> dict[str, ValueType]:
    """Return the user's types under the inputs' own names. A type that fits no input is refused."""
    names = list(names)
    found: dict[str, ValueType] = {}
    for given, text in types.items():
        name = same_name(given, names)
        if name is None:
            nearest = difflib.get_close_matches(given, names, n=1, cutoff=0)
            hint = f"; the nearest is {nearest[0]!r}" if nearest else ""
            raise ValueError(f"{given!r} has a type, but is not an input{hint}")
        if name in found:
            raise ValueError(f"the input {name!r} is given two types")
        try:
            found[name] = parse_type(text)
        except ValueError as error:
            raise ValueError(f"input {given!r}: {error}") from None
    return found
