"""From a document and the flags over it to a spec, its settings and its items.

All is checked, and nothing is written. A command line with no file is a document that has only the items and
the task.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import click
from attrs import evolve, fields_dict, frozen

from arraynode.cli.detaching import check_stream
from arraynode.cli.flags import (
    AGENTS,
    ARGUMENTS,
    IS_DOCUMENT,
    PODS,
    POLICY,
    RESOURCES,
    SLURM,
    TASK,
    given,
    spelled,
)
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.core.task import Task
from arraynode.document.changes import overridden
from arraynode.document.command import item_hint
from arraynode.document.fields import READING, ItemSource, MapDocumentSpec
from arraynode.document.file import Document, opened
from arraynode.document.mapping import items_of, located, measure, spec_of, upstream_items
from arraynode.executors.cpus import cpu_count
from arraynode.hosting.chains.upstream_run import open_when_set_up, outputs_of
from arraynode.hosting.loop.runner import when_storage_answers
from arraynode.hosting.places.folder import STORE, own_places, stored_location, stored_prefix
from arraynode.hosting.places.refs import Ref
from arraynode.hosting.places.setup import earlier_description
from arraynode.hosting.settings import NAMED
from arraynode.hosting.settings.agents import agent_options
from arraynode.hosting.settings.record import Description, RunSettings
from arraynode.items.columns import Column
from arraynode.items.sources import Items, outside, read_constants, wanted_by
from arraynode.report.streams import say
from arraynode.storage.inputs.sizes import sizes_in
from arraynode.storage.results.publish_guard import check_existing
from arraynode.storage.results.publish_names import Publication, check_names
from copilot import storage
from copilot.formats.types import parse_type

_SOURCES = ({"range"}, {"globs"}, {"files"}, {"product"}, {"globs", "product"}, {"files", "product"})
_JOBS_OF = {"kubernetes": "pods", "slurm": "Slurm", "agent": "agents"}
_FIELDS_AS_FLAGS = {
    r"^spec\.items\.range": "the range",
    r"^spec\.items\.product": "--product",
    r"^spec\.constants\.": "--const ",
    r"^spec\.inputs\.(.*?):": r"input '\1':",
}


@frozen(kw_only=True)
class RunFlags:
    """What the user gave. Each mapping has the flags of one group, by their keywords."""

    command: Sequence[str]
    is_document: bool
    """Whether `command` is the path of a document."""
    executor: str | None
    dry_run: bool
    detach: bool
    arguments: Sequence[str]
    """The words after `run`, from which a detached runner opens the stream again."""
    task: Mapping[str, Any]
    policy: Mapping[str, Any]
    options: Mapping[str, Any]
    """The flags that only some executors take."""

    @classmethod
    def of(cls, ctx: click.Context) -> Self:
        return cls(
            command=ctx.params.get("command", ()),
            is_document=ctx.meta.get(IS_DOCUMENT, False),
            executor=ctx.params["executor"],
            dry_run=ctx.params.get("dry_run", False),
            detach=ctx.params.get("detach", False),
            arguments=ctx.meta.get(ARGUMENTS, ()),
            task=given(ctx, TASK),
            policy=given(ctx, POLICY),
            options=given(ctx, (*AGENTS, *SLURM, *PODS)),
        )


def plan_run(flags: RunFlags, folder: Path) -> tuple[ArraySpec, RunSettings, Items]:
    _check_arriving(flags)
    upstream, given_resources = None, [flags.options.get(each.name or "") for each in RESOURCES]
    with (_document_in_file if flags.is_document else _document_in_flags)(flags) as document:
        doc = document.spec
        if "items_from" in flags.task:
            ref = Ref(flags.task["items_from"], flags.options.get("namespace"), flags.options.get("context"))
            if ref.resource_name and flags.executor != "kubernetes":
                others = {
                    name: each for name, each in flags.options.items() if name not in ("namespace", "context")
                }
                flags = evolve(flags, options=others)
            if ref.folder and ref.folder.resolve() == folder.resolve():
                raise ValueError("--items-from and --dir name the same folder")
            upstream = outputs_of(open_when_set_up(ref, say), wanted_by(flags.command, doc.constants))
            items = upstream_items(doc, {name: outputs.type for name, outputs in upstream.items()})
        else:
            # A dry run shows each item, so it need not mention a title above the header.
            items = items_of(
                doc,
                document.folder,
                stream="stream" in flags.task,
                tells_title=not flags.dry_run,
                templates=list(flags.policy.get("publish", {}).values()),
                sizes=[flags.policy.get("timeout_seconds"), *given_resources],
                retried=partial(when_storage_answers, say=say),
            )
        if doc.items.all_globs:
            # With the run's own files, `**` would find other items when the run is repeated.
            items = outside(folder, items)
        spec = _spec(document, items, folder)
    if upstream:
        size = next(iter(upstream.values())).size
        spec = evolve(spec, items=upstream, open=size is None, size=size or 0)
    elif "stream" in flags.task:
        spec = evolve(spec, open=True, size=0)
    sources = [located(path, document.folder) for path in doc.items.all_files]
    sources += flags.command if flags.is_document else ()
    spec, settings = under_flags(spec, items, flags, folder, sources)
    hint = None if spec.agent else item_hint(cast(Task, spec.task), may_repeat=doc.items.range is not None)
    if hint and not (folder / STORE).exists():
        say(f"arraynode: {hint}")
    if document.spec.pool is not None:
        say(f"arraynode: the pool {document.spec.pool} is ignored, as only the controller keeps pools")
    return spec, settings, items


def under_flags(
    spec: ArraySpec, items: Items, flags: RunFlags, folder: Path, sources: Sequence[str] = ()
) -> Description:
    """`spec` with the flags laid over it, and with the size of the items, which were read from `sources`."""
    policy, task, earlier = dict(flags.policy), cast(Task, spec.task), earlier_description(folder)
    names = policy.pop("publish", None)
    if "slots" in policy:
        policy.setdefault("batch", "auto")
    elif policy.get("batch") == "auto" and earlier and not spec.slots:
        # A map keeps its batch for life, and earlier releases turned `auto` into a number.
        policy["batch"] = earlier[0].batch
    if "output_prefix" in policy:
        policy["output_prefix"] = stored_prefix(policy["output_prefix"], folder)
    if "cache" in policy:
        policy["cache"] = stored_location("--cache", policy["cache"])
    for path in policy.get("depends_on", ()):
        if not storage.exists(path):
            raise ValueError(f"--depends-on: there is no {storage.without_secrets(path)}")
    # A wrong policy is refused before a million items are read.
    spec, settings = _kind_of_settings(spec, flags).of(spec, **policy, **flags.options)
    settings.check_slot(spec)
    if spec.has_late_rows:
        digest = next((f"run {outputs.uid}" for outputs in spec.upstreams.values()), "stream")
    else:
        size, digest = measure(items, task)
        spec = evolve(spec, size=size)
        sizes_in(spec, items.rows())
    if publication := Publication(names, settings.cwd) if names else None:
        reserved = [
            *own_places(folder),
            *(storage.absolute(each) for each in (spec.output_prefix, spec.cache) if each),
        ]
        check_names(publication, task, items.rows(), reserved)
        published = earlier and (earlier[1].publication.templates if earlier[1].publication else {})
        check_existing(publication, task, items.rows, sources=sources, earlier=published)
    settings = evolve(settings, items_digest=digest, publication=publication)
    return (spec, settings) if flags.dry_run else settings.settled(spec, earlier)


def name_of(folder: Path) -> str:
    """What a map is called if it has no name of its own."""
    return os.path.basename(os.path.abspath(folder)) or "run"


def _check_arriving(flags: RunFlags) -> None:
    """Refuse what cannot go with items that arrive while the map runs."""
    arriving = {name: True for name in ("stream", "items_from") if name in flags.task}
    if flags.is_document:
        _refuse_any(arriving, "cannot be given with a document: give the command after --")
    if "stream" in arriving and "files" not in flags.task:
        raise ValueError("--stream needs --items FILE, or --items - for standard input")
    if "stream" in arriving and flags.detach:
        check_stream(flags.task["files"])
    if flags.dry_run:
        _refuse_any(arriving, "cannot go with --dry-run, which needs all items first")
    if "publish" in flags.policy:
        _refuse_any(arriving, "cannot go with --publish, which checks all items' names first")


@contextmanager
def _document_in_file(flags: RunFlags) -> Iterator[Document]:
    path, *rest = flags.command
    if rest:
        raise ValueError(
            f"run takes one document, and {rest[0]!r:.60} follows {path}; a command goes after --"
        )
    _refuse_any(flags.task, f"cannot be given with a document: put it in the spec of {path}")
    with opened(path) as document:
        yield document


@contextmanager
def _document_in_flags(flags: RunFlags) -> Iterator[Document]:
    """Make a document of the flags. A ValueError raised inside the block names flags in place of fields."""
    source = {name: flags.task[name] for name in fields_dict(ItemSource) if name in flags.task}
    if "items_from" in flags.task:
        _refuse_any(source, "cannot go with --items-from: a map has one source of items")
    elif source.keys() - READING not in _SOURCES:
        raise ValueError(
            "give exactly one of --range, --glob, --items and --product, before the command; "
            "only --product can go with --glob or --items"
        )
    if "files" not in source:
        _refuse_any({name: True for name in READING if name in source}, "needs --items FILE, or --items -")
    types = dict.fromkeys(source.get("product", ()), "str") | flags.task.get("inputs", {})
    if "product" in source:
        source["product"] = {
            name: _factor(name, text, types[name]) for name, text in source["product"].items()
        }
    constant_types, constants = read_constants(flags.task.get("constants", {}), types)
    spec = MapDocumentSpec(
        items=ItemSource(**source),
        command=tuple(flags.command),
        inputs=types | constant_types,
        outputs=flags.task.get("outputs", {}),
        constants=constants,
        agent=agent_options(None, dict(flags.options)) if flags.executor == "agent" else None,
        keep_going=True,
    )
    try:
        yield Document({"spec": {}}, spec, "")
    except ValueError as error:
        message = str(error)
        for field, flag in _FIELDS_AS_FLAGS.items():
            message = re.sub(field, flag, message)
        raise ValueError(message) from None


def _factor(name: str, text: str, type_name: str) -> list[Any]:
    if not text:
        raise ValueError(f"--product {name} has no values")
    try:
        return list(map(Column(parse_type(type_name)).cell, text.split(",")))
    except ValueError as error:
        raise ValueError(f"--product {name}: {error}") from None


def _spec(document: Document, items: Items, folder: Path) -> ArraySpec:
    """The document's spec, with the defaults and places of a run folder. Its size is not known yet."""
    doc = document.spec
    doc = evolve(
        doc,
        output_prefix=stored_prefix(
            doc.output_prefix and located(doc.output_prefix, document.folder), folder
        ),
        cache=doc.cache and stored_location("spec.cache", located(doc.cache, document.folder)),
        parallelism=doc.parallelism if "parallelism" in document.plain["spec"] else cpu_count(),
    )
    spec = spec_of(
        doc,
        name=document.metadata.get("name") or name_of(folder),
        uid=os.urandom(16).hex(),
        size=MAX_ITEMS,
        input_types=items.inputs,
        folder=document.folder,
    )
    return overridden(spec, namespace=document.metadata.get("namespace")) if spec.pod else spec


def _kind_of_settings(spec: ArraySpec, flags: RunFlags) -> type[RunSettings]:
    executor = flags.executor or ("agent" if spec.agent else "local")
    if spec.agent and executor != "agent":
        raise ValueError(f"the document has spec.agent, so it cannot run with --executor {executor}")
    for flag in flags.options:
        if executor not in (takers := [name for name, kind in NAMED.items() if flag in kind.keywords]):
            jobs = " and ".join(_JOBS_OF[name] for name in takers)
            raise ValueError(f"{spelled(flag)} is for {jobs}: add --executor {' or '.join(takers)}")
    return NAMED[executor]


def _refuse_any(flags: Mapping[str, Any], reason: str) -> None:
    if flags:
        raise ValueError(f"{spelled(next(iter(flags)))} {reason}")
