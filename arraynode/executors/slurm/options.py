"""Options for sbatch: the user's, and how any is written in a script."""

import os
import re
from collections.abc import Iterable, Sequence

Option = tuple[str, str | None]
"""A long name, or a letter, and its value."""

_OPTION = re.compile(r"(?:--([a-z][a-z0-9-]+)(?:(?:=| +)(.*))?|-([A-Za-z]) *(.+)?)")
_LONG_NAMES = {"A": "account", "c": "cpus-per-task", "M": "clusters", "p": "partition", "t": "time"}
_LONG_NAMES |= {"cluster": "clusters", "q": "qos"}
# With any of these, jobs could not be submitted, found again or told apart.
_RESERVED = {"array", "chdir", "error", "export", "export-file", "help", "job-name", "output"}
_RESERVED |= {"quiet", "test-only", "usage", "version", "wait", "wrap", *"aDehJoQVW"}
_SITE_DEFAULTS = {
    f"SBATCH_{name.upper()}": name
    for name in ("account", "clusters", "constraint", "partition", "qos", "reservation", "wckey")
}
_SITE_DEFAULTS |= {"SBATCH_TIMELIMIT": "time", "SLURM_CLUSTERS": "clusters"}


def users_options(partition: str | None, account: str | None, sbatch: Sequence[str]) -> list[Option]:
    """Return the user's options. A later option wins, so defaults such as SBATCH_ACCOUNT come first."""
    if isinstance(sbatch, str):
        raise ValueError(f"sbatch must be a list of options, not {sbatch!r:.60}")
    defaults = [(name, os.environ.get(variable)) for variable, name in _SITE_DEFAULTS.items()]
    named = [*defaults, ("partition", partition), ("account", account)]
    options = [*((name, value) for name, value in named if value), *map(parse_option, sbatch)]
    for name, value in options:
        if not (value or "").isprintable():
            raise ValueError(f"Slurm's {name} must be one line of printable text, not {value!r:.60}")
    cluster = dict(options).get("clusters")
    if cluster and ("," in cluster or cluster.lower() == "all"):
        raise ValueError(
            f"a map runs on one Slurm cluster, and --clusters or SLURM_CLUSTERS says {cluster!r:.60}:"
            " choose one with --sbatch=--clusters=NAME"
        )
    others = [option for option in options if option[0] != "clusters"]
    return [*others, ("clusters", cluster)] if cluster else others


def cluster_of(sbatch: Sequence[str]) -> str:
    """The cluster that these options, or else the shell's variables, name. Empty for the login node's own."""
    return dict(users_options(None, None, sbatch)).get("clusters") or ""


def shell_defaults() -> dict[str, str]:
    """Those of the shell's variables that `users_options` reads."""
    return {name: os.environ[name] for name in _SITE_DEFAULTS if name in os.environ}


def parse_option(text: str) -> Option:
    if not (parts := _OPTION.fullmatch(text)):
        raise ValueError(f"an option for sbatch is one line, such as --qos=long, not {text!r:.60}")
    name, value = (parts[1], parts[2]) if parts[1] else (parts[3], parts[4])
    name = _LONG_NAMES.get(name, name)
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
