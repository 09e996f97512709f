"""List a collection of objects, then follow its changes for as long as it takes."""

import logging
import threading
import time
from collections.abc import Iterator
from typing import Protocol

from arraynode.kube.client import (
    ApiError,
    Client,
    Object,
    ResponseStream,
    Unreachable,
    has_metadata,
    items_of,
    list_pages,
    parse,
)
from copilot.limits.backoff import Backoff

log = logging.getLogger(__name__)

WATCH_SECONDS = 30
"""The server ends each watch after this long, so a connection that is quiet for longer is dead."""
_MAX_BACKOFF_SECONDS = 5
_EVENT_TYPES = ("ADDED", "MODIFIED", "DELETED", "BOOKMARK")


class Listener(Protocol):
    """Hears what a watch sees. The watch calls these methods in order, from its single thread."""

    def listed(self, objects: Iterator[Object]) -> None:
        """Take the full list of objects. They come a page at a time, so read to the end before acting."""

    def changed(self, changed: Object, *, deleted: bool) -> None: ...

    def connection(self, error: Exception | None) -> None:
        """Note that the watch has failed and will be tried again. An `error` of None means it is open."""


class Watch:
    def __init__(self, client: Client, path: str, listener: Listener, *, label_selector: str = "") -> None:
        self._client, self._path, self._listener = client, path, listener
        self._query = {"labelSelector": label_selector} if label_selector else {}
        self._version = ""
        self._stream: ResponseStream | None = None
        self._backoff = Backoff(longest=_MAX_BACKOFF_SECONDS)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="arraynode-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if stream := self._stream:
            stream.interrupt()
        # A request that has no answer yet cannot be interrupted, so the thread may outlive this wait.
        self._thread.join(timeout=1)

    def _run(self) -> None:
        while not self._closed.is_set():
            began, wait_seconds = time.monotonic(), 0.0
            try:
                if not self._version:
                    self._listener.listed(self._list())
                self._follow()
            except Exception as error:
                wait_seconds = self._recover(error)
            if time.monotonic() - began > _MAX_BACKOFF_SECONDS:
                self._backoff.reset()
            # Pause even after a clean end, in case the server ends every watch at once.
            self._closed.wait(max(wait_seconds, self._backoff.next() - (time.monotonic() - began)))

    def _recover(self, error: Exception) -> float:
        """Prepare the next try after an error, and return how long the server asked us to wait."""
        if self._closed.is_set():
            return 0
        if not isinstance(error, ApiError | Unreachable):
            log.warning("the watch of %s failed", self._path, exc_info=error)
            self._version = ""
        elif isinstance(error, ApiError) and _is_out_of_range(error):
            self._version = ""
            return 0
        self._listener.connection(error)
        return error.retry_after_seconds if isinstance(error, ApiError) else 0

    def _list(self) -> Iterator[Object]:
        for page in list_pages(self._client, self._path, self._query):
            yield from items_of(page)
        self._version = page["metadata"]["resourceVersion"]

    def _follow(self) -> None:
        query = {
            **self._query,
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_SECONDS,
        }
        with self._client.stream(self._path, query, silence_seconds=WATCH_SECONDS * 1.25) as self._stream:
            if self._closed.is_set():
                return
            self._listener.connection(None)
            for event in map(parse, self._stream.lines()):
                kind, subject = event.get("type"), event.get("object", {})
                if kind == "ERROR":
                    raise ApiError(subject.get("code", 500), subject)
                if kind not in _EVENT_TYPES or not has_metadata(subject):
                    raise Unreachable("the watch sent something that is no event")
                if kind != "BOOKMARK":
                    self._listener.changed(subject, deleted=kind == "DELETED")
                self._version = subject["metadata"]["resourceVersion"]


def _is_out_of_range(error: ApiError) -> bool:
    """Whether our version is too old, or is ahead of a server that was restored from a backup."""
    causes = error.details.get("causes", ())
    return error.code == 410 or any(cause.get("reason") == "ResourceVersionTooLarge" for cause in causes)
