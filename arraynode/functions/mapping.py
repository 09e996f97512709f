"""`arraynode.map` and `arraynode.imap`."""

import builtins
import os
import time
import warnings
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal, TypeVar, Unpack, overload

from arraynode.functions.driver import MapCall
from arraynode.functions.items import ListedItems, StreamedItems
from arraynode.functions.options import MapOptions, check_options, chunk_size, describe, is_local, workers
from arraynode.functions.remote.parcels import AHEAD_SECONDS

Result = TypeVar("Result")
Function = Callable[..., Coroutine[Any, Any, Result]] | Callable[..., Result]
Errors = Literal["raise", "return"]

_YIELDING_SECONDS = 0.005
"""How long `imap` goes on yielding before it sees to its workers again."""


@overload
def map(
    function: Function[Result],
    items: Iterable[Any],
    *more_items: Iterable[Any],
    errors: Literal["raise"] = "raise",
    **options: Unpack[MapOptions],
) -> list[Result]: ...


@overload
def map(
    function: Function[Result],
    items: Iterable[Any],
    *more_items: Iterable[Any],
    errors: Literal["return"],
    **options: Unpack[MapOptions],
) -> list[Result | Exception]: ...


def map(
    function: Callable[..., Any],
    items: Iterable[Any],
    *more_items: Iterable[Any],
    errors: Errors = "raise",
    **options: Unpack[MapOptions],
) -> list[Any]:
    """Call `function` on each item in worker processes, and return the results in order.

    There may be up to 10,000,000 items. Several iterables must be equally long, and give the function an
    argument each. The options:

    - `parallelism`: the most workers. By default one a CPU, one a GPU, or 1 with `concurrency`.
    - `concurrency`: calls at once in each worker, on an event loop for `async def` and else on threads.
    - `setup`: called once in each worker, and may be `async`. Its result is the function's first argument.
    - `gpus`: device ids. Each worker gets one in `CUDA_VISIBLE_DEVICES`.
    - `rate`: the most attempts that start, retries included and evenly spaced, such as `"50/s"` or `"9/h"`.
    - `retries`: more attempts for each item, by default none. The wait starts at 1 s and doubles up to 20 s.
    - `retry_on`: an exception class, a tuple of them, or a predicate. Other exceptions are not retried.
    - `timeout`: seconds for each call. Loading, `setup`, pickling and a busy caller do not count.
    - `errors`: `"raise"`, the default, stops at the first item that fails for good. `"return"` runs all, and
      puts each exception in its item's place.
    - `batch`: how many items go to a worker at once. With `"auto"`, the default, a worker gets many items if
      they are quick, and gives back those that it has not begun after 50 ms.
    - `progress`: whether to draw a bar on stderr. By default, on a terminal or in a notebook.
    - `dir`: a folder that keeps results. Without it, local workers write nothing to disk. An item runs again
      if the code, or a file, variable or package that its call used, has changed.
    - `depends_on`: more files or folders that results are made from, such as those that only C code reads.
    - `reuse`: `"same-code"`, or `"always"` to keep results although their code or sources have changed.
    - `executor`: `"local"`, `"slurm"`, `"kubernetes"` or an executor, with keywords such as `image`.
      `"inline"` makes the calls in this thread, one at a time, for a debugger.
    """
    _check(function, (items, *more_items), errors, options)
    if options.get("executor") == "inline":
        return list(_results(function, (items, *more_items), options, True, errors))
    with ExitStack() as stack:
        driver = MapCall(function, options, stack, spreads=bool(more_items))
        driver.start(
            listed := ListedItems((items, *more_items), driver.encoder), keep_going=errors == "return"
        )
        while not driver.status.done:
            driver.advance()
        calls = driver.calls
        if calls.returned + len(calls.failed) < listed.size or (calls.failed and errors == "raise"):
            raise driver.why_it_ended()
    return calls.results


def imap(
    function: Callable[..., Any],
    items: Iterable[Any],
    *more_items: Iterable[Any],
    ordered: bool = True,
    errors: Errors = "raise",
    **options: Unpack[MapOptions],
) -> Generator[Any, None, None]:
    """Do as `map` does, but read items lazily and yield results as they end. Closing stops the work.

    With `ordered=False`, the generator yields `(index, result)`.
    """
    _check(function, (items, *more_items), errors, options)
    describe(function, options)  # This refuses bad options now, and not at the first result.
    results = _results(function, list(builtins.map(iter, (items, *more_items))), options, ordered, errors)
    weakref.finalize(results, _close_at_exit, weakref.ref(results))
    return results


def _close_at_exit(reference: Callable[[], Generator[Any, None, None] | None]) -> None:
    """Close an open generator at exit, before the modules that its closing needs are collected."""
    if results := reference():
        with suppress(ValueError):  # A daemon thread may be inside the generator.
            results.close()


class _OwnExitStack(ExitStack):
    """An ExitStack that does nothing in a forked child, whose exit must not end its parent's map."""

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

    def __exit__(self, *exception: Any) -> bool:
        return os.getpid() == self._pid and bool(super().__exit__(*exception))


def _results(
    function: Callable[..., Any], columns: Sequence[Any], options: MapOptions, ordered: bool, errors: Errors
) -> Generator[Any, None, None]:
    source = zip(*columns, strict=True) if columns[1:] else iter(columns[0])
    with _OwnExitStack() as stack:
        driver = MapCall(function, options, stack, spreads=bool(columns[1:]))
        # Two batches for each slot keep all the workers busy.
        window = 2 * workers(options) * (options.get("concurrency") or 1) * (chunk_size(options) or 1)
        trip_seconds = 0 if is_local(options) else AHEAD_SECONDS
        stream = StreamedItems(source, driver.encoder, 0 if driver.is_inline else window, trip_seconds)
        stack.callback(stream.close)
        # An exception is raised in its item's turn, so the items before it must go on.
        driver.start(stream, keep_going=True)
        ended, failed, count = driver.calls.ended, driver.calls.failed, 0
        while not driver.status.done or (count in ended if ordered else ended):
            is_awaited = not (count in ended if ordered else ended)
            stream.read_ahead(len(ended), is_awaited=is_awaited)
            driver.advance(waits=is_awaited)
            deadline = time.monotonic() + _YIELDING_SECONDS
            for index in range(count, count + len(ended)) if ordered else list(ended):
                if index not in ended:
                    break
                result, count = ended.pop(index), count + 1
                stream.forget(index)
                if index in failed:
                    failed.remove(index)
                    if errors == "raise":
                        raise result
                yield result if ordered else (index, result)
                if time.monotonic() > deadline:
                    break
        if count < stream.intake.size or not stream.intake.ended:
            raise driver.why_it_ended()


def _check(function: object, iterables: Sequence[object], errors: Errors, options: MapOptions) -> None:
    for each in iterables:
        if any(kind.__name__ == "DataFrame" for kind in type(each).__mro__):
            advice = "give its rows, as `df.itertuples()` or `df.to_dict('records')`, or one column"
            warnings.warn(f"the items of a DataFrame are its column names: {advice}", stacklevel=3)
    check_options(function, errors, options)
