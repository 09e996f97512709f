"""Small commit records that were just read from remote storage, or written there.

A host needs each three times: to follow the job, to print its stdout, and to gather. A commit never changes
while one map owns its prefix, so the executor's reading serves for the other two.
"""

import threading
from collections import OrderedDict

from copilot.formats.records import Commit, Origin, encode

MAX_RECORDS = 20_000
_MAX_RECORD_BYTES = 1 << 10


class RecentCommits:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commits: OrderedDict[tuple[str, Origin], Commit] = OrderedDict()

    def get(self, prefix: str, origin: Origin) -> Commit | None:
        return self._commits.get((prefix, origin))

    def add(self, prefix: str, origin: Origin, commit: Commit) -> None:
        if len(encode(commit)) <= _MAX_RECORD_BYTES:
            with self._lock:
                self._commits[prefix, origin] = commit
                if len(self._commits) > MAX_RECORDS:
                    self._commits.popitem(last=False)

    def forget(self, prefix: str) -> None:
        """For a map that begins: an earlier one of the same uid may have had its prefix."""
        with self._lock:
            self._commits = OrderedDict(each for each in self._commits.items() if each[0][0] != prefix)
