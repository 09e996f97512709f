"""Finds the API server and the credentials for it, in a kubeconfig or the pod's service account.

The `kubernetes` package reads the files. It never reads them again, drops impersonation, and answers a
plugin's failure by logging its output and going on as nobody, so those parts are done here.
"""

import base64
import math
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from attrs import frozen

from arraynode.background import in_background
from copilot.errors import Error

RELOAD_SECONDS = 60.0
"""How long credentials from files are used before the files are read again."""
RETRY_SECONDS = 1.0
"""The least time between two loads, so that many refused requests run a plugin only once."""
PLUGIN_SECONDS = 10.0
"""How long a request waits for a plugin, which may be waiting for a person."""
SLOW_PLUGIN = "the kubeconfig's credential plugin has not answered"

_CONNECTIONS = 32
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class LoginFailed(Error):
    """There are no credentials to send. The message quotes no file and no plugin."""


@frozen(eq=False, repr=False)
class Login:
    server: str
    headers: tuple[tuple[str, str], ...]
    pool: Any
    watch_pool: Any
    """Watches have their own pool, since a watch would keep a shared pool's idle connections open."""


class Credentials:
    """Keeps a login fresh, for any number of threads. Raises ValueError if the kubeconfig is unusable."""

    def __init__(self, kubeconfig: str | os.PathLike[str] | None, context: str | None) -> None:
        named = os.fspath(kubeconfig or os.environ.get("KUBECONFIG", ""))
        self._paths = named or os.path.expanduser("~/.kube/config")
        found = any(os.path.exists(os.path.expanduser(path)) for path in self._paths.split(os.pathsep))
        self._in_cluster = not (found or named or context) and "KUBERNETES_SERVICE_HOST" in os.environ
        if not (found or self._in_cluster):
            raise ValueError(f"there is no kubeconfig at {self._paths}: set KUBECONFIG to your cluster's")
        self.context, self.namespace = context, ""
        """In a pod there is no context, and the namespace is the pod's own."""
        self.login: Login | None = None
        """The login that was loaded last."""
        self._failure, self._expires_at, self._loaded_at = "", 0.0, -math.inf
        self._lock = threading.Lock()
        self._reloading: Future[None] | None = None
        # Only the map knows whether a failed login is a mistake or is to be waited for.
        try:
            self._load()
        except LoginFailed as error:
            self._failure, self._loaded_at = str(error), time.monotonic()

    def current(self) -> Login:
        """Return the login, renewed if due. Raises LoginFailed, or TimeoutError if a plugin is slow."""
        with self._lock:
            is_due = time.time() >= self._expires_at and time.monotonic() >= self._loaded_at + RETRY_SECONDS
            if is_due and (self._reloading is None or self._reloading.done()):
                self._reloading = in_background(self._reload)
        if self._reloading and wait([self._reloading], PLUGIN_SECONDS).not_done:
            raise TimeoutError(SLOW_PLUGIN)
        if self._failure or not self.login:
            raise LoginFailed(self._failure)
        return self.login

    def note_refused(self, login: Login) -> None:
        if login is self.login:
            self._expires_at = 0

    def _reload(self) -> None:
        try:
            self._load()
            self._failure = ""
        except Exception as error:
            # The files may be half rewritten, so keep the old credentials unless they were refused.
            if not (self.login and self._expires_at):
                is_ours = isinstance(error, LoginFailed | ValueError)
                self._failure = str(error) if is_ours else "the kubeconfig's credentials cannot be renewed"
        self._loaded_at = time.monotonic()

    def _load(self) -> None:
        from kubernetes.client import Configuration, rest
        from kubernetes.config import ConfigException, load_incluster_config
        from yaml import YAMLError

        configuration: Any = Configuration()
        configuration.connection_pool_maxsize = _CONNECTIONS
        source = "the pod's service account" if self._in_cluster else f"the kubeconfig {self._paths}"
        try:
            if self._in_cluster:
                load_incluster_config(configuration)
                self.namespace = _OWN_NAMESPACE.read_text().strip()
                user, expires_at = None, time.time() + RELOAD_SECONDS
            else:
                user, expires_at = self._read_kubeconfig(configuration)
            headers = [(each["key"], each["value"] or "") for each in configuration.auth_settings().values()]
            headers += _impersonation(user or {})
        except (ConfigException, OSError) as error:
            raise ValueError(f"{source} cannot be used: {error}") from None
        except (YAMLError, AttributeError, LookupError, TypeError, ValueError):
            # These errors may quote the file, which holds credentials.
            raise ValueError(f"{source} cannot be used: it is not a valid kubeconfig") from None
        if not all(value.strip().isprintable() for _, value in headers):
            raise LoginFailed("the token is not one line of text")
        server = configuration.host.rstrip("/")
        if self.login and server != self.login.server:
            # On another cluster every pod would read as gone.
            raise LoginFailed(f"the context {self.context} now names another server")
        pool, watch_pool = (rest.RESTClientObject(configuration).pool_manager for _ in range(2))
        # http.client sends text as Latin-1, and the server reads UTF-8.
        sent = tuple((name, value.strip().encode().decode("latin-1")) for name, value in headers)
        self.login, self._expires_at = Login(server, sent, pool, watch_pool), expires_at

    def _read_kubeconfig(self, configuration: Any) -> tuple[Any, float]:
        """Fill in the configuration, and return the user's entry and when to load it again."""
        from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

        config = KubeConfigMerger(self._paths).config
        loader: Any = KubeConfigLoader(config, self.context, config_base_path=None)
        self.context = str(loader.current_context["name"])
        self.namespace = str(loader.current_context["context"].get("namespace") or "default")
        user = loader._user.value if loader._user else {}
        folder = os.path.dirname(os.path.abspath(loader._user.path)) if user else ""
        expires_at = math.inf if user.get("auth-provider") else time.time() + RELOAD_SECONDS
        if token_file := user.pop("tokenFile", None):
            with suppress(OSError, ValueError):
                user["token"] = Path(folder, token_file).read_text().strip() or user.get("token")
            if not user.get("token"):
                raise LoginFailed("the kubeconfig's tokenFile is missing or empty")
        if user.get("exec") and not user.get("token"):
            expires_at = _run_plugin(loader._user, loader._cluster, folder)
        user.pop("exec", None)
        loader.load_and_set(configuration)
        return user, expires_at


def _run_plugin(user: Any, cluster: Any, folder: str) -> float:
    """Put the plugin's credentials into the user's entry, and return the time at which they expire."""
    from kubernetes.config.exec_provider import ExecProvider

    try:
        status = ExecProvider(user["exec"], folder, cluster).run()
        if status.get("clientCertificateData") or not status.get("token"):
            for name in ("Certificate", "Key"):
                data = base64.b64encode(status[f"client{name}Data"].encode()).decode()
                user.value[f"client-{name.lower()}-data"] = data
        user.value["token"] = status.get("token") or ""
        expiry = status.get("expirationTimestamp")
        return datetime.fromisoformat(expiry).timestamp() if expiry else math.inf
    except Exception:
        # The error may quote what the plugin printed.
        raise LoginFailed("the kubeconfig's credential plugin fails (kubectl shows why)") from None


def _impersonation(user: Mapping[str, Any]) -> list[tuple[str, str]]:
    headers = [("Impersonate-User", user.get("as")), ("Impersonate-Uid", user.get("as-uid"))]
    headers += [("Impersonate-Group", group) for group in user.get("as-groups") or ()]
    for key, values in (user.get("as-user-extra") or {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return [(name, str(value)) for name, value in headers if value]
