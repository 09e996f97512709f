"""Makes a `Task` of a function: types from its signature, and the files from which a resident runs it."""

import dataclasses
import hashlib
import inspect
import io
import os
import re
import sys
import typing
import zipfile
from collections.abc import Callable, Mapping
from contextlib import closing
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, NotRequired, Required, Union

import cloudpickle

from arraynode.core.task import PackedFunction, Task
from arraynode.functions.fingerprint import Fingerprint
from arraynode.functions.packing.packer import Packer
from arraynode.functions.worker.own_code import package_of
from arraynode.functions.worker.typed_call import CallShape, TypedCall
from copilot.formats.layout import PROGRAM_FILE

MAX_BYTES = 256 << 20
_PACKED_FILE = "function.pickle"
_PLAIN: dict[Any, str] = {int: "int", float: "float", bool: "bool", str: "str", Path: "file"}
_PLAIN |= {datetime: "datetime", timedelta: "duration", Any: "json", dict: "json", list: "json"}
_ADVICE = "use int, float, bool, str, datetime, timedelta, Path, Any, list[T], dict[str, T] or T | None"
# Any Python must be able to run up to the version check. Bytecode differs between minor versions.
_MAIN = """\
import sys
versions = {version} + sys.version_info[:2]
if versions[:2] != versions[2:]:
    sys.exit("it was packed by Python %d.%d, and its jobs have Python %d.%d" % versions)
from arraynode.functions.worker.resident import CallShape, serve
serve({shape!r}, {packed_file!r}, {home!r})
"""
# A user's module may import a part of arraynode that the program lacks, and that is installed.
_JOIN_INSTALLED = b"\n__path__ = __import__('pkgutil').extend_path(__path__, __name__)\n"


def task_of(f: Callable[..., Any], setup: Callable[[], Any] | None, constants: Mapping[str, Any]) -> Task:
    if not (callable(f) and (setup is None or callable(setup))):
        raise ValueError(
            f"a task's function and setup must be callable, not {setup if callable(f) else f!r:.60}"
        )
    name = getattr(getattr(f, "func", f), "__name__", type(f).__name__)
    try:
        shape, defaults = _read_signature(f, has_setup=setup is not None)
        if unknown := sorted(constants.keys() - shape.inputs.keys()):
            raise ValueError(f"the constant {unknown[0]!r} is none of its inputs")
    except ValueError as error:
        raise ValueError(f"{name}() cannot be a task: {error}") from None
    with closing(Packer(is_local=False, shares_disk=False)) as packer:
        package, shared = packer.package(f, setup)
    if (size := len(package) + sum(os.path.getsize(each.path) for each in set(shared))) > MAX_BYTES:
        advice = "pass large data as a file constant, or load it in setup"
        raise ValueError(f"{name}() carries {size >> 20:,} MB, and the limit is {MAX_BYTES >> 20}: {advice}")
    digest = hashlib.sha256(ascii((shape, sorted(Fingerprint(f, setup).parts.items()))).encode()).hexdigest()
    files = {str(each): Path(each.path).read_bytes() for each in shared}
    files |= {_PACKED_FILE: package, PROGRAM_FILE: _program(shape, package_of(f))}
    function = PackedFunction(name, digest, defaults, files, partial(TypedCall, shape, f, setup))
    return Task(inputs=shape.inputs, outputs=shape.outputs, constants=dict(constants), function=function)


def _read_signature(f: Callable[..., Any], *, has_setup: bool) -> tuple[CallShape, dict[str, Any]]:
    # From Python 3.14 annotations are lazy, and format 3 (FORWARDREF) bears with a name that is undefined.
    lazily: dict[str, Any] = {"annotation_format": 3} if sys.version_info >= (3, 14) else {}
    signature = inspect.signature(f, **lazily)
    parameters, inner = list(signature.parameters.values()), inspect.unwrap(getattr(f, "func", f))
    scope = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner) or typing)
    if has_setup and not (parameters and parameters.pop(0).kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD):
        raise ValueError("it has no first parameter to take the result of setup")
    inputs, defaults = {}, {}
    for each in parameters:
        place = f"the parameter {each.name!r}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise ValueError(f"{place} takes any number of values, and each input needs a name")
        inputs[each.name] = kind = _type_of(_evaluated(each.annotation, scope, place), place)
        if each.default is not each.empty:
            defaults[each.name] = each.default if kind.startswith(("optional", "json")) else None
    returned = _evaluated(signature.return_annotation, scope, "the return value")
    if (outputs := (fields := _fields_of(returned))) is None:
        outputs = {} if returned is NoneType else {"result": _type_of(returned, "the return value")}
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]
    return CallShape(inputs, outputs, positional, fields is not None), defaults


