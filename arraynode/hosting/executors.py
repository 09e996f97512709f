"""The executors that a run folder can name, one row each. A plan's row says what differs among them."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from attrs import evolve, fields_dict, frozen

from arraynode.core.pod import PodOptions
from arraynode.core.spec import MAX_ITEMS, ArraySpec
from arraynode.document.changes import FOR_PODS, changed, overridden
from arraynode.document.command import SHELL_HINT, refuse_line_of_shell
from arraynode.document.pod_template import read_pod_template
from arraynode.executors import Executor
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.executors.local import LocalExecutor
from arraynode.executors.slurm import SlurmExecutor, cluster_of
from arraynode.hosting import dry_run
from arraynode.hosting.plan import Cluster, Plan, Slurm
from arraynode.items.sources import Items

if TYPE_CHECKING:
    from arraynode.executors.kubernetes import KubernetesExecutor

FOR_SLURM = ("cpu", "memory", "max_memory", "gpu", "env", "partition", "account", "sbatch")


@frozen(kw_only=True)
class ExecutorKind:
    """What is known of an executor without opening it, which may take a cluster or a file that is gone."""

    open: Callable[[Plan, str], AbstractContextManager[Executor]]
    """Takes the plan, and a folder for scratch files."""
    check: Callable[[Plan], None]
    """Before each run, refuses once what would fail every item."""
    settle: Callable[[Plan, Callable[[], Plan | None]], Plan] = lambda plan, earlier: plan
    """Fills in what a plan leaves to the surroundings. `earlier` gives the plan that the folder has."""
    preview: Callable[[Plan, Items], Iterator[str]] = dry_run.commands
    """Takes a plan whose output prefix is a full path or a URL."""
    changed: Callable[..., ArraySpec] = changed
    """Lays the keywords of a retry over a spec."""
    starts_slowly: bool = False
    """A job takes seconds to start, so `--batch auto` gives it several items."""
    needs_uploads: bool = True
    has_slots: bool = False
    has_journal: bool = False
    """The records of a task with no outputs are in the journal of a local prefix."""
    jobs_left: str = ""
    """Says where `{count}` jobs of `{plan}` are when their runner has gone. Empty: they end with it."""
    live_log_note: str = ""
    """Says why a running item's log is not in storage yet. Empty: it is."""
    clock_note: str = ""
    """Says how far the times in its records can be trusted."""

    @property
    def outlives_host(self) -> bool:
        return bool(self.jobs_left)


def kind_of(plan: Plan) -> ExecutorKind:
    return _KINDS[plan.executor]


def _open_local(plan: Plan, work_dir: str) -> LocalExecutor:
    # The spec's parallelism is the only bound, so a change of it needs no word to the executor.
    return LocalExecutor(processes=MAX_ITEMS, cwd=plan.cwd, work_dir=work_dir, env=plan.env)


def _check_command_and_cwd(plan: Plan) -> None:
    refuse_line_of_shell(plan.task.command)
    if not os.path.isdir(plan.cwd):
        raise ValueError(f"the tasks ran in {plan.cwd}, which is gone: repeat the `run` from its new place")


def _check_local(plan: Plan) -> None:
    _check_command_and_cwd(plan)
    program = plan.task.command[0]
    if not program or "{{" in program:
        return
    path = os.pathsep.join(
        os.path.join(plan.cwd, entry) for entry in os.get_exec_path({**os.environ, **plan.env})
    )
    if not shutil.which(os.path.join(plan.cwd, program) if os.sep in program else program, path=path):
        hint = SHELL_HINT if " " in program else ""
        raise ValueError(f"the command {program!r} is not found or not executable{hint}")


def _changed_locally(spec: ArraySpec, **changes: Any) -> ArraySpec:
    """A spec has no place for local processes' variables, so they reach the plan as pod options."""
    pod = PodOptions(env=changes.pop("env")) if "env" in changes else spec.pod
    return evolve(changed(spec, **changes), pod=pod)


def on_pods(plan: Plan, flags: dict[str, Any]) -> Plan:
    """The plan under the flags for pods. An empty name, as an unset shell variable gives, counts as none."""
    pod = plan.spec.pod or PodOptions()
    cluster = Cluster(**{name: flags.pop(name) for name in fields_dict(Cluster) if name in flags})
    if template := flags.pop("pod_template", None):
        flags["template"] = (
            template if isinstance(template, Mapping) else read_pod_template(os.fspath(template))
        )
    if not (flags.get("image") or pod.image or flags.get("template") or pod.template):
        raise ValueError("--executor kubernetes needs --image, or a --pod-template that names one")
    fallbacks = {
        "image": pod.image,
        "namespace": pod.namespace,
        "copilot_image": pod.copilot_image or copilot_image_of({}),
        "storage_secret": pod.storage_secret or os.environ.get("ARRAYNODE_STORAGE_SECRET") or None,
    }
    flags |= {name: flags.get(name) or fallback for name, fallback in fallbacks.items()}
    return evolve(plan, spec=overridden(plan.spec, pod=pod, **flags), cluster=cluster)


