"""Finds which of the user's own modules a function may need, and reads their source."""

import ast
import functools
import importlib.util
import pkgutil
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from arraynode.functions.bytecode import nested_code
from arraynode.functions.worker.modules import ModuleSource
from arraynode.functions.worker.own_code import is_own, is_own_file, own_modules
from arraynode.functions.worker.pickler import place_of

_IMPORTS_BY_TEXT = {"import_module", "__import__", "modules", "resolve_name"}


@functools.lru_cache(4096)
def words_of(code: CodeType) -> set[str]:
    """Its names, and the parts of its short strings."""
    texts = (text for each in nested_code(code) for text in (*each.co_names, *each.co_consts))
    return {part for text in texts if isinstance(text, str) and len(text) < 200 for part in text.split(".")}


class OwnSource:
    """One module, which the caller may not have imported."""

    def __init__(self, name: str, file: str | None, folders: Iterable[str] | None) -> None:
        self.module: ModuleType | None = sys.modules.get(name)
        text, tree, self.words = b"", ast.Module([], []), set[str]()
        with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            loader: Any = getattr(self.module, "__loader__", None)
            text = (
                loader.get_data(file)
                if file and hasattr(loader, "get_data")
                else Path(file or "").read_bytes()
            )
            tree = ast.parse(text, file or "")
            self.words = words_of.__wrapped__(compile(tree, file or "", "exec", dont_inherit=True))
        nodes = list(ast.walk(tree))
        self.imports = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
        self.imports_from = {
            n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and not n.level
        }
        self.rebound = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        """The globals that its own functions set, as one that connects at its first use does."""
        self.built = {
            getattr(target, "id", "")
            for node in tree.body
            if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Call)
            for target in ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        }
        """The globals that its import gives the result of a call, as it does a model."""
        is_run = self.module is None or self._can_be_imported(self.module)
        self.sent = ModuleSource(file, None if folders is None else list(folders), text, is_run)

    def _can_be_imported(self, module: ModuleType) -> bool:
        """Not if its import is what calls `map`, or if a class is gone from its file."""
        values = vars(module).copy().items()
        classes = {
            name
            for name, each in values
            if isinstance(each, type) and place_of(each) == (module.__name__, name)
        }
        is_importing = getattr(module.__spec__, "_initializing", False)
        return bool(self.words) and not is_importing and classes <= self.words


class OwnSources:
    """It errs towards too many: a submodule counts if its name is a word of any of the code."""

    def __init__(self) -> None:
        self.found: dict[str, OwnSource] = {}
        self._tried = {"__main__", ""}
        self._words: set[str] = set()

    def add(self, wanted: set[str], words: set[str]) -> None:
        while wanted - self._tried or words - self._words:
            self._words |= words
            wanted = wanted | self._submodules() | set(own_modules() if words & _IMPORTS_BY_TEXT else ())
            names = {".".join(n.split(".")[: end + 1]) for n in wanted for end in range(n.count(".") + 1)}
            wanted, words = set(), set()
            for name in sorted(names - self._tried):
                self._tried.add(name)
                if source := self._read(name):
                    self.found[name] = source
                    words |= source.words | {name}
                    wanted |= source.imports | source.imports_from

    def _submodules(self) -> set[str]:
        takes_all, found = self._words & {"getattr", *_IMPORTS_BY_TEXT}, set()
        for package, source in self.found.items():
            if (folders := source.sent.folders) is not None:
                names = {each.name for each in pkgutil.iter_modules(folders)}
                names |= {word for word in self._words if f"{package}.{word}" in sys.modules}
                found |= {f"{package}.{name}" for name in (names if takes_all else names & self._words)}
        return found

    def _read(self, name: str) -> OwnSource | None:
        file = folders = None
        if module := sys.modules.get(name):
            file, folders = getattr(module, "__file__", None), getattr(module, "__path__", None)
            if module is sys.modules["__main__"] or (file and not is_own(module)):
                return None
        elif spec := self._spec_of(name):
            file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
        if file:
            return OwnSource(name, file, folders) if file.endswith(".py") and is_own_file(file) else None
        # It may be a namespace package, or an empty parent that pytest made up.
        is_parent = module and any(each.startswith(f"{name}.") for each in own_modules())
        return (
            OwnSource(name, None, folders or [])
            if is_parent or any(map(is_own_file, folders or ()))
            else None
        )

    def _spec_of(self, name: str) -> Any:
        """Nothing of the module or of its package is run."""
        with suppress(ImportError, ValueError, KeyError):
            if not (package := name.rpartition(".")[0]):
                return importlib.util.find_spec(name)
            return PathFinder.find_spec(name, self.found[package].sent.folders or [])
