"""The executor's face. Its methods only read and mark the ledger; workers and the watch do the rest."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from arraynode.core.jobs import Attempt, Job, Observation
from arraynode.core.spec import ArraySpec
from arraynode.executors.kubernetes import manifest, names
from arraynode.executors.kubernetes.endings import Delay
from arraynode.executors.kubernetes.finishing import Finishing
from arraynode.executors.kubernetes.ledger import Chore, Entry, Share
from arraynode.executors.kubernetes.settings import Settings
from arraynode.executors.kubernetes.starting import Starting
from arraynode.executors.kubernetes.tracker import Tracker
from arraynode.kube.client import Client
from arraynode.kube.watch import Watch


class KubernetesExecutor:
    """Runs the jobs of any number of maps as pods, and follows them all with one watch.

    It watches `namespace`, which defaults to the context's or the pod's own, or with `all_namespaces` the
    whole cluster. `on_change(uid)` is called from the executor's threads. A kubeconfig or context that
    cannot be used raises ValueError.
    """

    def __init__(
        self,
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        copilot_image: str | None = None,
        storage_secret: str | None = None,
        spot_tolerations: Sequence[Mapping[str, Any]] = (),
        spot_node_selector: Mapping[str, str] | None = None,
        on_change: Callable[[str], None] | None = None,
    ) -> None:
        tolerations: tuple[Any, ...] = tuple(spot_tolerations)
        defaults = manifest.Defaults(
            copilot_image=copilot_image,
            storage_secret=storage_secret,
            spot_tolerations=tolerations,
            spot_node_selector=dict(spot_node_selector or {}),
        )
        self._client = Client(kubeconfig, context)
        self.namespace = namespace or self._client.namespace
        """Where the pods of a map that names no namespace go."""
        self.context = self._client.context
        """The name of the kubeconfig's context in use. None with a pod's own service account."""
        self._settings = Settings(self.namespace, all_namespaces, defaults)
        self._tracker = Tracker(self._run_chore, on_change or (lambda uid: None))
        self._watch = Watch(
            self._client, self._settings.watched_path, self._tracker, label_selector=names.MAP_LABEL
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop watching. Pods run on, for the next executor to adopt."""
        self._watch.close()
        self._tracker.close()
        self._client.close()

    def check(self, spec: ArraySpec) -> None:
        """Raise ValueError if the map cannot run here."""
        self._settings.check(spec)

    def observe(self, spec: ArraySpec) -> Observation:
        tracker = self._tracker
        with tracker.lock:
            share = self._share(spec)
            ready = tracker.has_listed or tracker.denial is not None
            trouble = "" if tracker.denial else tracker.trouble
            if trouble or not ready:
                tracker.awaiting_watch.add(spec.uid)
            jobs = {key: entry.report_under(spec.timeout_seconds) for key, entry in share.entries.items()}
            return Observation(jobs, ready=ready, blocked=trouble or share.blocked)

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        with self._tracker.lock:
            share = self._share(spec)
            if job.key not in share.entries:
                self._enter(share, Entry(job, may_have_run=inherited))

    def stop(self, spec: ArraySpec, job: Job) -> None:
        with self._tracker.lock:
            share = self._share(spec)
            entry = share.entries.get(job.key) or Entry(job, may_have_run=True)
            entry.stopping = True
            self._enter(share, entry)

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        with self._tracker.lock:
            share = self._share(spec)
            if entry := share.entries.get(key):
                entry.released = True
                self._tracker.advance(share, entry)

    def _share(self, spec: ArraySpec) -> Share:
        """The map's share, or an empty one that is not kept until it has a job."""
        key = self._settings.namespace_of(spec), names.map_id(spec.uid)
        share = self._tracker.shares.get(key) or Share(*key)
        was_unclaimed, share.spec = share.spec is None, spec
        if was_unclaimed:
            for entry in list(share.entries.values()):
                self._tracker.advance(share, entry)
        return share

    def _enter(self, share: Share, entry: Entry) -> None:
        self._tracker.shares[share.namespace, share.map_id] = share
        share.entries[entry.job.key] = entry
        self._tracker.advance(share, entry)

    def _run_chore(self, chore: Chore, spec: ArraySpec, share: Share, entry: Entry) -> Delay | float | None:
        parts = self._client, self._tracker, self._settings, spec, share, entry
        starting, finishing = Starting(*parts), Finishing(*parts)
        chores: dict[Chore, Callable[[], Delay | float | None]] = {
            Chore.LOOK_UP: starting.look_up,
            Chore.CREATE: starting.create,
            Chore.VERIFY: starting.verify,
            Chore.FOLLOW: finishing.follow,
            Chore.PRESERVE: finishing.preserve,
            Chore.DELETE: finishing.delete,
            Chore.JUDGE: finishing.judge,
        }
        return chores[chore]()