def _evaluated(annotation: Any, scope: dict[str, Any], place: str) -> Any:
    if annotation is inspect.Parameter.empty:
        raise ValueError(f"{place} has no annotation: {_ADVICE}")
    try:
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, scope, {}, include_extras=True)["it"]
    except Exception as error:
        raise ValueError(f"the annotation of {place} cannot be evaluated: {error}") from None


def _fields_of(record: Any) -> dict[str, str] | None:
    """Return the types of a dataclass, a NamedTuple or a TypedDict, or None for any other annotation."""
    if dataclasses.is_dataclass(record):
        names = [each.name for each in dataclasses.fields(record)]
    elif not (typing.is_typeddict(record) or (names := getattr(record, "_fields", []))):
        return None
    try:
        hints = typing.get_type_hints(record, include_extras=True)
    except Exception as error:
        raise ValueError(f"the fields of {record.__name__} cannot be evaluated: {error}") from None
    hints |= {name: NotRequired[hints[name]] for name in getattr(record, "__optional_keys__", ())}
    names = list(hints) if typing.is_typeddict(record) else names
    return {name: _type_of(hints.get(name), f"the field {name!r} of {record.__name__}") for name in names}


def _type_of(hint: Any, place: str) -> str:
    hint = getattr(hint, "__value__", hint)  # This unwraps an alias that a `type` statement has made.
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Annotated, Required):
        return "dir" if arguments[0] is Path and "dir" in arguments else _type_of(arguments[0], place)
    others = [each for each in arguments if each is not NoneType]
    if origin in (Union, UnionType, NotRequired) and len(others) == 1:
        inner = _type_of(others[0], place)
        return inner if inner.startswith(("optional", "json")) else f"optional[{inner}]"
    if (origin, arguments[:-1]) in ((list, ()), (dict, (str,))) and arguments:
        return f"{'list' if origin is list else 'map'}[{_type_of(arguments[-1], place)}]"
    if isinstance(plain := hint if arguments else origin or hint, type) and plain in _PLAIN:
        return _PLAIN[plain]
    raise ValueError(f"{place} has the type {inspect.formatannotation(hint)}: {_ADVICE}")


def _program(shape: CallShape, home: str) -> bytes:
    main = _MAIN.format(version=sys.version_info[:2], shape=shape, packed_file=_PACKED_FILE, home=home)
    with zipfile.ZipFile(data := io.BytesIO(_library()), "a") as archive:
        archive.writestr("__main__.py", main)
    return data.getvalue()


@cache
def _library() -> bytes:
    """Zip the worker's source, the copilot modules it imports, and cloudpickle, so an image needs none."""
    root, done = Path(__file__).parents[2], set[Path]()
    found = set(Path(__file__).with_name("worker").glob("*.py"))
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for file in Path(cloudpickle.__file__).parent.glob("*.py"):
            archive.writestr(f"cloudpickle/{file.name}", file.read_bytes())
        while found - done:
            done.add(file := min(found - done))
            name, source = file.relative_to(root), file.read_bytes()
            archive.writestr(str(name), source + _JOIN_INSTALLED * (file.name == "__init__.py"))
            found |= {root / folder / "__init__.py" for folder in name.parents[:-1]}
            for module, names in re.findall(r"(?m)^from (copilot\S*) import (\([^)]*|.*)", source.decode()):
                path = root.joinpath(*module.split("."))
                modules = (path, *(path / each for each in re.findall(r"\w+", names)))
                found |= set(filter(Path.exists, (each.with_suffix(".py") for each in modules)))
    return data.getvalue()
