"""Opens the store that a host's argument names."""

import os
import re
from contextlib import AbstractContextManager, closing, nullcontext

from arraynode.hosting.stores.postgres import PostgresStore
from arraynode.hosting.stores.postgres_connection import SCHEMES
from arraynode.hosting.stores.sqlite import SqliteStore
from arraynode.hosting.stores.store import MemoryStore, Store


def opened_store(given: Store | str | os.PathLike[str] | None) -> AbstractContextManager[Store]:
    """Open the store that `given` names. A store object stays its owner's, and is not closed."""
    if isinstance(given, str) and (scheme := re.match(r"[\w+.-]+://", given)):
        if scheme[0] not in SCHEMES:
            # The rest of the URL may hold a password.
            raise ValueError(
                f"a store is a path or a postgresql:// URL, and this one begins with {scheme[0]}"
            )
        return closing(PostgresStore(given))
    if isinstance(given, str | os.PathLike):
        return closing(SqliteStore(given))
    return nullcontext(MemoryStore() if given is None else given)
