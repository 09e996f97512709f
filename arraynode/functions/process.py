"""One worker process, as its caller sees it."""

import os
import pickle
import selectors
import signal
import site
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from arraynode.functions import program

Show = Callable[[str, str], None]
"""Takes `stdout` or `stderr`, and lines that a worker printed there."""
Answer = tuple[int, bytes]

# It leads the worker's process group, and ends the group when the caller's end of its stdin closes. Unlike
# a thread in the worker, it acts even if the function never lets go of the interpreter's lock.
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")
_READ_BYTES = 1 << 20
"""No pipe holds more."""


class Process:
    def __init__(self, selector: selectors.BaseSelector, show: Show) -> None:
        self._show = show
        self._unread = bytearray()
        self._unshown = {"stdout": bytearray(), "stderr": bytearray()}
        self._readers: dict[str, int] = {}
        with ExitStack() as ours, ExitStack() as theirs:
            writers = {}
            for name in ("answers", *self._unshown):
                reader, writers[name] = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, writers[name])
                os.set_blocking(reader, False)
                self._readers[name] = reader
            requests, writer = os.pipe()
            theirs.callback(os.close, requests)
            self._requests = ours.enter_context(open(writer, "wb", buffering=0))
            self._guard = ours.enter_context(subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0))
            self._child = subprocess.Popen(
                [sys.executable, "-P", program.__file__, str(requests), str(writers["answers"])],
                stdin=subprocess.DEVNULL,
                stdout=writers["stdout"],
                stderr=writers["stderr"],
                pass_fds=(requests, writers["answers"]),
                process_group=self._guard.pid,
                env=_environment(),
            )
            self._resources = ours.pop_all()
        self._selector = selector
        for reader in self._readers.values():
            selector.register(reader, selectors.EVENT_READ, self)

    @property
    def has_ended(self) -> bool:
        """The pipe alone does not tell, since a process that the function forked may hold it open."""
        return self._child.poll() is not None

    def send(self, request: object) -> None:
        """Call it only when the worker has nothing to do but read. Its death is noticed elsewhere."""
        rest = memoryview(pickle.dumps(request))
        with suppress(BrokenPipeError):
            while rest:
                rest = rest[self._requests.write(rest) :]

    def receive(self) -> list[Answer]:
        unread, answers, start = self._unread, [], 0
        unread += self._read("answers")
        while (body := start + program.HEADER.size) <= len(unread):
            kind, length = program.HEADER.unpack_from(unread, start)
            if body + length > len(unread):
                break
            start = body + length
            answers.append((kind, bytes(unread[body:start])))
        del unread[:start]
        self._relay(whole_lines=True)
        return answers

    def dismiss(self) -> None:
        """An idle worker then exits in the ordinary way, which flushes the files that it has open."""
        self._requests.close()

    def kill(self, deadline: float = 0) -> list[Answer]:
        """End it, unless it exits by the monotonic `deadline`, and all that it started.

        Returns its last answers.
        """
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(max(deadline - time.monotonic(), 0))
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._child.kill()
        self._child.wait()
        with self._resources:
            answers = self.receive()
            self._relay(whole_lines=False)
            for reader in self._readers.values():
                self._selector.unregister(reader)
        return answers

    def describe_end(self) -> str:
        code = self._child.returncode
        return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"

    def _read(self, name: str) -> bytes:
        if name not in self._readers:
            return b""
        try:
            data = os.read(self._readers[name], _READ_BYTES)
        except BlockingIOError:
            return b""
        if not data:
            self._selector.unregister(self._readers.pop(name))
        return data

    def _relay(self, *, whole_lines: bool) -> None:
        for name, unshown in self._unshown.items():
            unshown += self._read(name)
            end = len(unshown)
            if whole_lines and end < _READ_BYTES:
                end = max(unshown.rfind(b"\n"), unshown.rfind(b"\r")) + 1
            if end:
                self._show(name, unshown[:end].decode(errors="replace"))
                del unshown[:end]


def _environment() -> dict[str, str]:
    """A worker needs cloudpickle before it is told the caller's path."""
    home = os.path.dirname(sys.modules["cloudpickle"].__path__[0])
    if home in site.getsitepackages():
        return dict(os.environ)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home]))}
