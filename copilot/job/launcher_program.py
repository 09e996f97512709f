"""The parent of a runner's tasks: it starts them, reports their exits, and ends all that is left of them.

On Linux it is a subreaper, so a daemon stays its descendant whatever the daemon does. It has no other
descendants, and it outlives a runner that is killed. It runs as a script, with the standard library alone.

A request is the length of its body, sent with three descriptors: stdout, stderr and a pipe for the reports.
Its body leaves out the environment that tasks share, if that is the last request's. The reports are the
task's pid and then its exit code, or else 0 and then the error.
"""

import contextlib
import ctypes
import errno
import marshal
import os
import resource
import select
import signal
import socket
import struct
import sys

NUMBER = struct.Struct("i")
_PR_SET_CHILD_SUBREAPER = 36


def _catch_signals() -> int:
    """Return a pipe that tells of each. One that is meant for the whole run must leave us to clean up."""
    signals, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    # A handler, unlike SIG_IGN, is not passed on to the tasks. Under nohup, SIGHUP stays ignored.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number is signal.SIGCHLD or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return signals


def _serve(runner: socket.socket, tasks: dict[int, int]) -> None:
    """Until the runner hangs up. `tasks` has each live task's pipe for reports, by pid."""
    signals, news = _catch_signals(), select.poll()
    shared_env: dict[bytes, bytes] = {}
    for descriptor in (signals, runner.fileno()):
        news.register(descriptor, select.POLLIN)
    while True:
        if signals in dict(news.poll()):
            os.read(signals, 4096)
            _reap(tasks)
            continue
        length, descriptors, *_ = socket.recv_fds(runner, NUMBER.size, 3)
        if not length:
            return
        request, size = b"", NUMBER.unpack(length)[0]
        while len(request) < size:
            if not (part := runner.recv(size - len(request))):
                return
            request += part
        *streams, reports = descriptors
        os.set_inheritable(reports, False)
        new_shared_env, own_env, *command = marshal.loads(request)
        shared_env = new_shared_env or shared_env
        try:
            pid = _spawn(streams, shared_env | own_env, *command)
        except (OSError, ValueError) as error:
            why = (error.errno, error.strerror, error.filename) if isinstance(error, OSError) else str(error)
            _report(reports, NUMBER.pack(0) + marshal.dumps(why))
            os.close(reports)
        else:
            tasks[pid] = reports
            _report(reports, NUMBER.pack(pid))


def _spawn(
    streams: list[int],
    env: dict[bytes, bytes],
    argv: list[bytes],
    program: bytes,
    cwd: bytes,
    tasks_limit: int,
    runners_limit: int,
) -> int:
    """The limits are on descriptors."""
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
        os.close(stream)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (tasks_limit, hard))
        os.chdir(cwd)
        if b"/" not in program:  # The runner has searched PATH for it.
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), program)
        return os.posix_spawn(program, argv, env, setsid=True, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (runners_limit, hard))
        os.dup2(0, 1)
        os.dup2(0, 2)


def _reap(tasks: dict[int, int]) -> bool:
    """Report the exits, and tell whether any child is left."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if reports := tasks.pop(ended[0], None):
                _report(reports, NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))
                os.close(reports)
        return True
    return False


def _report(pipe: int, data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, data)


def _main(descriptor: int, end_orphans: list[str]) -> None:
    is_subreaper = sys.platform == "linux" and not ctypes.CDLL(None).prctl(
        _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0
    )
    os.set_inheritable(descriptor, False)
    tasks: dict[int, int] = {}
    try:
        _serve(socket.socket(fileno=descriptor), tasks)
    finally:
        if _reap(tasks) or not is_subreaper:
            os.execv(end_orphans[0], end_orphans)


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2:])
