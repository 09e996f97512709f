"""An attempt's commands, one in each container that decides, from their order to the wrappers' reports."""

import math
import os
import select
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from copilot.formats.records import Span
from copilot.job.control import JobControl, Stopped
from copilot.job.meter import TaskMeter
from copilot.job.resident import Sinks
from copilot.pod.channel import Channel, SlotReport, WrapperLost
from copilot.pod.plan import TASK_LOST
from copilot.pod.pod import GiveUp, PodLife
from copilot.pod.workspace import STREAMS, Workspace

# A wrapper takes 3 s to see that a leftover is idle.
_LINGER_SECONDS = 7
_KILL_SECONDS = 3
_SHORTEST_SAMPLED_SECONDS = 0.25
"""No exit tells a peak here, and the few samples of a quicker task could be far below its peak."""
_READ_BYTES = 1 << 16
_READS_AFTER_EXIT = 32
_LONGEST_POLL_SECONDS = 3600


class WrappedTask:
    def __init__(
        self, pod: PodLife, control: JobControl, space: Workspace, sinks: Mapping[str, Sinks]
    ) -> None:
        """`sinks` take the stdout and the stderr of each container."""
        self._pod, self._control, self._space, self._sinks = pod, control, space, sinks
        self._slot, self._began = control.slot or 0, time.monotonic()
        self._lingers_until = 0.0
        self._failure: tuple[str, SlotReport] | None = None
        self._running = {channel.reports[self._slot]: channel for channel in pod.channels}
        self._is_slot_lost = False
        self._pipes: dict[int, tuple[Channel, int]] = {}
        self._poll = select.poll()
        self._meter = self.meter()
        self.has_ended = False
        """Whether the commands are known to have ended, with all that they left in their sessions."""
        self.is_quiet = False
        """Whether the commands have ended, and no daemon holds their stdout or stderr."""

    def run(self) -> tuple[str, SlotReport] | None:
        """Return the first container that failed, with its report. Raises Stopped, or TimeoutError."""
        try:
            self.start()
            while self._running and not (self._failure or self._is_in_a_hurry()):
                self._follow(min(self._deadline(), time.monotonic() + self._meter.look()))
            failure, is_late = self._failure, bool(self._running) and not self._failure
        finally:
            try:
                self._end()
            finally:
                self.close()
        if self._control.is_stopped:
            raise Stopped
        if is_late:
            raise TimeoutError
        return failure

    def meter(self) -> TaskMeter:
        """Return a meter of the command in the task's own container, from now on."""
        return TaskMeter(partial(self._pod.channels[0].sample, self._slot, object()), self._pod.plan.slots)

    def measured(self, span: Span) -> Span:
        """Return the span with what the task has used."""
        if span.seconds < _SHORTEST_SAMPLED_SECONDS:
            return span
        self._meter.sample()
        return self._meter.of_command(span, self._pod.channels[0].cpu_seconds(self._slot), None)

    def start(self) -> None:
        for channel in self._pod.channels:
            for stream, name in enumerate(STREAMS):
                pipe = os.open(self._space.pipe(channel.container, name), os.O_RDONLY | os.O_NONBLOCK)
                self._pipes[pipe] = channel, stream
            channel.order(self._slot, self._space.folder)
        for descriptor in (*self._pipes, *self._running, self._control.wake_reader):
            self._poll.register(descriptor, select.POLLIN)

    def drain(self) -> None:
        """Read what the pipes hold, and no more: a daemon that left the session may write for ever."""
        for pipe in list(self._pipes):
            with suppress(BlockingIOError):
                for _ in range(_READS_AFTER_EXIT):
                    if pipe in self._pipes:
                        self._read(pipe)

    def close(self) -> None:
        # A report that is still to come would be taken for that of the slot's next attempt.
        for channel in self._running.values():
            self._lose(WrapperLost(channel.container, "could not stop its task"))
        for pipe in self._pipes:
            os.close(pipe)

    def _end(self) -> None:
        """Stop the commands that still run, and read the rest of the output."""
        for mark, seconds in (("stop", self._pod.plan.grace_seconds), ("kill", _KILL_SECONDS)):
            if self._running:
                self._space.mark(mark)
                for channel in self._running.values():
                    channel.nudge()
                self._follow_for(seconds, lambda: bool(self._running))
        if self._is_slot_lost:
            # A slot that was killed sends no report, so only the end of the output shows that the task has
            # ended.
            self._follow_for(_KILL_SECONDS, lambda: bool(self._pipes))
        self.drain()
        self.has_ended = not (self._running or (self._is_slot_lost and self._pipes))
        self.is_quiet = self.has_ended and not self._pipes

    def _follow_for(self, seconds: float, goes_on: Callable[[], bool]) -> None:
        end = time.monotonic() + seconds
        while goes_on() and time.monotonic() < end:
            self._follow(end)

    def _follow(self, end: float) -> None:
        """Wait until `end` at most for output, a report or the control's wake-up, and take it in."""
        seconds = max(min(end - time.monotonic(), _LONGEST_POLL_SECONDS), 0)
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor in self._pipes:
                with suppress(BlockingIOError):
                    self._read(descriptor)
            elif descriptor in self._running:
                self._receive(descriptor)
            else:
                self._control.clear_wake()

    def _deadline(self) -> float:
        return max(self._began + (self._control.timeout_seconds() or math.inf), self._lingers_until)

    def _is_in_a_hurry(self) -> bool:
        return self._control.is_stopped or time.monotonic() >= self._deadline()

    def _read(self, pipe: int) -> None:
        channel, stream = self._pipes[pipe]
        if data := os.read(pipe, _READ_BYTES):
            self._sinks[channel.container][stream](data)
            channel.show(stream, data, self._is_in_a_hurry)
        else:
            del self._pipes[pipe]
            self._poll.unregister(pipe)
            os.close(pipe)

    def _receive(self, pipe: int) -> None:
        channel = self._running[pipe]
        try:
            report = channel.receive(self._slot)
        except WrapperLost as loss:
            self._is_slot_lost = True
            self._lose(loss)
        else:
            if report.how == "lingers":
                # An idle server must not make a punctual task late.
                self._lingers_until = time.monotonic() + _LINGER_SECONDS
                return
            if report.how == "stopped":
                self._lose(WrapperLost(channel.container))
            elif report != ("exited", 0):
                self._failure = self._failure or (channel.container, report)
        del self._running[pipe]
        self._poll.unregister(pipe)

    def _lose(self, loss: WrapperLost) -> None:
        self._pod.give_up(GiveUp(TASK_LOST, loss))
