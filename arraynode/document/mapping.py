"""From a document's spec to the engine's spec and the items.

`folder` is where a document's file lies, and what its paths are relative to. A resource has none: it may name
only URLs, and nothing here then looks at the local disk.
"""

import glob
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from attrs import evolve, fields_dict

from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec, Policy
from arraynode.core.task import Task
from arraynode.document.fields import MAX_RESOURCE_ITEMS, READING, ItemSource, MapDocumentSpec
from arraynode.document.schema import json_name
from arraynode.items import url_glob
from arraynode.items.columns import URL, Column
from arraynode.items.combining import agreeing, crossed, each_once, in_turn
from arraynode.items.names import declared_types, same_name
from arraynode.items.sources import (
    Items,
    from_file,
    from_glob,
    from_product,
    from_range,
    from_values,
    wanted_by,
)
from arraynode.items.streamed import from_stream
from arraynode.items.structured import check_size, type_of
from arraynode.items.text_file import ReadingOptions
from arraynode.storage.inputs.sizes import sizes_in
from copilot import storage
from copilot.formats.table import table_digest
from copilot.formats.types import ValueType, check_name, parse_type
from copilot.formats.values import map_files


def urls_of(doc: MapDocumentSpec) -> Iterable[str]:
    """Every location that the spec itself names; for a glob, the folder that is listed. Does no I/O."""
    source = doc.items
    yield from filter(None, (doc.output_prefix, doc.cache, *source.all_files))
    for pattern in source.all_globs:
        yield pattern if storage.is_local(pattern) else url_glob.root_of(pattern)
    types, constants = constants_of(doc, None)
    yield from files_in([constants], types)
    if any(kind.has_files for kind in _types(doc).values()):
        lists = [{name: values} for name, values in (source.product or {}).items()]
        for values in lists or filter(None, [source.values]):
            types = {name: text for name, text in _item_types(doc).items() if not lists or name in values}
            items = from_values(values, types, source="spec.items", folder=None)
            yield from files_in(items.rows(), items.inputs)


def resolve(
    doc: MapDocumentSpec, *, name: str, uid: str, check_url: Callable[[str], None] | None = None
) -> tuple[ArraySpec, Items]:
    """Read and check a resource's items. `check_url` sees each location before it is touched."""

    def check(url: str) -> None:
        if storage.is_local(url):
            raise ValueError(
                f"{url!r:.200} is on a local disk, and a resource may name only URLs: see `arraynode stage`"
            )
        if check_url:
            check_url(url)

    for url in urls_of(doc):
        check(url)
    _require_prefix(doc)
    spec, items = as_resource(doc, name=name, uid=uid, folder=None)
    for url in files_in(items.rows(), items.inputs):
        check(url)
    return spec, items


def as_resource(doc: MapDocumentSpec, *, name: str, uid: str, folder: str | None) -> tuple[ArraySpec, Items]:
    """The spec and the items, within the limits of a resource."""
    items = items_of(doc, folder, limit=MAX_RESOURCE_ITEMS)
    size = _count(items)
    check_size(size, "spec.items", MAX_RESOURCE_ITEMS)
    spec = spec_of(doc, name=name, uid=uid, size=size, input_types=items.inputs, folder=folder)
    sizes_in(spec, items.rows())
    return spec, items


def spec_of(
    doc: MapDocumentSpec,
    *,
    name: str,
    uid: str,
    size: int,
    input_types: Mapping[str, str | ValueType],
    folder: str | None = None,
) -> ArraySpec:
    """Return the spec of a map whose items are known. With no `folder`, no I/O is done."""
    types, constants = constants_of(doc, folder)
    inputs = {name: str(kind) for name, kind in input_types.items()} | types
    return ArraySpec(
        name=name,
        uid=uid,
        size=size,
        task=Task(command=doc.command or (), inputs=inputs, outputs=doc.outputs, constants=constants),
        output_prefix=_require_prefix(doc).rstrip("/") or "/",
        cache=doc.cache and (doc.cache.rstrip("/") or "/"),
        agent=doc.agent and evolve(doc.agent, env=doc.env or None),
        pod=None if doc.agent else _pod_options(doc),
        **{name: getattr(doc, name) for name in fields_dict(Policy)},
    )


def _pod_options(doc: MapDocumentSpec) -> PodOptions:
    return PodOptions(
        image=doc.image or "",
        resources=doc.resources,
        max_memory=doc.max_memory,
        env=doc.env,
        secrets=doc.secrets,
        template=doc.pod_template,
        copilot_image=doc.copilot_image,
        storage_secret=doc.storage_secret,
    )


def measure(items: Items, task: Task) -> tuple[int, str]:
    """Read every item once, which checks it, for their number and their digest."""
    size = 0

    def counted() -> Iterator[dict[str, Any]]:
        nonlocal size
        for row in items.rows():
            size += 1
            yield row

    digest = table_digest(task.signature.inputs, task.constants, counted())
    return size, digest


