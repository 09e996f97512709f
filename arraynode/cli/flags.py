"""The flags that describe a map, in the order of `--help`.

A flag that overrides the document is named after its keyword in `arraynode.document.changes`, and needs no
other code. Importing this module must stay cheap, as `--help` does it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from arraynode.cli.spellings import (
    batch,
    character,
    devices,
    exit_codes,
    json_object,
    once,
    pairs,
    task_type,
    time_limit,
    timeout,
    tolerations,
)

COUNT = click.IntRange(min=0)
ARGUMENTS = "arraynode.arguments"
"""The key in the context's `meta` for the words after `run`."""
IS_DOCUMENT = "arraynode.is_document"
"""The key in the context's `meta` that says whether the first word after the flags names a document."""


def given(ctx: click.Context, group: Sequence[click.Option]) -> dict[str, Any]:
    """The values of those flags of the group that the user gave. None is a value, as for `--timeout off`."""
    names = (str(each.name) for each in group)
    return {
        name: ctx.params[name]
        for name in names
        if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }


def spelled(name: str) -> str:
    """The flag of `run` that has this name, as the user types it."""
    return next(each.opts[-1] for each in RUN if each.name == name)


def _flag(
    names: str, metavar: str | None, help: str, read: Callable[[str, Any], Any] | None = None, **options: Any
) -> click.Option:
    """`names` are the flag's spellings, then its keyword if that differs. `read` parses its text."""

    def value_of(_ctx: click.Context, flag: click.Parameter, text: Any) -> Any:
        return read(flag.opts[-1], text) if read and text is not None else text

    return click.Option(names.split(), metavar=metavar, help=help, callback=value_of, **options)


_repeated = partial(_flag, multiple=True)
_time = partial(_flag, read=time_limit)
_types = partial(pairs, separator=":", what="TYPE")
_POSITIVE = click.IntRange(min=1)

