"""One task's process: its start, its output and its end."""

import errno
import math
import os
import resource
import select
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from copilot.formats.records import Span
from copilot.job import orphans, reaper
from copilot.job.control import JobControl
from copilot.job.logs import Log
from copilot.job.meter import SessionSampler, TaskMeter, peak_at_exit
from copilot.limits.backoff import backoff_seconds

GRACE_SECONDS = 2.0
_SHOW_SECONDS = 0.2
_TICK_SECONDS = 0.5
"""How often a task that has a timeout is looked at. A look that comes far later shows that we were paused."""
_READ_BYTES = 1 << 16
_READS_AFTER_EXIT = 32
_LONGEST_POLL_SECONDS = 3600
_NO_STDIN = os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ


class Process:
    """A task in a session of its own. `sinks` take its stdout and its stderr."""

    def __init__(
        self,
        argv: list[str],
        program: str,
        env: Mapping[bytes, bytes],
        cwd: str,
        sinks: Sequence[Callable[[bytes], None]],
        control: JobControl | None,
    ) -> None:
        if "/" not in program:  # The caller has searched PATH for the program in vain.
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), program)
        self._control = control
        self._pipes: dict[int, Callable[[bytes], None]] = {}
        self.exit_code: int | None = None
        """The task's exit code. A code below 0 is minus the signal that killed the task."""
        ends = []
        try:
            for sink in sinks:
                ours, theirs = os.pipe()
                self._pipes[ours] = sink
                ends.append(theirs)
            with reaper.SPAWNING:
                self.pid = _spawn(argv, program, env, cwd, *ends)
                reaper.TASKS.add(self.pid)
        except BaseException:
            ends += self._pipes
            raise
        finally:
            for end in ends:
                os.close(end)
        self._stdout, self._exit = next(iter(self._pipes)), _exit_descriptor(self.pid)
        self._looks = 0
        self._sampler = SessionSampler(self.pid)
        self._usage: resource.struct_rusage | None = None
        self._poll = select.poll()
        for descriptor in (*self._pipes, control.wake_reader if control else None, self._exit):
            if descriptor is not None:
                self._poll.register(descriptor, select.POLLIN)

    @property
    def descriptors(self) -> Collection[int]:
        """The descriptors that become readable when `follow` has something to take in."""
        return [*self._pipes, *([] if self._exit is None else [self._exit])]

    def follow(self, seconds: float) -> None:
        """Wait at most that long for output, the exit or the control's wake-up, and take it in."""
        must_look = self._exit is None and self.exit_code is None
        self._looks += 1
        longest = (
            backoff_seconds(self._looks, first=0.0005, longest=0.05) if must_look else _LONGEST_POLL_SECONDS
        )
        for descriptor, event in self._poll.poll(max(min(seconds, longest), 0) * 1000):
            if descriptor == self._exit:
                must_look = True
                self._poll.unregister(descriptor)
            elif descriptor in self._pipes:
                self._read(descriptor, event)
            elif self._control:
                self._control.clear_wake()
        if must_look:
            self._reap()

    def meter(self) -> TaskMeter:
        """Return a meter of the session from now on."""
        return TaskMeter(self._sampler.take, len(reaper.TASKS))

    def measured(self, span: Span, meter: TaskMeter) -> Span:
        """Return the span with what the task has used."""
        if not (usage := self._usage):
            return meter.of_command(span, None, None)
        cpu_seconds = usage.ru_utime + usage.ru_stime + sum(self._sampler.strays.values())
        return meter.of_command(span, cpu_seconds, peak_at_exit(usage))

    def terminate(self) -> None:
        """Ask the session to end, and give all of it the grace: a shell dies before its children."""
        deadline = time.monotonic() + GRACE_SECONDS
        orphans.signal_sessions({self.pid}, signal.SIGTERM)
        while (self.exit_code is None or self._pipes) and (left := deadline - time.monotonic()) > 0:
            self.follow(left)
        self.finish()

    def kill(self) -> None:
        """Kill the whole session, and return once it is gone."""
        orphans.kill_sessions({self.pid})

    def may_have_leftovers(self) -> bool:
        """Read what the task printed before its exit, and tell whether a pipe or its group lives on."""
        self.drain()
        return bool(self._pipes) or self._has_group()

    @property
    def is_stdout_open(self) -> bool:
        return self._stdout in self._pipes

    def finish(self) -> None:
        """End all that is left of the session, and read the rest of its output."""
        self.kill()
        self.drain()

    def close(self) -> None:
        if self.exit_code is None:
            self._reap()
            reaper.TASKS.discard(self.pid)
        for pipe in self._pipes:
            os.close(pipe)
        if self._exit is not None:
            os.close(self._exit)

    def _reap(self) -> None:
        # The lock keeps a task that `reaper.end_descendants` killed from being recorded as a failure.
        with reaper.SPAWNING:
            pid, status, usage = os.wait4(self.pid, os.WNOHANG)
        if pid:
            self.exit_code, self._usage = os.waitstatus_to_exitcode(status), usage
            reaper.TASKS.discard(pid)

    def _read(self, pipe: int, event: int) -> None:
        if event & select.POLLIN and (data := os.read(pipe, _READ_BYTES)):
            self._pipes[pipe](data)
        else:
            del self._pipes[pipe]
            self._poll.unregister(pipe)
            os.close(pipe)
            self._looks = 0  # The exit is likely to follow.

    def drain(self) -> None:
        """Read what the pipes hold, and no more: a daemon that left the session may write for ever."""
        for _ in range(_READS_AFTER_EXIT if self._pipes else 0):
            if not (ready := [each for each in self._poll.poll(0) if each[0] in self._pipes]):
                break
            for pipe, event in ready:
                self._read(pipe, event)

    def _has_group(self) -> bool:
        try:
            os.killpg(self.pid, 0)
        except (ProcessLookupError, PermissionError):
            return False
        return True


