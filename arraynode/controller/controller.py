"""One replica: it campaigns for the Lease, and has a `Leader` for just as long as it holds it."""

import logging
import threading
from contextlib import ExitStack, closing
from typing import Self

from arraynode.controller.leader import Leader
from arraynode.controller.lease import Election
from arraynode.controller.monitoring import Endpoints, Metrics
from arraynode.controller.options import Options as Options
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.kube.client import Client

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Controller:
    """Runs in threads for the length of a `with` block. Raises ValueError if the kubeconfig is no use."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.metrics = Metrics()
        self._client = Client(options.kubeconfig, options.context)
        namespace = options.lease_namespace or options.namespace or self._client.namespace
        self._election = Election(
            self._client, namespace, options.lease_name, options.identity, options.lease
        )
        self._leader: Leader | None = None
        self._registry: AgentRegistry | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="arraynode-controller", daemon=True)

    def __enter__(self) -> Self:
        probes = {"/healthz": lambda: self.is_healthy, "/readyz": lambda: self.is_ready}
        with ExitStack() as stack:
            stack.callback(self._client.close)
            if self.options.agents is not None:
                self._registry = stack.enter_context(AgentRegistry(self.options.agents))
            address = self.options.address, self.options.port
            self.port = stack.enter_context(closing(Endpoints(address, self.metrics, probes))).port
            self._election.start()
            stack.callback(self._election.close)
            self._thread.start()
            self._opened = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop acting, and only then release the Lease."""
        self._stopping.set()
        self._thread.join()
        self._opened.close()

    @property
    def is_leader(self) -> bool:
        return self._leader is not None

    @property
    def is_healthy(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_ready(self) -> bool:
        """A replica that stands by is ready too, or a rolling update would never end."""
        leader = self._leader
        return self.is_healthy and self._election.is_reachable and (leader is None or leader.is_watching)

    def _may_act(self) -> bool:
        return self._election.seconds_left > 0 and not self._stopping.is_set()

    def _run(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            if self._may_act():
                self._lead()

    def _lead(self) -> None:
        term = self._election.term

        def may_act() -> bool:
            return self._may_act() and self._election.term == term

        log.info("leading as %s", self.options.identity)
        with closing(
            Leader(self.options, self._client, self.metrics, may_act, self._registry)
        ) as self._leader:
            self.metrics.leader.set(1)
            while may_act():
                self._stopping.wait(min(_POLL_SECONDS, self._election.seconds_left))
        self._leader = None
        self.metrics.leader.set(0)
        log.info("no longer leading")
