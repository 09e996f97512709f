"""Ends the agents' jobs of a map that cannot be resumed. Their stored handles find them, with no state."""

from arraynode.controller.preparation import Preparer
from arraynode.core.agent import AgentOptions
from arraynode.core.jobs import Job
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.executors.agents.handles import unfinished_attempts
from arraynode.kube.client import Object
from arraynode.storage.inputs.staging import OtherRun
from arraynode.storage.prefix.owner import check_owner
from copilot.storage.errors import NoSuchBucket


def stop_remote_jobs(resource: Object, preparer: Preparer) -> ArraySpec | None:
    """Returns the spec under which the executor follows them to their end, if there are any.

    The prefix may be forbidden by now, but only a map that began while it was allowed can stall.
    """
    given, name, uid = resource["spec"], resource["metadata"]["name"], resource["metadata"]["uid"]
    prefix = (resource["status"].get("outputPrefix") or given["outputPrefix"]).rstrip("/")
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
        preparer.executor_for(spec).stop(spec, Job((attempt,)))
    return spec
