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
import fcntl
import marshal
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys

NUMBER = struct.Struct("i")
_PR_SET_CHILD_SUBREAPER = 36
_KEPT_FREE = 16
"""Starting a task takes a pipe while the task's own limit on descriptors holds, so low numbers stay free."""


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
        *streams, received = descriptors
        reports = fcntl.fcntl(received, fcntl.F_DUPFD, _KEPT_FREE)
        os.close(received)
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
    """Start a task, and return its pid. The limits are on descriptors."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (tasks_limit, hard))
        os.chdir(cwd)
        if b"/" not in program:  # The runner has searched PATH for it.
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), program)
        # os.posix_spawn cannot start a session in a Python that was built for an old glibc, as conda's are.
        task = subprocess.Popen(
            argv, executable=program, env=env, stdout=streams[0], stderr=streams[1], start_new_session=True
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (runners_limit, hard))
        for stream in streams:
            os.close(stream)
    task.returncode = 0  # `_reap` collects every exit, so subprocess must not wait for this one.
    return task.pid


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
    tasks: dict[int, int] = {}
    try:
        _serve(socket.socket(fileno=descriptor), tasks)
    finally:
        if _reap(tasks) or not is_subreaper:
            os.execv(end_orphans[0], end_orphans)


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2:])