def copilot_image_of(flags: Mapping[str, Any]) -> str | None:
    return flags.get("copilot_image") or os.environ.get("ARRAYNODE_COPILOT_IMAGE") or None


def _open_kubernetes(plan: Plan, _work_dir: str = "") -> "KubernetesExecutor":
    from arraynode.executors.kubernetes import KubernetesExecutor

    cluster = plan.cluster or Cluster()
    return KubernetesExecutor(
        namespace=plan.namespace,
        context=cluster.context,
        spot_tolerations=cluster.spot_tolerations,
        spot_node_selector=cluster.spot_node_selector,
    )


def _settle_pods(plan: Plan, earlier: Callable[[], Plan | None]) -> Plan:
    """Refuse a map of pods that cannot run, and settle its context and namespace.

    The kubeconfig's current ones may change while pods run, so those that the folder has come first.
    """
    if before := earlier():
        plan = _with_defaults(plan, before.context, before.namespace)
    with _open_kubernetes(plan) as executor:
        plan = _with_defaults(plan, executor.context, executor.namespace)
        executor.check(plan.spec)
    return plan


def _with_defaults(plan: Plan, context: str | None, namespace: str | None) -> Plan:
    cluster, pod = plan.cluster, plan.spec.pod
    return evolve(
        plan,
        cluster=cluster and evolve(cluster, context=plan.context or context),
        spec=evolve(plan.spec, pod=pod and evolve(pod, namespace=plan.namespace or namespace)),
    )


def on_slurm(plan: Plan, flags: dict[str, Any]) -> Plan:
    """The plan under the flags for Slurm. Of a document's pod options, it keeps resources and variables."""
    given = plan.spec.pod or PodOptions()
    pod = PodOptions(resources=given.resources, max_memory=given.max_memory, env=given.env)
    slurm = Slurm(**{name: flags.pop(name) for name in fields_dict(Slurm) if name in flags})
    slurm = evolve(slurm, cluster=cluster_of(slurm.sbatch))
    return evolve(plan, spec=overridden(plan.spec, pod=pod, **flags), slurm=slurm)


def _changed_on_slurm(spec: ArraySpec, **changes: Any) -> ArraySpec:
    if strays := changes.keys() & {*FOR_PODS} - {*FOR_SLURM}:
        raise ValueError(f"{min(strays)} is for pods, and this map runs on Slurm")
    return changed(spec, **changes)


def _open_slurm(plan: Plan, _work_dir: str = "") -> SlurmExecutor:
    slurm = plan.slurm or Slurm()
    sbatch = [*slurm.sbatch, f"--clusters={slurm.cluster}"]
    return SlurmExecutor(cwd=plan.cwd, partition=slurm.partition, account=slurm.account, sbatch=sbatch)


def _check_slurm(plan: Plan) -> None:
    _check_command_and_cwd(plan)
    if not shutil.which("sbatch"):
        raise ValueError("sbatch is not on PATH: run this on a login node of the Slurm cluster")
    with _open_slurm(plan) as executor:
        executor.check(plan.spec)


def _first_script(plan: Plan, _items: Items) -> Iterator[str]:
    refuse_line_of_shell(plan.task.command)
    with _open_slurm(plan) as executor:
        if plan.spec.size:
            yield executor.script(plan.spec)


@contextmanager
def _open_agents(plan: Plan, _work_dir: str) -> Iterator[Executor]:
    with AgentRegistry(str(plan.agents)) as registry:
        from arraynode.executors.agents.executor import AgentExecutor

        with AgentExecutor(registry, cwd=plan.cwd) as executor:
            yield executor


_KINDS = {
    "local": ExecutorKind(
        open=_open_local,
        check=_check_local,
        changed=_changed_locally,
        needs_uploads=False,
        has_slots=True,
        has_journal=True,
    ),
    "kubernetes": ExecutorKind(
        open=_open_kubernetes,
        check=lambda plan: refuse_line_of_shell(plan.task.command),
        settle=_settle_pods,
        preview=dry_run.first_pod,
        starts_slowly=True,
        jobs_left="pods (up to {count:,}) keep running in the namespace {plan.namespace}",
        live_log_note="is in a pod: its log is stored when it ends, and `kubectl logs` has it now",
        clock_note="A pod with no copilot is timed to the whole second.",
    ),
    "slurm": ExecutorKind(
        open=_open_slurm,
        check=_check_slurm,
        preview=_first_script,
        changed=_changed_on_slurm,
        starts_slowly=True,
        needs_uploads=False,
        jobs_left="jobs (up to {count:,}) keep running in Slurm",
    ),
    "agent": ExecutorKind(
        open=_open_agents,
        check=lambda plan: AgentRegistry(str(plan.agents)).close(),
        jobs_left="jobs (up to {count:,}) keep running at their agents",
        clock_note="An agent's job is timed up to the poll that saw it end.",
    ),
}
