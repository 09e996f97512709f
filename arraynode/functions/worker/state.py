"""Lays the values that the caller has in memory over those that an import built in the worker."""

import functools
import io
import pickle
import warnings
import zlib
from abc import ABCMeta
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.own_code import is_own_file
from arraynode.functions.worker.pickler import (
    CACHED,
    DEFINITIONS,
    Pickler,
    has_own_class,
    is_dispatcher,
    is_generator,
    is_sentinel,
    reseed,
)
from arraynode.functions.worker.settings import SCALARS

ABSENT: Any = object()
_WRAPPED = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("func",),
    CACHED: ("__wrapped__",),
}
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")


class Value(NamedTuple):
    """One of the caller's values."""

    identity: int
    kind: str
    pickled: bytes | None = None
    """Two pickles: the value, and the random generators in it."""
    parts: "dict[Any, Value] | None" = None
    """For changing the worker's own object in place, if that is of the same kind."""
    checksum: int | None = None
    """Of a value that is too large to send."""


def kind_of(value: Any) -> str:
    kind = type(value)
    if kind is FunctionType:
        code = value.__code__
        return f"{value.__module__}.{value.__qualname__} {code.co_qualname} {code.co_freevars}"
    if issubclass(kind, type):
        # What a class statement fixes for good.
        fields = vars(value).get("__pydantic_fields__", {})
        fixed = [list(vars(value).get(name, ())) for name in ("__dataclass_fields__", "_fields")]
        defaults = {name: each.default for name, each in fields.items()}
        defaults |= {name: each.value for name, each in vars(value).get("_member_map_", {}).items()}
        plain = {name: each if type(each) in SCALARS else None for name, each in defaults.items()}
        return f"class {[each.__qualname__ for each in value.__mro__]} {fixed} {plain}"
    return " ".join([kind.__name__, *(kind_of(getattr(value, name)) for name in _WRAPPED.get(kind, ()))])


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What the user can change in a value. The inner workings of installed packages are left to them."""
    kind = type(value)
    if kind in _WRAPPED:
        return {name: getattr(value, name) for name in _WRAPPED[kind]}
    if is_dispatcher(value):
        return dict(value.registry)
    if kind is FunctionType:
        if not is_own_file(value.__code__.co_filename):
            return {name: each for name, each in vars(value).items() if name == "__wrapped__"}
        parts: dict[Any, Any] = {name: getattr(value, name) for name in _FUNCTION_PARTS} | vars(value)
        for position, cell in enumerate(value.__closure__ or ()):
            with suppress(ValueError):
                parts[position] = cell.cell_contents
        return parts
    if issubclass(kind, type):
        return {name: each for name, each in vars(value).items() if _is_users_member(value, name, each)}
    if issubclass(kind, dict):
        return dict(value) if all(type(key) in SCALARS for key in value) else None
    if kind is SimpleNamespace or has_own_class(value):
        return dict(getattr(value, "__dict__", {}))
    return None


def _is_users_member(owner: type, name: str, member: object) -> bool:
    kind = type(member)
    if kind is FunctionType or kind in _WRAPPED:
        return True
    if name.startswith("_abc_") or name[0] == name[-1] == "_" or hasattr(kind, "__get__"):
        return False
    is_ordinary = type(owner) in (type, ABCMeta) or has_own_class(owner)
    return is_ordinary or (kind in (*SCALARS, tuple, list, dict, set) and not name.startswith("_"))


def _put(owner: Any, name: Any, value: object) -> None:
    if is_dispatcher(owner):
        owner.register(name, value)
    elif isinstance(owner, dict):
        owner[name] = value
    elif isinstance(name, int):
        owner.__closure__[name].cell_contents = value
    elif isinstance(owner, type | FunctionType):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value


class _ChecksumPickler(Pickler):
    """Pickles to nowhere. With `by_id`, a copy of a sentinel, class or function differs from it."""

    def __init__(self, value: object, *, by_id: bool) -> None:
        super().__init__(SimpleNamespace(write=self._add))
        self.sum: int | None = 0
        self._by_id = by_id
        try:
            self.dump(sorted(map(repr, value)) if isinstance(value, set | frozenset) and not by_id else value)
        except Exception:
            self.sum = None

    def _add(self, data: Any) -> None:
        self.sum = zlib.crc32(pickle.PickleBuffer(data).raw(), self.sum or 0)

    def reducer_override(self, value: Any) -> Any:
        if self._by_id and value is not int and (issubclass(type(value), DEFINITIONS) or is_sentinel(value)):
            return int, (id(value),)
        return super().reducer_override(value)


def checksum(value: object) -> int | None:
    return _ChecksumPickler(value, by_id=False).sum


class Overlay:
    """Values that are one object in the caller become one object here, and distinct ones stay distinct."""

    def __init__(self) -> None:
        self._by_identity: dict[int, Any] = {}
        self._taken: set[int] = set()

    def apply(self, value: Value, old: Any, where: str) -> Any:
        """What to bind in place of `old`."""
        if value.identity in self._by_identity:
            return self._by_identity[value.identity]
        is_same_kind = old is not ABSENT and kind_of(old) == value.kind
        can_keep = is_same_kind and id(old) not in self._taken
        if can_keep and value.parts is not None:
            self._take(value, old)
            self._apply_parts(value.parts, old, where)
            return old
        if value.pickled is not None:
            try:
                return self._take(value, self._load(value.pickled, old if can_keep else ABSENT))
            except Exception as error:
                warn(f"{where} cannot be unpickled ({describe(error)})")
        elif value.kind.startswith("class ") and value.parts is not None:
            raise ImportError(f"the class {where} was edited after it was imported: reload its module")
        elif not is_same_kind:
            warn(f"{where} cannot be pickled")
        elif value.checksum is not None and value.checksum != checksum(old):
            warn(f"{where} is too large to send, and importing it again gives another value")
        return old

    def _take(self, value: Value, ours: Any) -> Any:
        self._by_identity[value.identity] = ours
        self._taken.add(id(ours))
        return ours

    def _apply_parts(self, parts: dict[Any, Value], owner: Any, where: str) -> None:
        olds = parts_of(owner) or {}
        for name, part in parts.items():
            key = pickle.loads(name[0]) if isinstance(name, tuple) else name
            old = olds.pop(key, ABSENT)
            if (new := self.apply(part, old, f"{where}.{key}")) is not old:
                _put(owner, key, new)
        for key in olds:
            if isinstance(owner, dict):
                del owner[key]
            elif isinstance(owner, type):
                delattr(owner, key)

    def _load(self, pickled: bytes, old: Any) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        new, generators = unpickler.load(), unpickler.load()
        if old is not ABSENT and old is not new and type(old) not in SCALARS:
            # Objects that cannot be pickled may refer to the one that the import built, so it is kept.
            ours = _ChecksumPickler(old, by_id=True)
            generators += ours.generators
            if is_generator(old) or (
                ours.sum is not None and ours.sum == _ChecksumPickler(new, by_id=True).sum
            ):
                new = old
            elif type(old) in (dict, set, list):
                old.clear()
                (old.extend if type(old) is list else old.update)(new)
                new = old
        for generator in generators:
            reseed(generator)
        return new


def warn(problem: str) -> None:
    warnings.warn(f"{problem}, so workers have it as an import leaves it", RuntimeWarning, stacklevel=2)
