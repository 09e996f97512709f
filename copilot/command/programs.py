"""Which of a program's arguments it reads as code.

Words come here as text, with MARK standing for each placeholder.
"""

import re
from collections.abc import Iterator, Sequence

from attrs import frozen

MARK = "\0"  # No argument can hold a NUL.

_SHELL = re.compile(r"(?:r?ba|da|a|z|k|mk|lk|pdk|ok|ya|po|hu)?sh[\d.]*(?:-static)?|\$\{?(?:SHELL|BASH)\}?")
_WRAPPERS = re.compile(
    r"builtin|busybox|chroot|chrt|command|doas|env|exec|flock|ionice|nice|nohup|setsid|srun|stdbuf|sudo|taskset"
    r"|time|timeout|xargs"
)
_AWK = re.compile(r"[gmn]?awk")
_JOINS_ITS_ARGUMENTS = re.compile(r"ssh|watch|parallel")
_TAKES_A_SHELL_COMMAND = re.compile(r"su|runuser|flock|script|sg")


@frozen
class _Language:
    """Regular expressions for an interpreter's name and options."""

    name: str
    code_option: str
    option_with_value: str = "(?!)"


_LANGUAGES = (
    _Language(r"(?:python|pypy)[\d.]*t?", r"-[bBdEiIOPqsSuvx]*c", r"-[WX]"),
    _Language(r"perl[\d.]*", r"-[\dalnpstTuUwWX]*[eE]", r"-I"),
    _Language(r"ruby[\d.]*", r"-[\dalnpsvw]*e", r"-[CIr]"),
    _Language(r"node|nodejs|bun", r"-pe|-[ep]|--eval|--print", r"-r|--require|--import|--input-type"),
    _Language(r"php[\d.]*", r"-r", r"-[cd]"),
    _Language(r"R|Rscript|julia|lua[\d.]*|luajit", r"-[eE]|--eval", r"-[lpt]"),
    _Language(r"fish|t?csh|nu|xonsh|pwsh", r"--command|-[Cc]ommand|-[efil]*c"),
)


def program_name(word: str) -> str:
    return word.rpartition("/")[2]


def shell_scripts(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the place of each script of a POSIX shell's `-c` and the shell's name, behind any wrapper."""
    for at, word in enumerate(words):
        if _SHELL.fullmatch(name := program_name(word)):
            operand, letters = _shell_operand(words, at + 1)
            if "c" in letters and operand < len(words):
                yield operand, name


def foreign_code(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the place of each word of code that is not a `-c` script, and the program that runs it."""
    for at, word in enumerate(words):
        if language := _language(name := program_name(word)):
            yield from ((place, name) for place in _interpreter_arguments(language, words, at + 1)[0])
    for at in command_places(words):
        name = program_name(words[at])
        yield from ((place, name) for place in _code_operands(name, words, at + 1) if place < len(words))


def runs_its_input(words: Sequence[str]) -> str | None:
    """Return the name of the program, if this command reads its code from standard input."""
    for at in command_places(words):
        name = program_name(words[at])
        if _SHELL.fullmatch(name):
            operand, letters = _shell_operand(words, at + 1)
            from_stdin = "c" not in letters and ("s" in letters or _is_stdin(words, operand))
        elif language := _language(name):
            code, operand = _interpreter_arguments(language, words, at + 1)
            from_stdin = not code and _is_stdin(words, operand)
        else:
            from_stdin = name in (".", "source") and "/dev/stdin" in words
        if from_stdin:
            return name
    return None


def command_places(words: Sequence[str]) -> Iterator[int]:
    """Yield the places that may name the program: the first word, and what a wrapper such as `env` runs."""
    wrapped = False
    for at, word in enumerate(words):
        if wrapped and re.match(r"[-\d\0]|\w+=|[A-Z]+$|\{\}$", word) and word != "R" and "/" not in word:
            continue
        yield at
        if _WRAPPERS.fullmatch(program_name(word)):
            wrapped = True
        elif not (wrapped and _may_be_a_wrappers_value(words, at)):
            return


def _may_be_a_wrappers_value(words: Sequence[str], at: int) -> bool:
    return "=" in words[at] or words[at - 1].startswith("-") or words[at - 1] in ("flock", "chroot")


def _is_stdin(words: Sequence[str], operand: int) -> bool:
    return operand >= len(words) or words[operand] in ("-", "/dev/stdin")


def _language(name: str) -> _Language | None:
    return next((language for language in _LANGUAGES if re.fullmatch(language.name, name)), None)


def _shell_operand(words: Sequence[str], at: int) -> tuple[int, str]:
    """Return the place of the first word after a shell's options, and the letters of those options."""
    letters = ""
    while at < len(words) and words[at].startswith(("-", "+")):
        option = words[at]
        at += 1
        if option in ("-", "--"):
            break
        if option.startswith("--"):
            at += option in ("--rcfile", "--init-file", "--emulate")
        else:
            letters += option
            at += option.count("o") + option.count("O")
    return at, letters


def _interpreter_arguments(language: _Language, words: Sequence[str], at: int) -> tuple[list[int], int]:
    """Return the places of an interpreter's code, and the place of the first word after its options."""
    code = []
    is_python = language is _LANGUAGES[0]
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-", "--"):
        if is_python and words[at].startswith("-m"):
            break
        if option := re.match(language.code_option, words[at]):
            is_last = at + 1 == len(words)
            at += option.end() == len(words[at]) and not is_last and not re.fullmatch("-[ep]", words[at + 1])
            code.append(at)
            if is_python:
                break
        elif re.fullmatch(language.option_with_value, words[at]):
            at += 1
        at += 1
    return code, at


def _code_operands(name: str, words: Sequence[str], start: int) -> Sequence[int]:
    rest = range(start, len(words))
    if _AWK.fullmatch(name):
        at = _after_options(words, start, "-[Fv]")
        return [] if any(word.startswith(("-f", "--file")) for word in words[start:at]) else [at]
    if name == "ssh":
        return range(_after_options(words, start, "-[BbcDEeFIiJLlmOopQRSWw]") + 1, len(words))
    if _JOINS_ITS_ARGUMENTS.fullmatch(name):
        return range(start, next((at for at in rest if words[at].startswith(":::")), len(words)))
    if _TAKES_A_SHELL_COMMAND.fullmatch(name):
        return [at + ("=" not in words[at]) for at in rest if re.match(r"-[a-z]*c$|--command", words[at])][:1]
    if name == "env" and start < len(words) and re.match(r"-[iv]*S|--split-string", words[start]):
        return rest
    return []


def _after_options(words: Sequence[str], at: int, option_with_value: str) -> int:
    while at < len(words) and words[at].startswith("-"):
        at += 2 if re.fullmatch(option_with_value, words[at]) else 1
    return at
