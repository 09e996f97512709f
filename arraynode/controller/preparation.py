"""Turns a resource into the spec of its node. The slow part runs in the background, and can be repeated."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from weakref import WeakValueDictionary

from attrs import Factory, evolve, frozen

from arraynode.background import in_background
from arraynode.controller.allowlist import Allowlist
from arraynode.controller.pools.grants import pod_labels
from arraynode.controller.resource import Resource
from arraynode.controller.upstream import chained_spec
from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.document import mapping
from arraynode.document.fields import MapDocumentSpec, UpstreamLink, spec_in_force
from arraynode.document.schema import from_json
from arraynode.executors import BackendExecutor
from arraynode.kube.client import Object
from arraynode.storage.prefix import owner
from copilot import storage
from copilot.formats import layout
from copilot.formats.table import ItemTable


@frozen
class Preparer:
    """Prepares any map. Its methods raise ValueError if the map cannot run, and OSError as storage does."""

    allowlist: Allowlist
    default_prefix: str | None
    executor_for: Callable[[ArraySpec], BackendExecutor]
    may_act: Callable[[], bool]
    wake: Callable[[str], None]
    _prefix_locks: WeakValueDictionary[str, threading.Lock] = Factory(WeakValueDictionary)
    _lock: threading.Lock = Factory(threading.Lock)

    def stage(self, resource: Resource, document: MapDocumentSpec, link: UpstreamLink | None) -> ItemTable:
        """Check a map that has not begun, take its prefix and write its items there."""
        place = self._allowed_prefix(resource, document, link)
        if link:
            spec, items = chained_spec(resource, document, link), None
        else:
            check_url = partial(self.allowlist.check, namespace=resource.namespace)
            spec, items = mapping.resolve(document, name=resource.name, uid=resource.uid, check_url=check_url)
        self.executor_for(spec).check(_placed(spec, resource, document))
        if resource.is_gone or not self.may_act():
            raise InterruptedError("the map is no longer this controller's to stage")
        # Storage cannot look and write in one step, so two maps that name one prefix take turns.
        with self._lock:
            prefix_lock = self._prefix_locks.setdefault(place.rstrip("/"), threading.Lock())
        with prefix_lock:
            # Without `uploads` nothing is copied from the local disk, even if the items have just changed.
            table = owner.claim_and_stage(spec, items)
        if storage.exists(layout.attempt_prefix(place, 0, 0)):
            raise ValueError(f"the map has run under {place}, but its status is lost: make a new resource")
        return table

    def adopt(self, resource: Resource, document: MapDocumentSpec, link: UpstreamLink | None) -> ItemTable:
        """Return the stored item table of a map that has begun, since its items file may be gone by now."""
        place = self._allowed_prefix(resource, document, link)
        storage.note_login_has_worked(place)
        owner.check_owner(place, resource.uid)
        return ItemTable(place)

    def spec(
        self, resource: Resource, document: MapDocumentSpec, link: UpstreamLink | None, table: ItemTable
    ) -> ArraySpec:
        """Build the map's spec. This does no I/O, so a worker calls it whenever the resource is edited."""
        self._allowed_prefix(resource, document, link)
        if link:
            spec = chained_spec(resource, document, link, table.inputs)
        else:
            spec = mapping.spec_of(
                document, name=resource.name, uid=resource.uid, size=table.size, input_types=table.inputs
            )
        self.executor_for(spec).check(spec := _placed(spec, resource, document))
        return spec

    def _allowed_prefix(
        self, resource: Resource, document: MapDocumentSpec, link: UpstreamLink | None
    ) -> str:
        if document.output_prefix is None:
            raise ValueError(
                "spec.outputPrefix is missing: give a URL, as the controller has no --default-prefix"
            )
        upstream = [link.output_prefix] if link else []
        for url in (document.output_prefix, *mapping.urls_of(document), *upstream):
            self.allowlist.check(url, resource.namespace)
        return document.output_prefix


class Preparation:
    """The progress of one map's preparation."""

    def __init__(self, preparer: Preparer, resource: Resource) -> None:
        self.spec: ArraySpec | None = None
        self._preparer, self._resource = preparer, resource
        self._table: Future[ItemTable] | None = None
        self._made_from: tuple[int, object] | None = None
        """The resource's generation and its task, when the spec was made."""

    @property
    def is_under_way(self) -> bool:
        return self._table is not None and self.spec is None

    def advance(self, body: Object, *, has_begun: bool) -> ArraySpec | None:
        """Return the spec, or None until the items are staged or found, which wakes the map."""
        preparer, resource, status = self._preparer, self._resource, body["status"]
        if self._made_from == (made_from := (resource.generation, status.get("task"))):
            return self.spec
        document = spec_in_force(body)
        link = from_json(UpstreamLink, status["upstream"]) if "upstream" in status else None
        if self._table is None:
            prepare = preparer.adopt if has_begun else preparer.stage
            self._table = in_background(partial(prepare, resource, document, link))
            self._table.add_done_callback(lambda _: preparer.wake(resource.uid))
        if not self._table.done():
            return None
        if error := self._table.exception():
            self._table = None
            raise error
        self.spec, self._made_from = preparer.spec(resource, document, link, self._table.result()), made_from
        return self.spec


def _placed(spec: ArraySpec, resource: Resource, document: MapDocumentSpec) -> ArraySpec:
    """Put the pods in the resource's namespace, under its ownership and labels, and in its pool."""
    if spec.agent:
        return spec
    pod = spec.pod or PodOptions()
    owner = resource.reference | {"controller": True}
    template = _labelled(
        pod.template or {}, resource.pod_labels, pod_labels(document.pool) if document.pool else {}
    )
    return evolve(spec, pod=evolve(pod, namespace=resource.namespace, owner=owner, template=template))


def _labelled(
    template: Mapping[str, object], defaults: Mapping[str, str], labels: Mapping[str, str]
) -> Mapping[str, object]:
    metadata = template.get("metadata") or {}
    if not isinstance(metadata, Mapping) or not isinstance(own := metadata.get("labels") or {}, Mapping):
        raise ValueError("spec.podTemplate.metadata and its labels must be objects")
    return {**template, "metadata": {**metadata, "labels": {**defaults, **own, **labels}}}
