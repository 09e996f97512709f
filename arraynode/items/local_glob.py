"""A glob over the local disk that passes over no broken link in silence."""

import glob
import logging
import os
from collections.abc import Iterator
from itertools import accumulate

from copilot import storage

log = logging.getLogger(__name__)


def matches(pattern: str, *, folders: bool) -> Iterator[str]:
    pattern = os.path.expanduser(storage.local_path(pattern))
    # A broken link may have led to a folder on the way, so each leading part of the pattern is tried.
    for start in accumulate(pattern.rstrip("/").split("/"), "{}/{}".format):
        if link := min(filter(_is_broken, glob.iglob(start, recursive=True)), default=None):
            problem = f"{link!r} is a broken link to {os.readlink(link)!r}"
            if os.path.basename(start) != "**" or start == pattern.rstrip("/"):
                raise ValueError(f"{problem}, and the glob {pattern!r} matches it; mend or remove the link")
            # Every name in a tree fits `**`, and most broken links there never led to an item.
            log.warning("arraynode: %s; if that was a folder, the glob misses its files", problem)
    return filter(os.path.isdir if folders else os.path.isfile, glob.iglob(pattern, recursive=True))


def _is_broken(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)
