"""Why a map waits, as one of a few words that a metric's label or a condition's reason can hold."""

import re

from arraynode.core.step import SUSPENDED
from arraynode.kube.credentials import SLOW_PLUGIN

# The first pattern that matches wins. A message quotes users' names, so fixed openings come first.
_REASONS = {
    "Suspended": f"{SUSPENDED}|spec.retry waits ",
    "SchedulingGated": "not scheduled: .*scheduling gates",
    "Unschedulable": "not scheduled: ",
    "Quota": "the quota ",
    "Pool": "the SlotPool |there is no SlotPool ",
    "Upstream": "upstream ",
    "Image": "the image ",
    "Container": "the container ",
    "LostPod": "pod ",
    "Login": f"{SLOW_PLUGIN}|.*(log in again|for a new login|answers (UNAUTHENTICATED|PERMISSION_DENIED))",
    "Agent": "(the|no|every) agents? ",
    "Cluster": "the Kubernetes API |an admission |the service account |no permission |the log of pod ",
    "Storage": "storage|records cannot be stored|.*://.* is out of reach",
}


def reason_of(waiting: str) -> str:
    if not waiting:
        return ""
    return next((reason for reason, pattern in _REASONS.items() if re.match(pattern, waiting)), "Other")


def is_outage(waiting: str) -> bool:
    """Whether the wait can hold up an abort without end, unlike a pod's wait for its start."""
    return reason_of(waiting) in ("Storage", "Login", "Cluster", "Other")
