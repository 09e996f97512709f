"""The controller's metrics, and the server of /healthz, /readyz and /metrics."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from http.server import ThreadingHTTPServer

from attrs import define
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, MetricsHandler, ProcessCollector
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from arraynode.controller.waits import reason_of
from arraynode.document.fields import holds
from arraynode.kube.client import Object


@define
class _SeenMap:
    namespace: str
    phase: str
    outcomes: dict[str, int]
    reason: str
    """Why the map waits, if it does."""
    counted_until: float


class MapMetrics(Collector):
    """Counts what the watched statuses show, but no item that had ended when its map was first seen."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._maps: dict[str, _SeenMap] = {}
        self._phases = Gauge("arraynode_maps_by_phase", "ArrayNodes.", ["namespace", "phase"], registry=None)
        self._items = Counter(
            "arraynode_items",
            "Items that succeeded, failed or were aborted while this replica led.",
            ["namespace", "outcome"],
            registry=None,
        )
        self._waits = Counter(
            "arraynode_waiting_seconds", "Time that maps waited.", ["namespace", "reason"], registry=None
        )

    def note(self, resource: Object) -> None:
        metadata, status = resource["metadata"], resource.get("status") or {}
        outcomes = {name: status.get(name, 0) for name in ("succeeded", "failed")}
        not_aborted = sum(status.get(name, 0) for name in (*outcomes, "running", "pending"))
        outcomes["aborted"] = status.get("total", 0) - not_aborted
        phase = status.get("phase", "Pending")
        reason = "Stalled" if holds(status, "Stalled") else reason_of(status.get("waiting", ""))
        seen = _SeenMap(metadata["namespace"], phase, outcomes, reason, self._clock())
        with self._lock:
            before = self._remove(metadata["uid"]) or seen
            self._maps[metadata["uid"]] = seen
            self._phases.labels(seen.namespace, phase).inc()
            for name, count in outcomes.items():
                # A retry lowers the counts, and a counter cannot go down.
                self._items.labels(seen.namespace, name).inc(max(0, count - before.outcomes[name]))

    def forget(self, uids: Iterable[str]) -> None:
        with self._lock:
            for uid in uids:
                self._remove(uid)

    def collect(self) -> list[Metric]:
        with self._lock:
            for seen in self._maps.values():
                self._count_wait(seen)
            return [*self._phases.collect(), *self._items.collect(), *self._waits.collect()]

    def _remove(self, uid: str) -> _SeenMap | None:
        if seen := self._maps.pop(uid, None):
            self._count_wait(seen)
            self._phases.labels(seen.namespace, seen.phase).dec()
        return seen

    def _count_wait(self, seen: _SeenMap) -> None:
        if seen.reason:
            since, seen.counted_until = seen.counted_until, self._clock()
            self._waits.labels(seen.namespace, seen.reason).inc(seen.counted_until - since)


class Metrics:
    """A controller's metrics. Each has its own registry, so one process can hold several controllers."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.leader = Gauge("arraynode_leader", "1 while this replica leads.", registry=registry)
        self.maps = Gauge("arraynode_maps", "ArrayNodes that this replica follows.", registry=registry)
        self.pod_watches = Gauge("arraynode_pod_watches", "Watches of pods that are open.", registry=registry)
        self.rounds = Counter("arraynode_rounds", "Rounds of maps.", registry=registry)
        self.status_writes = Counter("arraynode_status_writes", "Saved statuses of maps.", registry=registry)
        self.conflicts = Counter("arraynode_conflicts", "Writes refused as out of date.", registry=registry)
        self.errors = Counter("arraynode_errors", "Reconciles that failed and back off.", registry=registry)
        self.seconds = Histogram("arraynode_reconcile_seconds", "Time of a reconcile.", registry=registry)
        self.of_maps = MapMetrics()
        registry.register(self.of_maps)


class Endpoints:
    """Serves the metrics and the probes over HTTP. Raises OSError if the address is taken."""

    def __init__(
        self, address: tuple[str, int], metrics: Metrics, probes: Mapping[str, Callable[[], bool]]
    ) -> None:
        class Handler(MetricsHandler):
            registry, timeout = metrics.registry, 10

            def do_GET(self) -> None:  # noqa: N802
                path = self.path.partition("?")[0]
                if path == "/metrics":
                    super().do_GET()
                elif path in probes and probes[path]():
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(b"ok\n")
                else:
                    self.send_error(503 if path in probes else 404)

        self._server = ThreadingHTTPServer(address, Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, name="arraynode-http", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
