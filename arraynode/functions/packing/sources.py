"""Finds which of the user's own modules a function may need, and reads their source."""

import ast
import functools
import importlib.util
import pkgutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from arraynode.functions.bytecode import nested_code
from arraynode.functions.worker.modules import ModuleSource
from arraynode.functions.worker.own_code import is_own, is_own_file, own_modules
from arraynode.functions.worker.pickler import place_of

_FINDS_ANY_MODULE = {"import_module", "__import__", "modules", "resolve_name", "__subclasses__"}
"""The words that mark code as possibly depending on any module."""


@functools.lru_cache(4096)
def words_of(code: CodeType) -> set[str]:
    """Return the code's names, and the parts of its short strings."""
    texts = (text for each in nested_code(code) for text in (*each.co_names, *each.co_consts))
    return {part for text in texts if isinstance(text, str) and len(text) < 200 for part in text.split(".")}


class SourceOutline:
    """What a module's text says. A text that does not compile says nothing."""

    def __init__(self, text: bytes, package: str) -> None:
        self.words: set[str] = set()
        self.top_level_names: set[str] = set()
        self.imports: set[str] = set()
        self.imports_from: set[str] = set()
        self.rebound: set[str] = set()
        """The globals that the module's functions set, such as a connection that is made at first use."""
        self.called_for: set[str] = set()
        """The globals to which the module's import assigns the result of a call, such as a model."""
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text)
                code = compile(tree, "", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            return
        self.words, self.top_level_names = words_of.__wrapped__(code), set(code.co_names)
        for node in _statements(tree):
            match node:
                case ast.Import():
                    self.imports.update(each.name for each in node.names)
                case ast.ImportFrom():
                    with suppress(ImportError):
                        relative = "." * node.level + (node.module or "")
                        self.imports_from.add(importlib.util.resolve_name(relative, package))
                case ast.Global():
                    self.rebound.update(node.names)
        for node in tree.body:
            match node:
                case ast.Assign([target, *_], ast.Call()) | ast.AnnAssign(target, _, ast.Call()):
                    self.called_for.update(each.id for each in ast.walk(target) if isinstance(each, ast.Name))


_outline_of = functools.lru_cache(1024)(SourceOutline)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield all nested statements. `ast.walk` visits expressions too, which is slower than compiling."""
    for field in ("body", "orelse", "handlers", "finalbody", "cases"):
        for each in getattr(node, field, ()):
            yield each
            yield from _statements(each)


class OwnSource:
    """One module, which the caller may not have imported."""

    def __init__(self, name: str, file: str | None, folders: list[str] | None) -> None:
        module, text = sys.modules.get(name), b""
        loader: Any = getattr(module, "__loader__", None)
        if file:
            with suppress(OSError):
                text = loader.get_data(file) if hasattr(loader, "get_data") else Path(file).read_bytes()
        self.outline = _outline_of(text, name.rpartition(".")[0] if folders is None else name)
        self.sent = ModuleSource(file, folders, text, is_run=module is None or self._can_be_imported(module))
        self.built = self.outline.called_for if self.sent.is_run else set()

    def _can_be_imported(self, module: ModuleType) -> bool:
        """Return whether a worker may run the module's source. It may not if the import is what calls `map`,
        or if the file no longer defines one of the module's classes.
        """
        if not self.outline.words or getattr(module.__spec__, "_initializing", False):
            return False
        return all(
            name in self.outline.words
            for name, each in vars(module).copy().items()
            if issubclass(type(each), type) and place_of(each) == (module.__name__, name)
        )


class OwnSources:
    """The user's modules that may be needed. It errs towards too many: any word may name a submodule."""

    def __init__(self) -> None:
        self.found: dict[str, OwnSource] = {}
        self._tried = {"__main__", ""}
        self._words: set[str] = set()
        self._submodules: dict[str, str] = {}
        """The last part of the name of each module in a package that was found, by the whole name."""

    def add(self, modules: set[str], words: set[str]) -> None:
        if modules <= self._tried and words <= self._words:
            return
        self._words |= words
        while wanted := (modules | self._named_by_words()) - self._tried:
            for name in sorted(wanted):
                self._add_module(name)

    def _named_by_words(self) -> set[str]:
        finds_any = bool(self._words & _FINDS_ANY_MODULE)
        takes_all = finds_any or "getattr" in self._words
        named = {name for name, word in self._submodules.items() if takes_all or word in self._words}
        return named | own_modules().keys() if finds_any else named

    def _add_module(self, name: str) -> None:
        """Add a module, its packages, and all that it imports."""
        waiting = [name]
        while waiting:
            if (name := waiting.pop()) in self._tried:
                continue
            if (package := name.rpartition(".")[0]) not in self._tried:
                waiting += name, package
                continue
            self._tried.add(name)
            if source := self._read(name):
                self.found[name] = source
                self._words |= source.outline.words
                waiting += sorted(source.outline.imports | source.outline.imports_from)
                if source.sent.folders is not None:
                    self._submodules |= {
                        f"{name}.{each}": each for each in _listed(name, source.sent.folders)
                    }

    def _read(self, name: str) -> OwnSource | None:
        """Return the module's source, or None for a module that is installed, compiled or missing."""
        file = folders = None
        if module := sys.modules.get(name):
            file, folders = getattr(module, "__file__", None), getattr(module, "__path__", None)
            if module is sys.modules["__main__"] or (file and not is_own(module)):
                return None
        elif spec := self._spec_of(name):
            file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
        folders = None if folders is None else list(folders)
        if file:
            return OwnSource(name, file, folders) if file.endswith(".py") and is_own_file(file) else None
        # A module with no file may be a namespace package, or an empty parent that pytest made up.
        is_parent = module and any(each.startswith(f"{name}.") for each in own_modules())
        if is_parent or any(map(is_own_file, folders or ())):
            return OwnSource(name, None, folders or [])
        return None

    def _spec_of(self, name: str) -> ModuleSpec | None:
        """Find a module's spec without running the module or its package."""
        with suppress(ImportError, ValueError, KeyError):
            package, _, last = name.rpartition(".")
            if not package:
                return importlib.util.find_spec(name)
            # Under its whole name, a namespace package would look for its parent in `sys.modules`.
            return PathFinder.find_spec(last, self.found[package].sent.folders or [])
        return None


def _listed(package: str, folders: Iterable[str]) -> set[str]:
    """Return a package's modules. A folder with no `__init__.py` counts only once it is imported."""
    imported = (name.rpartition(".") for name in list(sys.modules) if name.startswith(package))
    names = {last for parent, _, last in imported if parent == package}
    return names | {each.name for each in pkgutil.iter_modules(folders)}
