"""Turns an upstream map's whole output into one constant."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from attrs import evolve

from arraynode.background import in_background
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.core.upstream import Outputs
from arraynode.hosting.stores.store import SavedMap
from arraynode.storage.arrivals.chain import full_path
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.prefix.owner import REFUSED
from arraynode.storage.results.reading import Printed, Result, passed_on, read_results
from copilot.formats.types import parse_type
from copilot.formats.values import map_files
from copilot.storage import StorageUnavailable


class Unresolved(Exception):
    """The spec cannot be given to a node yet. The message says why."""

    def __init__(self, why: str, *, is_reading: bool = False) -> None:
        super().__init__(why)
        self.is_reading = is_reading


def upstream_of(outputs: Outputs) -> SavedMap:
    if outputs.read is None:
        raise ValueError(f"the map {outputs.uid} cannot be read from here")
    return cast(SavedMap, outputs.read())


def reduced(task: Task | None) -> dict[str, Outputs]:
    constants = task.constants if task else {}
    return {name: value for name, value in constants.items() if isinstance(value, Outputs)}


def check_reduced(task: Task) -> None:
    for name, outputs in reduced(task).items():
        wanted = task.signature.inputs[name]
        if wanted.kind != "list":
            raise ValueError(
                f"the constant {name!r} is all of the output {outputs.name!r} of the map {outputs.uid}, "
                f"so its type is list[{outputs.type}], not {wanted}"
            )
        outputs.check_fit(name, wanted.element)


class Reduction:
    """Reads, in the background, the upstream outputs that one generation of a map takes as constants."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lists: Future[Mapping[str, Any]] | None = None

    def resolved(self, spec: ArraySpec, status: Status) -> ArraySpec:
        """Return the spec with the lists in place of its references. Raises Unresolved until they are read,
        or ValueError if an upstream has ended without its whole output.
        """
        if not spec.task or not (names := reduced(spec.task)):
            return spec
        if self._lists is None:
            self._lists = in_background(_reader_of_lists(spec, status))
            self._lists.add_done_callback(lambda _: self._wake())
        if not self._lists.done():
            raise Unresolved(status.waiting, is_reading=True)
        try:
            lists = {name: self._lists.result()[name] for name in names}
        except StorageUnavailable as error:
            self._lists = None
            raise Unresolved(str(error)) from error
        except OSError as error:
            raise ValueError(str(error)) from error
        return evolve(spec, task=evolve(spec.task, constants={**spec.task.constants, **lists}))


def _reader_of_lists(spec: ArraySpec, status: Status) -> Callable[[], Mapping[str, Any]]:
    task, prefix = task_and_prefix(spec)
    if status.has_begun if status.renewal else status.claim not in ("", REFUSED):
        # The upstream may have been retried since the lists were staged, and an item's inputs never change.
        return lambda: given_table(prefix, task).constants
    return upstream_lists(task)


def upstream_lists(task: Task) -> Callable[[], Mapping[str, Any]]:
    """Return a function that reads the lists as they are now. Raises Unresolved until their maps are done."""
    values = {}
    for name, outputs in reduced(task).items():
        if not (upstream := upstream_of(outputs)).status.done:
            raise Unresolved(f"the constant {name!r} needs the map {outputs.uid} to end")
        is_optional = task.signature.inputs[name].element.kind == "optional"
        if upstream.status.open:
            raise ValueError(f"the map {outputs.uid} ended before its source did: {upstream.status.reason}")
        results = read_results(upstream.spec, upstream.status)
        values[name] = output_values(
            outputs, results, partial(getattr, upstream.status, "reason"), is_optional
        )
    return lambda: {name: list(each) for name, each in values.items()}


def output_values(
    outputs: Outputs, results: Iterable[Result], reason: Callable[[], str], is_optional: bool = False
) -> Iterator[Any]:
    """Yield the output of each result. An item with no result yields None if `is_optional`, and otherwise
    raises ValueError. `reason` returns why the upstream map ended.
    """
    kind = parse_type(outputs.type)
    for result in results:
        place = f"item {result.index} of the map {outputs.uid}"
        if (values := result.outputs) is None:
            if not is_optional:
                cause = result.error or reason() or result.phase.label
                raise ValueError(f"{place} has no result: {cause}")
            yield None
        elif isinstance(values, Printed) and "omitted" in values:
            raise ValueError(f"{place} printed {values['omitted']}")
        elif outputs.name not in values:
            raise ValueError(f"{place} has no output {outputs.name!r}")
        else:
            yield map_files(passed_on(values)[outputs.name], kind, full_path)
