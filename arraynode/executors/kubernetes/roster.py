"""A batch's attempts, written on its pod, so that an executor that finds the pod knows what it carries."""

import re

from arraynode.core.jobs import Attempt, Job
from arraynode.executors.kubernetes.names import DOMAIN
from arraynode.kube.client import Object

_ANNOTATION = f"{DOMAIN}/attempts"
_PAIR = re.compile(r"([0-9]{1,10}):([0-9]{1,10})")


def with_roster(pod: Object, job: Job) -> Object:
    if len(job.attempts) > 1:
        pod["metadata"]["annotations"][_ANNOTATION] = " ".join(f"{i}:{n}" for i, n in job.attempts)
    return pod


def job_of(pod: Object, key: Attempt) -> Job:
    roster = (pod["metadata"].get("annotations") or {}).get(_ANNOTATION, "")
    attempts = tuple(Attempt(int(index), int(number)) for index, number in _PAIR.findall(roster))
    return Job(attempts if attempts[:1] == (key,) else (key,))
