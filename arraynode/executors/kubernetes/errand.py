"""What a chore works with. Chores make the requests and storage calls: on a worker, without the lock.

A chore returns a Delay, or the seconds until it is worth doing again, or None. An error counts as a Delay.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from attrs import frozen

from arraynode.core.spec import ArraySpec
from arraynode.executors.kubernetes import names
from arraynode.executors.kubernetes.ledger import Entry, Share
from arraynode.executors.kubernetes.refusals import storage_failure
from arraynode.executors.kubernetes.settings import Settings, pods_path
from arraynode.executors.kubernetes.tracker import Tracker
from arraynode.kube.client import Client

RECHECK_SECONDS = 5.0


@frozen
class Errand:
    client: Client
    tracker: Tracker
    settings: Settings
    spec: ArraySpec
    share: Share
    entry: Entry

    @property
    def prefix(self) -> str:
        """Empty only for a map with no task, which can have no pods."""
        return self.spec.output_prefix or ""

    @property
    def pods(self) -> str:
        return pods_path(self.share.namespace)

    @property
    def path(self) -> str:
        pod = self.entry.pod
        return f"{self.pods}/{pod.name if pod else names.pod_name(self.spec, self.entry.job.key)}"

    @contextmanager
    def failing_on_storage(self) -> Iterator[None]:
        """An error of storage that waiting will not mend ends the job."""
        try:
            yield
        except (OSError, ValueError) as error:
            if not (failure := storage_failure(error, self.prefix)):
                raise
            self.entry.ending = self.entry.ending or failure
