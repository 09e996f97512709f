"""Finds out how each placeholder in a shell script is quoted, and whether the shell would evaluate it.

This reads only as much of the grammar as that takes. Text never goes into the script itself
(see placeholders.py), so a misreading of the quotes can garble an argument but cannot turn it into code.
"""

import re
from typing import NamedTuple

from attrs import Factory, define

from copilot.command.evaluation import ARITHMETIC, command_start, evaluated_words, inside_code
from copilot.command.programs import MARK, runs_its_input
from copilot.command.script import Quoting, ScriptCursor, ScriptPlace

_REDIRECTION = re.compile(r"\d*(<<<|<<-|<<|<>|<&|>>|>&|>\||<|>)(?!\()[ \t]*")
_SEPARATOR = re.compile(r"&&|\|\||\|&|[;&|\n]")
_BACKTICKS = re.compile(r"`(?:[^`\\]|\\.)*`?", re.DOTALL)
_ANSI_QUOTES = re.compile(r"\$'(?:[^'\\]|\\.)*'?", re.DOTALL)
_WORD_ENDS = " \t\n;&|<>()"


class _Word(NamedTuple):
    text: str
    """The word without its quotes."""
    span: range


@define
class _HereDocument:
    delimiter: str
    quoted: bool
    strips_tabs: bool
    hazard: str | None = None


@define
class _Pipeline:
    start: int
    words: list[_Word] = Factory(list)
    """The words of the command that is being read."""
    here_strings: list[_Word] = Factory(list)
    here_documents: list[_HereDocument] = Factory(list)

    @property
    def command(self) -> list[str]:
        texts = [word.text for word in self.words]
        return texts[command_start(texts) :]


_SimpleCommand = tuple[list[_Word], list[tuple[str, _Word]]]
"""A command's words, and each redirection's operator and target."""


def find_places(script: str, shell: str) -> list[ScriptPlace]:
    """Return the place of each MARK in the script, in order."""
    return list(_scanned(script, shell).places.values())


def simple_commands(script: str, shell: str) -> list[_SimpleCommand]:
    return _scanned(script, shell).simple_commands


def _scanned(script: str, shell: str) -> "_Scanner":
    scanner = _Scanner(script, shell)
    try:
        scanner.commands(nested=False)
    except RecursionError:
        raise ValueError("the shell script is nested too deeply") from None
    return scanner


