"""Copies the user's own modules for workers: their source, and the values that they hold in memory."""

import ast
import dis
import importlib.util
import io
import marshal
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from arraynode.functions.bytecode import nested_code
from arraynode.functions.tracing import Needs, OwnObjects, ValuePickler
from arraynode.functions.worker.modules import Copy
from arraynode.functions.worker.own_code import is_own, is_own_file
from arraynode.functions.worker.pickler import DEFINITIONS, is_sentinel, place_of
from arraynode.functions.worker.settings import SCALARS
from arraynode.functions.worker.state import Value, checksum, kind_of, parts_of

LARGE_BYTES = 8 << 20
"""A larger value is not sent if the module's import builds it."""
_IMPORTS_BY_TEXT = {"import_module", "__import__", "modules", "resolve_name"}
_SET_BY_IMPORT = {"__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"}
_NOT_SENT = {*_SET_BY_IMPORT, "__annotations__", "__annotate__", "__warningregistry__"}


class ModuleCopies:
    def __init__(self, own: OwnObjects, *, elsewhere: bool) -> None:
        self._own, self._elsewhere = own, elsewhere
        self._made: dict[str, tuple[Copy, Needs] | None] = {}
        self._held: list[object] = []
        """Ids stand for these, so none may be freed."""

    def needed_by(self, needs: Needs) -> dict[str, Copy]:
        """It errs towards too many: a worker imports a copy only when it is asked to."""
        found: dict[str, Copy] = {}
        tried, words, imported = {"__main__"}, set[str](), set[str]()
        pending = [needs]
        while pending:
            names = {name for each in pending for name in each.modules}
            for code in (inner for each in pending for outer in each.code for inner in nested_code(outer)):
                texts = [each for each in code.co_consts if isinstance(each, str) and len(each) < 200]
                words.update(part for text in (*code.co_names, *texts) for part in text.split("."))
                imported.update(_imported(code))
                if _IMPORTS_BY_TEXT.intersection(code.co_names):
                    imported.update(text.partition(".")[0] for text in texts)
                    names.update(self._own.modules)
            names |= imported & words
            names.update(self._submodules(found, words))
            names.update((getattr(sys.modules["__main__"], "__package__", None) or "",))
            pending = []
            for name in sorted({parent for each in names for parent in _with_parents(each)} - tried):
                tried.add(name)
                if name not in self._made:
                    self._made[name] = self._copy(name)
                if made := self._made[name]:
                    found[name] = made[0]
                    pending.append(made[1])
        return found

    def _submodules(self, found: dict[str, Copy], words: set[str]) -> Iterator[str]:
        takes_all = bool(words & {"getattr", *_IMPORTS_BY_TEXT})
        for package, copy in found.items():
            names = set(copy.submodules)
            if self._elsewhere:
                names.update(
                    each.stem for folder in copy.folders or () for each in Path(folder).glob("[!.]*")
                )
            names -= {"__init__", "__pycache__"}
            yield from (f"{package}.{name}" for name in names if takes_all or name in words)

    def _copy(self, name: str) -> tuple[Copy, Needs] | None:
        module = sys.modules.get(name)
        if module is None:
            file, folders = self._locate(name) if self._elsewhere else (None, None)
        else:
            file, folders = getattr(module, "__file__", None), getattr(module, "__path__", None)
        if file:
            is_ours = file.endswith(".py") and (is_own(module) if module else is_own_file(file))
        else:
            # A namespace package, or an empty parent that pytest made up.
            is_parent = any(each.startswith(f"{name}.") for each in self._own.modules)
            is_ours = is_parent or any(map(is_own_file, folders or ()))
            folders = folders or []
        if not is_ours or module is sys.modules["__main__"]:
            return None
        source, tree, code = _compile(file, module)
        if module and not _can_be_imported(module, tree):
            tree = code = None
        needs = Needs(code={code} if code else set())
        copy = Copy(file, None if folders is None else list(folders), source, code and marshal.dumps(code))
        if module is None:
            return (copy, needs) if code or not file else None
        members = {key: each for key, each in vars(module).copy().items() if key not in _NOT_SENT}
        submodules = tuple(
            key for key, each in members.items() if each is sys.modules.get(f"{name}.{key}", self)
        )
        writer = _ValueWriter(name, self._own, needs, tree, self._held)
        values = {
            key: writer.write_global(key, each)
            for key, each in members.items()
            if key not in submodules and key[0] != "@"  # pytest adds names that begin so.
        }
        return copy._replace(values=values, submodules=submodules), needs

    def _locate(self, name: str) -> tuple[str | None, list[str] | None]:
        """A module that is not imported yet. Nothing of it is run."""
        package, _, last = name.rpartition(".")
        if not package:
            with suppress(ImportError, ValueError):
                if name.isidentifier() and (spec := importlib.util.find_spec(name)):
                    folders = spec.submodule_search_locations
                    return spec.origin if spec.has_location else None, folders and list(folders)
        elif made := self._made.get(package):
            paths = [Path(folder, last) for folder in made[0].folders or ()]
            for path in paths:
                if (path / "__init__.py").is_file():
                    return str(path / "__init__.py"), [str(path)]
                if Path(f"{path}.py").is_file():
                    return f"{path}.py", None
            return None, [str(path) for path in paths if path.is_dir()]
        return None, None


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts)) if name]


