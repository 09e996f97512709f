"""spec.items.from: another resource as the upstream of a chained map."""

from collections.abc import Callable, Mapping
from functools import cache, partial

from attrs import evolve

from arraynode.controller.resource import Resource
from arraynode.controller.steering import never_began
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.core.upstream import Outputs
from arraynode.document.fields import MapDocumentSpec, UpstreamLink, read_state, spec_in_force
from arraynode.document.mapping import spec_of, upstream_items
from arraynode.hosting.chains.upstream_run import inputs_from
from arraynode.hosting.stores.store import SavedMap
from arraynode.items.sources import wanted_by
from arraynode.storage.prefix.statuses import read_final_status
from copilot.formats.types import ValueType


def find_upstream(resource: Resource, name: str) -> UpstreamLink | None:
    """Return a link to the named map, or None until it has items. Raises ValueError if it will give none."""
    found = resource.neighbour(name)
    if found is None or "deletionTimestamp" in found["metadata"]:
        return None
    if (status := read_state(found)) is None:
        _refuse_cycle(resource, name)
        return None
    if never_began(status):
        raise ValueError(f"upstream {name} ended before it had items: {status.reason}")
    doc = spec_in_force(found)
    if doc.agent and not doc.outputs:
        raise ValueError(f"upstream {name} declares no outputs, and its agents print nothing")
    prefix = (doc.output_prefix or "").rstrip("/")
    return UpstreamLink(
        uid=found["metadata"]["uid"], output_prefix=prefix, total=status.size, outputs=doc.outputs
    )


def _refuse_cycle(resource: Resource, name: str | None) -> None:
    names = [resource.name]
    while name and name not in names and (found := resource.neighbour(name)):
        names.append(name)
        name = found["spec"]["items"].get("from")
    if name == resource.name:
        raise ValueError(f"spec.items.from makes a cycle: {' <- '.join([*names, name])}")


def chained_spec(
    resource: Resource,
    doc: MapDocumentSpec,
    link: UpstreamLink,
    staged: Mapping[str, ValueType] | None = None,
) -> ArraySpec:
    """Build a chained map's spec, with no I/O. `staged` has the inputs of a map that has begun, whose command
    may have changed since.
    """
    wanted = (
        wanted_by(doc.command or (), doc.constants)
        if staged is None
        else staged.keys() - doc.constants.keys()
    )
    names, types = inputs_from(link.outputs, wanted)
    output = partial(
        Outputs, uid=link.uid, size=link.total, read=_reader(resource, str(doc.items.from_), link)
    )
    items = {name: output(name=names[name], type=kind) for name, kind in types.items()}
    inputs = upstream_items(doc, types).inputs
    spec = spec_of(doc, name=resource.name, uid=resource.uid, size=link.total, input_types=inputs)
    return evolve(spec, items=items)


def _reader(resource: Resource, name: str, link: UpstreamLink) -> Callable[[], SavedMap]:
    """Return a function that reads the upstream's resource or, once that is gone, its final status."""
    # Reading results needs no command or inputs, since the upstream's status has its claim to the prefix.
    task = Task(command=[name], outputs=link.outputs)
    spec = ArraySpec(name=name, uid=link.uid, size=link.total, task=task, output_prefix=link.output_prefix)
    final_status = cache(partial(read_final_status, link.output_prefix))

    def read() -> SavedMap:
        found = resource.neighbour(name)
        try:
            status = read_state(found) if found and found["metadata"]["uid"] == link.uid else None
            return SavedMap(spec=spec, status=status or final_status())
        except (ValueError, PermissionError) as error:
            raise ValueError(f"upstream {name} is gone or unreadable: {error}") from None

    return read
