"""Keeps a large transfer going through an outage, so that it need not start again."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from copilot.limits.backoff import Backoff
from copilot.storage.errors import MustStartAgain, StorageUnavailable

log = logging.getLogger(__name__)

STALL_SECONDS = 60.0
"""How long one piece is tried. A longer outage is left to the caller, who can be stopped while it waits."""

T = TypeVar("T")


def next_piece(move: Callable[[], T], bytes_moved: int) -> T:
    """Try `move` until it works. A transfer that has moved nothing has nothing to lose, and tries once."""
    backoff, since = Backoff(first=0.1), time.monotonic()
    while True:
        try:
            return move()
        except StorageUnavailable as error:
            if not bytes_moved or isinstance(error, MustStartAgain):
                raise
            if time.monotonic() - since >= STALL_SECONDS:
                error.bytes_moved = bytes_moved
                raise
            if not backoff.failures:
                log.warning("waiting: %s", error)
        time.sleep(backoff.next())