def _imported(code: CodeType) -> set[str]:
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return set()
    return {
        each.argval.partition(".")[0] for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"
    }


def _compile(file: str | None, module: ModuleType | None) -> tuple[bytes, ast.Module | None, CodeType | None]:
    if file:
        with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            loader: Any = getattr(module, "__loader__", None)
            source = loader.get_data(file) if hasattr(loader, "get_data") else Path(file).read_bytes()
            tree = ast.parse(source, file)
            return source, tree, compile(tree, file, "exec", dont_inherit=True)
    return b"", None, None


def _can_be_imported(module: ModuleType, tree: ast.Module | None) -> bool:
    """Not if its import is what calls `map`, or if a class is gone from its file."""
    if tree is None or getattr(module.__spec__, "_initializing", False):
        return False
    classes = {
        name
        for name, each in vars(module).copy().items()
        if issubclass(type(each), type) and place_of(each) == (module.__name__, name)
    }
    classes -= {each.name for each in tree.body if isinstance(each, ast.ClassDef)}
    return not classes or classes <= {
        getattr(each, "name", None) or getattr(each, "id", None) for each in ast.walk(tree)
    }


class _TooLargeError(Exception):
    pass


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > LARGE_BYTES:
            raise _TooLargeError
        return super().write(data)


class _ValueWriter:
    """Writes the globals of one module. Without a `tree`, no import of it runs in the worker."""

    def __init__(
        self, module: str, own: OwnObjects, needs: Needs, tree: ast.Module | None, held: list[object]
    ) -> None:
        self._module, self._own, self._needs, self._held = module, own, needs, held
        self._is_imported = tree is not None
        self._built: set[str] = set()
        """The names that the import gives the result of a call, as it does a model."""
        self._installed: dict[str, object] = {}
        """What the import takes from installed packages, whose objects must not be copied."""
        self._written: dict[int, Value] = {}
        statements: list[Any] = list(tree.body) if tree else []
        for each in statements:
            if isinstance(each, ast.Assign | ast.AnnAssign):
                if any(isinstance(node, ast.Call) for node in ast.walk(each)):
                    targets = each.targets if isinstance(each, ast.Assign) else [each.target]
                    self._built.update(getattr(node, "id", "") for one in targets for node in ast.walk(one))
            elif isinstance(each, ast.ImportFrom):
                if not each.level and each.module not in own.modules:
                    offered = getattr(sys.modules.get(each.module or ""), "__dict__", {})
                    for alias in each.names:
                        self._installed[alias.asname or alias.name] = offered.get(alias.name)
                        self._installed |= offered if alias.name == "*" else {}
            elif isinstance(each, ast.If | ast.Try | ast.With):
                statements += [*each.body, *getattr(each, "orelse", ())]

    def write_global(self, name: str, value: Any) -> Value:
        if value is not None and self._installed.get(name) is value and type(value) not in SCALARS:
            return Value(id(value), kind_of(value))
        return self._write(value, is_built=name in self._built)

    def _write(self, value: Any, *, is_built: bool = False) -> Value:
        if id(value) in self._written:
            return self._written[id(value)]
        self._held.append(value)
        written = self._written[id(value)] = Value(id(value), kind_of(value))
        kind = type(value)
        is_definition = issubclass(kind, DEFINITIONS)
        place = place_of(value) if is_definition else None
        if place and place[0] != self._module:
            written = written._replace(pickled=self._dump(value, None, limited=False))
        elif issubclass(kind, type) and self._is_imported and place:
            written = written._replace(parts=self._write_parts(value))
        else:
            try:
                written = written._replace(pickled=self._dump(value, value, limited=is_built))
            except _TooLargeError:
                written = written._replace(checksum=checksum(value))
            else:
                is_code = is_definition or hasattr(kind, "__get__")
                hides_state = getattr(kind, "__getstate__", None) is not object.__getstate__
                if self._is_imported and (
                    is_code or hides_state or not written.pickled or is_sentinel(value)
                ):
                    written = written._replace(parts={} if kind is object else self._write_parts(value))
        self._written[id(value)] = written
        return written

    def _write_parts(self, value: object) -> dict[Any, Value] | None:
        if (parts := parts_of(value)) is None:
            return None
        # The keys of a `singledispatch` function are classes, which are loaded only with their module.
        return {
            key if type(key) in SCALARS else (self._dump(key, None, limited=False),): self._write(each)
            for key, each in parts.items()
        }

    def _dump(self, value: object, copied: object, *, limited: bool) -> bytes | None:
        if type(value) in SCALARS and not limited:
            return pickle.dumps(value) + pickle.dumps([])
        file = _LimitedFile() if limited else io.BytesIO()
        pickler = ValuePickler(file, self._own, copied, renews_locks=not self._is_imported)
        try:
            pickler.dump(value)
            pickler.dump(pickler.generators.copy())
        except _TooLargeError:
            raise
        except Exception:
            return None
        self._needs.modules |= pickler.needs.modules
        self._needs.code |= pickler.needs.code
        return file.getvalue()
