"""An exception on its way from a worker to the caller."""

import io
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any


def describe(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


def reduce_error(error: BaseException, travels: Callable[[object], bool]) -> Any:
    """For pickle: the exception with what can travel, rebuilt without a call of its `__init__`."""
    kind = type(error)
    builtin: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    _, args, *rest = builtin.__reduce__(error)
    attributes = dict(rest[0] or {}) if rest else {}
    for each in kind.__mro__:
        for name, member in vars(each).items():
            is_slot = isinstance(member, MemberDescriptorType) and each.__module__ != "builtins"
            if is_slot and hasattr(error, name):
                attributes[name] = getattr(error, name)
    if isinstance(error, OSError):
        fields = ("errno", "strerror", "filename", "filename2")
        attributes |= {name: value for name in fields if (value := getattr(error, name)) is not None}
    if isinstance(error, BaseExceptionGroup):
        args = (error.message, list(error.exceptions))
    args = tuple(each if travels(each) else repr(each) for each in args)
    attributes["args"] = tuple(each if travels(each) else repr(each) for each in error.args)
    kept = {name: _what_travels(value, travels) for name, value in attributes.items()}
    return _rebuild, (kind, builtin, args), kept, None, None, _set_attributes


def _what_travels(value: Any, travels: Callable[[object], bool]) -> object:
    """Return the part of a value that can be pickled, such as a response's status without its socket."""
    if travels(value):
        return value
    if isinstance(value, io.IOBase) or not getattr(value, "__dict__", None):
        return _in_place_of(value)
    attributes = {name: each if travels(each) else _in_place_of(each) for name, each in vars(value).items()}
    with suppress(Exception):
        vars(rest := object.__new__(type(value))).update(attributes)
        if travels(rest):
            return rest
    return SimpleNamespace(**attributes)


def _in_place_of(value: object) -> object:
    """Return a stand-in. A file gets a dummy, since an owner such as `HTTPError` may close it."""
    return io.BytesIO() if isinstance(value, io.IOBase) else None


def _rebuild(kind: type, builtin: Any, args: tuple[Any, ...]) -> Any:
    error = builtin.__new__(kind, *args)
    builtin.__init__(error, *args)
    return error


def _set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        with suppress(AttributeError):
            object.__setattr__(error, name, value)
