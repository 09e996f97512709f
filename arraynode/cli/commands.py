"""The commands and their flags. Each imports what it needs when it runs."""

import functools
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from arraynode.cli import flags
from arraynode.cli.agents import agents
from arraynode.cli.controller import controller
from arraynode.cli.exits import Exit
from arraynode.cli.flyte import flyte
from arraynode.report.streams import say

if TYPE_CHECKING:
    from arraynode.hosting.places.refs import Ref

_namespace = click.option("-n", "--namespace", metavar="NAME", help="Of resources.  [default: the context's]")
_context = click.option("--context", metavar="NAME", help="A kubeconfig context.  [default: the current]")


def _ref(command: Callable[..., Any]) -> Callable[..., Any]:
    """REF is a run folder, arraynode/NAME or a prefix."""

    @functools.wraps(command)
    def with_ref(ref: str, namespace: str | None, context: str | None, **others: Any) -> Any:
        from arraynode.hosting.places.refs import Ref

        return command(ref=Ref(ref, namespace, context), **others)

    return click.argument("ref", type=click.Path())(_namespace(_context(with_ref)))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="arraynode", message="%(prog)s %(version)s")
def arraynode() -> None:
    """Run one command over N items and get N results in order.

    \b
    arraynode run --glob '*.csv' --dir sizes -- wc -l {{item}}
    arraynode results sizes

    REF is a run folder, a resource as arraynode/NAME, or the output prefix of a map.
    """


class _RunCommand(click.Command):
    """Flags may follow a document. After the first word of a command, they are the command's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[flags.ARGUMENTS] = tuple(args)
        words = self.make_parser(ctx).parse_args(list(args))[0]["command"]
        first = words[0] if isinstance(words, tuple | list) and words else ""
        is_file = first.lower().endswith((".yaml", ".yml", ".json")) or first.startswith("/dev/")
        ctx.allow_interspersed_args = ctx.meta[flags.IS_DOCUMENT] = "--" not in args and (
            is_file or first == "-"
        )
        return super().parse_args(ctx, args)


@arraynode.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False}, params=[*flags.RUN])
@click.argument("command", nargs=-1, metavar="(MAP.yaml | -- COMMAND...)", type=click.UNPROCESSED)
@click.pass_context
def run(ctx: click.Context, /, folder: Path | None, **_flags: Any) -> Exit:
    """Run a command for each item, and print their stdout in order.

    In COMMAND, {{item}} or {{NAME}} is an input, {{index}} the item's number, and {{outputs.NAME}}
    where to write an output. The same run with the same --dir resumes.

    Give one kind of items. A flag that sets a NAME or a KEY can be repeated, as can --glob, --items,
    --secret, --spot-toleration and --sbatch.

    A document holds the items, the command and the policy in one file. Flags override it.
    """
    from arraynode.cli import driving
    from arraynode.cli.planning import RunFlags

    given = RunFlags.of(ctx)
    if not given.command and given.executor != "agent":
        raise click.UsageError("Missing argument '(MAP.yaml | -- COMMAND...)'.")
    if given.dry_run:
        _end_quietly_when_unread()
    return driving.run(folder, given)


@arraynode.command(hidden=True)
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("run_arguments", nargs=-1, type=click.UNPROCESSED)
def runner(folder: Path, run_arguments: tuple[str, ...]) -> Exit:
    """Be the runner that --detach starts. The arguments of its `run` are given for a stream."""
    from arraynode.cli import driving
    from arraynode.cli.planning import RunFlags

    given = RunFlags.of(run.make_context("run", list(run_arguments))) if run_arguments else None
    return driving.run_detached(folder, given)


@arraynode.command(params=[flags.DETACH])
@_ref
def resume(ref: "Ref", detach: bool) -> Exit:
    """Go on with a run that was stopped or suspended."""
    from arraynode.cli import driving

    return driving.resume(ref, detach=detach)


@arraynode.command()
@_ref
def suspend(ref: "Ref") -> None:
    """Start nothing new until `resume`. What runs may finish."""
    from arraynode.cli import driving

    driving.suspend(ref)


class _RetryCommand(click.Command):
    """A stray word, such as a second folder, must not become the command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after_dashes = args[args.index("--") + 1 :] if "--" in args else []
        rest = super().parse_args(ctx, args)
        command = list(ctx.params.get("command") or ())
        if len(command) > len(after_dashes) and not ctx.resilient_parsing:
            ctx.fail(f"Got unexpected extra argument ({command[0]!r:.60}). A new command goes after --")
        return rest


@arraynode.command(cls=_RetryCommand, params=[*flags.RETRY])
@_ref
@click.argument("command", nargs=-1, metavar="[-- NEW COMMAND...]", type=click.UNPROCESSED)
@click.pass_context
def retry(
    ctx: click.Context,
    /,
    ref: "Ref",
    only: str | None,
    force: bool,
    command: tuple[str, ...],
    detach: bool,
    **_changes: Any,
) -> Exit:
    """Run again the items of an ended map that did not succeed.

    A new command replaces the run's own from now on. The successes stay.
    """
    from arraynode.cli import driving

    changes = flags.given(ctx, flags.CHANGES) | ({"command": command} if command else {})
    if force and only is None:
        raise click.UsageError("--force needs --only, with the items to run again")
    return driving.retry(ref, only, changes, force=force, detach=detach)


