"""What a run would start, in words. Nothing is written, and no cluster is asked."""

import os
import shlex
import sys
from typing import Any

from arraynode.cli.exits import Exit
from arraynode.core.jobs import Attempt, Job
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.document.command import refuse_line_of_shell
from arraynode.hosting.plan import Cluster, Plan
from arraynode.items.sources import Items
from copilot.command.placeholders import Command


def print_plan(plan: Plan, task: Task, items: Items) -> Exit:
    refuse_line_of_shell(task.command)
    if plan.cluster is None:
        _print_commands(task, items)
    elif plan.spec.size:
        _print_first_pod(plan.spec, plan.cluster, task, items)
    return Exit.OK


def _print_commands(task: Task, items: Items) -> None:
    if not task.command:
        raise ValueError("--dry-run prints commands, and this map has none")
    command = Command(task.command, task.signature)
    for index, row in enumerate(items.rows()):
        try:
            words = command.render({**task.constants, **row}, index=index, outputs_dir=os.curdir)
        except ValueError as error:
            raise ValueError(f"item {index}: {error}") from None
        sys.stdout.buffer.write(os.fsencode(shlex.join(words)) + b"\n")


def _print_first_pod(spec: ArraySpec, cluster: Cluster, task: Task, items: Items) -> None:
    from arraynode.executors.kubernetes import manifest
    from arraynode.items.yaml_file import to_yaml

    tolerations: tuple[Any, ...] = cluster.spot_tolerations
    defaults = manifest.Defaults(spot_tolerations=tolerations, spot_node_selector=cluster.spot_node_selector)
    manifest.check(spec, defaults)
    attempts = tuple(Attempt(index, 0) for index in range(min(spec.batch, spec.size)))
    job = Job(attempts, spot=spec.interruptible)
    row = None if manifest.needs_copilot(spec) else {**task.constants, **next(items.rows())}
    sys.stdout.write(to_yaml([manifest.build_pod(spec, job, defaults, row)]))
