"""Observes what a function's results are made from: in a worker, in a resident, or inline.

A source that no item names is *shared*. It counts for the call that met it and for all later calls of the
process, since any of them may use what was read.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any

from arraynode.functions.worker import hooks
from arraynode.functions.worker.imports import loaded_file
from arraynode.functions.worker.named_files import NamedFiles, full_path
from arraynode.functions.worker.own_code import OURS, is_own_file
from arraynode.functions.worker.packages import Distributions
from arraynode.functions.worker.settings import Watching
from copilot.formats.calls import Kind, Message
from copilot.sources.ignored import is_credential_file, is_ignored_variable
from copilot.sources.observer import Observer
from copilot.sources.stamps import ABSENT, UNKNOWN, Stamp

_WRITES = os.O_WRONLY | os.O_RDWR
_READ_CODE = {"importlib._bootstrap_external", "_frozen_importlib_external", "runpy", "tokenize"}
"""These read the user's modules, which count by their bytecode, so that a new comment reruns nothing."""
_PASS_ON_VARIABLES = {"os", "posixpath", "collections.abc", "_collections_abc"}
_NEVER_SOURCES = ("/__pycache__/", "/site-packages/", "/dist-packages/", ".dist-info/", ".egg-info/")


class SourceWatcher:
    """Listens between `start` and `stop`. Calls may run on any threads.

    With `is_inline` the process is the caller's, which may set a variable between two calls, and may have
    loaded what a package needs before the function imports that package.
    """

    def __init__(self, watching: Watching, *, is_inline: bool = False) -> None:
        self._is_inline = is_inline
        names, self._sees_files = watching.only_variables, watching.only_variables is None
        env = {name: value for name, value in os.environ.items() if names is None or name in names}
        self._observer, self._home = Observer(os.getcwd(), env, watching.ours), watching.home
        self.shared: dict[str, Stamp] = dict(watching.given)
        self.news: dict[str, Stamp | None] = dict(watching.given)
        """What has changed in `shared` since the last report. None takes a source back."""
        self.has_read_index = False
        self.on_load: Callable[[str, tuple[Any, ...]], None] = lambda event, arguments: None
        """A callback for loaded code. The default does nothing, as a fingerprint covers the first imports."""
        self._written: set[str] = set()
        self._logs: set[str] = set()
        self._temporary: set[str] = set()
        self._fresh: dict[str, NamedFiles | None] = {}
        """The shared files that calls in progress were the first to read."""
        self._calls: list[NamedFiles] = []
        self._call: ContextVar[NamedFiles | None] = ContextVar("named", default=None)
        self._distributions, self._modules, self._module_count = Distributions(), set[str](), 0
        self._state, self._lock = b"", threading.RLock()

    def start(self) -> None:
        """Begin to listen. The packages that are loaded by now do not count as sources."""
        hooks.install()
        if len(sys.modules) != self._module_count:
            self._modules, self._module_count = set(sys.modules), len(sys.modules)
        hooks.listeners.append(self._hear)

    def stop(self) -> None:
        self._note_new_modules()
        hooks.listeners.remove(self._hear)

    def begin_call(self, item: object, left_out: Iterable[str] = ()) -> None:
        """Begin to watch a call, in the call's own context. The `left_out` paths are stamped elsewhere."""
        folders = tuple(f"{full_path(each)}/" for each in left_out)
        self._call.set(call := NamedFiles(self._observer, item if self._sees_files else None, folders))
        self._calls.append(call)

    def end_call(self) -> dict[str, Stamp]:
        """End a call, and return the sources that only its item names."""
        with self._lock:
            if call := self._call.get():
                self._call.set(None)
                self._calls.remove(call)
            self._note_new_modules()
            for path in [path for path, reader in self._fresh.copy().items() if reader in (call, None)]:
                del self._fresh[path]
                # A program that the call started wrote this as a temporary file.
                if not os.path.lexists(path):
                    self._take_back(path)
        return call.stamps(self._logs) if call else {}

    def report(self, index: int, send: Callable[[Message], object]) -> None:
        """End a call, and send the messages that say what its result is made from."""
        own = self.end_call()
        with self._lock:
            if delta := dict(self.news.popitem() for _ in range(len(self.news))):
                body = json.dumps([self._state.decode(), dict(sorted(delta.items()))]).encode()
                self._state = os.urandom(8).hex().encode()
                send(Message(Kind.SOURCES, body=body, shown=self._state))
            shown = json.dumps(own).encode() if own else b""
            send(Message(Kind.MADE_FROM, index, 1, body=self._state, shown=shown))

    def note_packages(self, modules: Iterable[str]) -> None:
        for name in self._distributions.of(modules, with_requirements=self._is_inline):
            self._add(label := f"package:{name}", self._observer.stamp(label))

    def note_code_as_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An `on_load` for a process whose host compares no bytecode."""
        if os.path.isfile(file := loaded_file(event, arguments)[0]):
            self._note_file(file, os.O_RDONLY)

    def _hear(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        module = str(frame and frame.f_globals.get("__name__"))
        # The open that follows reports a path that is wrong, or a working folder that has gone.
        with suppress(OSError, ValueError):
            if event in hooks.LOADS:
                self.on_load(event, arguments)
            elif event == hooks.VARIABLE:
                self._note_variable(arguments[0], frame)
            elif not self._sees_files or module.partition(".")[0] in OURS:
                return
            elif event in hooks.STARTS:
                if call := self._current_call():
                    call.has_started_a_program = True
            elif event == "tempfile.mkdtemp":
                self._temporary.add(full_path(os.fsdecode(arguments[0])))
            elif event == "os.rename":
                self._note_file(os.fsdecode(arguments[1]), os.O_WRONLY)
            elif not isinstance(arguments[0], int):
                given = os.fsdecode(arguments[0])
                if not (given in sys.path or (module in _READ_CODE and given.endswith((".py", ".pyc")))):
                    self._note_file(given, arguments[2])

    def _current_call(self) -> NamedFiles | None:
        """Return this context's call, or else the only call, since a call's own threads lack its context."""
        calls = self._calls.copy()
        return self._call.get() or (calls[0] if len(calls) == 1 else None)

    def _note_file(self, given: str, flags: int) -> None:
        path, call, observer = full_path(given), self._current_call(), self._observer
        if observer.is_out_of_bounds(path) or (call and call.leaves_out(path)):
            return
        is_named = call and call.claims(given, path)
        if call and is_named and flags & _WRITES != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_APPEND):
            call.read.add(path)
        if flags & _WRITES:
            self._written.add(path)
            self._logs.update([path] if flags & os.O_APPEND else [])
            if call and is_named:
                call.written.add(path)
            self._take_back(path)
        elif not is_named and self._may_be_shared(path):
            now = observer.look(label := observer.label_of(path))
            if (before := self.shared.get(label)) is None:
                self._add(label, stamp := observer.with_content(now))
                self._fresh |= {} if stamp == ABSENT else {path: call}
            elif before != UNKNOWN and observer.confirmed(before, now) is None:
                self._add(label, UNKNOWN)  # Later calls may use either version, so neither can be trusted.

    def _may_be_shared(self, path: str) -> bool:
        if path in self._written or not is_own_file(path) or any(each in path for each in _NEVER_SOURCES):
            return False
        folders = (path[:at] for at, letter in enumerate(f"{path}/") if letter == "/")
        return not (is_credential_file(path) or (self._temporary and self._temporary.intersection(folders)))

    def _note_variable(self, name: str, frame: FrameType | None) -> None:
        if (label := f"variable:{name}") in self.shared and not self._is_inline:
            return
        while frame and frame.f_globals.get("__name__") in _PASS_ON_VARIABLES:
            frame = frame.f_back
        package = str(frame and frame.f_globals.get("__name__")).partition(".")[0]
        is_users = frame and (package == self._home or is_own_file(frame.f_code.co_filename))
        if not is_users or package in OURS:
            return
        self.has_read_index |= name == "ARRAYNODE_INDEX"
        if is_ignored_variable(name):
            return
        observer = self._observer
        if self._is_inline:
            observer = Observer("/", {name: os.environ[name]} if name in os.environ else {})
        if (before := self.shared.get(label)) is None:
            self._add(label, observer.stamp(label))
        elif before not in (UNKNOWN, observer.stamp(label, before)):
            self._add(label, UNKNOWN)

    def _note_new_modules(self) -> None:
        if self._sees_files and len(sys.modules) != self._module_count:
            loaded = set(sys.modules.copy())
            self.note_packages(loaded - self._modules)
            self._modules, self._module_count = loaded, len(loaded)

    def _add(self, label: str, stamp: Stamp) -> None:
        # The news comes first, since another thread's call may end as soon as it finds the source known.
        self.news[label] = self.shared[label] = stamp

    def _take_back(self, path: str) -> None:
        if self.shared.pop(label := self._observer.label_of(path), None):
            self.news[label] = None