@arraynode.command()
@_ref
@click.argument("parallelism", metavar="N", type=click.IntRange(min=1))
def scale(ref: "Ref", parallelism: int) -> None:
    """Change how many run at once. No running task is stopped."""
    from arraynode.cli import driving

    driving.scale(ref, parallelism)


@arraynode.command(params=[flags.ONLY])
@_ref
def abort(ref: "Ref", only: str | None) -> Exit:
    """End a run, and wait until its tasks are gone.

    With --only, just those items end, as failed and with no retry. The map goes on.
    """
    from arraynode.cli import aborting

    return aborting.abort(ref) if only is None else aborting.abort_items(ref, only)


@arraynode.command()
@_ref
@click.option("--data", is_flag=True, help="Also from an output prefix that is not in a run folder.")
def rm(ref: "Ref", data: bool) -> None:
    """Remove what a run wrote, or a resource that has ended. Other files stay."""
    from arraynode.hosting.places.removal import remove

    for note in remove(ref, data=data):
        say(note)


@arraynode.command()
@click.argument("folder", required=False, type=click.Path(path_type=Path))
@_namespace
@_context
def ls(folder: Path | None, namespace: str | None, context: str | None) -> None:
    """List the runs in a folder, or the resources in a namespace: state, age and command."""
    from arraynode.cli import reading

    _end_quietly_when_unread()
    is_cluster = namespace is not None or context is not None
    if folder and is_cluster:
        raise click.UsageError("give a folder or a namespace, not both")
    reading.print_runs(None if is_cluster else folder or Path(), namespace, context)


@arraynode.command()
@_ref
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(ref: "Ref", as_json: bool) -> None:
    """Show how far a run is, and what failed."""
    from arraynode.cli import reading

    _end_quietly_when_unread()
    reading.print_status(ref, as_json=as_json)


@arraynode.command()
@_ref
@click.option("--format", "form", type=click.Choice(["jsonl", "csv"]), default="jsonl", show_default=True)
@click.option("--field", metavar="NAME", help="Print only this output, input or field of each item.")
@click.option("--failed", is_flag=True, help="Print only the items that failed.")
@click.option("--usage", is_flag=True, help="Add each item's seconds, CPU seconds and peak memory, if known.")
def results(ref: "Ref", form: str, field: str | None, failed: bool, usage: bool) -> Exit:
    """Print one line for each item, in order."""
    from arraynode.cli import reading

    _end_quietly_when_unread()
    if field is not None and form == "csv":
        raise click.UsageError("--field prints bare values, so it cannot go with --format csv")
    return reading.print_results(ref, as_csv=form == "csv", field=field, failed=failed, usage=usage)


@arraynode.command()
@_ref
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="- is stdout."
)
def report(ref: "Ref", output: Path) -> None:
    """Write one HTML page that shows what happened."""
    from arraynode.cli import reading

    reading.write_report(ref, output)


@arraynode.command()
@_ref
@click.argument("index", type=flags.COUNT)
@click.option(
    "--attempt", type=flags.COUNT, metavar="N", help="Which attempt, from 0.  [default: the latest]"
)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until it ends.")
def logs(ref: "Ref", index: int, attempt: int | None, follow: bool) -> None:
    """Print an item's stdout to stdout, and its stderr to stderr."""
    from arraynode.report.logs import print_logs

    _end_quietly_when_unread()
    print_logs(ref.open_to_read(), index, attempt, follow=follow)


@arraynode.command()
@click.argument("path", metavar="MAP.yaml")
@click.option("--output-prefix", metavar="URL", help="In place of the document's outputPrefix.")
def stage(path: str, output_prefix: str | None) -> None:
    """Upload a document's local files, and print one that names only URLs.

    \b
    arraynode stage map.yaml | kubectl apply -f -
    """
    from arraynode.document.staging import staged
    from arraynode.items.yaml_file import to_yaml

    click.echo(to_yaml([staged(path, output_prefix)]), nl=False)


@arraynode.command()
@click.option("--name", default="arraynode-controller", show_default=True, help="Tells controllers apart.")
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
@click.option("--default-prefix", metavar="URL", help="Where the results of maps that name no prefix go.")
@click.option("--agents", metavar="FILE", help="The agents that maps may use. It is copied to a ConfigMap.")
@click.option("--storage-secret", metavar="NAME", help="The Secret with the S3 endpoint and keys.")
@click.option(
    "--replicas", type=flags.COUNT, default=2, show_default=True, help="One leads, and the rest stand by."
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
arraynode.add_command(flyte)


def _end_quietly_when_unread() -> None:
    """A command that only reads has nothing to tidy up, so `| head` may end it as it ends `cat`."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
