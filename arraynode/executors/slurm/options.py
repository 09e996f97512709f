"""Options for sbatch: the user's, and how any is written in a script."""

import os
import re
from collections.abc import Iterable, Sequence

Option = tuple[str, str | None]
"""A long name, or a letter, and its value."""

_OPTION = re.compile(r"(?:--([a-z][a-z0-9-]+)(?:(?:=| +)(.*))?|-([A-Za-z]) *(.+)?)")
_LONG_NAMES = {"A": "account", "c": "cpus-per-task", "p": "partition", "t": "time"}
# With any of these, jobs could not be submitted, found again or told apart.
_RESERVED = {"array", "chdir", "clusters", "error", "export", "export-file", "help", "job-name", "output"}
_RESERVED |= {"quiet", "test-only", "usage", "version", "wait", "wrap", *"aDehJMoQVW"}
_SITE_DEFAULTS = {name: name.lower() for name in ("ACCOUNT", "CONSTRAINT", "PARTITION", "QOS", "RESERVATION")}
_SITE_DEFAULTS |= {"TIMELIMIT": "time", "WCKEY": "wckey"}


def users_options(partition: str | None, account: str | None, sbatch: Sequence[str]) -> list[Option]:
    """Of two with one name the later counts, so the login shell's SBATCH_ACCOUNT and its like come first."""
    if isinstance(sbatch, str):
        raise ValueError(f"sbatch must be a list of options, not {sbatch!r:.60}")
    defaults = [(name, os.environ.get(f"SBATCH_{variable}")) for variable, name in _SITE_DEFAULTS.items()]
    named = [*defaults, ("partition", partition), ("account", account)]
    options = [*((name, value) for name, value in named if value), *map(_parse, sbatch)]
    for name, value in options:
        if not (value or "").isprintable():
            raise ValueError(f"Slurm's {name} must be one line of printable text, not {value!r:.60}")
    return options


def _parse(text: str) -> Option:
    if not (parts := _OPTION.fullmatch(text)):
        raise ValueError(f"an option for sbatch is one line, such as --qos=long, not {text!r:.60}")
    name, value = (parts[1], parts[2]) if parts[1] else (_LONG_NAMES.get(parts[3], parts[3]), parts[4])
    # sbatch takes the start of a long name for all of it.
    if name in _RESERVED or (len(name) > 1 and any(each.startswith(name) for each in _RESERVED)):
        raise ValueError(f"{text!r:.60} cannot be given to sbatch: arraynode needs that option for itself")
    return name, value


def directives(options: Iterable[Option]) -> list[str]:
    lines = []
    for name, value in options:
        flag, joint = (f"--{name}", "=") if len(name) > 1 else (f"-{name}", "")
        if value is not None and not re.fullmatch(r"[\w%+,./:@=-]+", value):
            value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
        lines.append(f"#SBATCH {flag}" if value is None else f"#SBATCH {flag}{joint}{value}")
    return lines
