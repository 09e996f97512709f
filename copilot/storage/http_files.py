"""Reads a file over HTTP with GET alone, which is all that a presigned URL allows.

fsspec is not used, since it takes a 503 for a missing file, needs ranges, and quotes the signature in its
errors.
"""

import base64
import errno
import io
import socket
import zlib
from http.client import HTTPException, HTTPResponse, IncompleteRead, InvalidURL, responses
from ssl import SSLCertVerificationError
from string import punctuation
from typing import Any, cast
from urllib.error import HTTPError
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

from copilot.limits.refusals import Refusal, RefusalKind
from copilot.storage.errors import OUTAGE, error_for, note_answered, refusal_of_status
from copilot.storage.resuming import next_piece
from copilot.urls import without_secrets

_TIMEOUT_SECONDS = 30
_SKIP_BYTES = 1 << 20


def facts_of(url: str) -> dict[str, Any]:
    """Return the file's size and the headers that tell its versions apart, under fsspec's names."""
    with HttpStream(url) as stream:
        return stream.facts


class HttpStream(io.RawIOBase):
    """A file's body, which goes on from where it was after an error, if the file is still the same."""

    def __init__(self, url: str) -> None:
        self._url, self._position, self._crc = url, 0, 0
        self._answer: HTTPResponse | None = None
        self._seemed_to_end_at = -1
        self._answer = self._get({})
        note_answered(url)
        headers = self._answer.headers
        self.facts: dict[str, Any] = {"size": self._answer.length} | {
            name: headers[name] for name in ("ETag", "Last-Modified")
        }

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = next_piece(lambda: self._read(len(buffer)), self._position)
        buffer[: len(data)] = data
        self._position, self._crc = self._position + len(data), zlib.crc32(data, self._crc)
        return len(data)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _read(self, size: int) -> bytes:
        while self._position != self.facts["size"]:
            answer = self._answer = self._answer or self._reopen()
            if data := self._receive(answer, size):
                return data
            # With neither a length nor chunks, a cut looks like the end, so a second answer must agree.
            is_marked = answer.chunked or answer.length == 0
            if self.facts["size"] is None and (is_marked or self._seemed_to_end_at == self._position):
                self.facts["size"] = self._position
            self._seemed_to_end_at = self._position
            self._hang_up()
            if self.facts["size"] not in (None, self._position):
                raise error_for(OUTAGE, self._url, "its body was cut short")
        return b""

    def _reopen(self) -> HTTPResponse:
        tag, size = self.facts["ETag"], self.facts["size"]
        has_range = size and tag and not tag.startswith("W/")
        answer = self._answer = self._get({"Range": f"bytes={self._position}-"} if has_range else {})
        if answer.status == 206:
            rest = f"bytes {self._position}-{size - 1}/{size}"
            is_same = (answer.headers["ETag"], answer.headers["Content-Range"]) == (tag, rest)
        else:
            is_same = (answer.headers["ETag"], answer.length) == (tag, size) and self._skip(
                answer
            ) == self._crc
        if not is_same:
            self._hang_up()
            raise OSError(errno.ESTALE, "It changed while it was read", without_secrets(self._url))
        return answer

    def _skip(self, answer: HTTPResponse) -> int:
        """Read past what an earlier answer gave, and return its checksum."""
        left, crc = self._position, 0
        while left:
            if not (data := self._receive(answer, min(left, _SKIP_BYTES))):
                self._hang_up()
                raise error_for(OUTAGE, self._url, "its body was cut short")
            left, crc = left - len(data), zlib.crc32(data, crc)
        return crc

    def _receive(self, answer: HTTPResponse, size: int) -> bytes:
        try:
            data = answer.read1(size)
            if not data and answer.length:
                raise IncompleteRead(b"", answer.length)
        except (OSError, HTTPException) as error:
            self._hang_up()
            raise error_for(OUTAGE, self._url, type(error).__name__) from None
        return data

    def _get(self, headers: dict[str, str]) -> HTTPResponse:
        try:
            parts = urlsplit(self._url)
            login, _, host = parts.netloc.rpartition("@")
            path, query = (quote(each, safe=punctuation) for each in (parts.path, parts.query))
            address = parts._replace(netloc=host, path=path, query=query).geturl()
            request = Request(address, headers={"User-Agent": "arraynode", **headers})
            if login:
                basic = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()
                request.add_unredirected_header("Authorization", f"Basic {basic}")
            return cast(HTTPResponse, urlopen(request, timeout=_TIMEOUT_SECONDS))
        except HTTPError as error:
            error.close()
            if error.code in (404, 410):
                raise FileNotFoundError(errno.ENOENT, "No such file", without_secrets(self._url)) from None
            detail = responses.get(error.code, error.code)
            raise error_for(refusal_of_status(error.code), self._url, detail) from None
        except (ValueError, InvalidURL):
            raise ValueError(f"{without_secrets(self._url)} is not a valid URL") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", type(error).__name__)
            raise error_for(_refusal_of(cause), self._url, cause) from None

    def _hang_up(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer = None


def _refusal_of(cause: object) -> Refusal:
    if isinstance(cause, SSLCertVerificationError):
        return Refusal(RefusalKind.LASTING, "its certificate is not trusted")
    if isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME:
        return Refusal(RefusalKind.DOUBTFUL, "its host is unknown")
    return OUTAGE
