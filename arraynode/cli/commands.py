"""The commands and their flags. Each imports what it needs when it runs."""

import signal
from pathlib import Path
from typing import Any

import click

from arraynode.cli.agents import agents
from arraynode.cli.controller import controller
from arraynode.cli.exits import Exit, say
from arraynode.cli.flyte import flyte_command

_folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
_IS_DOCUMENT = "arraynode.is_document"
_count = click.IntRange(min=0)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="arraynode", message="%(prog)s %(version)s")
def arraynode() -> None:
    """Run one command over N items and get N results in order.

    \b
    arraynode run --glob '*.csv' --dir sizes -- wc -l {{item}}
    arraynode results sizes
    """


class _Run(click.Command):
    """Flags may follow a document. After the first word of a command, they are the command's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = self.make_parser(ctx).parse_args(list(args))[0]["command"]
        first = words[0] if isinstance(words, tuple | list) and words else ""
        is_file = first.lower().endswith((".yaml", ".yml", ".json")) or first.startswith("/dev/")
        ctx.allow_interspersed_args = ctx.meta[_IS_DOCUMENT] = "--" not in args and (is_file or first == "-")
        return super().parse_args(ctx, args)


@arraynode.command(cls=_Run, context_settings={"allow_interspersed_args": False})
@click.option("--range", "size", type=_count, metavar="N", help="The items are 0 to N-1.")
@click.option("--glob", metavar="PATTERN", help="The items are the files that match; ** spans folders.")
@click.option("--items", metavar="FILE", help="CSV, TSV, JSON, JSON Lines or plain lines; - is stdin.")
@click.option("--product", metavar="NAME=A,B", multiple=True, help="The items are every combination.")
@click.option("--const", "constants", metavar="NAME=VALUE", multiple=True, help="An input of every item.")
@click.option("--input", "inputs", metavar="NAME:TYPE", multiple=True, help="The type of an input.")
@click.option("--output", "outputs", metavar="NAME:TYPE", multiple=True, help="An output of the command.")
@click.option("--output-prefix", metavar="URL", help="Where outputs and logs go.  [default: DIR/data]")
@click.option("--publish", metavar="NAME=TEMPLATE", multiple=True, help="Copy an output to this name.")
@click.option("--cache", metavar="URL", help="A folder or bucket of results that any run may reuse.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), metavar="N", help="Run N at once.  [default: CPUs]")
@click.option("--batch", type=click.IntRange(min=1), metavar="B", help="Give a slot or pod B items in a row.")
@click.option("--retries", type=_count, metavar="N", help="Try a failed item N more times.")
@click.option(
    "--system-retries", type=_count, metavar="N", help="The same, if it was not at fault.  [default: 3]"
)
@click.option("--timeout", metavar="TIME", help="End an attempt that runs longer, such as 30s or 1h.")
@click.option("--min-success-ratio", type=float, metavar="R", help="The share of items that must succeed.")
@click.option("--fail-fast", is_flag=True, help="Stop the rest once the map cannot succeed.")
@click.option("--dry-run", is_flag=True, help="Print the commands or the first pod, and start nothing.")
@click.option("--dir", "folder", type=click.Path(path_type=Path), metavar="DIR", help="The run folder.")
@click.option(
    "--executor",
    type=click.Choice(["local", "kubernetes", "agent"]),
    help="Run processes, pods or agents' jobs.  [default: local]",
)
@click.option("--agents", metavar="FILE", help="Agents: Flyte's configuration of where they are.")
@click.option("--task-type", metavar="TYPE[:VERSION]", help="Agents: the type of task, which picks one.")
@click.option("--custom", metavar="JSON", help="Agents: the task template's custom settings.")
@click.option("--route-timeout", metavar="TIME", help="Agents: wait for one, or off.  [default: 5m]")
@click.option("--image", metavar="IMAGE", help="Pods: the image that has the command.")
@click.option("--namespace", metavar="NAME", help="Pods: where they run.  [default: the context's]")
@click.option("--context", metavar="NAME", help="Pods: a kubeconfig context.  [default: the current]")
@click.option("--cpu", metavar="AMOUNT", help="Pods: CPUs for each, such as 2 or 500m.")
@click.option("--memory", metavar="AMOUNT", help="Pods: memory for each, such as 256Mi.")
@click.option("--max-memory", metavar="AMOUNT", help="Pods: double an item's memory up to this, if killed.")
@click.option("--gpu", type=_count, metavar="N", help="Pods: NVIDIA GPUs for each.")
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="Pods: an environment variable.")
@click.option(
    "--secret", metavar="NAME", multiple=True, help="Pods: a Secret's keys as variables; or VAR=NAME/KEY."
)
@click.option("--pod-template", metavar="FILE", help="Pods: the YAML or JSON that each starts from.")
@click.option("--copilot-image", metavar="IMAGE", help="Pods: moves files.  [env: ARRAYNODE_COPILOT_IMAGE]")
@click.option("--storage-secret", metavar="NAME", help="Pods: the S3 keys.  [env: ARRAYNODE_STORAGE_SECRET]")
@click.option("--interruptible", is_flag=True, help="Pods: run on spot nodes.")
@click.option("--spot-selector", metavar="KEY=VALUE", multiple=True, help="Pods: a label of spot nodes.")
@click.option("--spot-toleration", metavar="TAINT", multiple=True, help="Pods: as KEY[=VALUE][:EFFECT].")
@click.option(
    "--unschedulable-timeout", metavar="TIME", help="Pods: wait for a spot node, or off.  [default: 5m]"
)
@click.option("--start-timeout", metavar="TIME", help="Pods: wait for a start, or off.  [default: 5m]")
@click.argument("command", nargs=-1, metavar="(MAP.yaml | -- COMMAND...)", type=click.UNPROCESSED)
def run(folder: Path | None, **flags: Any) -> Exit:
    """Run a command for each item, and print their stdout in order.

    In COMMAND, {{item}} or {{NAME}} is an input, {{index}} the item's number, and {{outputs.NAME}}
    where to write an output. The same run with the same --dir resumes.

    A document holds the items, the command and the policy in one file. Flags override it.
    """
    if not flags["command"] and flags["executor"] != "agent":
        raise click.UsageError("Missing argument '(MAP.yaml | -- COMMAND...)'.")

    if flags["dry_run"]:
        _end_quietly_when_unread()

    from arraynode.cli import driving
    from arraynode.cli.flags import RunFlags

    return driving.run(folder, RunFlags.of(flags), is_document=click.get_current_context().meta[_IS_DOCUMENT])


@arraynode.command()
@_folder
def resume(folder: Path) -> Exit:
    """Go on with a run that was stopped."""
    from arraynode.cli import driving

    return driving.resume(folder)


@arraynode.command()
@_folder
@click.option("--only", metavar="INDEXES", help="Just these items, such as 3,7-9.")
@click.option("--memory", metavar="AMOUNT", help="New memory for each pod.")
@click.option("--timeout", metavar="TIME", help="A new limit on an attempt, or off.")
@click.option("--retries", type=_count, metavar="N", help="A new number of retries.")
def retry(folder: Path, **flags: Any) -> Exit:
    """Run again the items of an ended map that did not succeed."""
    from arraynode.cli import driving
    from arraynode.cli.retry_flags import RetryFlags

    return driving.retry(folder, RetryFlags(**flags))


@arraynode.command()
@_folder
@click.argument("parallelism", metavar="N", type=click.IntRange(min=1))
def scale(folder: Path, parallelism: int) -> None:
    """Change how many run at once. No running task is stopped."""
    from arraynode.cli import driving

    driving.scale(folder, parallelism)


@arraynode.command()
@_folder
def abort(folder: Path) -> Exit:
    """End a run, and wait until its tasks are gone."""
    from arraynode.cli import driving

    return driving.abort(folder)


@arraynode.command()
@_folder
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(folder: Path, as_json: bool) -> None:
    """Show how far a run is, and what failed."""
    from arraynode.cli import reading

    _end_quietly_when_unread()
    reading.print_status(folder, as_json=as_json)


@arraynode.command()
@_folder
@click.option("--format", "form", type=click.Choice(["jsonl", "csv"]), default="jsonl", show_default=True)
def results(folder: Path, form: str) -> None:
    """Print one line for each item, in order."""
    from arraynode.cli import reading

    _end_quietly_when_unread()
    reading.print_results(folder, as_csv=form == "csv")


@arraynode.command()
@_folder
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="- is stdout."
)
def report(folder: Path, output: Path) -> None:
    """Write one HTML page that shows what happened."""
    from arraynode.cli.report import write_report

    write_report(folder, output)


@arraynode.command()
@_folder
@click.argument("index", type=_count)
@click.option("--attempt", type=_count, metavar="N", help="Which attempt, from 0.  [default: the latest]")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until it ends.")
def logs(folder: Path, index: int, attempt: int | None, follow: bool) -> None:
    """Print an item's stdout to stdout, and its stderr to stderr."""
    from arraynode.cli import logs

    _end_quietly_when_unread()
    logs.print_logs(folder, index, attempt, follow=follow)