def items_of(
    doc: MapDocumentSpec,
    folder: str | None,
    *,
    limit: int | None = None,
    stream: bool = False,
    tells_title: bool = True,
    templates: Sequence[str] = (),
    sizes: Iterable[object] = (),
    retried: Callable[[Callable[[], Items]], Items] = operator.call,
) -> Items:
    """Return a document's items. With `stream`, files are read as they are written, and only once.

    Each file or glob is read through `retried` by itself, as standard input cannot be read again. `templates`
    are texts beside the command whose placeholders name inputs. `sizes` are the resources and the timeout
    that flags give.
    """
    source, types = doc.items, _item_types(doc)
    if source.from_:
        raise ValueError("spec.items.from is for the controller: apply the document, or see --items-from")
    given = {name: value for name in READING if (value := getattr(source, name)) is not None}
    if given and not source.all_files:
        raise ValueError(f"spec.items.{json_name(next(iter(given)))} is only for a file of items")
    if not (source.all_files or source.all_globs):
        return _apart_from_constants(_listed_items(source, types, folder, limit), doc)
    factors = source.product or {}
    own_types = {name: types.pop(name) for name in list(types) if same_name(name, factors)}
    product = None if source.product is None else _listed_items(source, own_types, folder, limit)
    if source.all_globs:
        root = folder and glob.escape(folder)
        items = each_once(
            [retried(partial(from_glob, located(each, root), types)) for each in source.all_globs]
        )
    else:
        read = from_stream if stream else partial(from_file, limit=limit)
        wanted = wanted_by(doc.command or (), {*doc.constants, *factors})
        names_its_inputs = _names_its_inputs(doc, wanted)
        sizes = *sizes, *doc.resources.values(), doc.timeout_seconds
        wanted += wanted_by(list(map(str, sizes)), {*doc.constants, *factors})
        used = [*wanted, *types, *wanted_by(templates, ())] if names_its_inputs else None
        reading = ReadingOptions(**given, tells_title=tells_title, used=used)
        paths = [located(path, folder) for path in source.all_files]

        def items_in(path: str) -> Items:
            return retried(partial(read, path, types, wanted, reading))

        if stream or len(paths) == 1:
            items = in_turn(paths, items_in)
        else:
            files = agreeing({path: items_in(path) for path in dict.fromkeys(paths)}, reading.uses)
            items = in_turn(paths, files.__getitem__)
    if not stream and (product or source.all_files[1:] or source.all_globs[1:]):
        check_size(_count(items) * (_count(product) if product else 1), "the map", limit)
    return _apart_from_constants(crossed(items, product) if product else items, doc)


def _names_its_inputs(doc: MapDocumentSpec, wanted: Sequence[str]) -> bool:
    """Whether the command names its inputs. A task that gets them otherwise may use any of them."""
    reads_files = any("ARRAYNODE_INPUTS" in word for word in doc.command or ())
    return bool(set(wanted) - {"slot"}) and not (reads_files or doc.agent)


def _count(items: Items) -> int:
    return sum(1 for _ in items.rows())


def upstream_items(doc: MapDocumentSpec, types: dict[str, str]) -> Items:
    """Return items with the types of another map's outputs, but no rows. The map reads those itself."""
    for name, kind in declared_types(types, _item_types(doc)).items():
        if kind != parse_type(types[name]):
            raise ValueError(
                f"the input {name!r} has its upstream's type, {types[name]}, and cannot be {kind}"
            )
    return _apart_from_constants(Items(types, lambda: iter(())), doc)


def _apart_from_constants(items: Items, doc: MapDocumentSpec) -> Items:
    if both := sorted(items.inputs.keys() & doc.constants.keys()):
        raise ValueError(f"spec.constants.{both[0]}: the items have an input of that name already")
    return items


def constants_of(doc: MapDocumentSpec, folder: str | None) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the types and the values of a document's constants."""
    declared, types, values = _types(doc), {}, {}
    for name, value in doc.constants.items():
        try:
            check_name(name)
            kind = declared.get(name) or type_of({type(value)})
            types[name], values[name] = str(kind), Column(kind, folder).value(value)
        except ValueError as error:
            raise ValueError(f"spec.constants.{name}: {error}") from None
    return types, values


def files_in(rows: Iterable[Mapping[str, Any]], types: Mapping[str, str]) -> Iterator[str]:
    """Each file or dir value. The rows are read only if their types allow for one."""
    kinds = {name: kind for name, text in types.items() if (kind := parse_type(text)).has_files}
    found: list[str] = []
    for row in rows if kinds else ():
        for name, kind in kinds.items():
            map_files(row[name], kind, lambda path, _kind: found.append(path))
        yield from found
        found.clear()


def located(path: str, folder: str | None) -> str:
    """Where a path that the document names is, as seen from the current folder."""
    if folder is None or URL.match(path):
        return path
    return os.path.join(folder, os.path.expanduser(path))


def _listed_items(
    source: ItemSource, types: Mapping[str, str], folder: str | None, limit: int | None
) -> Items:
    if source.range is not None:
        check_size(source.range, "spec.items.range", limit)
        return from_range(source.range, types)
    if source.product is not None:
        items = from_product(source.product, types, source="spec.items.product", folder=folder, limit=limit)
    else:
        items = from_values(source.values, types, source="spec.items.values", folder=folder)
    _refuse_retyped(items, types)
    return items


def _refuse_retyped(items: Items, declared: Mapping[str, str]) -> None:
    """Refuse a mix of text and other values. kubectl turns `[NO, SE]` into `[false, "SE"]`."""
    for name in (name for name, text in items.inputs.items() if text == "json" and name not in declared):
        classes = {type(row[name]) for row in items.rows()}
        if str in classes and classes & {bool, int, float}:
            raise ValueError(
                f"spec.items: {name!r} mixes text with numbers or booleans: "
                "put every value in quotes, or type it json in spec.inputs"
            )


def _types(doc: MapDocumentSpec) -> dict[str, ValueType]:
    types = {}
    for name, text in doc.inputs.items():
        try:
            types[name] = parse_type(text)
        except ValueError as error:
            raise ValueError(f"spec.inputs.{name}: {error}") from None
    return types


def _item_types(doc: MapDocumentSpec) -> dict[str, str]:
    return {name: str(kind) for name, kind in _types(doc).items() if name not in doc.constants}


def _require_prefix(doc: MapDocumentSpec) -> str:
    if doc.output_prefix is None:
        raise ValueError("spec.outputPrefix is missing: give a URL such as s3://bucket/folder")
    return doc.output_prefix
