"""What the slots of a pod share: the wrappers, and the reason why the copilot gives up."""

import signal
import threading

from copilot.job.control import JobControl
from copilot.pod.channel import Channel
from copilot.pod.plan import TASK_LOST, PodPlan

LAST_WORDS_SECONDS = 5


class GiveUp(Exception):
    """Ends the copilot with attempts unrecorded. The message's first line is a few words that many pods can
    share.
    """

    def __init__(self, exit_code: int, cause: object, detail: object = "") -> None:
        super().__init__(f"{cause}\n{detail}".strip())
        self.exit_code = exit_code


class PodLife:
    def __init__(self, plan: PodPlan) -> None:
        self.plan = plan
        self.channels = [Channel(plan, name) for name in plan.containers]
        self.reason: GiveUp | None = None
        self.begun: set[int | None] = set()
        """The slots whose attempts have started their tasks, and so have something to store."""
        self.memory_kills = 0
        """Rises whenever a slot reports that the task's container lost a process while its task ran."""
        self._job: JobControl | None = None

    def attach(self, job: JobControl) -> None:
        """Have `job` woken when a wrapper comes, and stopped when the copilot gives up."""
        self._job = job
        if self.reason:
            job.stop()
        for channel in self.channels:
            threading.Thread(target=self._watch, args=[channel, job], daemon=True).start()

    def await_wrappers(self, job: JobControl) -> None:
        while not (job.is_stopped or all(channel.has_come for channel in self.channels)):
            job.pause(3600)

    def give_up(self, reason: GiveUp) -> None:
        """Stop the job. If no slot has anything to store, SIGALRM soon ends a download that holds that up.

        The first reason stands. Any thread may call this, and so may a signal handler.
        """
        if not self.reason:
            self.reason = reason
            if not self.begun:
                signal.alarm(LAST_WORDS_SECONDS)
        if self._job:
            self._job.stop()

    def _watch(self, channel: Channel, job: JobControl) -> None:
        self.give_up(GiveUp(TASK_LOST, channel.watch(job.wake)))
