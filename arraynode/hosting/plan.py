"""What a run folder was asked to do."""

import os
from collections.abc import Mapping, Sequence

from attrs import evolve, field, frozen, validators

from arraynode.core.pod import PodOptions
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.core.upstream import Outputs
from arraynode.storage.results.publish_names import Publication

OTHER_COMMAND, OTHER_IMAGE, OTHER_ENV = "another command", "another image", "another --env"
OTHER_ITEMS = "other items"


@frozen(kw_only=True)
class Cluster:
    """The settings of a Kubernetes executor. The spec has the rest."""

    context: str | None = None
    """None only where there is no kubeconfig, as in a pod."""
    spot_node_selector: Mapping[str, str] = field(factory=dict)
    spot_tolerations: tuple[Mapping[str, str], ...] = ()


@frozen(kw_only=True)
class Slurm:
    """The settings of a Slurm executor. The spec's pod options have the resources and variables."""

    partition: str | None = None
    account: str | None = None
    sbatch: Sequence[str] = ()
    cluster: str = ""
    """Kept, so that a later shell's SLURM_CLUSTERS cannot hide the jobs. Empty: the login node's own."""


@frozen(kw_only=True)
class Upstream:
    """The run whose outputs are the items."""

    folder: str
    uid: str
    outputs: Mapping[str, str]
    """The output that each input takes."""


@frozen(kw_only=True)
class Function:
    """A Python function in place of a task. Its caller holds the code and the items."""

    name: str
    journal: str = ""
    """The name of the map's file of calls, under the output prefix."""
    jobs_root: str | None = None
    """Where an executor's jobs find their calls and leave their answers. None: under the output prefix."""


@frozen
class Launch:
    """How an item's task is started: the part of a map's identity that a retry may change."""

    command: tuple[str, ...]
    images: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)


