"""Small commit records that this process has just read from remote storage.

A runner needs each record three times: to follow the job, to print its stdout, and to gather. A commit never
changes while one run owns its prefix, so within `remembering` the first reading serves for all.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from copilot import storage
from copilot.formats import records
from copilot.formats.records import Commit, Record

MAX_RECORDS = 20_000
_MAX_RECORD_BYTES = 1 << 10

_lock = threading.Lock()
_by_prefix: dict[str, OrderedDict[tuple[int, int], Commit]] = {}


@contextmanager
def remembering(prefix: str) -> Iterator[None]:
    """Only for the owner of the prefix: after it, another map may write other records there."""
    if not storage.is_local(prefix):
        _by_prefix[prefix] = OrderedDict()
    try:
        yield
    finally:
        _by_prefix.pop(prefix, None)


def read_record(prefix: str, index: int, attempt: int) -> Record | None:
    recent = _by_prefix.get(prefix)
    if recent and (known := recent.get((index, attempt))):
        return known
    record = records.read_record(prefix, index, attempt)
    if recent is not None and isinstance(record, Commit) and len(records.encode(record)) <= _MAX_RECORD_BYTES:
        with _lock:
            recent[index, attempt] = record
            if len(recent) > MAX_RECORDS:
                recent.popitem(last=False)
    return record
