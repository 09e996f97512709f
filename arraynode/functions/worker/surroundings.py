"""The settings of the caller's process that a loop would run under, and that a worker takes on."""

import importlib
import locale
import os
import pickle
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import cloudpickle

_Setting = tuple[Callable[[Any], object], Callable[[Any, Any], object]]
_LOCALE = (locale.LC_COLLATE, locale.LC_MONETARY, locale.LC_NUMERIC, locale.LC_TIME)


def _set_numpy(numpy: Any, value: Any) -> None:
    numpy.seterrcall(value[0])
    numpy.seterr(**value[1])
    numpy.set_printoptions(**{name: each for name, each in value[2].items() if name != "override_repr"})


def _set_csv(csv: Any, value: Any) -> None:
    csv.field_size_limit(value[0])
    for name, dialect in value[1].items():
        csv.register_dialect(name, **dialect)


def _dialects(csv: Any) -> object:
    fields = "delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "strict"
    names = sorted({*csv.list_dialects()} - {"excel", "excel-tab", "unix"})
    return {
        n: {each: getattr(csv.get_dialect(n), each) for each in (*fields, "skipinitialspace")} for n in names
    }


_SETTINGS: dict[str, _Setting] = {
    "calendar": (lambda m: m.firstweekday(), lambda m, value: m.setfirstweekday(value)),
    "csv": (lambda m: (m.field_size_limit(), _dialects(m)), _set_csv),
    "decimal": (lambda m: m.getcontext(), lambda m, value: m.setcontext(value)),
    "locale": (
        lambda m: [m.setlocale(each) for each in _LOCALE],
        lambda m, value: [m.setlocale(*each) for each in zip(_LOCALE, value, strict=True)],
    ),
    "numpy": (lambda m: (m.geterrcall(), m.geterr(), m.get_printoptions()), _set_numpy),
    "socket": (lambda m: m.getdefaulttimeout(), lambda m, value: m.setdefaulttimeout(value)),
    "sys": (
        lambda m: (m.getrecursionlimit(), m.get_int_max_str_digits()),
        lambda m, value: (m.setrecursionlimit(value[0]), m.set_int_max_str_digits(value[1])),
    ),
}
_OF_THIS_MACHINE: dict[str, _Setting] = {
    "os": (lambda m: m.getcwd(), lambda m, value: m.chdir(value)),
    "tempfile": (lambda m: m.tempdir, lambda m, value: setattr(m, "tempdir", value)),
}


def describe_surroundings(*, is_local: bool) -> dict[str, bytes]:
    """In the caller: the settings of each module that it has imported."""
    settings = (_SETTINGS | _OF_THIS_MACHINE if is_local else _SETTINGS).items()
    values = {name: read(sys.modules[name]) for name, (read, _) in settings if name in sys.modules}
    described = {
        name: (cloudpickle if name == "numpy" else pickle).dumps(each) for name, each in values.items()
    }
    return described | {"environ": pickle.dumps(os.environb.copy())} if is_local else described


class Surroundings:
    """In a worker. It takes on only what the caller has changed, so the rest stays as `setup` left it."""

    def __init__(self) -> None:
        self._taken: dict[str, bytes] = {}

    def take_on(self, described: dict[str, bytes]) -> None:
        for name, pickled in described.items():
            before, self._taken[name] = self._taken.get(name), pickled
            if name == "environ":
                # A worker starts with the caller's variables, and a few that its pool has set.
                _follow_environment(before or pickled, pickled)
            elif pickled != before:
                after_import(name, self._set)

    def _set(self, module: Any) -> None:
        name = module.__name__
        try:
            (_SETTINGS | _OF_THIS_MACHINE)[name][1](module, pickle.loads(self._taken[name]))
        except Exception as error:
            del self._taken[name]
            raise pickle.UnpicklingError(f"the caller's {name} settings cannot travel: {error}") from error


def _follow_environment(before: bytes, now: bytes) -> None:
    if before != now:
        old, new = pickle.loads(before), pickle.loads(now)
        os.environb.update(new.items() - old.items())
        for name in old.keys() - new.keys():
            os.environb.pop(name, None)


class _ImportHooks(dict[str, Callable[[Any], None]]):
    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self.pop(name, id)(module))
        return spec  # type: ignore[no-any-return]


_hooks = _ImportHooks()


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with the module, now or when it is imported. A worker starts faster without it."""
    if name in sys.modules or name == "decimal":  # A context holds for the thread that sets it.
        action(importlib.import_module(name))
    else:
        _hooks[name] = action
        sys.meta_path[:] = [_hooks, *(each for each in sys.meta_path if each is not _hooks)]
