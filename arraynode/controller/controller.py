"""One replica of the controller. It campaigns for the Lease, and has a `Leader` only while it leads."""

import logging
import math
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

from arraynode.background import Again, Background, Chore
from arraynode.controller.leader import Leader
from arraynode.controller.lease import Election
from arraynode.controller.monitoring import Endpoints, Metrics
from arraynode.controller.options import Options as Options
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.kube.client import Client

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 60.0


class Controller:
    """A replica, which works in the background inside a `with` block. A bad kubeconfig raises ValueError."""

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
        self._background = Background("controller", 1)
        self._term = 0
        """The election's term in which the leader was made."""
        self.is_healthy = False
        """True inside the `with` block, unless a leader could not be made or closed."""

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
            stack.callback(self._stop)
            self.is_healthy = True
            Chore(self._background, self._follow_election).wake()
            self._background.start()
            self._opened = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop acting, and only then release the Lease."""
        self._opened.close()

    @property
    def is_leader(self) -> bool:
        return self._leader is not None

    @property
    def is_ready(self) -> bool:
        """Whether the replica is ready. A standby is ready too, or a rolling update would never end."""
        leader = self._leader
        return self.is_healthy and self._election.is_reachable and (leader is None or leader.is_watching)

    def _may_act(self, term: int) -> bool:
        return self.is_healthy and self._election.seconds_left > 0 and self._election.term == term

    def _follow_election(self) -> Again:
        try:
            if not self._may_act(self._term):
                self._step_down()
            if self._leader is None and self._may_act(term := self._election.term):
                log.info("leading as %s", self.options.identity)
                self._term, may_act = term, partial(self._may_act, term)
                self._leader = Leader(self.options, self._client, self.metrics, may_act, self._registry)
                self.metrics.leader.set(1)
        except Exception:
            self.is_healthy = False
            raise
        return Again(min(_POLL_SECONDS, self._election.seconds_left if self._leader else math.inf))

    def _stop(self) -> None:
        self.is_healthy = False
        self._background.close(_CLOSE_SECONDS)
        self._step_down()

    def _step_down(self) -> None:
        if self._leader:
            self._leader.close()
            self._leader = None
            self.metrics.leader.set(0)
            log.info("no longer leading")
