"""A command with placeholders, and its arguments for one item.

In a shell's script, text is assigned to a variable ahead of the script and the placeholder becomes a
reference to it, so the shell never parses a value:

    sh -c 'wc -l < {{item}}'    runs    _arraynode_0='it'\\''s'; wc -l < "${_arraynode_0}"
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from attrs import evolve, frozen

from copilot.command.evaluation import ARITHMETIC, inside_code
from copilot.command.programs import MARK, foreign_code, shell_scripts
from copilot.command.script import Quoting, ScriptPlace
from copilot.command.shell import find_places
from copilot.formats.types import COLLECTIONS, PATHS, Signature, ValueType
from copilot.formats.values import to_text
from copilot.urls import without_secrets

_BRACES = re.compile(r"\{\{\{\{|\{\{([^{}]*)\}\}")
_PLAIN = re.compile(r"[\w./:+-]+")
_PLAIN_KINDS = ("int", "float", "bool", "datetime", "duration")
_REFERENCES = {Quoting.BARE: '"${%s}"', Quoting.SINGLE: "'\"${%s}\"'", Quoting.DOUBLE: "${%s}"}
SLOT = "{{slot}}"
NO_SLOTS = SLOT + " has a value only in a task's command and variables: locally, or with --slots on a cluster"
_INT, _DIR = ValueType("int"), ValueType("dir")


def _parent(path: str) -> str:
    # pathlib would fold the two slashes of a URL into one.
    return (
        without_secrets(path).rstrip("/").rpartition("/")[0]
        if "://" in path
        else str(PurePosixPath(path).parent)
    )


_PATH_PARTS: dict[str, Callable[[str], str]] = {
    "stem": lambda path: PurePosixPath(without_secrets(path)).stem,
    "name": lambda path: PurePosixPath(without_secrets(path)).name,
    "parent": _parent,
}


@frozen
class Placeholder:
    spelling: str
    source: str
    """Where the value comes from: `index`, `slot`, `outputs` or `inputs`."""
    name: str
    type: ValueType
    parts: tuple[str, ...]
    in_code: bool = False
    """Whether the placeholder stands in code, where only plain text is harmless."""
    quoted: bool = False

    def text(self, values: Mapping[str, Any], index: int, outputs_dir: str, slot: int | None) -> str:
        if self.source == "inputs":
            text = self._input_text(values[self.name])
        elif self.source == "slot":
            if slot is None:
                raise ValueError(NO_SLOTS)
            text = f"{slot:d}"
        else:
            text = f"{index:d}" if self.source == "index" else f"{outputs_dir}/{self.name}"
        for part in self.parts:
            text = text and _PATH_PARTS[part](text)
        if "\0" in text:
            raise ValueError(f"{self.spelling} holds a NUL, which no argument can: read $ARRAYNODE_INPUTS")
        if self.in_code and not _PLAIN.fullmatch(text):
            raise ValueError(
                f"{self.spelling} is {text!r}, which is not safe in code: pass it as an argument"
            )
        return "'" + text.replace("'", "'\\''") + "'" if self.quoted else text

    def _input_text(self, value: Any) -> str:
        is_folder = self.type.required.kind in COLLECTIONS and isinstance(value, str)
        return to_text(value, _DIR if is_folder else self.type)

    def placed_in_code(self, hazard: str) -> "Placeholder":
        """Mark the placeholder as standing in code. Only numbers and the like, which cannot be code, and our
        own output paths may stand there. Anything else raises ValueError.
        """
        if hazard == ARITHMETIC:
            allowed = self.type == _INT
        else:
            allowed = self.source == "outputs" or self.type.kind in _PLAIN_KINDS
        if not allowed:
            raise ValueError(f"{self.spelling} cannot stay text {hazard}")
        return evolve(self, in_code=True)


_Piece = str | Placeholder


class Command:
    """A parsed command. A placeholder that is unknown, or could be read as code, raises ValueError."""

    def __init__(self, argv: Sequence[str], signature: Signature) -> None:
        if not argv or not argv[0]:
            raise ValueError("the command is empty")
        if any(MARK in word for word in argv):
            raise ValueError("the command holds a NUL character")
        parsed = [parse(word, signature) for word in argv]
        words = [word for word, _ in parsed]
        scripts, code = dict(shell_scripts(words)), dict(foreign_code(words))
        self._words: list[list[_Piece]] = []
        for at, (word, placeholders) in enumerate(parsed):
            if at in code:
                pieces = interleave(
                    word, [each.placed_in_code(inside_code(code[at])) for each in placeholders]
                )
            elif at in scripts and placeholders:
                pieces = _script(word, placeholders, scripts[at])
            else:
                pieces = interleave(word, placeholders)
            self._words.append(pieces)

    def render(
        self, values: Mapping[str, Any], *, index: int, outputs_dir: str, slot: int | None = None
    ) -> list[str]:
        """Return one item's arguments. `values` has local paths for files, as `download_inputs` gives."""
        return [
            "".join([p if isinstance(p, str) else p.text(values, index, outputs_dir, slot) for p in pieces])
            for pieces in self._words
        ]


