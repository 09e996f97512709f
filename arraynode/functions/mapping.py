"""A map of a Python function, on a host of its own.

Its status lives in memory. Only results outlast a call, and the next call maps the items that have none.
"""

import math
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import islice
from operator import length_hint
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from attrs import evolve

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.core.status import Status
from arraynode.executors import BackendExecutor
from arraynode.executors.cpus import cpu_count
from arraynode.functions.backend import WorkerBackend
from arraynode.functions.calls import Calls
from arraynode.functions.fingerprint_v1 import fingerprint
from arraynode.functions.saved import open_saved
from arraynode.hosting.host import Host
from arraynode.report.progress import Progress, write_text

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_AUTO_BATCH = 2048
_MIN_ITEMS_ADMITTED = 128


@overload
def map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    parallelism: int | None = None,
    retries: int = 0,
    timeout: float | None = None,
    batch: int | Literal["auto"] = "auto",
    errors: Literal["raise"] = "raise",
    progress: bool | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> list[Result]: ...


@overload
def map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    parallelism: int | None = None,
    retries: int = 0,
    timeout: float | None = None,
    batch: int | Literal["auto"] = "auto",
    errors: Literal["return"],
    progress: bool | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> list[Result | Exception]: ...


def map(
    function: Callable[[Any], Any],
    items: Iterable[Any],
    *,
    parallelism: int | None = None,
    retries: int = 0,
    timeout: float | None = None,
    batch: int | Literal["auto"] = "auto",
    errors: Literal["raise", "return"] = "raise",
    progress: bool | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> list[Any]:
    """Call `function` on each item in worker processes, and return the results in order.

    `parallelism` is the number of workers, by default the number of CPUs. Each item gets `retries` more
    attempts, of `timeout` seconds each. `batch` is how many items go to a worker at once. The exception of
    an item that fails for good is raised, or with `errors="return"` takes its place. `progress` turns the
    bar on or off. With `dir`, results are kept there, and the same call again runs only what is missing.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r:.60}")
    if errors not in ("raise", "return"):
        raise ValueError(f"errors must be 'raise' or 'return', not {errors!r:.60}")
    if isinstance(batch, str) and batch != "auto":
        raise ValueError(f"batch must be 'auto' or a whole number, not {batch!r:.60}")
    asked = ArraySpec(
        name="map",
        size=0,
        parallelism=cpu_count() if parallelism is None else parallelism,
        batch=1 if batch == "auto" else batch,
        retries=retries,
        timeout_seconds=timeout,
        keep_going=errors == "return",
    )
    items = _listed(items)
    with ExitStack() as stack:
        results: dict[int, Any] = {}
        saved = None
        if dir is not None:
            saved = stack.enter_context(open_saved(Path(dir), fingerprint(function, items)))
            results = saved.load()
        missing = [index for index in range(len(items)) if index not in results]
        if missing:
            save = (lambda subtask, body: saved.add(missing[subtask], body)) if saved else None
            calls = Calls(function, [items[index] for index in missing], save)
            with Progress(bar=progress, stays=True, done_before=len(results)) as display:
                status = _drive(evolve(asked, size=len(missing)), calls, display, auto=batch == "auto")
            results.update((missing[subtask], result) for subtask, result in calls.results.items())
            for subtask in status.columns.phase.find(SubtaskPhase.FAILED.value):
                results[missing[subtask]] = error = _annotated(missing[subtask], *calls.errors[subtask])
                if errors == "raise":
                    raise error
    return [results[index] for index in range(len(items))]


def _listed(items: Iterable[Item]) -> list[Item]:
    if length_hint(items) <= MAX_ITEMS and len(listed := list(islice(items, MAX_ITEMS + 1))) <= MAX_ITEMS:
        return listed
    raise ValueError(f"a map takes at most {MAX_ITEMS:,} items")


def _drive(asked: ArraySpec, calls: Calls, display: Progress, *, auto: bool) -> Status:
    def show(stream: str, text: str) -> None:
        display.make_way(ends_line=text.endswith("\n"))
        write_text(getattr(sys, stream), text)

    processes = asked.parallelism
    batch = min(math.ceil(asked.size / (8 * processes)), _MAX_AUTO_BATCH) if auto else asked.batch
    # The backend bounds the processes and times the items. The node admits enough to keep it busy.
    jobs = min(max(2 * processes + 2, _MIN_ITEMS_ADMITTED // batch), MAX_ITEMS)
    spec = evolve(asked, batch=batch, parallelism=jobs, timeout_seconds=None)
    backend = WorkerBackend(
        calls,
        processes=processes,
        show=show,
        timeout_seconds=asked.timeout_seconds,
        whole_jobs=not auto,
    )
    with BackendExecutor(backend) as executor, Host(executor) as host:
        run = host.submit(spec)
        while True:
            backend.work()
            with suppress(TimeoutError):
                run.wait(timeout=0)  # It raises what stops the host's rounds.
            display.update(status := run.status)
            if status.done:
                return status


def _annotated(index: int, error: Exception, trace: str) -> Exception:
    error.add_note(f"arraynode.map: item {index} failed" + (f". In its worker:\n{trace}" if trace else ""))
    return error
