"""A small client for the API server that speaks raw JSON.

The typed models of the `kubernetes` package are left out: they are slow, and refuse bodies that the server
takes.
"""

import json
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlencode

from arraynode.kube.credentials import Credentials, Login, LoginFailed
from copilot.errors import Error

Object = dict[str, Any]

CONNECT_SECONDS = 5
REQUEST_SECONDS = 20
"""The server gives up on a request after this long, so one that had no answer cannot take effect later."""

_MAX_RETRY_AFTER_SECONDS = 300
_PAGE_SIZE = 500
_CHUNK_BYTES = 1 << 16
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_NOT_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def api_path(api_version: str, plural: str, namespace: str | None = None, name: str = "") -> str:
    """Return the path of an object, or of its collection if there is no `name`.

    Without a `namespace`, the path covers the whole cluster.
    """
    root = "apis" if "/" in api_version else "api"
    parts = (root, api_version, namespace and f"namespaces/{namespace}", plural, name)
    return "".join(f"/{part}" for part in parts if part)


def pods_path(namespace: str | None, name: str = "") -> str:
    return api_path("v1", "pods", namespace, name)


def check_namespace(name: str) -> None:
    if not _NAMESPACE.fullmatch(name):
        raise ValueError(f"{name!r:.80} cannot be a namespace: use lower-case letters, digits and hyphens")


class ApiError(Error):
    """The server refused a request. The fields come from its Status object."""

    def __init__(self, code: int, status: Mapping[str, Any], retry_after_seconds: float = 0) -> None:
        self.code = code
        self.reason = str(status.get("reason", ""))
        self.message = str(status.get("message", f"HTTP {code}"))
        self.details: Mapping[str, Any] = found if isinstance(found := status.get("details"), dict) else {}
        self.retry_after_seconds = retry_after_seconds
        super().__init__(self.message)

    @property
    def is_not_found(self) -> bool:
        """Whether the object does not exist. A 404 that names no object proves nothing.

        A proxy, or a server that is still starting, gives such a 404.
        """
        return self.code == 404 and self.reason == "NotFound" and "name" in self.details

    @property
    def is_login_refused(self) -> bool:
        return self.code == 401 or (self.code == 403 and 'User "system:anonymous"' in self.message)