def follow_in_time(
    follow: Callable[[float], None],
    is_over: Callable[[], bool],
    control: JobControl,
    logs: Sequence[Log],
    show: Callable[[], None],
) -> float:
    """Follow a task until it is over, stopped or late. Return when its time is up, on the monotonic clock."""
    stdout, stderr = logs
    began = shown = now = time.monotonic()
    limit, is_late = control.timeout_seconds() or math.inf, False
    while not (is_over() or control.is_stopped or is_late):
        if (stdout.changed or stderr.changed) and now >= shown + _SHOW_SECONDS:
            show()
            stdout.changed, stderr.changed, shown = False, False, now
        # A task is late only if it is seen to run past its limit: this thread may have been held up.
        is_late = now >= began + (limit := control.timeout_seconds() or math.inf)
        next_show = shown + _SHOW_SECONDS if stdout.changed or stderr.changed else math.inf
        next_tick = min(began + limit, now + _TICK_SECONDS) if limit < math.inf else math.inf
        follow(min(next_tick, next_show) - now)
        before, now = now, time.monotonic()
        if now > next_tick + _TICK_SECONDS:
            # While we are paused, as by Ctrl-Z, a task blocks on its pipes. That time is not its own.
            began += now - before
    return began + limit


def _spawn(
    argv: list[str], program: str, env: Mapping[bytes, bytes], cwd: str, stdout: int, stderr: int
) -> int:
    """Start the task, and return its pid. The caller holds `reaper.SPAWNING`."""
    os.chdir(cwd)
    streams = [(os.POSIX_SPAWN_DUP2, stdout, 1), (os.POSIX_SPAWN_DUP2, stderr, 2), _NO_STDIN]
    try:
        return os.posix_spawn(
            program, argv, env, file_actions=streams, setsid=True, setsigdef=_IGNORED_BY_PYTHON
        )
    except NotImplementedError:
        pass
    # A Python that was built for an old glibc, as conda's are, can start a session only in this slower way.
    task = subprocess.Popen(
        argv,
        executable=program,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    task.returncode = 0  # `Process` collects the exit, so subprocess must not wait for it.
    return task.pid


def _exit_descriptor(pid: int) -> int | None:
    """Return a descriptor that can be read once the process has exited.

    That takes Linux 5.3, and a Python that was built for it. Otherwise this returns None, and the exit is
    polled for.
    """
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None
