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
    """Under which the results of a map that names no prefix go. It must be allowed like any other."""
    namespace: str | None = field(default=None, validator=_check_namespace)
    """The one namespace to serve. None: all."""
    lease_namespace: str | None = field(default=None, validator=_check_namespace)
    """None: `namespace`, else the context's or the pod's own."""
    lease_name: str = field(default=LEASE_NAME, validator=lambda _, __, name: check_name(name))
    lease: LeaseTimings = Factory(LeaseTimings)
    identity: str = Factory(lambda: f"{socket.gethostname()}_{secrets.token_hex(4)}")
    """The Lease's holder. It starts with the pod's name, and a restarted process has a new one."""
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
    """Of /healthz, /readyz and /metrics. 0: any that is free."""
    workers: int = field(default=8, validator=validators.ge(1))
