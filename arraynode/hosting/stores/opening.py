"""The store that a host's argument names."""

import os
from contextlib import AbstractContextManager, closing, nullcontext

from arraynode.hosting.stores.sqlite import SqliteStore
from arraynode.hosting.stores.store import MemoryStore, Store


def opened_store(given: Store | str | os.PathLike[str] | None) -> AbstractContextManager[Store]:
    """A store that is given as an object stays its owner's, and is not closed."""
    if isinstance(given, str | os.PathLike):
        return closing(SqliteStore(given))
    return nullcontext(MemoryStore() if given is None else given)
