"""A cursor over a shell script, and what it has learned about the script's placeholders."""

import re
from enum import Enum, auto

from attrs import define

from copilot.command.programs import MARK


class Quoting(Enum):
    BARE = auto()
    SINGLE = auto()
    DOUBLE = auto()
    VERBATIM = auto()
    """No variable can be referred to here."""


@define
class ScriptPlace:
    """Where a placeholder stands."""

    quoting: Quoting = Quoting.VERBATIM
    hazard: str | None = None
    """Why text cannot stand here, and what to do instead."""
    after_dollar: bool = False
    is_command: bool = False


class ScriptCursor:
    def __init__(self, script: str) -> None:
        self.script, self.at = script, 0
        self.places = {at: ScriptPlace() for at, char in enumerate(script) if char == MARK}

    def _character(self, quoting: Quoting) -> str:
        char = self.script[self.at]
        if char == MARK:
            self.places[self.at].quoting = quoting
        self.at += 1
        return char

    def _forbid(self, span: range, hazard: str, *, verbatim: bool = False) -> None:
        for place in self._within(span):
            place.hazard = place.hazard or hazard
            if verbatim:
                place.quoting = Quoting.VERBATIM

    def _within(self, span: range) -> list[ScriptPlace]:
        return [place for at, place in self.places.items() if at in span]

    def _sees(self, *texts: str) -> bool:
        return self.script.startswith(texts, self.at)

    def _take(self, text: str) -> bool:
        if found := self._sees(text):
            self.at += len(text)
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        text = match[0] if (match := pattern.match(self.script, self.at)) else ""
        self.at += len(text)
        return text
