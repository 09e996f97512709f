"""An output prefix belongs to one map, which writes its owner there before anything else.

The owner is the map's uid, with a digest of its first task and items, since a uid may be only a name.
The task may change later, so the map's status keeps that digest as its claim.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from typing import Self

from attrs import asdict, evolve, frozen

from arraynode.core.spec import ArraySpec
from arraynode.core.status import RENEWED, Status
from arraynode.items.sources import Items
from arraynode.storage.cache.lookup import has_used_cache
from arraynode.storage.inputs.staging import (
    OtherRun,
    digest_of_items,
    digest_of_spec,
    given_table,
    same_table,
    stage_header,
    stage_items,
    task_and_prefix,
)
from arraynode.storage.records.archive import Archive, LostResult
from copilot import storage
from copilot.formats import layout
from copilot.formats.documents import refuse_newer
from copilot.formats.table import ItemTable
from copilot.job import scratch
from copilot.storage import remote

FORMAT_VERSION = 1
OWNER = "owner.json"
STAGED = "staged"
"""The folder that `arraynode stage` fills before any run takes the prefix."""
REFUSED = "refused"
"""The claim of a map that found its prefix taken."""


@frozen
class _Owner:
    uid: str
    digest: str
    """The map's claim. It is empty in the first release's files, which have no digest."""

    def admits(self, claimant: Self, status: Status | None) -> bool:
        claim = status.claim if status else ""
        if status and status.renewal:
            return self == _Owner(claimant.uid, claim)
        # A status with no claim, as the first release wrote, cannot show what the task was before a retry.
        is_retried = status is not None and not claim and status.generation > 0 and status.has_begun
        return self.uid == claimant.uid and (is_retried or self.digest in ("", claim, claimant.digest))


def claim_and_stage(
    spec: ArraySpec,
    items: Items | None,
    status: Status | None = None,
    *,
    uploads: bool = False,
    cwd: str = "",
    items_digest: str = "",
) -> ItemTable:
    """Take the prefix and put the items there. With no items, their table must be there already.

    The call can be repeated. An open or chained map gives no `items`, and gets a table with no rows yet.

    A node gives its PENDING status, and may share a folder with other files. A host gives no status, and then
    a prefix with no owner must be empty. With `uploads`, local inputs are copied, found from `cwd`. A known
    `items_digest` saves a pass over the items. Raises OtherRun, with nothing written, if the prefix is taken.
    """
    task, prefix = task_and_prefix(spec)
    digest = items_digest or (digest_of_items(items, task) if items else "")
    if spec.has_late_rows:
        is_unstaged = spec.items is None and not storage.exists(layout.table_urls(prefix)[0])
        digest = digest_of_spec(evolve(spec, items=iter(())) if is_unstaged else spec, cwd)
    try:
        _claim(spec, status, digest)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise ValueError(f"the output prefix {prefix} cannot be used: {error.strerror}") from error
    if spec.has_late_rows:
        return stage_header(spec, uploads=uploads, cwd=cwd)
    if items is None:
        return given_table(prefix, task)
    return stage_items(prefix, items, task, digest, uploads=uploads, cwd=cwd)


def _claim(spec: ArraySpec, status: Status | None, items_digest: str) -> None:
    task, prefix = task_and_prefix(spec)
    owner, place = _read_owner(prefix), f"the output prefix {prefix}"
    if owner is None and status is None and not is_vacant(prefix):
        raise OtherRun(f"{place} is not empty: choose a new one, or a folder inside it")
    may_adopt = not items_digest or status is None or status.has_begun
    if (owner and owner.uid != spec.uid) or (not (owner or may_adopt) and _was_used(spec)):
        raise OtherRun(f"{place} holds another run's results: choose a new one")
    if items_digest:
        same_table(prefix, task, items_digest)
    ours = _owner_for(spec, items_digest or _table_for_no_items(spec).digest)
    if owner is None:
        _create_owner(prefix, ours)
    elif not owner.admits(ours, status):
        # A map that was aborted before its claim was saved may be retried with another task.
        if status is None or status.claim or not status.generation or _was_used(spec):
            raise OtherRun(f"{place} holds a map with another task: choose a new one")
        storage.write_bytes(storage.join(prefix, OWNER), _encoded(ours))


def own_table(spec: ArraySpec, status: Status, items_digest: str = "", *, adopt: bool = False) -> ItemTable:
    """Return the map's items as given. Raises LostResult if they are gone, or OtherRun if replaced.

    The first release's nodes wrote no owner. With `adopt`, a prefix with no owner is given one.
    """
    task, prefix = task_and_prefix(spec)
    owner = _read_owner(prefix)
    try:
        table = given_table(prefix, task)
    except FileNotFoundError:
        cause = "" if status.has_begun or not status.reason else f": {status.reason}"
        raise LostResult(f"the item table under {prefix} is missing{cause}") from None
    ours = _owner_for(spec, table.digest)
    if owner and not owner.admits(ours, status):
        if owner.uid == spec.uid and (status.renewal or owner.digest.startswith(RENEWED)):
            raise OtherRun(f"the map under {prefix} has been given a new table: read its status again")
        raise _taken_over(prefix)
    if not table.grows and table.size != status.size:
        raise LostResult(f"the item table under {prefix} has {table.size:,} items, not {status.size:,}")
    if spec.items is not None and table.digest != items_digest:
        # An input file may be gone by now, so the disk is asked only if a path could have been respelled.
        digests = (digest_of_spec(spec, cwd) for cwd in (None, ""))
        if table.digest not in digests:
            raise _taken_over(prefix)
    if adopt and owner is None:
        _create_owner(prefix, ours)
    return table


def claim_on(prefix: str) -> str:
    """Return the claim for the status of a map that has just been found to own the prefix."""
    owner = _read_owner(prefix)
    return owner.digest if owner else ""


def uid_of_owner(prefix: str) -> str | None:
    owner = _read_owner(prefix)
    return owner.uid if owner else None


def replace_claim(prefix: str, uid: str, claim: str) -> None:
    storage.write_bytes(storage.join(prefix, OWNER), _encoded(_Owner(uid, claim)))


def check_owner(prefix: str, uid: str) -> None:
    owner = _read_owner(prefix)
    if owner is None:
        raise _damaged(prefix, f"it has no {OWNER}")
    if owner.uid != uid:
        raise _taken_over(prefix)


def is_vacant(place: str) -> bool:
    """Whether the place holds nothing but staged inputs, or what a kill can leave of a first write."""
    if not storage.is_local(place):
        return set(storage.names_in(place)) <= {STAGED}
    return all(name == storage.LOCK_FILE or re.fullmatch(storage.DRAFT, name) for name in os.listdir(place))


def give_up(prefix: str, uid: str) -> None:
    """Empty a prefix that was vacant, if this map has claimed it. The owner goes last, in case of a kill."""
    with suppress(ValueError, NotADirectoryError):
        check_owner(prefix, uid)
        if storage.is_local(prefix):
            for name in sorted(set(storage.names_in(prefix)) - {storage.LOCK_FILE}, key=OWNER.__eq__):
                scratch.remove(storage.join(storage.local_path(prefix), name))
            return
        for name in sorted(remote.names_below(prefix), key=OWNER.__eq__):
            if not name.startswith(f"{STAGED}/"):
                storage.remove_file(storage.join(prefix, name))


def _table_for_no_items(spec: ArraySpec) -> ItemTable:
    task, prefix = task_and_prefix(spec)
    try:
        table = given_table(prefix, task)
    except FileNotFoundError:
        raise ValueError(f"the map has no items, and there is no item table under {prefix}") from None
    if spec.open and not table.grows:
        raise OtherRun(f"{prefix} holds a map over other items, types or constants")
    if not (spec.open or table.is_chained) and table.size != spec.size:
        raise OtherRun(f"{prefix} holds {table.size:,} items, but the map's size is {spec.size:,}")
    return table


def _was_used(spec: ArraySpec) -> bool:
    """Whether a map has run under the prefix. The records that hits in the cache left do not count."""
    _, prefix = task_and_prefix(spec)
    if storage.exists(layout.results_url(prefix)):
        return True
    with Archive(prefix, spec.uid) as archive:
        if spec.cache and has_used_cache(prefix):
            # A hit's record has no span, since the hit never ran.
            records = (archive.record(index, 0) for index in archive.named_items(spec.max_size))
            return any(record and record.span for record in records)
        return archive.has_attempts(spec.max_size)


def _owner_for(spec: ArraySpec, items_digest: str) -> _Owner:
    task, _ = task_and_prefix(spec)
    outputs = sorted((name, str(kind)) for name, kind in task.signature.outputs.items())
    text = json.dumps([task.identity, outputs, items_digest])
    return _Owner(spec.uid, hashlib.sha256(text.encode()).hexdigest())


def _create_owner(prefix: str, ours: _Owner) -> None:
    """Write the owner's file. If two maps come at once, only one gets in, and the other raises OtherRun."""
    storage.create(storage.join(prefix, OWNER), _encoded(ours))
    if _read_owner(prefix) != ours:
        raise _taken_over(prefix)


def _encoded(owner: _Owner) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **asdict(owner)}).encode()


def _read_owner(prefix: str) -> _Owner | None:
    url = storage.join(prefix, OWNER)
    try:
        data = storage.read_bytes(url, 0, 1 << 16)
    except FileNotFoundError:
        return None
    try:
        document = json.loads(data)
        version, uid = int(document["version"]), str(document["uid"])
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(url, "it names no run") from error
    refuse_newer(url, version, FORMAT_VERSION)
    return _Owner(uid, str(document.get("digest", "")))


def _taken_over(prefix: str) -> OtherRun:
    told = f"by its {OWNER} and item table"
    return OtherRun(f"the output prefix {prefix} now holds another run's results, and not this one's, {told}")


def _damaged(place: str, detail: str) -> ValueError:
    return ValueError(f"{place} is damaged ({detail}): restore it, or start again in a new place")
