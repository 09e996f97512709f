"""A small client for the API server that speaks raw JSON.

The `kubernetes` package supplies the configuration, the credentials and the connection pool. Its typed models
are left out: they are slow, and refuse bodies that the server takes.
"""

import json
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

Object = dict[str, Any]

CONNECT_SECONDS = 5
REQUEST_SECONDS = 20
"""The server gives up on a request after this long, so one that had no answer cannot take effect later."""

_MAX_RETRY_AFTER_SECONDS = 300
_CONNECTIONS = 32
_PAGE_SIZE = 500
_CHUNK_BYTES = 1 << 16
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def api_path(api_version: str, plural: str, namespace: str | None = None, name: str = "") -> str:
    """The path of one object, or with no `name` of a collection. With no `namespace`, the cluster's."""
    root = "apis" if "/" in api_version else "api"
    parts = (root, api_version, namespace and f"namespaces/{namespace}", plural, name)
    return "".join(f"/{part}" for part in parts if part)


def pods_path(namespace: str | None, name: str = "") -> str:
    return api_path("v1", "pods", namespace, name)


def check_namespace(name: str) -> None:
    if not _NAMESPACE.fullmatch(name):
        raise ValueError(f"{name!r:.80} cannot be a namespace: use lower-case letters, digits and hyphens")


class ApiError(Exception):
    """The server's refusal, from its Status object."""

    def __init__(self, code: int, status: Mapping[str, Any], retry_after_seconds: float = 0) -> None:
        self.code = code
        self.reason: str = status.get("reason", "")
        self.message: str = status.get("message", f"HTTP {code}")
        self.details: Mapping[str, Any] = status.get("details") or {}
        self.retry_after_seconds = retry_after_seconds
        super().__init__(self.message)


class Unreachable(Exception):
    """There was no answer, or only part of one. If the request was `sent`, it may have taken effect."""

    def __init__(self, message: str, *, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent


class Stream:
    """An answer that is read as it comes."""

    def __init__(self, response: Any) -> None:
        self._response = response

    def chunks(self) -> Iterator[bytes]:
        with _translating():
            yield from self._response.stream(_CHUNK_BYTES)

    def lines(self) -> Iterator[bytes]:
        """Whole lines only: what is left when the connection ends is dropped."""
        rest = b""
        for chunk in self.chunks():
            *lines, rest = (rest + chunk).split(b"\n")
            yield from filter(None, lines)

    def interrupt(self) -> None:
        """Make a read that waits in another thread return."""
        with suppress(AttributeError, OSError):
            self._response.connection.sock.shutdown(socket.SHUT_RDWR)


class Client:
    """Safe to share between threads. It never repeats a request: that is for the caller to decide.

    It uses `kubeconfig`, else $KUBECONFIG, else ~/.kube/config, else the pod's own service account.
    """

    def __init__(self, kubeconfig: str | os.PathLike[str] | None = None, context: str | None = None) -> None:
        from kubernetes.client import Configuration, rest

        self._configuration: Any = Configuration()
        # In a pod there is no context, and the namespace is the pod's own.
        self.context, self.namespace = _configure(self._configuration, kubeconfig, context)
        self._configuration.connection_pool_maxsize = _CONNECTIONS
        self._pool = rest.RESTClientObject(self._configuration).pool_manager
        # A watch would keep a shared pool, and all its idle connections, from being let go.
        self._watch_pool = rest.RESTClientObject(self._configuration).pool_manager

    def close(self) -> None:
        self._pool.clear()
        self._watch_pool.clear()

    def close_idle_connections(self) -> None:
        self._pool.clear()

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, object] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        """Raises ApiError or Unreachable."""
        query = {"timeout": f"{REQUEST_SECONDS}s", **(query or {})}
        data = None if body is None else json.dumps(body).encode()
        response = self._send(method, path, query, REQUEST_SECONDS + CONNECT_SECONDS, data, content_type)
        with _translating():
            return parse(response.data)

    def get(self, path: str) -> Object | None:
        """None if there is no such object."""
        try:
            return self.request("GET", path)
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    def delete(self, path: str, uid: str) -> bool:
        """Returns False if the object with that uid was gone already."""
        try:
            self.request("DELETE", path, {"preconditions": {"uid": uid}})
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            return False
        return True

    def apply(self, path: str, body: Object, manager: str) -> Object:
        """A server-side apply that takes over its fields. A resourceVersion makes it compare-and-swap."""
        query = {"fieldManager": manager, "force": "true"}
        return self.request("PATCH", path, body, query=query, content_type="application/apply-patch+yaml")

    @contextmanager
    def stream(self, path: str, query: Mapping[str, object], silence_seconds: float) -> Iterator[Stream]:
        """GET a long answer. Reading raises Unreachable if nothing comes for `silence_seconds`."""
        response = self._send("GET", path, query, silence_seconds)
        try:
            yield Stream(response)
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
        from urllib3 import Timeout

        headers = {"Accept": "application/json, */*", "Content-Type": content_type, "User-Agent": "arraynode"}
        for credential in self._configuration.auth_settings().values():
            if credential["value"]:
                headers[credential["key"]] = credential["value"].strip()
        with _translating():
            response = (self._watch_pool if "watch" in query else self._pool).urlopen(
                method,
                f"{self._configuration.host.rstrip('/')}{path}?{urlencode(query)}",
                body=data,
                headers=headers,
                timeout=Timeout(connect=CONNECT_SECONDS, read=read_seconds),
                retries=False,
                redirect=False,
                preload_content=False,
            )
            if response.status >= 300:
                raise _refusal(response)
        return response


