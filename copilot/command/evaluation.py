"""Which words of a command in a shell script the shell itself would evaluate."""

import re
from collections.abc import Iterator, Sequence

from copilot.command.programs import MARK, command_places, foreign_code, shell_scripts

ARITHMETIC = "in shell arithmetic, which can run code: declare the input as an int"

_KEYWORDS = {"!", "{", "do", "elif", "else", "if", "then", "time", "until", "while"}
_ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=", re.DOTALL)
_COMPARISONS = {"-eq", "-ne", "-lt", "-le", "-gt", "-ge"}
_DECLARATIONS = {"declare", "export", "local", "readonly", "typeset"}
_AS_A_NAME = "as the name of a variable, which the shell evaluates: use it as the variable's value"


def inside_code(program: str) -> str:
    return (
        f"in code that {program} runs: pass it as an argument after the code, or read it from the "
        "environment or from $ARRAYNODE_INPUTS"
    )


def command_start(words: Sequence[str]) -> int:
    """Return the place of the command's name, after any keywords and assignments."""
    at = 2 if words[:1] == ["function"] else 0
    while at < len(words) and (words[at] in _KEYWORDS or _ASSIGNMENT.match(words[at])):
        at += 1
    return at


def evaluated_words(words: Sequence[str], shell: str) -> Iterator[tuple[int, str]]:
    """Yield the place of each word of a simple command where text would not stay text, and why."""
    start = command_start(words)
    for at, word in enumerate(words[:start]):
        if (assignment := _ASSIGNMENT.match(word)) and MARK in assignment[0]:
            yield at, ARITHMETIC
    command = words[start:]
    for at, program in (*shell_scripts(command), *foreign_code(command)):
        yield start + at, inside_code(program)
    for place in command_places(command):
        first = start + place + 1
        for at, reason in _evaluated_arguments(command[place], words[first:], shell):
            yield first + at, reason


def _evaluated_arguments(name: str, arguments: Sequence[str], shell: str) -> Iterator[tuple[int, str]]:
    marked = [at for at, word in enumerate(arguments) if MARK in word]
    if name in ("eval", "trap", "alias"):
        advice = f"in code that {name} runs: assign it to a variable, and leave that for {name} to expand"
        yield from ((at, advice) for at in range(len(arguments)))
    elif name in ("let", "integer") or (name in ("shift", "exit", "return") and _counts_eagerly(shell)):
        yield from ((at, ARITHMETIC) for at in marked)
    elif name in _DECLARATIONS:
        evaluates = any(re.match(r"-\w*[inaA]", word) for word in arguments)
        for at in marked:
            if evaluates or MARK in arguments[at].partition("=")[0]:
                yield at, "in a declaration, which the shell evaluates: assign it with a plain NAME=..."
    else:
        for at in marked:
            if reason := _evaluated_operand(name, arguments, at, shell):
                yield at, reason


def _evaluated_operand(name: str, arguments: Sequence[str], at: int, shell: str) -> str | None:
    before = arguments[at - 1] if at else ""
    if name in ("[[", "[", "test", "printf") and before == "-v":
        return _AS_A_NAME
    if name in ("read", "unset", "mapfile", "readarray") and before not in ("-d", "-p"):
        return _AS_A_NAME
    compares = name == "[[" or (name in ("[", "test") and _counts_eagerly(shell))
    return ARITHMETIC if compares and _COMPARISONS & {before, *arguments[at + 1 : at + 2]} else None


def _counts_eagerly(shell: str) -> bool:
    """Whether the shell evaluates arithmetic wherever it expects a number."""
    return "ksh" in shell or "zsh" in shell
