"""Why a map waits, as one of a few words that a metric's label or a condition's reason can hold."""

import re

from arraynode.core.step import SUSPENDED
from arraynode.kube.client import Object
from arraynode.kube.credentials import SLOW_PLUGIN

# The first that matches at the start wins. A message quotes users' names, so fixed openings come first.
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


def holds(status: Object, condition: str) -> bool:
    return any((each["type"], each["status"]) == (condition, "True") for each in status.get("conditions", ()))


def reason_of(waiting: str) -> str:
    if not waiting:
        return ""
    return next((reason for reason, pattern in _REASONS.items() if re.match(pattern, waiting)), "Other")