def parse(data: bytes) -> Object:
    with suppress(ValueError):
        if isinstance(document := json.loads(data), dict):
            return document
    raise Unreachable("the answer is not a JSON object")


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


def _configure(
    configuration: Any, kubeconfig: str | os.PathLike[str] | None, context: str | None
) -> tuple[str | None, str]:
    """Fill in the server and the credentials, and return the context's name and the default namespace."""
    from kubernetes.config import ConfigException, kube_config, load_incluster_config
    from yaml import YAMLError

    named = os.fspath(kubeconfig or os.environ.get("KUBECONFIG", ""))
    paths = named or os.path.expanduser("~/.kube/config")
    found = any(os.path.exists(os.path.expanduser(path)) for path in paths.split(os.pathsep))
    in_cluster = not (found or named or context) and "KUBERNETES_SERVICE_HOST" in os.environ
    if not (found or in_cluster):
        raise ValueError(f"there is no kubeconfig at {paths}: set KUBECONFIG to your cluster's")
    source = "the pod's service account" if in_cluster else f"the kubeconfig {paths}"
    try:
        if in_cluster:
            load_incluster_config(configuration)
            return None, _OWN_NAMESPACE.read_text().strip()
        loader = kube_config.KubeConfigLoader(
            kube_config.KubeConfigMerger(paths).config, active_context=context, config_base_path=None
        )
        loader.load_and_set(configuration)
        current = loader.current_context
        return str(current["name"]), str(current["context"].get("namespace") or "default")
    except (ConfigException, OSError) as error:
        raise ValueError(f"{source} cannot be used: {error}") from None
    except (YAMLError, AttributeError, LookupError, TypeError, ValueError):
        # These errors may quote the file, which holds credentials.
        raise ValueError(f"{source} cannot be used: it is not a valid kubeconfig") from None


def list_pages(client: Client, path: str, query: Mapping[str, object]) -> Iterator[Object]:
    """Each page of a list, asked for once the one before it has been used."""
    query = {**query, "limit": _PAGE_SIZE}
    while True:
        page = client.request("GET", path, query=query)
        yield page
        if not (token := page["metadata"].get("continue")):
            return
        query = {**query, "continue": token}
