"""Tells the user's own modules from installed packages and the standard library, which are trusted."""

import site
import sysconfig
from types import ModuleType

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_OURS = ("arraynode", "copilot")


def is_own_file(path: str) -> bool:
    return not path.startswith(_INSTALLED)


def is_own(module: ModuleType) -> bool:
    name, file = vars(module).get("__name__", ""), vars(module).get("__file__")
    return name == "__main__" or (bool(file) and is_own_file(str(file)) and name.split(".")[0] not in _OURS)
