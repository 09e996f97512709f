"""The command that maps a Flyte task. It imports what it needs when it runs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from arraynode.cli import flags
from arraynode.cli.exits import Exit

if TYPE_CHECKING:
    from arraynode.cli.planning import RunFlags
    from arraynode.core.spec import ArraySpec
    from arraynode.flyte import FlyteMap
    from arraynode.hosting.settings.record import RunSettings
    from arraynode.items.sources import Items


@click.command()
@click.argument("template", metavar="TEMPLATE.pb")
@click.argument("inputs_path", metavar="INPUTS.pb")
@click.option(
    "--dir", "folder", type=click.Path(path_type=Path), required=True, metavar="DIR", help="The run folder."
)
@click.option("--bound", metavar="NAME", multiple=True, help="A list that every item gets whole.")
@click.option("--raw-prefix", metavar="URL", help="Where flytekit puts files.  [default: PREFIX/raw]")
@click.option(
    "--executor", type=click.Choice(["local", "kubernetes"]), help="Run processes or pods.  [default: local]"
)
def flyte(
    template: str, inputs_path: str, folder: Path, bound: Sequence[str], raw_prefix: str | None, **_flags: Any
) -> Exit:
    """Map a serialised Flyte task over the lists in its inputs.

    The last line printed is the place of the gathered outputs.pb. The same command resumes.
    """
    from arraynode.cli.planning import RunFlags

    try:
        from arraynode.flyte import FlyteMap
    except ModuleNotFoundError as error:
        raise click.ClickException(str(error)) from error
    given = RunFlags.of(click.get_current_context())
    return _run(FlyteMap.read(template, inputs_path, bound=bound), given, folder, raw_prefix)


flyte.params += [
    each for each in (*flags.POLICY, *flags.PODS) if each.name not in ("cache", "batch", "slots", "publish")
]


def _run(task: "FlyteMap", given: "RunFlags", path: Path, raw_prefix: str | None) -> Exit:
    from arraynode.cli import driving
    from arraynode.cli.signals import interrupt_on_signals
    from arraynode.hosting.loop.runner import when_storage_answers
    from arraynode.hosting.run import Run
    from arraynode.report.streams import say

    interrupt_on_signals()
    if (code := driving.run_in_folder(path, *_plan(task, given, path, raw_prefix))) is Exit.OK:
        run = Run.open(path)
        click.echo(when_storage_answers(lambda: task.gather(run.spec, run.status), say))
    return code


def _plan(
    task: "FlyteMap", given: "RunFlags", path: Path, raw_prefix: str | None
) -> tuple["ArraySpec", "RunSettings", "Items"]:
    from attrs import evolve

    from arraynode.cli.planning import name_of, under_flags
    from arraynode.core.pod import PodOptions
    from arraynode.document.pod_template import read_pod_template
    from arraynode.executors.cpus import cpu_count
    from arraynode.hosting.places.folder import stored_prefix
    from arraynode.items.sources import from_lists

    pod = None
    if given.executor == "kubernetes":
        # The task's folders are added to the template, so the flag must not replace it afterwards.
        for_pods = dict(given.options)
        template = read_pod_template(for_pods.pop("pod_template")) if "pod_template" in for_pods else None
        pod = PodOptions(namespace=for_pods.get("namespace"), template=template)
        given = evolve(given, options=for_pods)
    else:
        _check_program(task)
    prefix = stored_prefix(given.policy.get("output_prefix"), path)
    spec = task.spec(
        name=name_of(path),
        uid=os.urandom(16).hex(),
        output_prefix=prefix,
        raw_prefix=raw_prefix,
        pod=pod,
        parallelism=cpu_count(),
        keep_going=True,
    )
    lists, types = cast(dict[str, list[Any]], spec.lists or {}), spec.task.inputs if spec.task else {}
    items = from_lists(lists, {name: types[name] for name in lists})
    return *under_flags(evolve(spec, items=None, output_prefix=prefix), items, given, path), items


def _check_program(task: "FlyteMap") -> None:
    """Refuse a task whose program is not on this machine, since every item would fail for good."""
    import shutil

    from arraynode.flyte.translation import fixed_paths

    container = task.template.container
    program = [*container.command, *container.args][0]
    search_path = next((pair.value for pair in container.env if pair.key == "PATH"), None)
    is_an_input = "{{" in program or program.startswith(fixed_paths(task.template)[0])
    if not (is_an_input or shutil.which(program, path=search_path)):
        raise ValueError(
            f"the task's command {program!r} is not on this machine: "
            "install it, or run the task's image with --executor kubernetes"
        )
