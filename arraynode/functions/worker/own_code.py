"""Tells the user's own modules from installed packages and the standard library, which are trusted."""

import site
import sys
import sysconfig
from collections.abc import Callable
from types import ModuleType
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
OURS = ("arraynode", "copilot", "cloudpickle")


def is_own_file(path: str) -> bool:
    return not path.startswith(_INSTALLED)


def is_own(module: ModuleType) -> bool:
    scope = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
    name, file = scope.get("__name__", ""), scope.get("__file__")
    return name == "__main__" or (bool(file) and is_own_file(str(file)) and name.split(".")[0] not in OURS)


def package_of(function: object) -> str:
    """The package that defines a function, which counts as the user's even if it is installed."""
    package = str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
    return "" if package in sys.stdlib_module_names else package


def own_modules() -> dict[str, ModuleType]:
    """Return the user's loaded modules by name, with the script last."""
    main = sys.modules["__main__"]
    others = {
        name: each
        for name, each in sys.modules.copy().items()
        if issubclass(type(each), ModuleType) and each is not main and is_own(each)
    }
    return others | {"__main__": main}


def own_globals(test: Callable[[Any], bool]) -> dict[int, tuple[str, str]]:
    """The module and the name of each global that passes `test`, by the id of its value. The first counts."""
    found: dict[int, tuple[str, str]] = {}
    for module_name, module in own_modules().items():
        for name, value in vars(module).copy().items():
            if not name.startswith("__") and test(value):
                found.setdefault(id(value), (module_name, name))
    return found