TASK = (
    _repeated("--range", "N", "The items are 0 to N-1.", once, type=COUNT),
    _repeated("--glob globs", "PATTERN", "The items are the files that match; ** spans folders."),
    _repeated("--items files", "FILE", "A sheet, JSON, Parquet or plain lines; - is stdin."),
    _flag("-0 null_separated", None, "In --items, a NUL ends each item.", is_flag=True),
    _flag("--no-header", None, "In --items, the first row is an item too.", is_flag=True),
    _repeated("--comment", "CHAR", "In --items, skip lines that start with this.", character),
    _flag("--stream", None, "Start while --items is still being read.", is_flag=True),
    _repeated(
        "--items-from", "REF", "The items are another run's outputs, as they come.", once, type=click.Path()
    ),
    _repeated("--product", "NAME=A,B", "The items are every combination.", partial(pairs, what="A,B,...")),
    _repeated("--const constants", "NAME=VALUE", "An input of every item.", pairs),
    _repeated("--input inputs", "NAME:TYPE", "The type of an input.", _types),
    _repeated("--output outputs", "NAME:TYPE", "An output of the command.  [default: its stdout]", _types),
)
POLICY = (
    _flag("--output-prefix", "URL", "A new or empty place for outputs and logs.  [default: DIR/data]"),
    _repeated("--publish", "NAME=TEMPLATE", "Copy an output to this name.", partial(pairs, what="TEMPLATE")),
    _flag("--cache", "URL", "A folder or bucket of results that any run may reuse."),
    _repeated("--depends-on", "PATH", "Another file or folder that results are made from."),
    _flag("--reuse", None, "Keep results even if their sources have changed.", type=click.Choice(["always"])),
    _repeated("--env", "NAME=VALUE", "An environment variable. It may hold {{slot}}.", pairs),
    _flag(
        "-j --jobs parallelism",
        "N",
        "Run N processes, pods or jobs at once.  [default: CPUs]",
        type=_POSITIVE,
    ),
    _flag("--batch", "B", "Items in a row for a pod or job; auto: workers.  [default: 1]", batch),
    _flag("--slots", "N", "Pods, Slurm: items at once in each. Implies --batch auto.", type=_POSITIVE),
    _flag("--rate", "N/s", "Start at most so many attempts, such as 50/s, 600/m or 10/h."),
    _flag("--retries", "N", "Try a failed item N more times.  [default: 0]", type=COUNT),
    _flag("--no-retry-on", "CODES", "These exit codes fail an item at once, such as 2,64-78.", exit_codes),
    _flag("--system-retries", "N", "Retries of an item that was not at fault.  [default: 3]", type=COUNT),
    _flag(
        "--timeout timeout_seconds",
        "TIME",
        "End an attempt after 1h30m or 1:30:00, say, or {{INPUT}}.  [default: off]",
        timeout,
    ),
    _flag("--min-success-ratio", "R", "The share of items that must succeed.  [default: 1]", type=float),
    _flag(
        "--fail-fast keep_going",
        None,
        "Stop the rest once the map cannot succeed.",
        lambda _flag, fails_fast: not fails_fast,
        is_flag=True,
    ),
)
AGENTS = (
    _flag("--agents", "FILE", "Agents: Flyte's configuration of where they are."),
    _flag("--task-type", "TYPE[:VERSION]", "Agents: the type of task, which picks one.", task_type),
    _flag("--custom", "JSON", "Agents: the task template's custom settings.", json_object),
    _time("--route-timeout route_timeout_seconds", "TIME", "Agents: wait for one, or off.  [default: 5m]"),
)
RESOURCES = (
    _flag("--cpu", "AMOUNT", "Pods, Slurm: CPUs for each, such as 2, 500m or {{INPUT}}."),
    _flag("--memory", "AMOUNT", "Pods, Slurm: memory for each: 4Gi, {{INPUT}} or {{INPUT}}Gi."),
    _flag("--max-memory", "AMOUNT", "Pods, Slurm: double memory up to this, if killed."),
    _flag("--gpu", "N", "Pods, Slurm: GPUs for each, such as 1 or {{INPUT}}.", devices),
)
SLURM = (
    _flag("--partition", "NAME", "Slurm: where the jobs run."),
    _flag("--account", "NAME", "Slurm: what they are charged to."),
    _repeated("--sbatch", "OPTION", "Slurm: another option of sbatch, such as --qos=low."),
)
PODS = (
    _flag("--image", "IMAGE", "Pods: the image that has the command.  [default: the template's]"),
    _flag("-n --namespace", "NAME", "Pods: where they run.  [default: the context's]"),
    _flag("--context", "NAME", "Pods: a kubeconfig context.  [default: the current]"),
    *RESOURCES,
    _repeated("--secret secrets", "NAME", "Pods: a Secret's keys as variables; or VAR=NAME/KEY."),
    _flag("--pod-template", "FILE", "Pods: the YAML or JSON that each starts from."),
    _flag("--copilot-image", "IMAGE", "Pods: moves files.  [env: ARRAYNODE_COPILOT_IMAGE]"),
    _flag("--storage-secret", "NAME", "Pods: the S3 keys.  [env: ARRAYNODE_STORAGE_SECRET]"),
    _flag("--interruptible", None, "Pods: run on spot nodes.", is_flag=True),
    _repeated("--spot-selector spot_node_selector", "KEY=VALUE", "Pods: a label of spot nodes.", pairs),
    _repeated("--spot-toleration spot_tolerations", "TAINT", "Pods: as KEY[=VALUE][:EFFECT].", tolerations),
    _time(
        "--unschedulable-timeout unschedulable_timeout_seconds",
        "TIME",
        "Pods: wait for a spot node, or off.  [default: 5m]",
    ),
    _time("--start-timeout start_timeout_seconds", "TIME", "Pods: wait for a start, or off.  [default: 5m]"),
)
DETACH = _flag("--detach", None, "Return once the map has a runner that outlasts this shell.", is_flag=True)
RUN = (
    *TASK,
    *POLICY,
    _flag("--dry-run", None, "Print what would run, and start nothing.", is_flag=True),
    DETACH,
    _flag(
        "--dir folder", "DIR", "The run folder.  [default: in .arraynode/]", type=click.Path(path_type=Path)
    ),
    _flag(
        "--executor",
        None,
        "Run processes, pods, Slurm's or agents' jobs.  [default: local]",
        type=click.Choice(["local", "kubernetes", "slurm", "agent"]),
    ),
    *AGENTS,
    *PODS,
    *SLURM,
)

CHANGES = (
    _repeated("--env", "NAME=VALUE", "Add or replace an environment variable.", pairs),
    _flag("--image", "IMAGE", "A new image for the pods."),
    _flag("--cpu", "AMOUNT", "New CPUs for each pod or job, or {{INPUT}}."),
    _flag("--gpu", "N", "New GPUs for each pod or job, or {{INPUT}}.", devices),
    _flag("--memory", "AMOUNT", "New memory for each pod or job, or {{INPUT}}."),
    _flag("--timeout timeout_seconds", "TIME", "A new limit on an attempt, {{INPUT}}, or off.", timeout),
    _flag("--retries", "N", "A new number of retries.", type=COUNT),
    _flag("--no-retry-on", "CODES", "New exit codes that fail an item at once.", exit_codes),
)
ONLY = _flag("--only", "ITEMS", "Just these items, such as 3,7-9.")
RETRY = (
    ONLY,
    _flag("--force", None, "Run the items of --only again, though they succeeded.", is_flag=True),
    *CHANGES,
    DETACH,
)
