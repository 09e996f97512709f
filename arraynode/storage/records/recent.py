"""The small commit records that this process has lately read from a bucket.

A host needs each commit three times: to follow the job, to print its stdout, and to gather. A commit never
changes while one map owns its prefix, so the executor's reading serves for the other two.

A map that starts again under the same uid writes other commits under the same names. So a node forgets its
prefix when it first works there and whenever it stages, and only the process that drives a map recalls the
map's commits. Whoever checks results for damage reads storage.
"""

import threading
from collections import OrderedDict

from copilot.formats.records import Commit, Origin, encode

MAX_RECORDS = 20_000
_MAX_RECORD_BYTES = 1 << 10

_lock = threading.Lock()
_commits: OrderedDict[tuple[str, Origin], Commit] = OrderedDict()


def recall(prefix: str, origin: Origin) -> Commit | None:
    return _commits.get((prefix, origin))


def remember(prefix: str, origin: Origin, commit: Commit) -> None:
    if len(encode(commit)) <= _MAX_RECORD_BYTES:
        with _lock:
            _commits[prefix, origin] = commit
            if len(_commits) > MAX_RECORDS:
                _commits.popitem(last=False)


def forget(prefix: str) -> None:
    with _lock:
        for key in [key for key in _commits if key[0] == prefix]:
            del _commits[key]
