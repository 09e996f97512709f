"""A forced retry of a function's map. Only its caller can make calls, so the results are dropped for now."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from attrs import evolve

from arraynode.core.generations import next_generation
from arraynode.functions.items import without_code
from arraynode.hosting.places.folder import RunFolder
from arraynode.storage.results.calls import CallJournal
from copilot.formats.calls import Kind, Message, append_block


def discard_results(folder: RunFolder, indexes: set[int]) -> None:
    """Drop the items' results from every map's journal, or the next call would take an earlier map's."""
    with folder.taken(), folder.open_archive() as latest:
        assert isinstance(latest, CallJournal)
        following = next_generation((saved := folder.saved).status, indexes, force=True)
        items = {item for index, item in enumerate(_items_of(latest)) if index in indexes}
        for path in folder.home.glob("*/*.calls"):
            with closing(CallJournal(os.fspath(path))) as journal, path.open("ab") as file:
                found = [index for index, item in enumerate(_items_of(journal)) if item in items]
                file.truncate(journal.end)
                append_block(file, [Message(Kind.DISCARDED, index) for index in found])
                os.fsync(file.fileno())
        folder.store.write(evolve(saved, status=following, abort_reason=None), replacing=saved)


def _items_of(journal: CallJournal) -> Iterator[tuple[str, int]]:
    """Yield each item's key with its occurrence, which tells equal items apart as a look-up does."""
    seen: Counter[str] = Counter()
    for item in map(without_code, journal.keys()):
        seen[item] += 1
        yield item, seen[item]
