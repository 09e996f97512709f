"""Importing this module registers the joblib backend "arraynode". It takes the options of `Pool`."""

import copy
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase, SequentialBackend

import arraynode

_JOBLIBS_OWN = {"context", "max_nbytes", "mmap_mode", "prefer", "require", "temp_folder", "verbose"}
_FOR_EACH_TASK = ("dir", "rate", "retries", "timeout")
_holders: "weakref.WeakValueDictionary[str, ArraynodeBackend]" = weakref.WeakValueDictionary()
"""The backend whose pool holds each `dir`. joblib does not tell a backend when its `parallel_config` ends, so
the next backend with the same `dir` closes the idle pool.
"""


class ArraynodeBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """One pool serves the `Parallel` calls of a `parallel_config`, and goes when the backend is dropped."""

    supports_retrieve_callback = supports_inner_max_num_threads = True
    # The real `Parallel` would form a cycle that keeps the workers alive.
    parallel = SimpleNamespace(verbose=0)

    def __init__(self, nesting_level: int | None = None, **options: Any) -> None:
        threads = options.pop("inner_max_num_threads", None)
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=threads)
        self._options, self._pool_options, self._users = options, dict[str, Any](), 0
        self._pool: arraynode.Pool | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return the number of workers. At 1, joblib makes the calls itself, as it must inside a worker."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is None or self.nesting_level:
            return 1
        most = self._options.get("parallelism") or len(self._options.get("gpus") or ()) or joblib.cpu_count()
        least = 2 if self._options else 1  # On one CPU, options such as `executor` must still take effect.
        return n_jobs if n_jobs > 0 else max(most + 1 + n_jobs, least)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **given: Any) -> int:
        options = self._options | {name: each for name, each in given.items() if name not in _JOBLIBS_OWN}
        if refused := sorted(options.keys() & {"concurrency", "setup"}):
            raise TypeError(f"the joblib backend takes no such keyword: {refused[0]!r}")
        if (n_jobs := self.effective_n_jobs(n_jobs)) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        if any(map(options.get, _FOR_EACH_TASK)):
            parallel.batch_size = 1
        if options.get("executor") == "inline":
            parallel.pre_dispatch = "all"  # Otherwise each task starts the next from within its own callback.
        options["parallelism"] = min(n_jobs, options.get("parallelism") or n_jobs)
        if threads := self.inner_max_num_threads:
            variables = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(threads))
            options["env"] = {**options.get("env", {}), **variables}
        if not self._users and options != self._pool_options:
            self._close_idle_pool()
            self._pool_options = options
        self._open_pool()
        self._users += 1
        return n_jobs

    def compute_batch_size(self) -> int:
        """A batch has one stream of random numbers, so a size that follows timing would change the draws."""
        return 1 if self._pool and self._pool._has_generators else int(super().compute_batch_size())

    def submit(self, func: Any, callback: Callable[[Any], None]) -> "Future[Any]":
        try:
            function, batch = _function_and_argument(func)
            future = self._open_pool().submit(function, batch)
        except Exception as error:  # If raised inside a callback, the error would make joblib hang.
            (future := Future()).set_exception(error)
        future.add_done_callback(callback)
        return future

    apply_async = submit  # joblib before 1.5 calls `submit` by this name.

    def retrieve_result_callback(self, out: "Future[Any]") -> Any:
        return out.result()

    def terminate(self) -> None:
        self._users -= 1
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._pool:
            self._pool.terminate_workers()
        self._pool = None

    def _open_pool(self) -> "arraynode.Pool":
        if self._pool is None:
            if folder := self._pool_options.get("dir"):
                _holders.get(folder := os.path.realpath(folder), self)._close_idle_pool()
            self._pool = arraynode.Pool(**self._pool_options)
            if folder:
                _holders[folder] = self
        return self._pool

    def _close_idle_pool(self) -> None:
        if self._pool and not self._users:
            self._pool.shutdown()
            self._pool = None


def _function_and_argument(batch: Any) -> tuple[Callable[[Any], Any], Any]:
    """Move a batch's plain functions into the pool's function, where a closure's generator gets streams."""
    functions = [each if type(each) is FunctionType else None for each, _, _ in batch.items]
    rest = copy.copy(batch)
    rest.items = [(None if type(each) is FunctionType else each, *given) for each, *given in batch.items]
    return partial(_run_batch, functions), rest


def _run_batch(functions: list[Any], batch: Any) -> Any:
    """Put a batch's functions back and run the batch. A worker imports this module to find this function, so
    a task can name the backend too.
    """
    tasks = zip(functions, batch.items, strict=True)
    batch.items = [(moved or own, *given) for moved, (own, *given) in tasks]
    return batch()


joblib.register_parallel_backend("arraynode", ArraynodeBackend)
