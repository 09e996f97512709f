"""The status with which a map ended, under its prefix, so that its results can be read with no host."""

import json
from contextlib import suppress

from attrs import evolve

from arraynode.core.agent import AgentOptions
from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.prefix.final_status_v1 import likely_executor
from arraynode.storage.prefix.owner import OWNER, REFUSED, check_owner, own_table
from copilot import storage
from copilot.formats.documents import is_altered, parse_document, with_checksum

FORMAT_VERSION = 2
FINAL_STATUS = "final-status.json"


def write_final_status(spec: ArraySpec, status: Status, executor: str) -> None:
    """Writes nothing under a prefix that is not the map's. Variables and templates may be secret."""
    url = storage.join(prefix := task_and_prefix(spec)[1], FINAL_STATUS)
    pod = spec.pod and PodOptions(image=spec.pod.image, namespace=spec.pod.namespace)
    agent = spec.agent and AgentOptions(task_type=spec.agent.task_type)
    if spec.task and spec.task.function:
        spec = evolve(spec, task=evolve(spec.task, function=evolve(spec.task.function, files={})))
    spec = evolve(spec, items=None, pod=pod, agent=agent)
    with suppress(ValueError, NotADirectoryError):
        check_owner(prefix, spec.uid)
        own_table(spec, status)
        # A map that never took the prefix may share its uid and task with the one that ran there.
        if status.claim != REFUSED and (status.claim or status.has_begun or not storage.exists(url)):
            document = {"version": FORMAT_VERSION, "executor": executor}
            document |= {"spec": spec.to_dict(), "status": status.to_dict()}
            storage.write_bytes(url, with_checksum(json.dumps(document)).encode())


def read_final_status(prefix: str) -> tuple[ArraySpec, Status, str]:
    """The map's spec, its status and the name of its executor."""
    try:
        data = storage.read_bytes(url := storage.join(prefix, FINAL_STATUS))
    except FileNotFoundError:
        if not storage.exists(storage.join(prefix, OWNER)):
            raise ValueError(f"there is no map under {prefix}: it has no {OWNER}") from None
        raise ValueError(
            f"{prefix} has no final status: its map has not ended, is being retried, or ended under "
            "an earlier release. Name its run folder or arraynode/NAME"
        ) from None
    document = parse_document(data, url, FORMAT_VERSION, 1)
    if is_altered(data, document) or not document.keys() >= {"spec", "status", "checksum"}:
        raise ValueError(f"{url} is damaged: its checksum differs")
    spec = evolve(ArraySpec.from_dict(document["spec"]), output_prefix=prefix)
    return spec, Status.from_dict(document["status"]), document.get("executor") or likely_executor(spec)
