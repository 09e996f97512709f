"""Elects one leader through a Lease.

Clocks differ, so the times in the record are only for people. A candidate counts on its own monotonic clock
from when it last saw the record change. The leader counts a shorter time from before it sent that change.
"""

import logging
import math
import re
import threading
import time
from datetime import UTC, datetime

from attrs import frozen

from arraynode.background import Again, Background, Chore
from arraynode.controller.resource import FIELD_MANAGER
from arraynode.kube.client import ApiError, Client, Object, Unreachable, api_path
from arraynode.kube.refusals import read_error

log = logging.getLogger(__name__)

LEASE_NAME = "arraynode-controller"


def check_name(name: str) -> None:
    """Refuse a name that no Service may have, since a controller's Lease and Service share one name."""
    if not re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise ValueError(
            f"{name!r:.80} cannot name a controller: use a lower-case letter, then such letters, digits "
            "and hyphens, 63 at most"
        )


@frozen(kw_only=True)
class LeaseTimings:
    duration_seconds: float = 15
    """How long others wait for a leader that is silent."""
    renew_deadline_seconds: float = 10
    """How long a leader acts on one renewal. The rest of the duration is its time to stop."""
    retry_seconds: float = 2

    def __attrs_post_init__(self) -> None:
        if not 0 < self.retry_seconds < self.renew_deadline_seconds < self.duration_seconds:
            raise ValueError("a lease needs 0 < retry period < renew deadline < duration")


class Election:
    """Campaigns on a pool of its own, so that a renewal never waits behind other work.

    `seconds_left` runs out by the clock alone, so a request that hangs cannot prolong it.
    """

    def __init__(
        self, client: Client, namespace: str, name: str, identity: str, timings: LeaseTimings
    ) -> None:
        self.is_reachable = False
        """Whether the last try could read the Lease, and write it if it had to."""
        self.term = 0
        """A count that rises whenever this candidate leads after a gap, in which another may have led."""
        self._client, self._name, self._identity, self._timings = client, name, identity, timings
        self._leases = api_path("coordination.k8s.io/v1", "leases", namespace)
        self._path = f"{self._leases}/{name}"
        self._record: Object = {}
        self._changed_at = 0.0
        self._leads_until = -math.inf
        self._background = Background("lease", 1)
        self._is_closed, self._has_released = False, threading.Event()

    @property
    def seconds_left(self) -> float:
        """How much longer this candidate may act, which is 0 unless it leads."""
        return max(0, self._leads_until - time.monotonic())

    def start(self) -> None:
        Chore(self._background, self._try_to_lead).wake()
        self._background.start()

    def close(self) -> None:
        """Release the Lease if that is quick. Call this only after all acting has stopped."""
        self._is_closed = True
        # The pool has one thread, so the release follows a renewal that is under way.
        self._background.submit(self._release)
        self._has_released.wait(self._timings.retry_seconds + 1)
        self._background.close(0)

    def _try_to_lead(self) -> Again:
        if self._is_closed:
            return Again()
        try:
            self._campaign()
            self.is_reachable = True
        except Exception as error:
            # A conflict only means that another candidate was quicker.
            self.is_reachable = isinstance(error, ApiError) and error.code == 409
            if not self.is_reachable:
                log.warning("the lease cannot be read or renewed: %s (%s)", read_error(error).reason, error)
        return Again(self._timings.retry_seconds)

    def _campaign(self) -> None:
        lease = self._read()
        holder = self._record.get("holderIdentity")
        if holder and holder != self._identity:
            self._leads_until = -math.inf
            duration = self._record.get("leaseDurationSeconds") or self._timings.duration_seconds
            if time.monotonic() - self._changed_at < duration:
                return
        sent_at, record = time.monotonic(), self._renewed()
        if lease is None:
            self._client.request("POST", self._leases, {"metadata": {"name": self._name}, "spec": record})
        else:
            self._apply(lease, record)
        self.term += not self.seconds_left
        self._leads_until = sent_at + self._timings.renew_deadline_seconds

    def _read(self) -> Object | None:
        lease = self._client.get(self._path)
        # The holder of a Lease that was deleted may still be acting, so its last record stands.
        if lease and (record := lease.get("spec") or {}) != self._record:
            self._record, self._changed_at = record, time.monotonic()
        return lease

    def _renewed(self) -> Object:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        record = self._record | {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(self._timings.duration_seconds),
            "renewTime": now,
        }
        if self._record.get("holderIdentity") != self._identity:
            record |= {"acquireTime": now, "leaseTransitions": self._record.get("leaseTransitions", -1) + 1}
        return record

    def _release(self) -> None:
        self._leads_until = -math.inf
        try:
            if (lease := self._read()) and self._record.get("holderIdentity") == self._identity:
                self._apply(lease, self._record | {"holderIdentity": ""})
        except (ApiError, Unreachable) as error:
            log.warning("the lease is left to expire: %s", error)
        self._has_released.set()

    def _apply(self, lease: Object, record: Object) -> None:
        """Write the Lease. The resourceVersion that was read lets only one candidate's write through."""
        metadata = {key: lease["metadata"][key] for key in ("name", "uid", "resourceVersion")}
        body = {"apiVersion": lease["apiVersion"], "kind": "Lease", "metadata": metadata, "spec": record}
        self._client.apply(self._path, body, FIELD_MANAGER)
