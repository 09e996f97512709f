"""What the slots of a pod share: the wrappers, and the reason why the copilot gives up."""

import signal
import threading
import time
from collections.abc import Callable

from copilot.job.control import JobControl
from copilot.pod.channel import Channel
from copilot.pod.plan import TASK_LOST, TRANSFER_FAILED, PodPlan
from copilot.storage import StorageUnavailable

_LAST_WORDS_SECONDS = 5


class GiveUp(Exception):
    """Ends the copilot with attempts unrecorded. The first line is a few words that many pods can share."""

    def __init__(self, exit_code: int, cause: object, detail: object = "") -> None:
        super().__init__(f"{cause}\n{detail}".strip())
        self.exit_code = exit_code


class PodLife:
    def __init__(self, plan: PodPlan) -> None:
        self.plan = plan
        self.reason: GiveUp | None = None
        self.channels = [Channel(plan, name) for name in plan.containers]
        self.controls = [PodControl(self, slot) for slot in range(plan.slots)]
        self.on_give_up: Callable[[], None] = lambda: None

    def watch_wrappers(self) -> None:
        for channel in self.channels:
            threading.Thread(target=self._watch, args=[channel], daemon=True).start()

    def give_up(self, reason: GiveUp) -> None:
        """Stop every slot, and have SIGALRM end a transfer that outlasts the stop.

        The first reason stands. Any thread may call this, and so may a signal handler.
        """
        if not self.reason:
            self.reason = reason
            has_begun = any(control.has_begun for control in self.controls)
            signal.alarm(self.plan.grace_seconds * has_begun + _LAST_WORDS_SECONDS)
        for control in self.controls:
            control.stop()
        self.on_give_up()

    def _watch(self, channel: Channel) -> None:
        self.give_up(GiveUp(TASK_LOST, channel.watch(self._wake_slots)))

    def _wake_slots(self) -> None:
        for control in self.controls:
            control.wake()


class PodControl(JobControl):
    slot: int

    def __init__(self, pod: PodLife, slot: int) -> None:
        super().__init__()
        self._pod, self.slot = pod, slot
        self.has_begun = False
        """Whether the slot's attempt has started its task, and so has something to store."""
        self._outage_began, self._furthest = 0.0, 0

    def timeout_seconds(self) -> float | None:
        return self._pod.plan.timeout_seconds

    def await_start(self) -> None:
        while not (self.is_stopped or all(channel.has_come for channel in self._pod.channels)):
            self.pause(3600)

    def wait_out(self, error: OSError, tries: int, *, stoppable: bool = True) -> None:
        """Give up on storage that has been out of reach for too long, with no progress."""
        if isinstance(error, StorageUnavailable):
            if tries == 1 or error.bytes_moved > self._furthest:
                self._outage_began, self._furthest = time.monotonic(), error.bytes_moved
            if time.monotonic() - self._outage_began >= self._pod.plan.storage_seconds:
                self.stop(abandon=True)
                self._pod.give_up(GiveUp(TRANSFER_FAILED, error.reason, error))
            else:
                print(f"waiting for storage: {error}", flush=True)
        super().wait_out(error, tries, stoppable=stoppable)
