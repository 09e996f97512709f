"""The chores that see a job through: follow it, keep what its pod knows, judge it and remove the pod."""

import logging
import time

from attrs import evolve

from arraynode.core.jobs import Attempt, Outcome, Verdict
from arraynode.executors.kubernetes.endings import STOPPED, SUCCEEDED, Ending
from arraynode.executors.kubernetes.errand import RECHECK_SECONDS, Errand
from arraynode.executors.kubernetes.evidence import Log
from arraynode.executors.kubernetes.reading import CANNOT_RUN
from arraynode.executors.kubernetes.refusals import denial_of, storage_failure
from arraynode.kube.client import REQUEST_SECONDS, ApiError, Unreachable

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 1.0
_LOG_TRIES = 5
_REMOVED_LOG = "unable to retrieve container logs for "
"""The kubelet's answer, as if it were the log, once it has removed the container."""


class Finishing(Errand):
    def follow(self) -> float:
        entry = self.entry
        with self.failing_on_storage():
            try:
                outcomes, _ = self.share.evidence.read(self.prefix, entry.job, entry.outcomes)
            except OSError:
                # The item that was last seen to run may be long done, so its timeout must not fire.
                entry.current_since = None
                raise
            if entry.current_since is None or len(outcomes) > len(entry.outcomes):
                entry.current_since = time.time() if outcomes or not entry.pod else entry.pod.since
            entry.outcomes = outcomes
        return FOLLOW_SECONDS

    def preserve(self) -> None:
        entry, pod = self.entry, self.entry.pod
        ran_its_course = entry.ending and entry.ending.verdict in (Verdict.COMMITTED, Verdict.USER)
        # With no copilot, only the pod knows how the task ended. But a stop does not wait for storage.
        if pod and not pod.has_copilot and ran_its_course and not entry.stopping:
            self._settle()
        else:
            self._fetch_log()
        entry.preserved = True

    def delete(self) -> float | None:
        entry, pod = self.entry, self.entry.pod
        if pod is None:
            return None
        try:
            self.client.request("DELETE", self.path, {"preconditions": {"uid": pod.uid}})
        except ApiError as error:
            if (denial := self._lasting_denial(error)) and not entry.is_alive:
                log.warning("the pod %s is left behind: %s", pod.name, denial.cause)
            elif error.code not in (404, 409):
                raise
            self.tracker.lost(entry, pod.uid)
            return None
        # The watch will say when it is gone. Asking again serves for when there is no watch.
        return RECHECK_SECONDS

    def judge(self) -> None:
        entry = self.entry
        if entry.ending or entry.may_have_run:
            self._settle()
        entry.drop_log()
        self.tracker.judged(entry)

    def _settle(self) -> None:
        """Records stand. The first attempt without one ended as the job did, if the job ever was."""
        entry, ending, attempts = self.entry, self.entry.ending, self.entry.job.attempts
        outcomes = entry.outcomes
        try:
            outcomes, is_complete = self.share.evidence.read(self.prefix, entry.job, outcomes)
            if ending and not is_complete:
                attempt = attempts[len(outcomes)]
                outcomes[attempt.index] = self._record(attempt, ending)
        except (OSError, ValueError) as error:
            is_fatal = ending and ending.verdict is Verdict.FATAL
            if not (failure := ending if is_fatal else storage_failure(error, self.prefix)):
                raise
            outcomes = outcomes | {attempts[len(outcomes)].index: failure.outcome}
        entry.outcomes = outcomes

    def _record(self, attempt: Attempt, ending: Ending) -> Outcome:
        entry = self.entry
        self._fetch_log()
        has_copilot = bool(entry.pod and entry.pod.has_copilot)
        # A container's times are an attempt's only if it ran nothing else.
        span = entry.pod.span if entry.pod and len(entry.job.attempts) == 1 else None
        ending = evolve(self._explained(ending), span=span)
        return self.share.evidence.write(
            self.prefix, entry.job, attempt, ending, entry.log, has_copilot=has_copilot
        )

    def _explained(self, ending: Ending) -> Ending:
        """The ending, with what reading the pod could not know."""
        entry, task = self.entry, self.spec.task
        if ending is STOPPED:
            return evolve(ending, message=entry.pod.detail if entry.pod else "")
        if self.share.refusal and entry.log_failures:
            return self.share.refusal
        if ending.cause == CANNOT_RUN and task and "{{" in task.command[0]:
            return evolve(ending, verdict=Verdict.PERMANENT)
        if ending is SUCCEEDED and entry.log is None:
            return evolve(ending, message="arraynode: the pod's log could not be fetched")
        return ending

    def _fetch_log(self) -> None:
        """A log that the node will not give is left after a few tries, and holds up no stop."""
        entry, pod = self.entry, self.entry.pod
        if not (pod and pod.log_container) or entry.gone or entry.log_failures >= _LOG_TRIES:
            return
        query = {"container": pod.log_container}
        try:
            with self.client.stream(f"{self.path}/log", query, REQUEST_SECONDS) as stream:
                fetched = Log(stream.chunks())
        except (ApiError, Unreachable) as error:
            code = error.code if isinstance(error, ApiError) else None
            if self.tracker.is_recovering or code in (401, 429):
                raise
            if self._lasting_denial(error) or code in (400, 404) or (entry.is_alive and entry.stopping):
                entry.log_failures = _LOG_TRIES
                return
            entry.log_failures += 1
            raise
        if fetched.tail().startswith(_REMOVED_LOG):
            fetched.close()
        else:
            entry.drop_log()
            entry.log = fetched

    def _lasting_denial(self, error: Exception) -> Ending | None:
        """A permission that is missing for one pod is missing for the map."""
        denial = None if self.tracker.is_recovering else denial_of(error)
        self.share.refusal = self.share.refusal or denial
        return denial
