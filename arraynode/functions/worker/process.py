"""One worker process, as its pool sees it. Nothing here waits for the worker, except `kill`."""

import fcntl
import os
import pickle
import selectors
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import cloudpickle

import copilot
from arraynode.functions.worker import program
from arraynode.functions.worker.held_results import SIZE, new_memory, peek
from arraynode.functions.worker.outbox import CALL, NO_CALL, PRINT_MARK
from copilot.formats.calls import Kind, Message, decode, first_length

# The guard leads the worker's process group, and ends the group when the caller's end of its stdin closes.
# Unlike a thread in the worker, the guard acts even if the function never lets go of the interpreter's lock.
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")
# The worker needs these packages before it is told the caller's path.
_HOMES = sorted({os.path.dirname(package.__path__[0]) for package in (copilot, cloudpickle)})
_START = f"import sys; sys.path += {_HOMES!r}; __import__({program.__name__!r}, fromlist='main').main()"
_PIPE_BYTES = 1 << 20
_TAIL_BYTES = 4 << 10


class WorkerProcess:
    def __init__(self, selector: selectors.BaseSelector, env: Mapping[str, str]) -> None:
        self._unread, self._unsent = bytearray(), deque[memoryview]()
        self._prints = {Kind.STDOUT: _Prints(Kind.STDOUT), Kind.STDERR: _Prints(Kind.STDERR)}
        self._readers: dict[Kind, int] = {}
        self._stderr_tail = b""
        with ExitStack() as ours, ExitStack() as theirs:
            writers = {}
            for kind in (Kind.RETURNED, *self._prints):
                reader, writers[kind] = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, writers[kind])
                os.set_blocking(reader, False)
                self._readers[kind] = reader
            requests, writer = os.pipe()
            theirs.callback(os.close, requests)
            os.set_blocking(writer, False)
            self._requests = ours.enter_context(open(writer, "wb", buffering=0))
            for descriptor in (writer, writers[Kind.RETURNED]):
                with suppress(AttributeError, OSError):
                    fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES // 4)
            self._guard = ours.enter_context(subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0))
            self._memory = ours.enter_context(new_memory()[0])
            self._memory.truncate(SIZE)
            passed = requests, writers[Kind.RETURNED], self._memory.fileno()
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            self._child = subprocess.Popen(
                [sys.executable, *flags, "-P", "-c", _START, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=writers[Kind.STDOUT],
                stderr=writers[Kind.STDERR],
                pass_fds=passed,
                process_group=self._guard.pid,
                env=env,
            )
            self._resources = ours.pop_all()
        self._selector, self._awaits_room = selector, False
        for reader in self._readers.values():
            selector.register(reader, selectors.EVENT_READ, self)

    @property
    def has_ended(self) -> bool:
        """Whether the worker has exited. Its pipe does not tell, since a forked child may hold that open."""
        return self._child.poll() is not None

    def send(self, request: object) -> None:
        self._unsent.append(memoryview(pickle.dumps(request)))
        self._write()

    def receive(self) -> list[Message]:
        """Return what the worker has printed, and then its messages."""
        self._write()
        self._unread += self._read(Kind.RETURNED)
        messages: list[Message] = []
        if len(self._unread) >= first_length(self._unread):
            messages, end = decode(bytes(self._unread))
            del self._unread[:end]
        printed = [line for kind, prints in self._prints.items() for line in prints.take(self._read(kind))]
        return printed + messages if printed else messages

    def held_results(self, wanted: range) -> list[Message]:
        return peek(self._memory, wanted)

    def unfinished_lines(self) -> list[Message]:
        return [line for prints in self._prints.values() for line in prints.flush()]

    def dismiss(self, *, interrupts: bool) -> None:
        """Tell the worker to exit as a script does. With `interrupts`, its call first ends as by Ctrl-C."""
        self._unsent.clear()
        self._write()
        if not (interrupts or self._requests.closed):
            self.send(None)  # A child that the caller has forked would keep the pipe open.
        self._requests.close()
        if interrupts:
            self._child.send_signal(signal.SIGHUP)

    def kill(self, wanted: range) -> list[Message]:
        """End the worker and all that it started, and return its last messages."""
        with self._resources:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._child.kill()
            self._child.wait()
            self.dismiss(interrupts=False)
            messages = self.receive() + self.held_results(wanted) + self.unfinished_lines()
            for reader in self._readers.values():
                self._selector.unregister(reader)
        return messages

    def describe_end(self) -> str:
        code = self._child.returncode
        return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"

    def last_words(self) -> str:
        """The end of what the worker has written to stderr."""
        return self._stderr_tail.decode(errors="replace").strip()

    def _write(self) -> None:
        unsent = self._unsent
        try:
            while unsent and (written := self._requests.write(unsent[0])):
                if rest := unsent.popleft()[written:]:
                    unsent.appendleft(rest)
        except BrokenPipeError:
            unsent.clear()
        if unsent and not self._awaits_room:
            self._selector.register(self._requests, selectors.EVENT_WRITE, self)
        elif self._awaits_room and not unsent:
            self._selector.unregister(self._requests)
        self._awaits_room = bool(unsent)

    def _read(self, kind: Kind) -> bytes:
        if kind not in self._readers:
            return b""
        try:
            data = os.read(self._readers[kind], _PIPE_BYTES)
        except BlockingIOError:
            return b""
        if not data:
            self._selector.unregister(self._readers.pop(kind))
        elif kind is Kind.STDERR:
            self._stderr_tail = (self._stderr_tail + data)[-_TAIL_BYTES:]
        return data


class _Prints:
    """One stream of a worker, as whole lines of the calls that printed them."""

    def __init__(self, kind: Kind) -> None:
        self._kind, self._rest = kind, bytearray()
        self._call: tuple[int, ...] = NO_CALL

    def take(self, data: bytes) -> list[Message]:
        """Return the finished lines. No mark is split, as each is one write and a read empties the pipe."""
        if not data:
            return []
        first, *marked = data.split(PRINT_MARK)
        lines: list[Message] = []
        self._rest += first
        for part in marked:
            if len(part) >= CALL.size:
                lines += self.flush()
                self._call, part = CALL.unpack_from(part), part[CALL.size :]
            self._rest += part
        end = max(self._rest.rfind(b"\n"), self._rest.rfind(b"\r")) + 1
        return lines + self.flush(end if len(self._rest) < _PIPE_BYTES else None)

    def flush(self, end: int | None = None) -> list[Message]:
        body = bytes(self._rest[:end])
        del self._rest[:end]
        return [Message(self._kind, self._call[0], self._call[1], body=body)] if body else []
