"""Finds the installed distributions that modules come from."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from arraynode.functions.worker.own_code import OURS, is_own_file


class Distributions:
    """Names each distribution once. `packages_distributions` would take a worker many times as long."""

    def __init__(self) -> None:
        self._seen = {*OURS, *sys.stdlib_module_names}
        self._named = set(OURS)
        self._listings: dict[str, list[tuple[str, bytes]]] = {}

    def of(self, modules: Iterable[str], *, with_requirements: bool = False) -> set[str]:
        """Return the distributions of these loaded modules, except those that an earlier call returned."""
        found: set[str] = set()
        for name in modules:
            if (top := name.partition(".")[0]) not in self._seen and (root := _root_of(name)):
                self._seen.add(top)
                marks = [f"\n{top}{end}".encode() for end in "/.\n"]
                found |= {each for each, files in self._listing(root) if any(mark in files for mark in marks)}
        new: set[str] = set()
        while found := found - self._named:
            self._named |= found
            new |= found
            found = {each for name in found if with_requirements for each in _requirements(name)}
        return new

    def _listing(self, root: str) -> list[tuple[str, bytes]]:
        if root not in self._listings:
            files = [*Path(root).glob("*.dist-info/RECORD"), *Path(root).glob("*.egg-info/top_level.txt")]
            with suppress(OSError):
                self._listings[root] = [
                    (_name(each.parent.stem), b"\n" + each.read_bytes()) for each in files
                ]
        return self._listings.get(root, [])


def _root_of(name: str) -> str:
    """The folder that an installed module was imported from, or "" for any other module."""
    if not issubclass(type(module := sys.modules.get(name)), ModuleType):
        return ""
    file = object.__getattribute__(module, "__dict__").get("__file__")  # `vars` would load a lazy module.
    if not isinstance(file, str) or is_own_file(file):
        return ""
    for _ in range(name.count(".") + 1 + os.path.basename(file).startswith("__init__.")):
        file = os.path.dirname(file)
    return str(file)


def _name(stem: str) -> str:
    return stem.partition("-")[0].lower().replace(".", "_")


def _requirements(name: str) -> list[str]:
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        needed = (each for each in metadata.requires(name) or () if "extra" not in each.partition(";")[2])
        return [_name(re.split(r"[^\w.-]", each)[0].replace("-", "_")) for each in needed]
    return []
