"""The arguments of `map` and `imap`, checked, and the plan that they ask for."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from attrs import evolve, fields_dict, frozen

from arraynode.core.batching import auto_batch
from arraynode.core.pod import PodOptions
from arraynode.core.rate import per_second
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.document.changes import FOR_PODS, overridden
from arraynode.executors import Executor
from arraynode.executors.cpus import cpu_count
from arraynode.functions.retrying import RetryOn, retry_test
from arraynode.functions.worker.forwarding import describe_listeners
from arraynode.functions.worker.settings import Settings
from arraynode.hosting.executors import FOR_SLURM, copilot_image_of, on_pods, on_slurm
from arraynode.hosting.places.folder import stored_location
from arraynode.hosting.plan import Cluster, Function, Plan

_JOBS_A_WORKER = 8
_MAX_BATCH = 32_768
_STREAM_BATCH = 4096
_MAX_CONCURRENCY = 100_000
_FLAG_NAMES = {
    "secret": "secrets",
    "spot_selector": "spot_node_selector",
    "start_timeout": "start_timeout_seconds",
    "unschedulable_timeout": "unschedulable_timeout_seconds",
}
_ANY_EXECUTORS = (
    *FOR_PODS,
    *("system_retries", "interruptible", "start_timeout_seconds", "unschedulable_timeout_seconds"),
)
_PATHS = {"output_prefix": (str, os.PathLike), "pod_template": (str, os.PathLike, Mapping)}
_KEYWORDS = {
    "local": (),
    "kubernetes": (*_ANY_EXECUTORS, *fields_dict(Cluster), "pod_template"),
    "slurm": (*FOR_SLURM, "system_retries"),
}


@frozen(kw_only=True)
class Request:
    function: Callable[..., Any]
    spreads: bool
    parallelism: int | None = None
    retries: int = 0
    timeout: float | None = None
    batch: int | Literal["auto"] = "auto"
    errors: str = "raise"
    progress: bool | None = None
    dir: str | os.PathLike[str] | None = None
    setup: Callable[[], Any] | None = None
    concurrency: int | None = None
    rate: str | None = None
    retry_on: RetryOn | None = None
    gpus: Sequence[int | str] | None = None
    reuse: str = "same-code"
    executor: str | Executor = "local"
    options: Mapping[str, Any]
    """The keywords for the executor."""

    @classmethod
    def of(cls, function: Callable[..., Any], keywords: Mapping[str, Any], *, spreads: bool) -> Self:
        ours = keywords.keys() & fields_dict(cls).keys() - {"function", "spreads", "options"}
        options = {name: value for name, value in keywords.items() if name not in ours}
        return cls(
            function=function, spreads=spreads, options=options, **{name: keywords[name] for name in ours}
        )

    def __attrs_post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must be callable, not {self.function!r:.60}")
        if not (self.setup is None or callable(self.setup)):
            raise TypeError(f"setup must be callable, not {self.setup!r:.60}")
        _check("errors", self.errors, "'raise' or 'return'", self.errors in ("raise", "return"))
        _check("reuse", self.reuse, "'same-code' or 'always'", self.reuse in ("same-code", "always"))
        _check(
            "batch", self.batch, "'auto' or a whole number", self.batch == "auto" or type(self.batch) is int
        )
        is_executor = hasattr(self.executor, "launch") and not isinstance(self.executor, type)
        is_executor |= self.executor in list(_KEYWORDS)
        _check("executor", self.executor, f"an executor, or one of {', '.join(_KEYWORDS)}", is_executor)
        count = 1 if self.concurrency is None else self.concurrency
        is_count = type(count) is int and 1 <= count <= _MAX_CONCURRENCY
        _check("concurrency", count, f"a whole number from 1 to {_MAX_CONCURRENCY:,}", is_count)
        if (ids := self.gpus) is not None:
            is_list = isinstance(ids, Sequence) and not isinstance(ids, str | bytes) and len(ids) > 0
            _check("gpus", ids, "a list of device ids", is_list and {*map(type, ids)} <= {int, str})
            if not self.is_local:
                raise ValueError("gpus names this machine's devices: give gpu=N to ask an executor for some")
        for name, kinds in _PATHS.items():
            _check(name, path := self.options.get(name), "a path", path is None or isinstance(path, kinds))
        for name in ("partition", "account"):
            _check(name, text := self.options.get(name), "text", isinstance(text, str | None))
        lines = self.options.get("sbatch", ())
        _check(
            "sbatch",
            lines,
            "a list of options",
            isinstance(lines, list | tuple) and {*map(type, lines)} <= {str},
        )
        if self.rate is not None:
            per_second(self.rate)
        retry_test(self.retry_on)
        ArraySpec(
            name="map",
            size=0,
            parallelism=self.workers,
            timeout_seconds=self.timeout,
            batch=1 if self._chunk is None else self._chunk,
        )

    @property
    def is_local(self) -> bool:
        return self.executor == "local"

    @property
    def workers(self) -> int:
        if self.parallelism is not None:
            return self.parallelism
        return len(self.gpus) if self.gpus else 1 if self.concurrency else cpu_count()

    def plan(self, size: int | None, *, keep_going: bool) -> Plan:
        """The size of a stream is None. The workers time the calls, so the spec has no timeout."""
        if not self.is_local:
            slots, batch = (
                self.workers,
                self._chunk or max(auto_batch(size, self.workers), self.concurrency or 1),
            )
        else:
            slots = min(self.workers * (self.concurrency or 1), MAX_ITEMS)
            batch = (
                _STREAM_BATCH
                if size is None
                else min(size // (_JOBS_A_WORKER * self.workers) + 1, _MAX_BATCH)
            )
            batch = max(batch, self._chunk or 1)
        name = str(getattr(self.function, "__qualname__", None) or type(self.function).__qualname__)
        spec = ArraySpec(
            name=name,
            uid=uuid.uuid4().hex,
            size=size or 0,
            open=size is None,
            parallelism=slots,
            batch=batch,
            retries=self.retries,
            keep_going=keep_going,
        )
        options = {_FLAG_NAMES.get(name, name): value for name, value in self.options.items()}
        root = None if self.is_local else options.pop("output_prefix", None)
        function = Function(name=name, jobs_root=root and stored_location("output_prefix", os.fspath(root)))
        plan = Plan(spec=spec, items_digest="", cwd=os.getcwd(), function=function)
        taken = _KEYWORDS.get(self.executor, ()) if isinstance(self.executor, str) else _ANY_EXECUTORS
        if strays := sorted(options.keys() - {*taken}):
            raise TypeError(f"map() got a keyword that it does not take with this executor: {strays[0]!r}")
        if self.executor == "kubernetes":
            if not (options.get("image") or options.get("pod_template") or options.get("template")):
                options["image"] = copilot_image_of(options)
                if not options["image"]:
                    raise ValueError('executor="kubernetes" needs image=, or copilot_image= to use that one')
            return on_pods(plan, options)
        if self.executor == "slurm":
            return on_slurm(plan, options)
        has_pods = not options.keys().isdisjoint(FOR_PODS)
        return evolve(plan, spec=overridden(spec, **options, **({"pod": PodOptions()} if has_pods else {})))

    def window(self, spec: ArraySpec) -> int:
        """How many items of a stream keep all the workers busy."""
        return 2 * spec.parallelism * ((self._chunk or 1) if self.is_local else spec.batch)

    def settings(self, function: bytes, size: int | None, *, is_kept: bool) -> Settings:
        """For the local pool, or for the pool of one of the executor's jobs."""
        limit, pools = self.rate and per_second(self.rate), 1 if self.is_local else self.workers
        busy = max(1, self.workers if size is None else min(self.workers, size))
        return Settings(
            function=function,
            listeners=describe_listeners(),
            spreads=self.spreads,
            is_kept=is_kept,
            processes=self.workers if self.is_local else 1,
            concurrency=self.concurrency or 1,
            chunk_size=self._chunk if self.is_local else None,
            timeout_seconds=self.timeout,
            per_second=limit / pools if limit else None,
            gpus=tuple(map(str, self.gpus or ())),
            library_threads=max(1, cpu_count() // busy) if self.is_local else None,
        )

    @property
    def _chunk(self) -> int | None:
        return None if self.batch == "auto" else self.batch


def _check(name: str, value: object, wanted: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"{name} must be {wanted}, not {value!r:.60}")
