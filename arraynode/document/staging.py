"""From a document that names local files to one that a controller can run."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from attrs import evolve

from arraynode.document.command import refuse_line_of_shell
from arraynode.document.fields import ItemSource
from arraynode.document.file import opened
from arraynode.document.mapping import as_resource, constants_of, files_in
from arraynode.items.sources import Items
from arraynode.storage.inputs.staging import with_copies
from arraynode.storage.inputs.uploads import Uploads
from arraynode.storage.prefix.owner import STAGED
from copilot import storage
from copilot.formats.types import Signature


def staged(path: str, output_prefix: str | None) -> dict[str, Any]:
    """Upload a document's local files, and return a document that names the copies, the same each time."""
    with opened(path) as document:
        prefix = output_prefix or document.spec.output_prefix
        if prefix is None or storage.is_local(prefix):
            raise ValueError("spec.outputPrefix or --output-prefix must be a URL, such as s3://bucket/folder")
        if document.spec.cache is not None and storage.is_local(document.spec.cache):
            raise ValueError("spec.cache must be a URL, such as s3://bucket/cache")
        # Nothing is uploaded for a document that the controller would refuse.
        refuse_line_of_shell(document.spec.command or ())
        doc = evolve(document.spec, output_prefix=prefix)
        _, items = as_resource(doc, name="staged", uid="staged", folder=document.folder)
        constant_types, constants = constants_of(document.spec, document.folder)
    # The types are written out, since the API server turns 1.0 into 1.
    types = items.inputs | constant_types
    spec = document.plain["spec"] | {"inputs": types, "outputPrefix": prefix}
    place = storage.join(prefix, STAGED)
    with Uploads(place, resuming=True) as uploads:
        copied = with_copies(Signature.parse(types, {}).inputs, uploads)
        if constants:
            spec["constants"] = copied(constants)
        if _needs_this_disk(document.spec.items, items):
            spec["items"] = {"file": _store_rows(map(copied, items.rows()), place, uploads.finish)}
        uploads.finish()
    return document.plain | {"spec": spec}


def _needs_this_disk(source: ItemSource, items: Items) -> bool:
    listed = (*source.all_files, *source.all_globs)
    return any(map(storage.is_local, listed)) or any(
        map(storage.is_local, files_in(items.rows(), items.inputs))
    )


def _store_rows(rows: Iterable[Mapping[str, Any]], place: str, finish_copies: Callable[[], None]) -> str:
    digest = hashlib.sha256()
    with tempfile.NamedTemporaryFile() as spool:
        for row in rows:
            line = json.dumps(row).encode() + b"\n"
            digest.update(line)
            spool.write(line)
        spool.flush()
        # The list appears only after the copies, so it never names a copy that is not there.
        finish_copies()
        url = storage.join(place, digest.hexdigest()[:32], "items.jsonl")
        if not storage.exists(url):
            storage.put(spool.name, url)
    return url
