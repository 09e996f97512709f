"""Digests of the user's own files that a worker loads while it runs, which the caller cannot foresee."""

import dis
import hashlib
import os
import sys
from collections import deque
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any

from arraynode.functions.worker.own_code import OURS, is_own_file

_OURS = tuple(f"{Path(__file__).parent.parent.parent.with_name(name)}/" for name in ("arraynode", "copilot"))


class ImportWatcher:
    """Notes loaded files from audit events, since `runpy` and `exec_module` bypass `sys.modules`."""

    def __init__(self) -> None:
        self._loaded: deque[tuple[str, str]] = deque()
        self._seen: set[tuple[str, object]] = set()

    def take(self) -> dict[str, str]:
        """The files loaded since the last call, named from `sys.path` so that a project can be moved."""
        taken = {}
        try:
            while self._loaded:
                name, digest = self._loaded.popleft()
                taken[name] = digest
        except IndexError:  # Another thread took the last one.
            pass
        return taken

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        file, code = loaded_file(event, arguments)
        if file.startswith("<") or (file, code) in self._seen or not os.path.isfile(file):
            return
        self._seen.add((file, code))
        path = Path(os.path.abspath(file))
        if is_own_file(str(path)) and not str(path).startswith(_OURS):
            name = next((path.relative_to(root) for root in _roots() if path.is_relative_to(root)), path)
            if name.parts[0] in OURS:  # A job runs our code from an archive, beside an editable install.
                return
            # The code that runs may be older than the file, when it comes from __pycache__.
            digest = code_digest(code) if code and path.suffix == ".py" else file_digest(path)
            self._loaded.append((str(name), digest))


def loaded_file(event: str, arguments: tuple[Any, ...]) -> tuple[str, CodeType | None]:
    """Return the file and the code of an event in `hooks.LOADS`. The file is "<" if the event names none.

    An import names a file only for a C extension.
    """
    if event != "exec":
        return str(arguments[event == "import"] or "<"), None
    return (arguments[0].co_filename, arguments[0]) if isinstance(arguments[0], CodeType) else ("<", None)


def is_unchanged(name: str, digest: str) -> bool:
    """Whether a file that `ImportWatcher` named would load the same code now."""
    return {file_digest(path) for path in {root / name for root in _roots()} if path.is_file()} == {digest}


def _roots() -> list[Path]:
    return [Path(root) for root in map(os.path.abspath, [*sys.path, ""]) if is_own_file(root)]


def file_digest(path: Path) -> str:
    try:
        content = path.read_bytes()
        if path.suffix == ".py":
            return code_digest(compile(content, path, "exec", dont_inherit=True))
    except (OSError, SyntaxError, ValueError):
        return os.urandom(16).hex()
    return hashlib.sha256(content).hexdigest()[:32]


def code_digest(code: CodeType) -> str:
    """Return a digest of the code that leaves out comments, line numbers and the file's name."""
    body: object = code.co_code, [_constant(each) for each in code.co_consts]
    if "__firstlineno__" in code.co_names:  # From Python 3.13, a class's body stores its line number.
        pairs = pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        body = [(a.opname, _constant(a.argval)) for a, b in pairs if b.argval != "__firstlineno__"]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return hashlib.sha256(repr((body, arguments, names, code.co_exceptiontable)).encode()).hexdigest()[:32]


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, tuple):
        return repr(tuple(map(_constant, value)))
    if isinstance(value, frozenset):
        return repr(sorted(map(_constant, value)))
    return hex(value) if type(value) is int else repr(value)