@frozen(kw_only=True)
class Plan:
    spec: ArraySpec
    """Its parallelism is what the user asked for. A relative output prefix is inside the run folder."""
    items_digest: str
    cwd: str = field(validator=validators.min_len(1))
    """The folder that tasks run in."""
    cluster: Cluster | None = None
    """Set if the tasks are pods."""
    slurm: Slurm | None = None
    agents: str | None = None
    """The path of the agents file, if the tasks are agents' jobs."""
    env: Mapping[str, str] = field(factory=dict, repr=False)
    """Variables that local processes get on top of the runner's own."""
    publication: Publication | None = None
    upstream: Upstream | None = None
    function: Function | None = None
    replaced: Mapping[int, Launch] = field(factory=dict)
    """Each launch that a retry replaced, under the last generation that had it."""

    @property
    def is_listed(self) -> bool:
        """Whether the items were all known at the start. If not, `items_digest` names only their source."""
        return not (self.spec.open or self.upstream)

    @property
    def columns(self) -> dict[str, Outputs] | None:
        """A chained map's items, which `spec` leaves out."""
        if (upstream := self.upstream) is None:
            return None
        size, types = None if self.spec.open else self.spec.size, self.task.inputs
        return {
            name: Outputs(uid=upstream.uid, name=output, type=types[name], size=size, folder=upstream.folder)
            for name, output in upstream.outputs.items()
        }

    @property
    def executor(self) -> str:
        settings = {"kubernetes": self.cluster, "slurm": self.slurm, "agent": self.agents}
        return next((name for name, given in settings.items() if given), "local")

    @property
    def task(self) -> Task:
        """For a function, the task that its readers are shown."""
        if self.function:
            return Task(inputs={"item": "json"}, outputs={"result": "json"})
        if self.spec.task is None:
            raise ValueError("the run's plan has no task")
        return self.spec.task

    @property
    def context(self) -> str | None:
        return self.cluster.context if self.cluster else None

    @property
    def namespace(self) -> str | None:
        return self.spec.pod.namespace if self.spec.pod else None

    @property
    def launch(self) -> Launch:
        pod, options = self.spec.pod, self.spec.pod or self.spec.agent or self
        return Launch(self.task.command, _images(pod) if pod else (), options.env or {})

    def launch_of(self, generation: int) -> Launch:
        return next((each for last, each in self.replaced.items() if generation <= last), self.launch)

    def with_spec(self, spec: ArraySpec, after_generation: int) -> "Plan":
        """The plan once its map's spec has changed. Of pod options, local processes take the variables."""
        plan = evolve(self, spec=evolve(spec, output_prefix=self.spec.output_prefix, items=None))
        if spec.pod and not self.spec.pod:
            plan = evolve(plan, spec=evolve(plan.spec, pod=None), env={**self.env, **spec.pod.env})
        if plan.launch == self.launch:
            return plan
        return evolve(plan, replaced={**self.replaced, after_generation: self.launch})

    def with_retries_of(self, kept: "Plan") -> "Plan":
        """For a repeated `run`. If it asks for a launch that a retry has replaced, the new one stays."""
        plan = evolve(self, replaced=kept.replaced)
        is_alike = (self.executor, self.task.signature) == (kept.executor, kept.task.signature)
        if not (is_alike and self.launch in kept.replaced.values()):
            return plan
        pod, theirs = self.spec.pod, kept.spec.pod
        if pod and theirs:
            pod = evolve(pod, image=theirs.image, env=theirs.env, template=theirs.template)
        if (agent := self.spec.agent) and kept.spec.agent:
            agent = evolve(agent, env=kept.spec.agent.env)
        task = evolve(self.task, command=kept.task.command)
        return evolve(plan, spec=evolve(self.spec, task=task, pod=pod, agent=agent), env=kept.env)

    def difference(self, other: "Plan") -> str | None:
        """Name what makes `other` a different map, if anything does. Policy does not."""
        if self.task.command != other.task.command:
            return OTHER_COMMAND
        if self.task != other.task:
            return "other inputs, constants or outputs"
        if difference := self._executor_difference(other):
            return difference
        if self.env != other.env:
            return OTHER_ENV
        if self.spec.batch != other.spec.batch:
            return "another batch"
        if self.items_digest != other.items_digest:
            return OTHER_ITEMS
        if self.spec.output_prefix != other.spec.output_prefix:
            return "another output prefix"
        if self.cwd != other.cwd and os.path.isdir(self.cwd) and self._reads_files():
            return f"the input files of {self.cwd}"
        return None

    def _executor_difference(self, other: "Plan") -> str | None:
        if self.executor != other.executor:
            return f"the {self.executor} executor"
        if _asked_of_agent(self.spec) != _asked_of_agent(other.spec):
            return "another task type or custom, or another --env"
        ours, theirs = self.spec.pod, other.spec.pod
        if ours is None or theirs is None:
            return None
        if _images(ours) != _images(theirs):
            return OTHER_IMAGE
        if ours.env != theirs.env:
            return OTHER_ENV
        if self.slurm and other.slurm and self.slurm.cluster != other.slurm.cluster:
            return f"its jobs on the Slurm cluster {self.slurm.cluster or 'of the login node'}"
        if self.context != other.context:
            return f"its pods in the context {self.context}"
        if self.namespace != other.namespace:
            return f"its pods in the namespace {self.namespace}"
        return None

    def _reads_files(self) -> bool:
        """If so, the same relative paths may name other files from another folder."""
        return any(kind.has_files for kind in self.task.signature.inputs.values())


def _asked_of_agent(spec: ArraySpec) -> object:
    return spec.agent and evolve(spec.agent, route_timeout_seconds=None)


def _images(pod: PodOptions) -> tuple[str, ...]:
    spec = (pod.template or {}).get("spec") or {}
    containers = [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]
    return tuple(sorted({pod.image, *(container.get("image") or "" for container in containers)} - {""}))
