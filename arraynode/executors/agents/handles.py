"""Stores a remote job's handle under its attempt's prefix, so that a later host can find the job."""

import base64
import re

from attrs import asdict, frozen

from arraynode.core.jobs import Attempt
from copilot import storage
from copilot.formats import layout
from copilot.formats.documents import compact_json, parse_document
from copilot.storage import remote

VERSION = 1


@frozen
class Handle:
    endpoint: str
    task_type: str
    task_version: int
    resource_meta: bytes
    """The agent's own name for the job. It is never shown, because it may hold a secret."""
    created_at: float


def write_handle(prefix: str, attempt: Attempt, handle: Handle) -> None:
    meta = base64.b64encode(handle.resource_meta).decode()
    document = {"version": VERSION, **asdict(handle), "resource_meta": meta}
    storage.write_bytes(_url(prefix, attempt), f"{compact_json(document)}\n".encode())


def read_handle(prefix: str, attempt: Attempt) -> Handle | None:
    """Return the attempt's handle, or None if it has none.

    A handle that is damaged or too new raises ValueError, because its job may exist.
    """
    url = _url(prefix, attempt)
    try:
        document = parse_document(storage.read_bytes(url), url, VERSION)
    except FileNotFoundError:
        return None
    match document:
        case {
            "endpoint": str(endpoint),
            "task_type": str(task_type),
            "task_version": int(version),
            "resource_meta": str(meta),
            "created_at": int(created_at) | float(created_at),
        }:
            return Handle(endpoint, task_type, version, base64.b64decode(meta, validate=True), created_at)
    raise ValueError(f"{url} is damaged: it names no job")


def unfinished_attempts(prefix: str) -> list[Attempt]:
    """Return the attempts under a remote prefix that have a handle and no record."""
    urls = {storage.join(prefix, name) for name in remote.names_below(prefix)}
    numbers = (re.search(r"/([0-9]+)/([0-9]+)/handle\.json$", url) for url in urls)
    attempts = {Attempt(int(each[1]), int(each[2])) for each in numbers if each}
    return [
        each
        for each in attempts
        if urls.isdisjoint((layout.commit_url(prefix, *each), layout.error_url(prefix, *each)))
    ]


def _url(prefix: str, attempt: Attempt) -> str:
    return storage.join(layout.attempt_prefix(prefix, *attempt), "handle.json")
