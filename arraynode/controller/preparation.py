"""From a resource to the spec of its node. This is slow, so it runs off the workers, and can be repeated."""

import threading
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

from attrs import Factory, evolve, frozen

from arraynode.controller.allowlist import Allowlist
from arraynode.controller.pools.grants import pod_labels
from arraynode.controller.resource import Resource
from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.document import mapping
from arraynode.document.fields import MapDocumentSpec
from arraynode.storage import prefix
from copilot import storage
from copilot.formats import layout
from copilot.formats.table import ItemTable


@frozen
class Staged:
    """What a spec needs to know of the items, once they are under the prefix."""

    size: int
    input_types: Mapping[str, str]


@frozen
class Preparer:
    """Its methods raise ValueError for a map that cannot run, and OSError as storage does."""

    allowlist: Allowlist
    check_spec: Callable[[ArraySpec], None]
    may_act: Callable[[], bool]
    _claims: WeakValueDictionary[str, threading.Lock] = Factory(WeakValueDictionary)
    _lock: threading.Lock = Factory(threading.Lock)

    def stage(self, resource: Resource, document: MapDocumentSpec) -> Staged:
        """For a map that has not begun: check it, take its prefix and write its items there."""
        place = self._allowed_prefix(document)
        spec, items = mapping.resolve(
            document, name=resource.name, uid=resource.uid, check_url=self.allowlist.check
        )
        self.check_spec(_placed(spec, resource, document))
        if spec.task is None or resource.is_gone or not self.may_act():
            raise InterruptedError("the map is no longer this controller's to stage")
        # Storage cannot look and write in one step, so two maps that name one prefix take turns.
        with self._claim_on(place):
            # Without `uploads` nothing is copied from the local disk, even if the items have just changed.
            table = prefix.claim_and_stage(spec, items)
        if storage.exists(layout.attempt_prefix(place, 0, 0)):
            raise ValueError(f"the map has run under {place}, but its status is lost: make a new resource")
        return _staged(table)

    def adopt(self, resource: Resource, document: MapDocumentSpec) -> Staged:
        """For a map that has begun. Its items file may be gone by now."""
        place = self._allowed_prefix(document)
        prefix.check_owner(place, resource.uid)
        return _staged(ItemTable(place))

    def spec(self, resource: Resource, document: MapDocumentSpec, staged: Staged) -> ArraySpec:
        """No I/O, so a worker calls it whenever the resource is edited."""
        self._allowed_prefix(document)
        spec = mapping.spec_of(
            document, name=resource.name, uid=resource.uid, size=staged.size, input_types=staged.input_types
        )
        self.check_spec(spec := _placed(spec, resource, document))
        return spec

    def _allowed_prefix(self, document: MapDocumentSpec) -> str:
        if document.output_prefix is None:
            raise ValueError("spec.outputPrefix is missing: the controller needs a URL for the results")
        for url in (document.output_prefix, *mapping.urls_of(document)):
            self.allowlist.check(url)
        return document.output_prefix

    def _claim_on(self, place: str) -> threading.Lock:
        with self._lock:
            return self._claims.setdefault(place.rstrip("/"), threading.Lock())


def _staged(table: ItemTable) -> Staged:
    return Staged(table.size, {name: str(kind) for name, kind in table.inputs.items()})


def _placed(spec: ArraySpec, resource: Resource, document: MapDocumentSpec) -> ArraySpec:
    """Put the pods in the resource's namespace, under its ownership and in its pool."""
    if spec.agent:
        return spec
    pod = spec.pod or PodOptions()
    owner = resource.reference | {"controller": True}
    pod = evolve(pod, namespace=resource.namespace, owner=owner)
    if document.pool:
        pod = evolve(pod, template=_labelled(pod.template or {}, pod_labels(document.pool)))
    return evolve(spec, pod=pod)


def _labelled(template: Mapping[str, object], labels: Mapping[str, str]) -> Mapping[str, object]:
    metadata = template.get("metadata") or {}
    if not isinstance(metadata, Mapping) or not isinstance(own := metadata.get("labels") or {}, Mapping):
        raise ValueError("spec.podTemplate.metadata and its labels must be objects")
    return {**template, "metadata": {**metadata, "labels": {**own, **labels}}}
