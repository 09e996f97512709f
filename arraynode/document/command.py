"""A command is a list of words. A line of shell in their place is the commonest slip."""

import re
import shutil
from collections.abc import Sequence

from arraynode.core.task import Task
from copilot.command.placeholders import placeholders_in

SHELL_HINT = "; for a line of shell, use sh -c '...'"

_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}")

# GNU parallel's replacement strings. `find -exec`, xargs and parallel itself have a use for them.
_REPLACEMENT = re.compile(r"(?<![{$])\{(\.|/|//|/\.|#|%)?\}(?!\})")
_OWN_BRACES = re.compile(r"\b(find|fd|xargs|parallel)\b")


def item_hint(task: Task, *, may_repeat: bool) -> str | None:
    """Return a hint if a command misses its item, as after xargs. With `may_repeat`, no item is needed."""
    text = " ".join(task.command)
    mapped = [name for name in task.signature.inputs if name not in task.constants]
    if not mapped:
        return None
    name = "inputs.index" if mapped[0] == "index" else mapped[0]
    used = {each for each, _ in placeholders_in(task.command, task.signature)}
    sees_item = not used.isdisjoint(mapped) or "ARRAYNODE_INPUTS" in text
    if (found := _REPLACEMENT.search(text)) and not (sees_item and _OWN_BRACES.search(text)):
        return (
            f"{found[0]} reaches the command as it is; the item is {{{{{name}}}}}, "
            f"and a path has parts such as {{{{{name}.stem}}}}, .name and .parent"
        )
    if sees_item or may_repeat:
        return None
    return f"the command does not name its item: add {{{{{name}}}}}, unless it reads $ARRAYNODE_INPUTS"


def refuse_line_of_shell(command: Sequence[str]) -> None:
    if len(command) == 1 and _is_line_of_shell(command[0]):
        raise ValueError(
            f"the command {command[0]!r:.200} is one word, so it would be a program's name{SHELL_HINT}"
        )


def _is_line_of_shell(word: str) -> bool:
    """Whether a word looks like shell code, and not like a path such as `./my tools/{{name}}`."""
    text = _PLACEHOLDER.sub("x", word).strip()
    if shutil.which(word) or not (parts := text.split()):
        return False
    if any(mark in text for mark in "|;<>`\n") or "&&" in text or "$(" in text:
        return True
    return len(parts) > 1 and ("/" not in parts[0] or shutil.which(parts[0]) is not None)
