"""A map on pods. The Kubernetes client is imported only when it is used."""

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from attrs import evolve, field, frozen

from arraynode.core.jobs import Attempt, Job
from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.document.changes import overridden
from arraynode.document.pod_template import read_pod_template
from arraynode.executors import Traits
from arraynode.hosting.settings.record import Description, RunSettings
from arraynode.items.sources import Items
from arraynode.storage.inputs.sizes import size_of_first_job
from arraynode.storage.inputs.staging import task_and_prefix

if TYPE_CHECKING:
    from arraynode.executors.kubernetes import KubernetesExecutor


@frozen(kw_only=True)
class PodSettings(RunSettings):
    traits = Traits(name="kubernetes", needs_uploads=True)
    keywords = (*RunSettings.keywords, "pod_template", "context", "spot_node_selector", "spot_tolerations")
    jobs_left = "pods (up to {count:,}) keep running in the namespace {spec.pod.namespace}"
    clock_note = "A pod with no copilot is timed to the whole second."

    context: str | None = None
    """The kubeconfig's context. It is None only where there is no kubeconfig, as in a pod."""
    spot_node_selector: Mapping[str, str] = field(factory=dict)
    spot_tolerations: tuple[Mapping[str, str], ...] = ()

    @classmethod
    def _adapted(cls, spec: ArraySpec, options: dict[str, Any]) -> ArraySpec:
        """Fill in the pod's options. An empty name, as an unset shell variable gives, counts as none."""
        pod = spec.pod or PodOptions()
        if template := options.pop("pod_template", None):
            is_read = isinstance(template, Mapping)
            options["template"] = template if is_read else read_pod_template(os.fspath(template))
        if not (options.get("image") or pod.image or options.get("template") or pod.template):
            raise ValueError("--executor kubernetes needs --image, or a --pod-template that names one")
        fallbacks = {
            "image": pod.image,
            "namespace": pod.namespace,
            "copilot_image": pod.copilot_image or default_copilot_image(),
            "storage_secret": pod.storage_secret or os.environ.get("ARRAYNODE_STORAGE_SECRET") or None,
        }
        options |= {name: options.get(name) or fallback for name, fallback in fallbacks.items()}
        return evolve(spec, pod=pod)

    def open(self, spec: ArraySpec, work_dir: str = "") -> "KubernetesExecutor":
        from arraynode.executors.kubernetes import KubernetesExecutor

        return KubernetesExecutor(
            namespace=namespace_of(spec),
            context=self.context,
            spot_tolerations=self.spot_tolerations,
            spot_node_selector=self.spot_node_selector,
        )

    def settled(self, spec: ArraySpec, earlier: Description | None) -> tuple[ArraySpec, Self]:
        """Store the kubeconfig's current context and namespace, since both may change while pods run."""
        if earlier and isinstance(earlier[1], PodSettings):
            self = evolve(self, context=self.context or earlier[1].context)
            spec = overridden(spec, namespace=namespace_of(spec) or namespace_of(earlier[0]))
        with self.open(spec) as executor:
            executor.check(spec := overridden(spec, namespace=executor.namespace))
            return spec, evolve(self, context=self.context or executor.context)

    def preview(self, spec: ArraySpec, items: Items) -> Iterator[str]:
        from arraynode.executors.kubernetes import manifest
        from arraynode.items.yaml_file import to_yaml

        if not spec.size:
            return
        tolerations: tuple[Any, ...] = self.spot_tolerations
        defaults = manifest.Defaults(spot_tolerations=tolerations, spot_node_selector=self.spot_node_selector)
        manifest.check(spec, defaults)
        attempts = tuple(Attempt(index, 0) for index in range(min(spec.batch_size, spec.size)))
        size = size_of_first_job(spec, items.rows())
        job = Job(attempts, spec.interruptible, is_worker=spec.batch == "auto", size=size)
        constants = task_and_prefix(spec)[0].constants
        row = None if manifest.needs_copilot(spec) else {**constants, **next(items.rows())}
        yield to_yaml([manifest.build_pod(spec, job, defaults, row)])

    def live_log_note(self, spec: ArraySpec, index: int) -> str:
        from arraynode.executors.kubernetes import names

        labels = names.pod_labels(spec, Attempt(index, 0))
        # A batch's pod is labelled with its first item, and a worker's pod with no item.
        wanted = [names.MAP_LABEL, names.INDEX_LABEL] if spec.batch == 1 else [names.MAP_LABEL]
        selector = ",".join(f"{label}={labels[label]}" for label in wanted)
        options = {"context": self.context, "namespace": namespace_of(spec), "selector": selector}
        flags = shlex.join(f"--{name}={value}" for name, value in options.items() if value)
        command = f"kubectl logs {flags} --all-containers --prefix --tail=-1"
        return f"is in a pod, and its log is stored when it ends. Until then: {command}"

    def whereabouts(self, spec: ArraySpec) -> list[str]:
        places = f"its pods in the context {self.context}", f"its pods in the namespace {namespace_of(spec)}"
        return [*super().whereabouts(spec), *places]


def namespace_of(spec: ArraySpec) -> str | None:
    return spec.pod.namespace if spec.pod else None


def default_copilot_image() -> str | None:
    return os.environ.get("ARRAYNODE_COPILOT_IMAGE") or None
