"""The small versioned JSON documents that the copilot stores."""

import json
from typing import Any
from zlib import crc32

# ASCII only, so that a file name that is not UTF-8 survives as an escape.
compact_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_CHECKSUM_KEY = ',"checksum":'


def with_checksum(text: str) -> str:
    """Return a JSON object with one more key, which holds the CRC-32 of all the text before that key."""
    body = text.removesuffix("}")
    return f"{body}{_CHECKSUM_KEY}{crc32(body.encode())}}}"


def is_altered(data: bytes, document: dict[str, Any]) -> bool:
    """Whether a document fails its checksum. A document from before checksums never does."""
    body = data.rpartition(_CHECKSUM_KEY.encode())[0]
    return "checksum" in document and document["checksum"] != crc32(body)


def refuse_newer(what: object, found: int, newest: int) -> None:
    """Raise ValueError if a stored format's version is newer than this release can read."""
    if found > newest:
        raise ValueError(
            f"{what} has version {found}, and this release reads up to {newest}: upgrade arraynode"
        )


def parse_document(data: bytes, what: str, version: int, oldest: int | None = None) -> dict[str, Any]:
    """Return a JSON document. Raises ValueError, naming `what`, if it is damaged or too new."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError(f"{what} is damaged: it is not JSON") from None
    found = document.get("version") if isinstance(document, dict) else None
    if type(found) is int:
        refuse_newer(what, found, version)
    if found not in range(oldest or version, version + 1):
        raise ValueError(f"{what} is damaged: it has no version")
    return dict(document)
