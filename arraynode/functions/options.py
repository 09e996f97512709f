"""The keywords of `map`, `imap` and `Pool`: their types, their checks, and the map that they describe."""

import math
import multiprocessing
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from attrs import evolve

from arraynode.core.rate import per_second
from arraynode.core.spec import ArraySpec
from arraynode.document.changes import JobOptions
from arraynode.executors import Executor
from arraynode.executors.cpus import cpu_count
from arraynode.functions.retrying import RetryOn, retry_test
from arraynode.functions.worker.settings import Settings
from arraynode.hosting.places.folder import stored_location
from arraynode.hosting.settings import NAMED
from arraynode.hosting.settings.kubernetes import PodSettings, default_copilot_image
from arraynode.hosting.settings.record import Description, RunSettings
from copilot.formats.sizes import is_by_item

_BATCHES_A_WORKER = 8
_MAX_BATCH = 32_768
_MAX_CONCURRENCY = 100_000
_EXECUTORS = ("local", "inline", "kubernetes", "slurm")
_FLAG_NAMES = {
    "secret": "secrets",
    "spot_selector": "spot_node_selector",
    "start_timeout": "start_timeout_seconds",
    "unschedulable_timeout": "unschedulable_timeout_seconds",
}


class CallOptions(JobOptions, total=False):
    """The keywords that hold on any executor, beside `parallelism`, `rate` and `retries`."""

    timeout: float | None
    batch: int | Literal["auto"]
    progress: bool | None
    dir: str | os.PathLike[str] | None
    setup: Callable[[], Any] | None
    concurrency: int | None
    retry_on: RetryOn | None
    gpus: Sequence[int | str] | None
    reuse: Literal["same-code", "always"]
    depends_on: Sequence[str | os.PathLike[str]]
    executor: Literal["local", "inline", "kubernetes", "slurm"] | Executor


class MapOptions(CallOptions, total=False):
    output_prefix: str | os.PathLike[str] | None
    namespace: str | None
    context: str | None
    owner: Mapping[str, Any] | None
    pod_template: str | os.PathLike[str] | Mapping[str, Any] | None
    secret: Sequence[str]
    spot_selector: Mapping[str, str]
    spot_node_selector: Mapping[str, str]
    spot_tolerations: Sequence[Mapping[str, str]]
    start_timeout: float | None
    unschedulable_timeout: float | None
    partition: str | None
    account: str | None
    sbatch: Sequence[str]


_ON_ANY_EXECUTOR = CallOptions.__optional_keys__ - JobOptions.__optional_keys__ | {
    "parallelism",
    "rate",
    "retries",
}


def _is_list_of(*kinds: type) -> Callable[[object], bool]:
    return lambda value: (
        isinstance(value, Sequence) and not isinstance(value, str | bytes) and {*map(type, value)} <= {*kinds}
    )


def _are_paths(value: object) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return is_list and all(isinstance(each, str | os.PathLike) and each for each in value)  # type: ignore[attr-defined]


def _is_executor(value: object) -> bool:
    return value in _EXECUTORS or (hasattr(value, "launch") and not isinstance(value, type))


_CHECKS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "errors": ("'raise' or 'return'", lambda value: value in ("raise", "return")),
    "reuse": ("'same-code' or 'always'", lambda value: value in ("same-code", "always")),
    "batch": ("'auto' or a whole number", lambda value: value == "auto" or type(value) is int),
    "executor": (f"an executor, or one of {', '.join(_EXECUTORS)}", _is_executor),
    "concurrency": (
        f"a whole number from 1 to {_MAX_CONCURRENCY:,}",
        lambda value: value is None or (type(value) is int and 1 <= value <= _MAX_CONCURRENCY),
    ),
    "gpus": (
        "a list of device ids",
        lambda ids: ids is None or (_is_list_of(int, str)(ids) and len(ids) > 0),
    ),
    "depends_on": ("a list of paths", _are_paths),
    "output_prefix": ("a path", lambda value: isinstance(value, str | os.PathLike | None)),
    "pod_template": ("a path", lambda value: isinstance(value, str | os.PathLike | Mapping | None)),
    "partition": ("text", lambda value: isinstance(value, str | None)),
    "account": ("text", lambda value: isinstance(value, str | None)),
    "sbatch": ("a list of options", _is_list_of(str)),
}