@arraynode.command()
@click.argument("path", metavar="MAP.yaml")
@click.option("--output-prefix", metavar="URL", help="In place of the document's outputPrefix.")
def stage(path: str, output_prefix: str | None) -> None:
    """Upload a document's local files, and print one that names only URLs.

    \b
    arraynode stage map.yaml | kubectl apply -f -
    """
    from arraynode.cli.staging import staged
    from arraynode.items.yaml_file import to_yaml

    click.echo(to_yaml([staged(path, output_prefix)]), nl=False)


@arraynode.command()
@click.option("--namespace", default="default", show_default=True, help="Where the controller runs.")
@click.option("--watch-namespace", metavar="NAME", help="Serve only this namespace.  [default: all]")
@click.option(
    "--image",
    envvar="ARRAYNODE_COPILOT_IMAGE",
    default="arraynode-copilot:latest",
    show_default=True,
    show_envvar=True,
    help="The image of the controller and the copilot.",
)
@click.option(
    "--allow-prefix", "allow_prefixes", metavar="URL", multiple=True, help="Where maps may read and write."
)
@click.option("--storage-secret", metavar="NAME", help="The Secret with the S3 endpoint and keys.")
@click.option(
    "--replicas", type=_count, default=2, show_default=True, help="One leads, and the rest stand by."
)
@click.option("--crds-only", is_flag=True, help="Print the CRDs and nothing else.")
def manifests(crds_only: bool, **options: Any) -> None:
    """Print the CRDs, the controller's rights and its Deployment.

    \b
    arraynode manifests --allow-prefix s3://results | kubectl apply -f -
    """
    from arraynode.controller.manifests import crds, manifests
    from arraynode.items.yaml_file import to_yaml

    click.echo(to_yaml(crds() if crds_only else manifests(**options)), nl=False)
    if not (crds_only or options["allow_prefixes"]):
        say("arraynode: with no --allow-prefix, this controller will refuse every map")


arraynode.add_command(agents)
arraynode.add_command(controller)
arraynode.add_command(flyte_command(run))


def _end_quietly_when_unread() -> None:
    """A command that only reads has nothing to tidy up, so `| head` may end it as it ends `cat`."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
