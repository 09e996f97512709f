"""How a controller is set up."""

import secrets
import socket
from collections.abc import Mapping, Sequence

from attrs import Factory, field, frozen, validators

from arraynode.controller.allowlist import Allowlist
from arraynode.controller.lease import LEASE_NAME, LeaseTimings, check_name
from arraynode.kube.client import check_namespace


def _check_namespace(_options: object, _attribute: object, name: str | None) -> None:
    if name is not None:
        check_namespace(name)


@frozen(kw_only=True)
class Options:
    allow_prefixes: Sequence[str] = field(default=(), validator=lambda _, __, urls: Allowlist(urls))
    default_prefix: str | None = field(
        default=None, validator=lambda _, __, url: url is None or Allowlist([url])
    )
    """The URL under which a map that names no prefix keeps its results. It must be allowed like any other."""
    namespace: str | None = field(default=None, validator=_check_namespace)
    """The one namespace to serve, or None for all."""
    lease_namespace: str | None = field(default=None, validator=_check_namespace)
    """The Lease's namespace. With None it is `namespace`, or else the context's or the pod's own."""
    lease_name: str = field(default=LEASE_NAME, validator=lambda _, __, name: check_name(name))
    lease: LeaseTimings = Factory(LeaseTimings)
    identity: str = Factory(lambda: f"{socket.gethostname()}_{secrets.token_hex(4)}")
    """This replica's name in the Lease. It starts with the pod's name, and is new after each restart."""
    kubeconfig: str | None = None
    context: str | None = None
    copilot_image: str | None = None
    storage_secret: str | None = None
    spot_node_selector: Mapping[str, str] = Factory(dict)
    spot_tolerations: Sequence[Mapping[str, str]] = ()
    agents: str | None = None
    """The path of the agents file. A resource names a type of task, and never an endpoint."""
    address: str = "127.0.0.1"
    port: int = 0
    """The port of /healthz, /readyz and /metrics. With 0, any free port is used."""
    workers: int = field(default=8, validator=validators.ge(1))