def check_options(function: object, errors: str, options: MapOptions) -> None:
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r:.60}")
    if not ((setup := options.get("setup")) is None or callable(setup)):
        raise TypeError(f"setup must be callable, not {setup!r:.60}")
    for name, value in {"errors": errors, **options}.items():
        if name in _CHECKS and not _CHECKS[name][1](value):
            raise ValueError(f"{name} must be {_CHECKS[name][0]}, not {value!r:.60}")
    sizes = {name: options.get(name) for name in ("timeout", "cpu", "memory", "gpu")}
    for name, size in {**(options.get("resources") or {}), **sizes}.items():
        if is_by_item(size):
            raise ValueError(f"{name} cannot be a placeholder: these items have no named inputs")
    if options.get("gpus") and not is_local(options):
        raise ValueError("gpus names this machine's devices: give gpu=N to ask an executor for some")
    retry_test(options.get("retry_on"))
    # The workers enforce the rate and the timeout, so this spec is built only to check the values.
    limits: dict[str, Any] = {"timeout_seconds": options.get("timeout"), "rate": options.get("rate")}
    limits["retries"] = options.get("retries", 0)
    limits |= {} if (chunk := chunk_size(options)) is None else {"batch": chunk}
    try:
        ArraySpec(name="map", size=0, parallelism=workers(options), **limits)
    except ValueError as error:
        raise ValueError(str(error).replace("timeout_seconds", "timeout")) from None


def is_local(options: MapOptions) -> bool:
    return options.get("executor", "local") in ("local", "inline")


def workers(options: MapOptions) -> int:
    if (parallelism := options.get("parallelism")) is not None:
        return parallelism
    return len(options.get("gpus") or ()) or (1 if options.get("concurrency") else cpu_count())


def chunk_size(options: MapOptions) -> int | None:
    return None if (batch := options.get("batch", "auto")) == "auto" else batch


def describe(function: object, options: MapOptions) -> Description:
    """Describe the map of parcels that an executor would run, with no task yet and only a root prefix."""
    name = str(getattr(function, "__qualname__", None) or type(function).__qualname__) if function else "Pool"
    chunk, concurrency = chunk_size(options), options.get("concurrency") or 1
    spec = ArraySpec(
        name=name,
        uid=uuid.uuid4().hex,
        open=True,
        parallelism=workers(options),
        batch=math.ceil(chunk / concurrency) if chunk else "auto",
        min_successes=0,
    )
    executor = options.get("executor", "local")
    if executor == "inline" and options.keys() <= MapOptions.__optional_keys__:
        return NAMED["local"].of(spec)  # A call that is being debugged may keep other executors' keywords.
    kind = NAMED.get(executor, RunSettings) if isinstance(executor, str) else RunSettings
    given: dict[str, Any] = {
        _FLAG_NAMES.get(key, key): each for key, each in options.items() if key not in _ON_ANY_EXECUTOR
    }
    taken = ("env",) if is_local(options) else (*kind.keywords, "system_retries", "output_prefix")
    if strays := sorted(given.keys() - {*taken}):
        where = " with this executor" * (strays[0] in MapOptions.__optional_keys__)
        raise TypeError(f"a function's map takes no such keyword{where}: {strays[0]!r}")
    if kind is PodSettings and not any(map(given.get, ("image", "pod_template", "template"))):
        given["image"] = given.get("copilot_image") or default_copilot_image()
        if not given["image"]:
            raise ValueError('executor="kubernetes" needs image=, or copilot_image= to use that one')
    root = (root := given.pop("output_prefix", None)) and stored_location("output_prefix", os.fspath(root))
    return kind.of(evolve(spec, output_prefix=root), **given)


def map_spec(of_jobs: ArraySpec, options: MapOptions, size: int | None, *, keep_going: bool) -> ArraySpec:
    """Return the spec of the calls themselves, in batches to make rounds cheap. A stream's size is None."""
    batch = 1 if size is None else min(size // (_BATCHES_A_WORKER * workers(options)) + 1, _MAX_BATCH)
    policy: dict[str, Any] = {
        "retries": options.get("retries", 0),
        "keep_going": keep_going,
        "min_successes": None,
    }
    return evolve(
        of_jobs, task=None, output_prefix=None, size=size or 0, open=size is None, batch=batch, **policy
    )


def worker_settings(options: MapOptions, package: bytes, size: int | None, **more: Any) -> Settings:
    """Return the settings for the local pool, or for the pool inside one of an executor's jobs."""
    count, is_here, rate = workers(options), is_local(options), options.get("rate")
    return Settings(
        function=package,
        processes=count if is_here else 1,
        concurrency=options.get("concurrency") or 1,
        chunk_size=chunk_size(options) if is_here else None,
        timeout_seconds=options.get("timeout"),
        per_second=per_second(rate) / (1 if is_here else count) if rate else None,
        env=tuple(options.get("env", {}).items()) if is_here else (),
        authkey=bytes(multiprocessing.current_process().authkey) if is_here else b"",
        gpus=tuple(map(str, options.get("gpus") or ())),
        library_threads=max(1, cpu_count() // max(1, min(count, size or count))) if is_here else None,
        **more,
    )
