"""`arraynode-copilot`: a whole attempt, or what runs before and after its task."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from copilot.formats.records import Commit, ErrorRecord, read_record
from copilot.formats.table import ItemTable
from copilot.formats.task import TaskFile
from copilot.formats.types import Signature, ValueType
from copilot.job.download import download_inputs
from copilot.job.failures import Failure
from copilot.job.steps import Steps
from copilot.job.upload import expected_folders

TASK_FAILED, BAD_USAGE, STORAGE_FAILED, MAYBE_OUT_OF_MEMORY, STOPPED = 1, 2, 3, 4, 143


def _output_types(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, ValueType]:
    declared = {name: type for name, _, type in (text.partition(":") for text in texts)}
    if len(declared) < len(texts):
        raise click.BadParameter("an output is named twice")
    try:
        return dict(Signature.parse({}, declared).outputs)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _variables(text: str) -> dict[str, str]:
    variables = json.loads(text)
    if not (isinstance(variables, dict) and all(isinstance(value, str) for value in variables.values())):
        raise ValueError("give a JSON object of strings")
    return variables


def _option(
    name: str, kind: Any, help: str, *, required: bool = True, multiple: bool = False
) -> Callable[..., Any]:
    variable = f"ARRAYNODE_{name.upper()}"
    return click.option(
        f"--{name.replace('_', '-')}",
        type=kind,
        envvar=variable,
        show_envvar=True,
        required=required,
        multiple=multiple,
        help=help,
    )


_FOLDER = click.Path(file_okay=False)
_prefix = _option("prefix", click.STRING, "The map's path or URL.")
_index = _option("index", click.IntRange(min=0), "The item's index.")
_follows_success = click.option(
    "--follows-success", is_flag=True, help="An item has succeeded, so wait if a login is refused."
)
_env = _option("env", _variables, "Variables for the tasks, as a JSON object.", required=False)
_own_cgroup = _option(
    "own_cgroup", click.STRING, "The name of a cgroup that holds only this job.", required=False
)
_declared = click.option(
    "--output",
    "types",
    multiple=True,
    metavar="NAME:TYPE",
    callback=_output_types,
    help="An output. Repeatable.",
)


@click.group()
def main() -> None:
    """Run a map's attempts, or move one item's data between storage and a task's folders."""


@main.command()
@_prefix
@_index
@_option("inputs", _FOLDER, "The empty folder to fill.")
@_option("outputs", _FOLDER, "The outputs folder to make ready.", required=False)
@_declared
def download(prefix: str, index: int, inputs: str, outputs: str | None, types: dict[str, ValueType]) -> None:
    """Write an item's inputs as files."""
    with _short_errors():
        if os.path.isdir(inputs) and os.listdir(inputs):
            raise ValueError(f"the inputs folder {inputs} is not empty")
        table = ItemTable(prefix)
        download_inputs(table.row(index), table.inputs, inputs)
        if outputs:
            for name in ("", *expected_folders(types, ())):
                os.makedirs(os.path.join(outputs, name), exist_ok=True)


@main.command()
@_prefix
@_index
@_option("attempt", click.IntRange(min=0), "The attempt's number.")
@_option("outputs", _FOLDER, "The folder that the task wrote to.")
@_declared
@click.option("--exit-code", type=int, default=0, help="How the task ended. Only 0, the default, commits.")
def upload(
    prefix: str, index: int, attempt: int, outputs: str, types: dict[str, ValueType], exit_code: int
) -> None:
    """Store an attempt's outputs, then its record. An attempt that has committed is left as it is."""
    with _short_errors():
        if isinstance(read_record(prefix, index, attempt), Commit):
            return
        steps = Steps(prefix, None, (), types)
        record = steps.judge(index, attempt, exit_code, outputs, "")
        steps.store(index, attempt, record)
    if isinstance(record, ErrorRecord):
        _fail(record.message or record.cause, TASK_FAILED)


@main.command()
@_prefix
@_option("index", click.IntRange(min=0), "The item's index. Repeat it for a batch.", multiple=True)
@_option("attempt", click.IntRange(min=0), "The attempt's number, once for each index.", multiple=True)
@click.option("--task", metavar="JSON", help="The task, in place of task.json under the prefix.")
@_follows_success
@_env
@_own_cgroup
def run(
    prefix: str,
    index: tuple[int, ...],
    attempt: tuple[int, ...],
    task: str | None,
    follows_success: bool,
    env: dict[str, str] | None,
    own_cgroup: str | None,
) -> None:
    """Run whole attempts here, in order. An attempt that has a record is not run again."""
    from copilot.job.run import MAYBE_KILLED, run_job

    if len(index) != len(attempt) or len(set(index)) < len(index):
        raise click.UsageError("give each --index once, with one --attempt for each")
    with _short_errors():
        given = None if task is None else TaskFile.decode(os.fsencode(task), "--task")
        attempts = list(zip(index, attempt, strict=True))
        records = run_job(prefix, given, attempts, follows_success, env or {}, own_cgroup)
    exit_code = 0
    for item, record in records.items():
        if isinstance(record, ErrorRecord):
            click.echo(f"Error: item {item}: {record.cause}\n{record.message}".strip(), err=True)
            exit_code = {"stopped": STOPPED, "fatal": BAD_USAGE}.get(record.verdict, TASK_FAILED)
    sys.exit(MAYBE_OUT_OF_MEMORY if MAYBE_KILLED in records.values() else exit_code)


@main.command()
@_prefix
@click.option("--task", metavar="JSON", required=True, help="The task.")
@click.option("--worker", type=click.IntRange(min=0), required=True, help="The worker's number.")
@click.option("--slots", type=click.IntRange(min=1), default=1, help="How many attempts run at once.")
@_option("ends_at", click.FLOAT, "When this job will be ended, in seconds since 1970.", required=False)
@_follows_success
@_env
@_own_cgroup
def work(task: str, worker: int, ends_at: float | None, env: dict[str, str] | None, **options: Any) -> None:
    """Be one of a map's workers: run the attempts that its host hands over through the prefix."""
    from copilot.worker import on_machine

    with _short_errors():
        given = TaskFile.decode(os.fsencode(task), "--task")
        over = on_machine.work(
            task=given, number=worker, ends_at=ends_at or math.inf, env=env or {}, **options
        )
    sys.exit(MAYBE_OUT_OF_MEMORY if over.may_be_out_of_memory else STOPPED if over.is_stopped else 0)


@main.command(hidden=True)
@click.argument("plan")
@click.option("--message-file", type=click.Path(dir_okay=False), help="Where to say why it gave up.")
def pod(plan: str, message_file: str | None) -> NoReturn:
    """Serve the attempts of the pod that this runs in."""
    from copilot.pod.serve import serve

    serve(plan, message_file)


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        _fail(failure.record.message, BAD_USAGE if failure.record.verdict == "fatal" else STORAGE_FAILED)
    except (ValueError, FileNotFoundError, PermissionError) as error:
        _fail(str(error), BAD_USAGE)
    except OSError as error:
        _fail(str(error), STORAGE_FAILED)


def _fail(message: str, exit_code: int) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    sys.exit(exit_code)
