"""The chores that give a job its pod, and never a second one."""

import time

from arraynode.core.jobs import Verdict
from arraynode.executors.kubernetes import manifest, names
from arraynode.executors.kubernetes.endings import VANISHED, Delay, Ending
from arraynode.executors.kubernetes.errand import RECHECK_SECONDS, Errand
from arraynode.executors.kubernetes.refusals import denial_of, read_refusal
from arraynode.executors.kubernetes.roster import with_roster
from arraynode.kube.client import CONNECT_SECONDS, REQUEST_SECONDS, ApiError, Object, Unreachable

_NAME_TAKEN = Ending(Verdict.SYSTEM, "its pod's name is taken", "A pod that is not this map's has its name.")


class Starting(Errand):
    def look_up(self) -> None:
        entry = self.entry
        with self.failing_on_storage():
            outcomes, _ = self.share.evidence.read(self.prefix, entry.job, {})
            if (outcomes or entry.job.started) and entry.pod is None:
                entry.ending = VANISHED
            else:
                entry.may_have_run = False

    def create(self) -> Delay | None:
        entry = self.entry
        if (body := self._build()) is None:
            return None
        try:
            self.tracker.found(self.share, entry, self.client.request("POST", self.pods, body))
        except Unreachable as error:
            if error.sent:
                self._doubt()
            raise
        except ApiError as error:
            if error.reason == "AlreadyExists":
                self._adopt()
                return None
            if isinstance(refusal := read_refusal(error, self.share.namespace), Ending):
                entry.ending = refusal
                return None
            if error.code >= 500 and "failed calling webhook" not in error.message:
                self._doubt()
            return refusal
        return None

    def _build(self) -> Object | None:
        spec, entry = self.spec, self.entry
        if self.share.refusal:
            entry.ending = self.share.refusal
            return None
        try:
            self.settings.check(spec)
        except ValueError as error:
            entry.ending = Ending(Verdict.FATAL, str(error), str(error))
            return None
        row = None
        if not manifest.needs_copilot(spec):
            with self.failing_on_storage():
                row = self.share.evidence.row(self.prefix, entry.job.key.index)
            if row is None:
                return None
        try:
            return with_roster(manifest.build_pod(spec, entry.job, self.settings.defaults, row), entry.job)
        except ValueError as error:
            entry.ending = Ending(Verdict.PERMANENT, "its values cannot be put in a pod", str(error))
            return None

    def _doubt(self) -> None:
        self.entry.may_have_run = True
        self.entry.may_appear_until = time.monotonic() + REQUEST_SECONDS + CONNECT_SECONDS

    def _adopt(self) -> None:
        entry = self.entry
        if entry.pod:
            return
        entry.may_have_run = True
        try:
            pod = self._get()
        except ApiError as error:
            if not (denial := denial_of(error)):
                raise
            entry.ending = denial
            return
        if pod and names.is_ours(pod, self.spec, entry.job.key):
            self.tracker.found(self.share, entry, pod)
        elif pod:
            entry.ending, entry.may_appear_until = _NAME_TAKEN, None

    def _get(self) -> Object | None:
        try:
            return self.client.request("GET", self.path)
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    def verify(self) -> float | None:
        entry, asked_at, known = self.entry, time.monotonic(), self.entry.pod
        # Cleared first: another list may raise the doubt again while this request is out.
        was_unsure, entry.unsure = entry.unsure, False
        try:
            pod = self._get()
        except (ApiError, Unreachable) as error:
            if not (denial := denial_of(error)):
                entry.unsure |= was_unsure
                raise
            entry.ending, entry.may_appear_until = entry.ending or denial, None
            return None
        if known and (pod is None or pod["metadata"]["uid"] != known.uid):
            self.tracker.lost(entry, known.uid)
        elif pod and names.is_ours(pod, self.spec, entry.job.key):
            self.tracker.found(self.share, entry, pod)
        elif not pod and asked_at < (entry.may_appear_until or 0):
            return RECHECK_SECONDS
        entry.may_appear_until = None
        return None
