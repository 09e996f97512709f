"""The runner's end of the process that starts its tasks. `launcher_program` is the other end."""

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from copilot.job import launcher_program, orphans
from copilot.job.failures import TAIL_BYTES, Failure
from copilot.job.launcher_program import NUMBER
from copilot.limits import capacity

Environment = dict[bytes, bytes]

_MOST_DEATHS = 3


class LauncherEnded(Exception):
    """The launcher ended before it had started the task. The next `start` makes a new launcher."""


class Launcher:
    """When it is closed, or this process dies, nothing that it started is left. For one thread at a time."""

    def __init__(self) -> None:
        self.mark = os.urandom(8).hex()
        """Goes into the mark of each of its tasks."""
        self._shared_env: Environment | None
        """The last that was sent."""
        self._deaths = 0
        self._open()

    def start(
        self,
        argv: Sequence[str],
        program: str,
        shared_env: Environment,
        own_env: Environment,
        cwd: str,
        streams: Sequence[int],
    ) -> int:
        """Return a descriptor for `read_pid` and then `read_exit_code`, which the caller closes.

        Raise Failure if one launcher after another has ended without starting a task.
        """
        command = list(map(os.fsencode, argv)), os.fsencode(program), os.fsencode(cwd)
        if self._process.poll() is not None:
            self._replace()
        new_shared_env = None if shared_env is self._shared_env else shared_env
        request = marshal.dumps((new_shared_env, own_env, *command, *capacity.descriptor_limits()))
        reports, theirs = os.pipe()
        try:
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._socket, [NUMBER.pack(len(request))], [*streams, theirs])
                self._socket.sendall(request)
        except BaseException:
            os.close(reports)
            raise
        finally:
            os.close(theirs)
        self._shared_env = shared_env
        return reports

    def note_started(self) -> None:
        """Tell the launcher that a task has started, which shows that it works."""
        self._deaths = 0

    def close(self) -> None:
        # A process that this one has forked may hold the socket too, so closing it would not hang up.
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._process.wait():
            orphans.end_orphans(self.mark, [])
        self._stderr.close()

    def _replace(self) -> None:
        # The read must not block, since a process that this one has forked may hold the pipe open.
        os.set_blocking(self._stderr.fileno(), False)
        said = (self._stderr.read() or b"")[-TAIL_BYTES:].decode(errors="replace").strip()
        ending = f"{sys.executable} ended with {self._process.returncode}"
        self.close()
        self._open()
        self._deaths += 1
        if self._deaths >= _MOST_DEATHS:
            self._deaths = 0
            raise Failure("fatal", "the process that starts tasks keeps ending", f"{ending}\n{said}".strip())

    def _open(self) -> None:
        self._shared_env = None
        self._socket, theirs = socket.socketpair()
        program = [sys.executable, "-I", "-S", launcher_program.__file__, str(theirs.fileno())]
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(self._socket)
            self._process = subprocess.Popen(
                [*program, sys.executable, "-P", orphans.__file__, self.mark],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                # If this map is a task of another, a resume of the outer map must spare our launcher.
                env={name: value for name, value in os.environ.items() if name != orphans.MARK},
            )
            on_error.pop_all()
        assert self._process.stderr is not None
        self._stderr = self._process.stderr


def read_exit_code(reports: int) -> int:
    """A task whose launcher was killed counts as killed with it."""
    report = os.read(reports, NUMBER.size)
    return int(NUMBER.unpack(report)[0]) if report else -signal.SIGKILL


def read_pid(reports: int) -> int:
    """Raises OSError, ValueError or LauncherEnded if the task could not be started."""
    if not (report := os.read(reports, NUMBER.size)):
        raise LauncherEnded
    if pid := NUMBER.unpack(report)[0]:
        return int(pid)
    with open(reports, "rb", closefd=False) as rest:
        why = marshal.loads(rest.read())
    raise ValueError(why) if isinstance(why, str) else OSError(why[0], why[1], why[2] and os.fsdecode(why[2]))