def placeholders_in(argv: Sequence[str], signature: Signature) -> set[tuple[str, tuple[str, ...]]]:
    """Return each input that the command names, and `{{index}}`, with its path parts, such as `parent`."""
    found = (each for word in argv for each in parse(word, signature)[1])
    return {
        ("{{index}}" if each.source == "index" else each.name, each.parts)
        for each in found
        if each.source not in ("outputs", "slot")
    }


def uses_slot(argv: Sequence[str], signature: Signature) -> bool:
    return any(each.source == "slot" for word in argv for each in parse(word, signature)[1])


def parse(word: str, signature: Signature) -> tuple[str, list[Placeholder]]:
    """Return the word with a MARK for each placeholder, and the placeholders."""
    placeholders = []

    def mark(braces: re.Match[str]) -> str:
        if braces[1] is None:
            return "{{"
        placeholders.append(_placeholder(braces[0], signature))
        return MARK

    return _BRACES.sub(mark, word), placeholders


def _placeholder(spelling: str, signature: Signature) -> Placeholder:
    name, *parts = spelling[2:-2].strip().split(".")
    if name == "index" and name not in signature.inputs:
        source, type = name, _INT
    elif name == "outputs" and parts and parts[0] in signature.outputs:
        source, type, name = name, _DIR, parts.pop(0)
    elif name == "index" and not parts:
        raise ValueError(
            "{{index}} is ambiguous beside an input called index: write {{inputs.index}} for the input, "
            "or read $ARRAYNODE_INDEX for the item's number"
        )
    elif name == "inputs" and parts and parts[0] in signature.inputs and not _is_path(name, parts, signature):
        source, type, name = name, signature.inputs[parts[0]], parts.pop(0)
    elif name in signature.inputs:
        source, type = "inputs", signature.inputs[name]
    elif name == "slot":
        source, type = name, _INT
    elif name == "outputs" and parts and not signature.outputs:
        raise ValueError(
            f"unknown placeholder {spelling!r:.60}: declare the output, as with --output NAME:file"
        )
    else:
        names = ["inputs.index" if each == "index" else each for each in signature.inputs]
        names += ["index"] * ("index" not in signature.inputs) + [f"outputs.{o}" for o in signature.outputs]
        known = ", ".join("{{" + each + "}}" for each in names)
        raise ValueError(f"unknown placeholder {spelling!r:.60}: use {known}, or " + "{{{{ for a literal {{")
    if parts and not (type.required.kind in ("str", *PATHS) and _PATH_PARTS.keys() >= set(parts)):
        raise ValueError(f"unknown placeholder {spelling!r:.60}: paths have .stem, .name and .parent")
    return Placeholder(spelling, source, name, type, tuple(parts))


def _is_path(name: str, parts: Sequence[str], signature: Signature) -> bool:
    """Return whether `{{inputs.name}}` means a part of the path of an input that is called `inputs`."""
    return name in signature.inputs and parts[0] in _PATH_PARTS


def interleave(word: str, fillings: Sequence[_Piece]) -> list[_Piece]:
    first, *literals = word.split(MARK)
    return [first, *(piece for pair in zip(fillings, literals, strict=True) for piece in pair if piece)]


def _script(script: str, placeholders: Sequence[Placeholder], shell: str) -> list[_Piece]:
    literals = script.split(MARK)
    variables: dict[Placeholder, str] = {}
    fillings: list[_Piece] = []
    for at, (placeholder, place) in enumerate(zip(placeholders, find_places(script, shell), strict=True)):
        placeholder = _placed(placeholder, place)
        # Bash expands {1..9} before it expands variables.
        bounds_a_range = literals[at].endswith("..") or literals[at + 1].startswith("..")
        if place.after_dollar:
            literals[at] = literals[at][:-1] + "\\$"
        if place.quoting is Quoting.VERBATIM or (bounds_a_range and placeholder.type == _INT):
            fillings.append(placeholder.placed_in_code(place.hazard or "in this part of the script"))
        else:
            variable = variables.setdefault(evolve(placeholder, quoted=True), f"_arraynode_{len(variables)}")
            fillings.append(_REFERENCES[place.quoting] % variable)
    assignments = [piece for value, name in variables.items() for piece in (f"{name}=", value, "; ")]
    return [*assignments, *interleave(MARK.join(literals), fillings)]


def _placed(placeholder: Placeholder, place: ScriptPlace) -> Placeholder:
    if place.hazard:
        return placeholder.placed_in_code(place.hazard)
    if place.is_command and not placeholder.type.has_files:
        return placeholder.placed_in_code(
            "as a command of the script: to run a program of that name put `env` before it, "
            'and to run it as shell code write `sh "$ARRAYNODE_INPUTS/' + placeholder.name + '"`'
        )
    return placeholder
