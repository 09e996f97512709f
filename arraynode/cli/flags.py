"""From the flags of `run` to a plan and its items. Everything is checked, and nothing is written."""

import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, cast

from attrs import evolve, fields_dict, frozen

from arraynode.cli.agent_flags import AgentFlags
from arraynode.cli.pod_flags import PodFlags
from arraynode.cli.spellings import pairs, time_limit
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.core.task import Task
from arraynode.executors.cpus import cpu_count
from arraynode.hosting.executors import placed
from arraynode.hosting.folder import own_places, stored_location, stored_prefix
from arraynode.hosting.plan import Plan
from arraynode.items.columns import Column
from arraynode.items.sources import (
    Items,
    from_file,
    from_glob,
    from_product,
    from_range,
    read_constants,
    wanted_by,
)
from arraynode.storage.publish_names import Publication, check_names
from copilot.formats.table import table_digest
from copilot.formats.types import parse_type


@frozen(kw_only=True)
class RunFlags:
    command: Sequence[str]
    size: int | None
    glob: str | None
    items: str | None
    product: Sequence[str]
    constants: Sequence[str]
    inputs: Sequence[str]
    outputs: Sequence[str]
    output_prefix: str | None
    publish: Sequence[str]
    cache: str | None
    jobs: int | None
    batch: int | None
    retries: int | None
    system_retries: int | None
    timeout: str | None
    min_success_ratio: float | None
    fail_fast: bool
    dry_run: bool
    executor: str | None
    pod: PodFlags
    agent: AgentFlags

    @classmethod
    def of(cls, flags: dict[str, Any]) -> Self:
        for_pods = {name: flags[name] for name in fields_dict(PodFlags)}
        for_agents = {name: flags[name] for name in fields_dict(AgentFlags)}
        own = {name: flags[name] for name in flags.keys() - for_pods - for_agents.keys()}
        return cls(**own, pod=PodFlags(**for_pods), agent=AgentFlags(**for_agents))


def plan_run(flags: RunFlags, folder: Path) -> tuple[Plan, Items]:
    texts = pairs("--const", flags.constants, "=", "VALUE")
    types = pairs("--input", flags.inputs, ":", "TYPE")
    constant_types, constants = read_constants(texts, types)
    items = _items(flags, types, constants, folder)
    if both := sorted(items.inputs.keys() & texts.keys()):
        raise ValueError(f"--const {both[0]}: the items have an input of that name already")
    task = Task(
        command=flags.command,
        inputs={**items.inputs, **constant_types},
        outputs=pairs("--output", flags.outputs, ":", "TYPE"),
        constants=constants,
    )
    spec = ArraySpec(
        name=os.path.basename(os.path.abspath(folder)) or "run",
        uid=os.urandom(16).hex(),
        size=MAX_ITEMS,
        task=task,
        output_prefix=stored_prefix(None, folder),
        agent=flags.agent.options() if flags.executor == "agent" else None,
        parallelism=cpu_count(),
        keep_going=True,
    )
    return plan_of(spec, items, flags, folder), items


def plan_of(spec: ArraySpec, items: Items, flags: RunFlags, folder: Path) -> Plan:
    """`spec` with the flags laid over it, and with the size of the items."""
    # A wrong policy is refused before a million items are read.
    plan = Plan(spec=_with_policy(spec, flags, folder), items_digest="", cwd=os.getcwd())
    plan = _on_executor(plan, flags)
    size, digest = _measure(items, cast(Task, spec.task))
    plan = evolve(plan, spec=evolve(plan.spec, size=size), items_digest=digest)
    if flags.publish:
        publication = Publication(pairs("--publish", flags.publish, "=", "TEMPLATE"), plan.cwd)
        reserved = [*own_places(folder, plan.spec.output_prefix), *filter(None, [plan.spec.cache])]
        check_names(publication, cast(Task, spec.task), items.rows(), reserved)
        plan = evolve(plan, publication=publication)
    return placed(plan, folder) if plan.cluster and not flags.dry_run else plan


def _on_executor(plan: Plan, flags: RunFlags) -> Plan:
    spec = plan.spec
    if spec.agent and flags.executor not in (None, "agent"):
        raise ValueError(f"the document has spec.agent, so it cannot run with --executor {flags.executor}")
    if spec.agent or flags.executor == "agent":
        flags.pod.refuse_any()
        return flags.agent.applied_to(evolve(plan, spec=evolve(spec, pod=None)))
    flags.agent.refuse_any()
    if flags.executor == "kubernetes":
        return flags.pod.applied_to(plan)
    flags.pod.refuse_any()
    return evolve(plan, spec=evolve(spec, pod=None), env=spec.pod.env if spec.pod else {})


def _items(flags: RunFlags, types: dict[str, str], constants: Container[str], folder: Path) -> Items:
    types = {name: text for name, text in types.items() if name not in constants}
    match flags.size, flags.glob, flags.items, flags.product:
        case int(size), None, None, []:
            return from_range(size, types)
        case None, str(pattern), None, []:
            return outside(folder, from_glob(pattern, types))
        case None, None, str(path), []:
            return from_file(path, types, wanted_by(flags.command, constants))
        case None, None, None, [_, *_]:
            return _product(pairs("--product", flags.product, "=", "A,B,..."), types)
    raise ValueError("give exactly one of --range, --glob, --items and --product, before the command")


def _product(texts: dict[str, str], types: dict[str, str]) -> Items:
    types = dict.fromkeys(texts, "str") | types
    lists = {}
    for name, text in texts.items():
        if not text:
            raise ValueError(f"--product {name} has no values")
        try:
            lists[name] = list(map(Column(parse_type(types[name])).cell, text.split(",")))
        except ValueError as error:
            raise ValueError(f"--product {name}: {error}") from None
    return from_product(lists, types, source="--product", folder="")


def outside(folder: Path, matches: Items) -> Items:
    """Leave out a run's own files, or `**` would find other items when the run is repeated."""
    inside = os.path.join(os.path.abspath(folder), "")

    def rows() -> Iterator[dict[str, Any]]:
        return (row for row in matches.rows() if not os.path.abspath(row["item"]).startswith(inside))

    return evolve(matches, rows=rows)


def _with_policy(spec: ArraySpec, flags: RunFlags, folder: Path) -> ArraySpec:
    if flags.output_prefix is not None:
        spec = evolve(spec, output_prefix=stored_prefix(flags.output_prefix, folder))
    if flags.cache is not None:
        spec = evolve(spec, cache=stored_location("--cache", flags.cache))
    if flags.min_success_ratio is not None:
        spec = evolve(spec, min_successes=None, min_success_ratio=flags.min_success_ratio)
    return evolve(
        spec,
        parallelism=flags.jobs or spec.parallelism,
        batch=flags.batch or spec.batch,
        retries=spec.retries if flags.retries is None else flags.retries,
        system_retries=spec.system_retries if flags.system_retries is None else flags.system_retries,
        timeout_seconds=time_limit("--timeout", flags.timeout, spec.timeout_seconds),
        keep_going=spec.keep_going and not flags.fail_fast,
    )


def _measure(items: Items, task: Task) -> tuple[int, str]:
    """Read every item once, which checks it, for their number and their digest."""
    size = 0

    def counted() -> Iterator[dict[str, Any]]:
        nonlocal size
        for row in items.rows():
            size += 1
            yield row

    digest = table_digest(task.signature.inputs, task.constants, counted())
    return size, digest
