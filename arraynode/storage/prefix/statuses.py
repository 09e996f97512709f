"""A map's status under its own prefix, so that the map can be read, and gone on with, by anyone.

    final-status.json       the status with which the map ended
    .host/<n>.status        until then, its latest one under the lease of that number. Without a lease, n is 0

Neither file holds a variable, a Secret or a template.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from attrs import evolve

from arraynode.core.agent import AgentOptions
from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.prefix.final_status_v1 import likely_executor
from arraynode.storage.prefix.lease import numbers_among
from arraynode.storage.prefix.owner import OWNER, REFUSED, check_owner, own_table
from arraynode.storage.records.archive import LostResult
from copilot import storage
from copilot.formats import layout
from copilot.formats.documents import is_altered, parse_document, with_checksum

FORMAT_VERSION = 2
FINAL_STATUS = "final-status.json"
_STATUS = "status"


class PrefixStatus(NamedTuple):
    spec: ArraySpec
    status: Status
    executor: str
    """The name in the executor's traits."""
    submitted: Mapping[str, Any]
    """The summary of the map's last submit, which is empty unless a `Host` has the map."""
    abort_reason: str | None = None
    term: int = 0
    """The number of the lease under which a recent status was stored."""


def write_final_status(final: PrefixStatus) -> None:
    """Write the status with which the map ended, unless the prefix is not the map's."""
    spec, status = evolve(final.spec, items=None), final.status
    url = storage.join(prefix := task_and_prefix(spec)[1], FINAL_STATUS)
    with suppress(ValueError, NotADirectoryError):
        check_owner(prefix, spec.uid)
        # A map that was aborted while its items were staged has no table, and must still be removable.
        with suppress(*[LostResult] * (not status.has_begun)):
            own_table(spec, status)
        # A map that never took the prefix may share its uid and task with the map that ran there.
        if status.claim != REFUSED and (status.claim or status.has_begun or not storage.exists(url)):
            storage.write_bytes(url, _encoded(final))
            storage.remove_file(_recent_url(prefix, 0))
            remove_host_folder_if_empty(prefix)


def write_recent_status(recent: PrefixStatus, lease_number: int = 0) -> None:
    storage.write_bytes(_recent_url(str(recent.spec.output_prefix), lease_number), _encoded(recent))


def latest_status(prefix: str) -> PrefixStatus | None:
    """Return the prefix's latest status, if any. The listing is repeated if a file has been replaced."""
    while True:
        numbers = numbers_among(storage.names_in(layout.host_folder(prefix)), _STATUS)
        with suppress(FileNotFoundError):
            found = {term: _read(_recent_url(prefix, term), prefix)._replace(term=term) for term in numbers}
            break
    with suppress(FileNotFoundError, NotADirectoryError):
        found[-1] = _read(storage.join(prefix, FINAL_STATUS), prefix)
    ranks = {(each.status.generation, each.status.done, number): each for number, each in found.items()}
    return ranks[max(ranks)] if ranks else None


def read_latest_status(prefix: str) -> PrefixStatus:
    if found := latest_status(prefix):
        return found
    if not storage.exists(storage.join(prefix, OWNER)):
        raise ValueError(f"there is no map under {prefix}: it has no {OWNER}")
    raise ValueError(
        f"{prefix} has no status: its map has not begun, or is of an earlier release. "
        "Name its run folder or arraynode/NAME"
    )


def read_final_status(prefix: str) -> Status:
    if not (status := read_latest_status(prefix).status).done:
        raise ValueError(f"the map under {prefix} has left no final status")
    return status


def remove_host_folder_if_empty(prefix: str) -> None:
    if storage.is_local(prefix):
        storage.remove_if_empty(storage.local_path(layout.host_folder(prefix)))


def _recent_url(prefix: str, lease_number: int) -> str:
    return storage.join(layout.host_folder(prefix), f"{lease_number}.{_STATUS}")


def _encoded(record: PrefixStatus) -> bytes:
    spec, submitted = record.spec, dict(record.submitted)
    pod = spec.pod and PodOptions(image=spec.pod.image, namespace=spec.pod.namespace)
    agent = spec.agent and AgentOptions(task_type=spec.agent.task_type)
    task = spec.task
    if task and task.function:
        task = evolve(task, function=evolve(task.function, files={}))
    spec = evolve(spec, task=task, items=None, pod=pod, agent=agent)
    submitted.pop("agent", None)
    if submitted.get("pod"):
        submitted["pod"] = {"image": submitted["pod"]["image"]}
    document = {"version": FORMAT_VERSION, "executor": record.executor, "spec": spec.to_dict()}
    document |= {
        "status": record.status.to_dict(),
        "submitted": submitted,
        "abort_reason": record.abort_reason,
    }
    return with_checksum(json.dumps(document)).encode()


def _read(url: str, prefix: str) -> PrefixStatus:
    document = parse_document(data := storage.read_bytes(url), url, FORMAT_VERSION, 1)
    if is_altered(data, document) or not document.keys() >= {"spec", "status", "checksum"}:
        raise ValueError(f"{url} is damaged: its checksum differs")
    spec = evolve(ArraySpec.from_dict(document["spec"]), output_prefix=prefix)
    executor, status = document.get("executor") or likely_executor(spec), Status.from_dict(document["status"])
    return PrefixStatus(spec, status, executor, document.get("submitted", {}), document.get("abort_reason"))
