"""What a run would start, in words. Nothing is written, and no cluster is asked."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from arraynode.core.jobs import Attempt, Job
from arraynode.document.command import refuse_line_of_shell
from arraynode.hosting.plan import Cluster, Plan
from arraynode.items.sources import Items
from copilot.command.placeholders import Command


def commands(plan: Plan, items: Items) -> Iterator[str]:
    task = plan.task
    refuse_line_of_shell(task.command)
    if not task.command:
        raise ValueError("--dry-run prints commands, and this map has none")
    command = Command(task.command, task.signature)
    for index, row in enumerate(items.rows()):
        try:
            slot = index // plan.spec.batch % plan.spec.parallelism
            words = command.render({**task.constants, **row}, index=index, outputs_dir=os.curdir, slot=slot)
        except ValueError as error:
            raise ValueError(f"item {index}: {error}") from None
        yield shlex.join(words) + "\n"


def first_pod(plan: Plan, items: Items) -> Iterator[str]:
    from arraynode.executors.kubernetes import manifest
    from arraynode.items.yaml_file import to_yaml

    spec, task, cluster = plan.spec, plan.task, plan.cluster or Cluster()
    refuse_line_of_shell(task.command)
    if not spec.size:
        return
    tolerations: tuple[Any, ...] = cluster.spot_tolerations
    defaults = manifest.Defaults(spot_tolerations=tolerations, spot_node_selector=cluster.spot_node_selector)
    manifest.check(spec, defaults)
    attempts = tuple(Attempt(index, 0) for index in range(min(spec.batch, spec.size)))
    job = Job(attempts, spot=spec.interruptible)
    row = None if manifest.needs_copilot(spec) else {**task.constants, **next(items.rows())}
    yield (to_yaml([manifest.build_pod(spec, job, defaults, row)]))
