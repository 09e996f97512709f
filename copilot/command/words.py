"""The programs, files and variables that a command names, as far as its text shows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import Factory, define, frozen

from copilot.command.evaluation import command_start
from copilot.command.placeholders import Placeholder, interleave, parse
from copilot.command.programs import MARK, command_places, program_name, shell_scripts
from copilot.command.shell import simple_commands
from copilot.formats.types import Signature
from copilot.sources.observer import expanded

_BUILT_IN = re.compile(
    r"[.:\[]|\[\[|case|cd|echo|exit|export|false|for|kill|printf|pwd|read|set|source|test|true|wait"
)
_WRITES_ITS_OPERANDS = ("tee", "touch")
_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)|(?<![\w./-])([A-Z][A-Z0-9_]+)(?![\w=./-])")
_QUOTED = re.compile(r"""["']([^"'\s\0]+)["']""")
_LISTED = re.compile(r"([^=,]+(?=,)|(?<=,)[^=,]+)")

_Marked = tuple[str, Sequence[Placeholder]]
"""A word with a MARK for each placeholder, and those placeholders."""


@frozen
class CommandWord:
    """A word, or a part of one, that may be the path of a file."""

    pieces: tuple[str | Placeholder, ...]
    is_expanded: bool
    """Whether the word stands in a script, where the shell expands variables and `~`."""

    @cached_property
    def spelling(self) -> str:
        return "".join(each if isinstance(each, str) else each.spelling for each in self.pieces)

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the inputs in the word, and `{{index}}` if the word has that."""
        used = (each for each in self.pieces if isinstance(each, Placeholder))
        return frozenset(each.name if each.source == "inputs" else "{{index}}" for each in used)

    @property
    def is_path_input(self) -> bool:
        """Whether the word is nothing but one input that is text or a file."""
        only = self.pieces[0] if len(self.pieces) == 1 else ""
        if isinstance(only, str) or only.parts or only.source != "inputs":
            return False
        return only.type.has_files or only.type.required.kind == "str"

    def text(self, values: Mapping[str, Any], index: int, env: Mapping[str, str]) -> str:
        try:
            return "".join(
                [
                    each.text(values, index, "", None)
                    if isinstance(each, Placeholder)
                    else (expanded(each, env) if self.is_expanded else each)
                    for each in self.pieces
                ]
            )
        except ValueError:
            return ""  # The attempt fails with the same error.


@define
class Naming:
    programs: list[str] = Factory(list)
    words: list[CommandWord] = Factory(list)
    """The words that may name files, except for those that the command writes to."""
    written: list[CommandWord] = Factory(list)
    targets: set[str] = Factory(set)
    """The inputs that are only written to."""
    variables: list[str] = Factory(list)


def named_by(argv: Sequence[str], signature: Signature) -> Naming:
    parsed, found = [parse(word, signature) for word in argv], Naming()
    scripts = dict(shell_scripts([text for text, _ in parsed]))
    _add_command(
        found, [("", []) if at in scripts else word for at, word in enumerate(parsed)], in_script=False
    )
    for at, shell in scripts.items():
        _add_script(found, parsed[at], shell)
    written = {word.spelling for word in found.written}
    names = (each[1] or each[2] for text, _ in parsed for each in _VARIABLE.finditer(text))
    return Naming(
        programs=list(dict.fromkeys(found.programs)),
        words=list({word.spelling: word for word in found.words if word.spelling not in written}.values()),
        written=found.written,
        targets=_path_inputs(found.written) - _path_inputs(found.words),
        variables=list(dict.fromkeys(names)),
    )


def _add_command(found: Naming, words: Sequence[_Marked], *, in_script: bool) -> None:
    texts = [text for text, _ in words]
    start = command_start(texts) if in_script else 0
    places = [start + at for at in command_places(texts[start:])]
    for text in (texts[at] for at in places):
        if text and not re.search(r"[\0$=]|^[-~]", text) and not (in_script and _BUILT_IN.fullmatch(text)):
            found.programs.append(text)
    writes_from = next((at for at in places if program_name(texts[at]) in _WRITES_ITS_OPERANDS), len(words))
    for at, (text, placeholders) in enumerate(words):
        (found.written if at > writes_from else found.words).extend(
            _candidates((text, placeholders), in_script)
        )
        if at > 1 and texts[at - 1] == "-m" and "python" in texts[at - 2]:
            found.words += _candidates((text.replace(".", "/") + ".py", placeholders), in_script)


def _add_script(found: Naming, script: _Marked, shell: str) -> None:
    marks = (at for at, char in enumerate(script[0]) if char == MARK)
    by_place = dict(zip(marks, script[1], strict=True))
    folder: _Marked | None = None
    for command, redirections in simple_commands(script[0], shell):
        _add_command(
            found, words := [(text, _within(by_place, span)) for text, span in command], in_script=True
        )
        if len(words) == 2 and words[0][0] == "cd":
            folder = words[1]
        for operator, (text, span) in redirections:
            target = text, _within(by_place, span)
            if operator == "<":
                words.append(target)
                found.words += _candidates(target, True)
            elif operator[:2] not in ("<<", "<&"):
                found.written += _candidates(target, True)
        found.words += _inside(folder, words) if folder else ()


def _within(by_place: Mapping[int, Placeholder], span: range) -> list[Placeholder]:
    return [placeholder for at, placeholder in by_place.items() if at in span]


def _inside(folder: _Marked, words: Sequence[_Marked]) -> Iterator[CommandWord]:
    """Yield the paths that the words would name inside `folder`, as they do after a `cd`."""
    for text, placeholders in words:
        yield from _candidates((f"{folder[0]}/{text}", [*folder[1], *placeholders]), True)


def _path_inputs(words: Sequence[CommandWord]) -> set[str]:
    return {name for word in words if word.is_path_input for name in word.names}


def _candidates(word: _Marked, is_expanded: bool) -> Iterator[CommandWord]:
    """Yield the word, and its parts as in `--config=a.txt`, `a.fq,b.fq` and `open('a.txt')`."""
    text, placeholders = word
    if text.count(MARK) != len(placeholders):  # A substituted command is read separately.
        return
    parts = [(0, text), (text.find("=") + 1, text.partition("=")[2])]
    parts += ((found.start(1), found[1]) for each in (_QUOTED, _LISTED) for found in each.finditer(text))
    for start, part in dict.fromkeys(parts):
        used = placeholders[text.count(MARK, 0, start) :][: part.count(MARK)]
        if part and not part.startswith("-") and all(each.source in ("inputs", "index") for each in used):
            yield CommandWord(tuple(filter(None, interleave(part, used))), is_expanded)
