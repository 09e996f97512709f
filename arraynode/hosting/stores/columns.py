"""A saved map as the columns of a table, for SQLite and PostgreSQL.

Each text is JSON in ASCII, which can hold the NULs and lone surrogates that a database would refuse.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.stores.store import SavedMap


def encode(saved: SavedMap) -> dict[str, object]:
    """Return the columns that every write sets. The spec is left out, as it holds all the items."""
    return {
        "uid": json.dumps(saved.spec.uid),
        "status": json.dumps(saved.status.to_dict()),
        "abort_reason": json.dumps(saved.abort_reason),
        "submitted": json.dumps(saved.submitted),
        "done": saved.status.done,
    }


def decode(spec: ArraySpec, texts: Sequence[str]) -> SavedMap:
    status, reason, submitted = map(json.loads, texts)
    return SavedMap(spec=spec, status=Status.from_dict(status), abort_reason=reason, submitted=submitted)


@contextmanager
def decoding(store: object, uid: str) -> Iterator[None]:
    """Name the store and the map in the error of a row that is damaged, or is from a later release."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{store}: the map {uid!r:.60} cannot be read: {error}") from error
