"""The executor that a plan asks for."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from attrs import evolve

from arraynode.executors import Executor
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.executors.local import LocalExecutor
from arraynode.hosting.folder import STORE, RunFolder
from arraynode.hosting.plan import Plan

if TYPE_CHECKING:
    from arraynode.executors.kubernetes import KubernetesExecutor


def open_executor(folder: RunFolder, on_change: Callable[[str], None]) -> AbstractContextManager[Executor]:
    plan = folder.plan
    if plan.cluster is not None:
        return _kubernetes(plan, on_change)
    if plan.agents is not None:
        return _agents(plan.agents, plan.cwd, on_change)
    return LocalExecutor(
        processes=plan.spec.parallelism,
        cwd=plan.cwd,
        work_dir=folder.work_dir,
        env=plan.env,
        on_change=on_change,
    )


@contextmanager
def _agents(path: str, cwd: str, on_change: Callable[[str], None]) -> Iterator[Executor]:
    with AgentRegistry(path) as registry:
        from arraynode.executors.agents.executor import AgentExecutor

        with AgentExecutor(registry, on_change=on_change, cwd=cwd) as executor:
            yield executor


def placed(plan: Plan, path: Path) -> Plan:
    """Refuse a map of pods that cannot run, and settle its context and namespace.

    The kubeconfig's current ones may change while pods run, so those that the folder has come first.
    """
    plan = _with_defaults(plan, *_place_in(path))
    with _kubernetes(plan) as executor:
        plan = _with_defaults(plan, plan.context or executor.context, executor.namespace)
        executor.check(plan.spec)
    return plan


def _place_in(path: Path) -> tuple[str | None, str | None]:
    with suppress(ValueError):  # Set-up names the damage.
        if (path / STORE).is_file():
            with RunFolder(path) as folder:
                return folder.plan.context, folder.plan.namespace
    return None, None


def _with_defaults(plan: Plan, context: str | None, namespace: str | None) -> Plan:
    if plan.cluster is None or plan.spec.pod is None:
        return plan
    return evolve(
        plan,
        cluster=evolve(plan.cluster, context=plan.context or context),
        spec=evolve(plan.spec, pod=evolve(plan.spec.pod, namespace=plan.namespace or namespace)),
    )


def _kubernetes(plan: Plan, on_change: Callable[[str], None] | None = None) -> "KubernetesExecutor":
    from arraynode.executors.kubernetes import KubernetesExecutor

    return KubernetesExecutor(
        namespace=plan.namespace,
        context=plan.context,
        spot_tolerations=plan.cluster.spot_tolerations if plan.cluster else (),
        spot_node_selector=plan.cluster.spot_node_selector if plan.cluster else None,
        on_change=on_change,
    )
