"""Removes the jobs of a map that has no rounds, because it is deleted or stalled. No status is needed."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from arraynode.background import in_background
from arraynode.controller.resource import Resource
from arraynode.core.agent import AgentOptions
from arraynode.core.jobs import Job
from arraynode.core.spec import SYSTEM_TIMEOUT_SECONDS, ArraySpec
from arraynode.core.task import Task
from arraynode.document.fields import holds
from arraynode.executors import BackendExecutor
from arraynode.executors.agents.handles import unfinished_attempts
from arraynode.kube.client import Object
from arraynode.storage.inputs.staging import OtherRun
from arraynode.storage.prefix.owner import check_owner
from copilot.storage.errors import NoSuchBucket


class Sweep:
    def __init__(self, resource: Resource, executor_for: Callable[[ArraySpec], BackendExecutor]) -> None:
        self._resource, self._executor_for = resource, executor_for
        self._stopping: Future[ArraySpec | None] | None = None

    def reset(self) -> None:
        """Forget the last sweep once the map has rounds again, so that the next looks for jobs afresh."""
        self._stopping = None

    def remove_jobs(self, spec: ArraySpec | None) -> bool:
        """Remove the map's jobs, and return whether any is left. Pods are found without a spec or storage."""
        seconds = spec.lost_timeout_seconds if spec else SYSTEM_TIMEOUT_SECONDS
        return self._release_jobs(spec) or self._end_remote_jobs() or self._resource.delete_pods(seconds)

    def _release_jobs(self, spec: ArraySpec | None) -> bool:
        if spec is None:
            return False
        executor = self._executor_for(spec)
        for key in executor.observe(spec).jobs:
            executor.release(spec, key)
        return bool(executor.observe(spec).jobs)

    def _end_remote_jobs(self) -> bool:
        """Stop a stalled map's jobs on agents, of which the executor may never have heard. Return whether any
        job is left.
        """
        resource = self._resource
        if not (holds(resource.status, "Stalled") and "agent" in resource.spec):
            return False
        stopping = self._stopping or in_background(partial(self._stop_by_handles, resource.body))
        is_done = stopping.done()
        self._stopping = None if is_done and stopping.exception() else stopping
        return not is_done or self._release_jobs(stopping.result())

    def _stop_by_handles(self, body: Object) -> ArraySpec | None:
        """Stop each job that has a handle and no record. Returns the spec under which those jobs are listed.

        The prefix may be forbidden by now, but only a map that began while it was allowed can stall.
        """
        given, name, uid = body["spec"], self._resource.name, self._resource.uid
        prefix = (body["status"].get("outputPrefix") or given["outputPrefix"]).rstrip("/")
        try:
            check_owner(prefix, uid)
        except (OtherRun, NoSuchBucket):
            return None
        except ValueError:
            pass  # An owner that is lost or damaged is one cause of a stall.
        if not (attempts := unfinished_attempts(prefix)):
            return None
        agent = AgentOptions(given["agent"]["taskType"])
        spec = ArraySpec(name=name, uid=uid, size=0, task=Task(), agent=agent, output_prefix=prefix)
        for attempt in attempts:
            self._executor_for(spec).stop(spec, Job((attempt,)))
        return spec
