"""From a document, and the flags that override it, to a plan and its items."""

import os
from pathlib import Path

from attrs import evolve

from arraynode.cli.exits import say
from arraynode.cli.flags import RunFlags, outside, plan_of
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.document.file import Document, opened
from arraynode.document.mapping import items_of, located, spec_of
from arraynode.executors.cpus import cpu_count
from arraynode.hosting.folder import stored_location, stored_prefix
from arraynode.hosting.plan import Plan
from arraynode.items.sources import Items


def plan_document(flags: RunFlags, folder: Path) -> tuple[Plan, Items]:
    _refuse_task_flags(flags)
    with opened(flags.command[0]) as document:
        items = items_of(document.spec, document.folder)
        if document.spec.items.glob is not None:
            items = outside(folder, items)
        spec = _spec(document, items, folder)
    plan = plan_of(spec, items, flags, folder)
    if document.spec.pool is not None:
        say(f"arraynode: the pool {document.spec.pool} is ignored, as only the controller keeps pools")
    return plan, items


def _refuse_task_flags(flags: RunFlags) -> None:
    path, *rest = flags.command
    if rest:
        raise ValueError(
            f"run takes one document, and {rest[0]!r:.60} follows {path}; a command goes after --"
        )
    given = {
        "--range": flags.size is not None,
        "--glob": flags.glob,
        "--items": flags.items,
        "--product": flags.product,
        "--const": flags.constants,
        "--input": flags.inputs,
        "--output": flags.outputs,
    }
    if flag := next(filter(given.get, given), None):
        raise ValueError(f"{flag} cannot be given with a document: put it in the spec of {path}")


def _spec(document: Document, items: Items, folder: Path) -> ArraySpec:
    doc = document.spec
    prefix = doc.output_prefix and located(doc.output_prefix, document.folder)
    if doc.cache is not None:
        doc = evolve(doc, cache=stored_location("spec.cache", located(doc.cache, document.folder)))
    spec = spec_of(
        evolve(doc, output_prefix=stored_prefix(prefix, folder), parallelism=doc.parallelism or cpu_count()),
        name=document.metadata.get("name") or os.path.basename(os.path.abspath(folder)) or "run",
        uid=os.urandom(16).hex(),
        size=MAX_ITEMS,
        input_types=items.inputs,
        folder=document.folder,
    )
    return evolve(spec, pod=spec.pod and evolve(spec.pod, namespace=document.metadata.get("namespace")))