class _Scanner(ScriptCursor):
    def __init__(self, script: str, shell: str) -> None:
        super().__init__(script)
        self.shell = shell
        self.unread: list[_HereDocument] = []
        self.simple_commands: list[_SimpleCommand] = []

    def commands(self, *, nested: bool) -> None:
        """Read to the end of the script or, if nested, past the closing parenthesis."""
        pipeline, open_cases = _Pipeline(self.at), 0
        while self.at < len(self.script):
            command = pipeline.command
            if command[:1] == ["[["] and "]]" not in command and self._sees(*"&|()<>\n"):
                self.at += 1
            elif self._sees(")") or _SEPARATOR.match(self.script, self.at):
                open_cases += (command[:1] == ["case"]) - (command[:1] == ["esac"])
                if not self._take(")"):
                    pipeline = self._separator(pipeline)
                elif nested and open_cases <= 0:
                    break
                else:
                    pipeline = _Pipeline(self.at)  # Those words were a pattern of `case`.
            else:
                self._token(pipeline)
        self._judge(pipeline)

    def _separator(self, pipeline: _Pipeline) -> _Pipeline:
        self._judge(pipeline)
        separator = self._match(_SEPARATOR)
        if separator == "\n":
            documents, self.unread = self.unread, []
            for document in documents:
                self._here_document(document)
        if separator in ("|", "|&") or (separator == "\n" and not pipeline.words):
            pipeline.words = []
            return pipeline
        return _Pipeline(self.at)

    def _token(self, pipeline: _Pipeline) -> None:
        if self._take(" ") or self._take("\t") or self._take("\\\n"):
            return
        if self._sees("#"):
            for _ in self.script[self.at :].partition("\n")[0]:
                self._character(Quoting.BARE)
        elif self._take("(("):
            self._enclosed("(", ")", 2, ARITHMETIC)
        elif self._take("("):
            self._parentheses(pipeline)
        elif self._take("<(") or self._take(">("):
            start = self.at
            self.commands(nested=True)
            pipeline.words.append(_Word("/dev/fd", range(start, self.at)))
        elif redirection := _REDIRECTION.match(self.script, self.at):
            self.at = redirection.end()
            self._redirection(redirection[1], pipeline)
        else:
            pipeline.words.append(self._word())

    def _parentheses(self, pipeline: _Pipeline) -> None:
        if not self.script.endswith("=(", 0, self.at):
            self.commands(nested=True)
            if pipeline.command[:1] not in (["case"], ["esac"]):
                pipeline.words = []  # The words were a function's name or a keyword, so a command may follow.
            return
        while self.at < len(self.script) and not self._take(")"):
            if self._sees(*_WORD_ENDS):
                self.at += 1
            elif re.match(r"\[[^]]*\0", (element := self._word()).text):
                self._forbid(element.span, ARITHMETIC)

    def _redirection(self, operator: str, pipeline: _Pipeline) -> None:
        target = self._word()
        self.simple_commands.append(([], [(operator, target)]))
        if operator == "<<<":
            pipeline.here_strings.append(target)
        elif operator == ">&":
            self._forbid(target.span, "after >&, where bash expands it twice: write >FILE 2>&1")
        elif operator in ("<<", "<<-"):
            self._forbid(target.span, "as the delimiter of a here-document: use a fixed word", verbatim=True)
            quoted = len(target.text) != len(target.span)
            document = _HereDocument(target.text, quoted, strips_tabs=operator == "<<-")
            pipeline.here_documents.append(document)
            self.unread.append(document)

    def _judge(self, pipeline: _Pipeline) -> None:
        words, command = pipeline.words, pipeline.command
        self.simple_commands.append((words, []))
        for at, reason in evaluated_words([word.text for word in words], self.shell):
            self._forbid(words[at].span, reason)
        if not command:
            return
        name = words[-len(command)]
        if MARK in name.text and "/" not in name.text:
            for place in self._within(name.span):
                place.is_command = True
        if program := runs_its_input(command):
            for span in (
                range(pipeline.start, words[0].span.start),
                *(w.span for w in pipeline.here_strings),
            ):
                self._forbid(span, inside_code(program))
            for document in pipeline.here_documents:
                document.hazard = inside_code(program)

    def _here_document(self, document: _HereDocument) -> None:
        start = self.at
        tabs = "\t*" if document.strips_tabs else ""
        last_line = re.compile(f"^{tabs}{re.escape(document.delimiter)}$", re.MULTILINE).search(
            self.script, start
        )
        end, after = last_line.span() if last_line else (len(self.script),) * 2
        if document.hazard:
            self._forbid(range(start, end), document.hazard)
        if document.quoted:
            self._forbid(range(start, end), "in a quoted here-document: take the quotes off its delimiter")
        else:
            while self.at < end:
                self._piece(Quoting.DOUBLE)
        self.at = after + 1

    def _word(self) -> _Word:
        start, text = self.at, ""
        while self.at < len(self.script) and not self._sees(*_WORD_ENDS):
            text += self._quoted_or_piece()
        return _Word(text, range(start, self.at))

    def _quoted_or_piece(self) -> str:
        start, text = self.at, ""
        if self._sees("$'"):
            text = self._match(_ANSI_QUOTES)[2:-1]
            self._forbid(range(start, self.at), "inside $'...': close the quotes before it")
        elif self._take("'"):
            while self.at < len(self.script) and not self._take("'"):
                text += self._character(Quoting.SINGLE)
        elif self._take('"'):
            while self.at < len(self.script) and not self._take('"'):
                text += self._piece(Quoting.DOUBLE)
        else:
            text = self._piece(Quoting.BARE)
        return text

    def _piece(self, quoting: Quoting) -> str:
        """Read one character, escape or expansion. A substitution leaves just `$` in the word's text."""
        start = self.at
        if self._take("\\"):
            self.at += 1
            self._forbid(range(start, self.at), "after a backslash: double the backslash, or remove it")
            return self.script[start + 1 : self.at].strip("\n")
        if self._sees("`"):
            self._match(_BACKTICKS)
            self._forbid(range(start, self.at), "inside backticks: write $(...) instead")
        elif self._take("$(("):
            self._enclosed("(", ")", 2, ARITHMETIC)
        elif self._take("$["):
            self._enclosed("[", "]", 1, ARITHMETIC)
        elif self._take("$("):
            self.commands(nested=True)
        elif self._take("${"):
            self._enclosed("", "}", 1, "inside ${...}: assign it to a variable first, and use that", quoting)
            return self.script[start : self.at]
        elif self._take("$$"):
            pass
        else:
            if self._sees("$" + MARK):
                self.places[start + 1].after_dollar = True
            return self._character(quoting)
        return "$"

    def _enclosed(
        self, opener: str, closer: str, depth: int, hazard: str, quoting: Quoting = Quoting.BARE
    ) -> None:
        """Read past the end of an expansion. A command substituted inside it has quoting of its own."""
        while depth and self.at < len(self.script):
            start, char = self.at, self.script[self.at]
            depth += (char == opener) - (char == closer)
            is_plain = char == "'" and quoting is Quoting.DOUBLE
            if MARK in (self._piece(quoting) if is_plain else self._quoted_or_piece()):
                self._forbid(range(start, self.at), hazard, verbatim=True)
