"""The job table over pods."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from arraynode.executors.backend_executor import BackendExecutor
from arraynode.executors.kubernetes.backend import PodBackend
from arraynode.executors.kubernetes.manifest import Defaults
from arraynode.executors.traits import OnChange
from arraynode.kube.client import Client


class KubernetesExecutor(BackendExecutor):
    """Runs the jobs of any number of maps as pods, and follows them all with one watch.

    The watch covers `namespace`, by default the context's or the pod's own, or with `all_namespaces` the
    whole cluster. `on_change(uid)` is called from the executor's threads. A kubeconfig or context that cannot
    be used raises ValueError. A host that has a `client` passes it in place of the kubeconfig and context,
    and closes the client itself.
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
        on_change: OnChange | None = None,
        client: Client | None = None,
    ) -> None:
        defaults = Defaults(copilot_image, storage_secret, spot_tolerations, dict(spot_node_selector or {}))
        self._client, self._owns_client = client or Client(kubeconfig, context), client is None
        self.namespace = namespace or self._client.namespace
        """Where the pods of a map that names no namespace go."""
        self.context = self._client.context
        """The name of the kubeconfig's context in use. None with a pod's own service account."""
        self._pod_backend = PodBackend(self._client, self.namespace, defaults, all_namespaces=all_namespaces)
        super().__init__(self._pod_backend, on_change=on_change)

    @property
    def is_watching(self) -> bool:
        """Whether the watch of pods is open."""
        return self._pod_backend.is_watching

    def close(self) -> None:
        """Stop watching. Pods run on, for the next executor to adopt."""
        super().close()
        if self._owns_client:
            self._client.close()