class Unreachable(Error):
    """There was no answer, or only part of one. If the request was `sent`, it may have taken effect."""

    def __init__(self, message: str, *, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent


class NoLogin(Unreachable):
    """The request was not sent, for lack of credentials."""


class ResponseStream:
    """An answer that is read as it comes."""

    def __init__(self, response: Any) -> None:
        self._response = response

    def chunks(self) -> Iterator[bytes]:
        with _translating():
            yield from self._response.stream(_CHUNK_BYTES)

    def lines(self) -> Iterator[bytes]:
        """Yield whole lines. Raises Unreachable if the answer ends in the middle of a line."""
        rest = b""
        for chunk in self.chunks():
            *lines, rest = (rest + chunk).split(b"\n")
            yield from filter(None, lines)
        if rest:
            raise Unreachable("the answer ends in the middle of a line")

    def interrupt(self) -> None:
        """Make a read that waits in another thread return."""
        with suppress(AttributeError, OSError):
            self._response.connection.sock.shutdown(socket.SHUT_RDWR)


class Client:
    """Sends requests to the API server. Threads may share a client.

    The client logs in with `kubeconfig`, else $KUBECONFIG, else ~/.kube/config, else the pod's own service
    account. It repeats a request only if the login was refused and there are new credentials.
    """

    def __init__(self, kubeconfig: str | os.PathLike[str] | None = None, context: str | None = None) -> None:
        self._credentials = Credentials(kubeconfig, context)
        self.context, self.namespace = self._credentials.context, self._credentials.namespace
        self.has_worked = False

    def close(self) -> None:
        self.close_idle_connections()
        if login := self._credentials.login:
            login.watch_pool.clear()

    def close_idle_connections(self) -> None:
        if login := self._credentials.login:
            login.pool.clear()

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, object] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        """Send a request, and return the object in the answer. Raises ApiError or Unreachable."""
        query = {"timeout": f"{REQUEST_SECONDS}s", **(query or {})}
        data = None if body is None else _encode(body)
        response = self._send(method, path, query, REQUEST_SECONDS + CONNECT_SECONDS, data, content_type)
        with _translating():
            answer = parse(response.data)
        # A proxy may answer 200 with JSON of its own, which must not pass for an object with nothing in it.
        if not has_metadata(answer) or (answer.get("kind") == "Status" and method != "DELETE"):
            raise Unreachable("the answer is not a Kubernetes object")
        return answer

    def get(self, path: str) -> Object | None:
        """Return the object at `path`, or None if it does not exist."""
        try:
            return self.request("GET", path)
        except ApiError as error:
            if not error.is_not_found:
                raise
            return None

    def delete(self, path: str, uid: str) -> bool:
        """Delete the object if it has this uid. Returns False if that object was gone already."""
        try:
            self.request("DELETE", path, {"preconditions": {"uid": uid}})
        except ApiError as error:
            if not (error.is_not_found or error.reason == "Conflict"):
                raise
            return False
        return True

    def apply(self, path: str, body: Object, manager: str) -> Object:
        """Apply `body` on the server, take over its fields, and return the resulting object.

        A resourceVersion in `body` makes the write a compare-and-swap.
        """
        query = {"fieldManager": manager, "force": "true"}
        return self.request("PATCH", path, body, query=query, content_type="application/apply-patch+yaml")

    @contextmanager
    def stream(
        self, path: str, query: Mapping[str, object], silence_seconds: float
    ) -> Iterator[ResponseStream]:
        """GET a watch or a log. Reading raises Unreachable if nothing comes for `silence_seconds`."""
        response = self._send("GET", path, query, silence_seconds)
        try:
            # Any bytes could be a log, so only their type tells them from a proxy's page.
            expected = "application/json" if "watch" in query else "text/plain"
            if not response.headers.get("Content-Type", expected).startswith(expected):
                raise Unreachable(f"the answer is not the API server's, as its type is not {expected}")
            yield ResponseStream(response)
        finally:
            response.close()
            response.release_conn()

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        read_seconds: float,
        data: bytes | None = None,
        content_type: str = "application/json",
    ) -> Any:
        from urllib3 import HTTPHeaderDict, Timeout

        def send(login: Login) -> Any:
            headers = HTTPHeaderDict(login.headers, Accept="application/json, */*")
            headers.update({"Content-Type": content_type, "User-Agent": "arraynode"})
            response = (login.watch_pool if "watch" in query else login.pool).urlopen(
                method,
                f"{login.server}{path}?{urlencode(query)}",
                body=data,
                headers=headers,
                timeout=Timeout(connect=CONNECT_SECONDS, read=read_seconds),
                retries=False,
                redirect=False,
                preload_content=False,
            )
            if response.status >= 300:
                raise _refusal(response)
            self.has_worked = True
            return response

        with _translating():
            try:
                return send(login := self._login())
            except ApiError as error:
                if not error.is_login_refused:
                    raise
                self._credentials.note_refused(login)
                if (renewed := self._login()) is login:
                    raise
            return send(renewed)

    def _login(self) -> Login:
        try:
            return self._credentials.current()
        except LoginFailed as error:
            raise NoLogin(str(error), sent=False) from None
        except TimeoutError as error:
            raise Unreachable(str(error), sent=False) from None


def _encode(body: object) -> bytes:
    """Return JSON that is valid YAML too, because the server reads an apply as YAML.

    YAML takes no surrogate, even in a pair.
    """
    text = _NOT_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(body, ensure_ascii=False))
    return _SURROGATE.sub(lambda found: f"\\\\u{ord(found[0]):04x}", text).encode()


def parse(data: bytes) -> Object:
    with suppress(ValueError):
        if isinstance(document := json.loads(data), dict):
            return document
    raise Unreachable("the answer is not a JSON object")


def has_metadata(document: object) -> bool:
    """Whether the document has `metadata`, as every object and list of the API does."""
    return isinstance(document, dict) and isinstance(document.get("metadata"), dict)


def _refusal(response: Any) -> ApiError:
    data = response.data
    try:
        status = parse(data)
    except Unreachable:
        status = {}
    wait = response.headers.get("Retry-After", "")
    return ApiError(
        response.status, status, min(int(wait), _MAX_RETRY_AFTER_SECONDS) if wait.isdecimal() else 0
    )


@contextmanager
def _translating() -> Iterator[None]:
    from urllib3.exceptions import ConnectTimeoutError, HTTPError

    try:
        yield
    except (HTTPError, OSError) as error:
        # A refused connection is a ConnectTimeoutError too.
        raise Unreachable(str(error), sent=not isinstance(error, ConnectTimeoutError)) from error


def items_of(page: Object) -> list[Object]:
    """Return a page's objects, or raise Unreachable if it is no list. Go writes an empty list as null."""
    items = [] if page.get("items", ()) is None else page.get("items")
    if not (isinstance(items, list) and all(map(has_metadata, items))):
        raise Unreachable("the answer is not a list of Kubernetes objects")
    return items


def list_pages(client: Client, path: str, query: Mapping[str, object]) -> Iterator[Object]:
    """Yield the pages of a list. Each page is fetched only when the caller asks for it."""
    query = {**query, "limit": _PAGE_SIZE}
    while True:
        page = client.request("GET", path, query=query)
        yield page
        if not (token := page["metadata"].get("continue")):
            return
        query = {**query, "continue": token}
