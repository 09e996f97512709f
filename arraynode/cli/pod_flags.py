"""The flags of `run` that are about pods."""

import os
import re
from collections.abc import Sequence

from attrs import asdict, evolve, frozen

from arraynode.cli.spellings import pairs, time_limit
from arraynode.core.pod import PodOptions
from arraynode.hosting.plan import Cluster, Plan

_TAINT = re.compile(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", re.ASCII)


@frozen(kw_only=True)
class PodFlags:
    """Each is named as its flag is."""

    image: str | None
    namespace: str | None
    context: str | None
    cpu: str | None
    memory: str | None
    max_memory: str | None
    gpu: int | None
    env: Sequence[str]
    secret: Sequence[str]
    interruptible: bool
    pod_template: str | None
    copilot_image: str | None
    storage_secret: str | None
    spot_selector: Sequence[str]
    spot_toleration: Sequence[str]
    unschedulable_timeout: str | None
    start_timeout: str | None

    def refuse_any(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and value is not False and value not in ((), []):
                raise ValueError(f"--{name.replace('_', '-')} is for pods: add --executor kubernetes")

    def applied_to(self, plan: Plan) -> Plan:
        """What no flag sets stays as the plan has it."""
        spec = evolve(
            plan.spec,
            pod=self._options(plan.spec.pod or PodOptions()),
            interruptible=self.interruptible or plan.spec.interruptible,
            unschedulable_timeout_seconds=time_limit(
                "--unschedulable-timeout", self.unschedulable_timeout, plan.spec.unschedulable_timeout_seconds
            ),
            start_timeout_seconds=time_limit(
                "--start-timeout", self.start_timeout, plan.spec.start_timeout_seconds
            ),
        )
        cluster = Cluster(
            context=self.context,
            spot_node_selector=pairs("--spot-selector", self.spot_selector, "=", "VALUE"),
            spot_tolerations=tuple(map(toleration_of, self.spot_toleration)),
        )
        return evolve(plan, spec=spec, cluster=cluster)

    def _options(self, base: PodOptions) -> PodOptions:
        from arraynode.document.pod_template import read_pod_template

        if not (self.image or base.image or base.template) and self.pod_template is None:
            raise ValueError("--executor kubernetes needs --image, or a --pod-template that names one")
        resources = {"cpu": self.cpu, "memory": self.memory, "nvidia.com/gpu": self.gpu}
        given = {name: amount for name, amount in resources.items() if amount is not None}
        return PodOptions(
            image=self.image or base.image,
            namespace=self.namespace or base.namespace,
            resources={name: amount for name, amount in {**base.resources, **given}.items() if amount != 0},
            max_memory=base.max_memory if self.max_memory is None else self.max_memory,
            env={**base.env, **pairs("--env", self.env, "=", "VALUE")},
            secrets=(*base.secrets, *self.secret),
            template=base.template if self.pod_template is None else read_pod_template(self.pod_template),
            copilot_image=self.copilot_image
            or base.copilot_image
            or os.environ.get("ARRAYNODE_COPILOT_IMAGE")
            or None,
            storage_secret=self.storage_secret
            or base.storage_secret
            or os.environ.get("ARRAYNODE_STORAGE_SECRET")
            or None,
        )


def toleration_of(text: str) -> dict[str, str]:
    """The toleration of a taint that is spelled as for `kubectl taint`."""
    if not (taint := _TAINT.fullmatch(text)):
        raise ValueError(
            f"--spot-toleration takes KEY[=VALUE][:EFFECT], such as spot=true:NoSchedule, not {text!r:.60}"
        )
    key, value, effect = taint.groups()
    toleration = {
        "key": key,
        "operator": "Exists" if value is None else "Equal",
        "value": value,
        "effect": effect,
    }
    return {name: setting for name, setting in toleration.items() if setting is not None}
