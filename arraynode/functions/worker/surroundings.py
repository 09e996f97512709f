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
"""How to read a module's settings, and how to set them."""
_LOCALE = (locale.LC_COLLATE, locale.LC_MONETARY, locale.LC_NUMERIC, locale.LC_TIME)


def _read_csv(csv: Any) -> object:
    dialects = {}
    for name in sorted({*csv.list_dialects()} - {"excel", "excel-tab", "unix"}):
        dialect = csv.get_dialect(name)
        dialects[name] = {field: getattr(dialect, field) for field in dir(dialect) if field[0] != "_"}
    return csv.field_size_limit(), dialects


def _set_csv(csv: Any, value: Any) -> None:
    limit, dialects = value
    csv.field_size_limit(limit)
    for name, dialect in dialects.items():
        csv.register_dialect(name, **dialect)


def _read_decimal(decimal: Any) -> object:
    """Return the decimal context without its flags, whose changes must not undo what `setup` has set."""
    context = decimal.getcontext().copy()
    context.clear_flags()
    return context


def _set_numpy(numpy: Any, value: Any) -> None:
    on_error, errors, printing = value
    numpy.seterrcall(on_error)
    numpy.seterr(**errors)
    numpy.set_printoptions(**{name: each for name, each in printing.items() if name != "override_repr"})


_SETTINGS: dict[str, _Setting] = {
    "calendar": (lambda m: m.firstweekday(), lambda m, value: m.setfirstweekday(value)),
    "csv": (_read_csv, _set_csv),
    "decimal": (_read_decimal, lambda m, value: m.setcontext(value)),
    "locale": (
        lambda m: {each: m.setlocale(each) for each in _LOCALE},
        lambda m, value: [m.setlocale(*each) for each in value.items()],
    ),
    "numpy": (lambda m: (m.geterrcall(), m.geterr(), m.get_printoptions()), _set_numpy),
    "socket": (lambda m: m.getdefaulttimeout(), lambda m, value: m.setdefaulttimeout(value)),
    "sys": (
        lambda m: (m.getrecursionlimit(), m.get_int_max_str_digits()),
        lambda m, value: (m.setrecursionlimit(value[0]), m.set_int_max_str_digits(value[1])),
    ),
}
_LOCAL_SETTINGS: dict[str, _Setting] = _SETTINGS | {
    "os": (lambda m: m.getcwd(), lambda m, value: m.chdir(value)),
    "tempfile": (lambda m: m.tempdir, lambda m, value: setattr(m, "tempdir", value)),
}


def describe_surroundings(*, is_local: bool) -> dict[str, bytes]:
    """Return, in the caller, the pickled settings of each module that the caller has imported."""
    described = {"environ": pickle.dumps(os.environb.copy())} if is_local else {}
    for name, (read, _) in (_LOCAL_SETTINGS if is_local else _SETTINGS).items():
        if module := sys.modules.get(name):
            # Only numpy's settings can hold a lambda.
            described[name] = (cloudpickle if name == "numpy" else pickle).dumps(read(module))
    return described


class TakenSurroundings:
    """A worker's copy of the caller's settings. Only changes are applied, so what `setup` set stays."""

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
        _, write = _LOCAL_SETTINGS[name := module.__name__]
        try:
            write(module, pickle.loads(self._taken[name]))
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
        if name not in self or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            if module.__name__ in self:
                self.pop(module.__name__)(module)

        loader.exec_module = execute_and_act
        return spec


_hooks = _ImportHooks()


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with a module, now or once it is imported. Not importing it lets workers start faster."""
    if name in sys.modules or name == "decimal":  # A context holds for the thread that sets it.
        action(importlib.import_module(name))
    else:
        _hooks[name] = action
        sys.meta_path[:] = [_hooks, *(each for each in sys.meta_path if each is not _hooks)]
