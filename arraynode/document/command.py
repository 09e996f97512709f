"""A command is a list of words. A line of shell in their place is the commonest slip."""

import re
import shutil
from collections.abc import Sequence

SHELL_HINT = "; for a line of shell, use sh -c '...'"

_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}")


def refuse_line_of_shell(command: Sequence[str]) -> None:
    if len(command) == 1 and _is_line_of_shell(command[0]):
        raise ValueError(
            f"the command {command[0]!r:.200} is one word, so it would be a program's name{SHELL_HINT}"
        )


def _is_line_of_shell(word: str) -> bool:
    """A program's path may have a space or a placeholder, as in `./my tools/{{name}}`."""
    text = _PLACEHOLDER.sub("x", word).strip()
    if shutil.which(word) or not (parts := text.split()):
        return False
    if any(mark in text for mark in "|;<>`\n") or "&&" in text or "$(" in text:
        return True
    return len(parts) > 1 and ("/" not in parts[0] or shutil.which(parts[0]) is not None)
