"""The host's end of its worker processes. `copilot/job/lot_worker.py` is the other end."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys

from arraynode.executors.cpus import cpu_count
from copilot.formats.records import ErrorRecord
from copilot.job import failures, orphans
from copilot.job.lots import MemoryAnswer, MemoryCall, SiteRules, Wire
from copilot.limits.capacity import descriptor_limits
from copilot.storage import remote

_MOST_DEATHS = 3
_DESCRIPTORS_A_SLOT = 10
"""A worker's need for each slot: a task's pipes, logs and exit, the slot's pipe and log, and a spawn."""
_SPARE_DESCRIPTORS = 20
_PROGRAM = """import sys
_, mark, limit, *sys.path[:] = sys.argv
from copilot.job.lot_worker import serve
serve(mark, int(limit))"""


class LocalWorker:
    def __init__(self, mark: str) -> None:
        self.mark = mark
        """Text that is part of the mark of each of the worker's tasks, and names its scratch folders."""
        self.is_ready = False
        self.lots: set[int] = set()
        self.sites: dict[int, SiteRules] = {}
        """The rules that the worker was last sent, for each site that it has open."""
        limit = descriptor_limits()[0]
        self.most_slots = max((limit - _SPARE_DESCRIPTORS) // _DESCRIPTORS_A_SLOT, 1)
        self._said = b""
        flags = ["-P", f"-Xutf8={sys.flags.utf8_mode}", *["-B"] * sys.dont_write_bytecode]
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", _PROGRAM, mark, str(limit), *_import_path()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
                # If this map is a task of another, a resume of the outer map must spare our workers.
                env={name: value for name, value in os.environ.items() if name != orphans.MARK},
            )
            on_error.pop_all()
        assert self._process.stderr is not None
        self.stderr, self.wire = self._process.stderr, Wire(ours)
        ours.setblocking(False)
        os.set_blocking(self.stderr.fileno(), False)

    def read_stderr(self) -> None:
        if self.stderr.closed or (data := self.stderr.read()) is None:
            return
        self._said = (self._said + data)[-failures.TAIL_BYTES :]
        if not data:
            self.stderr.close()

    def answer(self, call: MemoryCall) -> None:
        with remote.file_system("memory://") as (files, _):
            try:
                result = getattr(files, call.method)(*call.arguments, **call.keywords)
                if call.method == "info":
                    result = {name: result[name] for name in ("type", "size")}
                answer = MemoryAnswer(result)
            except Exception as error:
                answer = MemoryAnswer(None, error)
        self.wire.send(answer)

    def hang_up(self) -> None:
        # A process that this one has forked may hold the socket too, so closing it would not hang up.
        with contextlib.suppress(OSError), self.wire.socket:
            self.wire.socket.shutdown(socket.SHUT_RDWR)

    def wait(self) -> tuple[int, str]:
        """Return the exit code and the end of the stderr of a worker that was hung up on."""
        exit_code = self._process.wait()
        self.read_stderr()
        self.stderr.close()
        return exit_code, self._said.decode(errors="replace").strip()


def _import_path() -> list[str]:
    """Return a path on which a worker finds the same code that this process runs."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(orphans.__file__)))
    return [*filter(os.path.isabs, sys.path), root]


class LocalWorkers:
    """Up to one worker for each CPU, and more only if a low limit on descriptors needs them."""

    def __init__(self) -> None:
        self.mark = os.urandom(8).hex()
        """A part of every worker's mark, which tells these workers from an earlier executor's."""
        self.live: list[LocalWorker] = []
        self._cpus, self._numbers = cpu_count(), itertools.count()
        self._deaths, self._has_lost_one = 0, False

    def with_room(self) -> LocalWorker:
        """Return the worker for one more lot. Raises OSError if none has room and none can be started."""
        free = [worker for worker in self.live if len(worker.lots) < worker.most_slots]
        best = min(free, key=lambda worker: len(worker.lots), default=None)
        if best and not (best.lots and len(self.live) < self._cpus):
            return best
        try:
            self.live.append(LocalWorker(f"{self.mark}-{next(self._numbers):06}"))
        except OSError:
            if best:
                return best
            raise
        return self.live[-1]

    def note_ready(self, worker: LocalWorker) -> None:
        worker.is_ready, self._deaths = True, 0

    def bury(self, worker: LocalWorker) -> ErrorRecord | None:
        """Forget a worker that has died. Return the failure of the attempts that it ran, if they pay."""
        self.live.remove(worker)
        worker.hang_up()
        exit_code, said = worker.wait()
        story = f"{sys.executable} ended with {exit_code}\n{said}".strip()
        if worker.is_ready:
            self._has_lost_one = True
            cause = failures.of_exit(exit_code, "").record.cause if exit_code < 0 else "its worker ended"
            return ErrorRecord("system", cause, story)
        self._deaths = (self._deaths + 1) % _MOST_DEATHS
        return (
            None
            if self._deaths
            else ErrorRecord("fatal", "the process that starts tasks keeps ending", story)
        )

    def close(self) -> None:
        """Return when no task or daemon is left."""
        for worker in self.live:
            worker.hang_up()
        exit_codes = [worker.wait()[0] for worker in self.live]
        if any(exit_codes) or self._has_lost_one:
            orphans.end_orphans(self.mark, [])
        self.live.clear()
