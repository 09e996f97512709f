"""Finds out whether upstream maps still have the results that a map has read."""

from collections.abc import Container
from contextlib import suppress
from itertools import compress

from attrs import evolve

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.upstream import Outputs
from arraynode.hosting.chains.reducing import Unresolved, reduced, upstream_lists, upstream_of
from arraynode.hosting.chains.sources import references
from arraynode.storage.arrivals.chain import Chain
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.sources.pages import by_page


def has_replaced_upstream(
    spec: ArraySpec, status: Status, cwd: str, only: Container[int] | None = None
) -> bool:
    """Return whether an upstream has replaced a result that the map read. The spec's references must be
    readable. An upstream that is gone has replaced nothing.
    """
    try:
        upstreams = [(each, upstream_of(each)) for each in references(spec).values()]
    except ValueError:
        return False
    if any(each.size != (None if saved.spec.open else saved.spec.size) for each, saved in upstreams):
        return only is None
    with suppress(FileNotFoundError):
        if upstreams and status.has_begun:
            return _has_other_lists(spec) or bool(spec.upstreams and _has_other_rows(spec, status, cwd, only))
    return False


def with_present_sizes(spec: ArraySpec) -> ArraySpec:
    """Return the spec with its upstreams' present sizes. Raises ValueError if its lists do not match them."""

    def present(value: object) -> object:
        if not isinstance(value, Outputs):
            return value
        upstream = upstream_of(value).spec
        return evolve(value, size=None if upstream.open else upstream.size)

    task = task_and_prefix(spec)[0]
    spec = evolve(
        spec, task=evolve(task, constants={name: present(each) for name, each in task.constants.items()})
    )
    if not (spec.lists and spec.upstreams):
        return spec
    items = {name: present(each) for name, each in spec.lists.items()}
    size = next(each.size for each in items.values() if isinstance(each, Outputs))
    return evolve(spec, items=items, open=size is None, size=size or 0)  # type: ignore[arg-type]


def _has_other_lists(spec: ArraySpec) -> bool:
    task, prefix = task_and_prefix(spec)
    if not reduced(task):
        return False
    stored = given_table(prefix, task).constants
    try:
        return any(stored[name] != values for name, values in upstream_lists(task)().items())
    except (Unresolved, ValueError):
        return True


def _has_other_rows(spec: ArraySpec, status: Status, cwd: str, only: Container[int] | None) -> bool:
    task, prefix = task_and_prefix(spec)
    upstreams = [upstream_of(each).status for each in spec.upstreams.values()]
    if any(
        each.size < status.size or (not status.open and (each.open or each.size > status.size))
        for each in upstreams
    ):
        return only is None
    table, chain = given_table(prefix, task), Chain(spec, status.size)
    for page in by_page(range(status.size)):
        rows = enumerate(table.rows_between(page[0], page[-1] + 1), page[0])
        stored = {index: row for index, row in rows if row and (only is None or index in only)}
        indexes = list(stored)
        for each in upstreams:
            is_there = [phase is SubtaskPhase.SUCCEEDED for phase in each.columns.phases(indexes)]
            if list(compress(indexes, is_there)) != indexes:
                return True
        for index, row in zip(indexes, chain.rows(indexes, cwd), strict=True):
            if isinstance(row, str) or any(stored[index][name] != row[name] for name in spec.upstreams):
                return True
    return False
