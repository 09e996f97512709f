"""A pod with a copilot: our two containers, and a wrapper round each container that decides."""

from attrs import evolve

from arraynode.core.jobs import Job
from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.executors.kubernetes.names import TIMEOUT_ANNOTATION
from arraynode.executors.kubernetes.template import (
    COPILOT,
    PRIMARY_ANNOTATION,
    SETUP,
    Json,
    Template,
    add_secret,
    literal,
    mount,
    set_command,
)
from copilot.command.placeholders import SLOT
from copilot.pod.launch import BUSYBOX, copilot_command, setup_command, wrapper_command
from copilot.pod.plan import MAX_ATTEMPTS, SHARED_FOLDER, PodPlan

_VOLUME = "arraynode"
_IMAGES_USER = 65532
_DEFAULT_GRACE_SECONDS = 30
_LONGEST_START_SECONDS = 3600
_COPILOT_MEBIBYTES, _MEBIBYTES_A_SLOT = 256, 32
"""Each further slot may hold the parts of an upload in memory."""


def check_for_copilot(pod: Template, spec: ArraySpec) -> None:
    batch = spec.batch
    if batch != "auto" and batch > MAX_ATTEMPTS:
        raise ValueError(f"a pod takes a batch of at most {MAX_ATTEMPTS:,} items, not {batch:,}")
    advice = f"name the task's container in the annotation {PRIMARY_ANNOTATION}"
    for container in pod.companions:
        subject = f"no item may commit before the container {container['name']!r} has succeeded"
        if spec.task and spec.task.function:
            raise ValueError(f"{subject}, which rules out a function: {advice}")
        if batch != 1:
            raise ValueError(f"{subject}, which rules out a batch and workers: use a batch of 1, or {advice}")
        if not container.get("command"):
            raise ValueError(
                f"{subject}, and to see that the pod template must give its command; or {advice}"
            )


def run_with_copilot(
    pod: Template, spec: ArraySpec, task: Task, job: Job, image: str, secret: str | None
) -> None:
    grace = pod.spec.get("terminationGracePeriodSeconds")
    plan = PodPlan(
        prefix=spec.output_prefix or "",
        command=task.command,
        outputs=dict(task.outputs),
        attempts=tuple((index, number) for index, number in job.attempts),
        containers=tuple(each["name"] for each in (pod.task, *pod.companions)),
        # The map's start timeout must fire first, because only the executor knows why a start is late.
        start_seconds=int(spec.start_timeout_seconds or _LONGEST_START_SECONDS) + 60,
        grace_seconds=grace if isinstance(grace, int) else _DEFAULT_GRACE_SECONDS,
        uid=spec.uid,
        follows_success=job.follows_success,
        timeout_seconds=spec.timeout_seconds,
        function=task.digest,
    )
    if job.is_worker:
        plan = _as_worker(plan, pod, spec, job.key.index)
    elif spec.timeout_seconds:
        pod.annotations[TIMEOUT_ANNOTATION] = str(spec.timeout_seconds)
    set_command(pod.task, [])
    for container in (pod.task, *pod.companions):
        wrapper = [literal(word) for word in wrapper_command(plan, container["name"])]
        container["command"] = wrapper + container["command"]
        mount(container, _VOLUME, SHARED_FOLDER)
    mebibytes = _COPILOT_MEBIBYTES + _MEBIBYTES_A_SLOT * (plan.slots - 1)
    copilot = _our_container(pod, COPILOT, image, copilot_command(plan), memory=f"{mebibytes}Mi")
    if secret:
        add_secret(copilot, secret)
    pod.spec["containers"].append(copilot)
    _add_setup(pod, image, setup_command(plan))


def _as_worker(plan: PodPlan, pod: Template, spec: ArraySpec, number: int) -> PodPlan:
    variables, limit = spec.pod.env if spec.pod else {}, pod.spec.get("activeDeadlineSeconds")
    return evolve(
        plan,
        attempts=(),
        timeout_seconds=None,
        worker=number,
        life_seconds=limit if isinstance(limit, int) else None,
        slots=spec.slots or 1,
        slot_variables={name: text for name, text in variables.items() if SLOT in text},
    )


def add_static_shell(pod: Template, image: str) -> str:
    """Give the task the copilot's busybox and no copilot. Returns the path of that busybox."""
    mount(pod.task, _VOLUME, SHARED_FOLDER)
    _add_setup(pod, image, [BUSYBOX, "cp", "-p", BUSYBOX, path := f"{SHARED_FOLDER}/busybox"])
    return path


def _add_setup(pod: Template, image: str, argv: list[str]) -> None:
    setup = _our_container(pod, SETUP, image, argv, memory="64Mi")
    pod.spec.setdefault("volumes", []).append({"name": _VOLUME, "emptyDir": {}})
    pod.spec.setdefault("initContainers", []).insert(0, setup)


def _our_container(pod: Template, name: str, image: str, argv: list[str], *, memory: str) -> Json:
    container = {
        "resources": {"requests": {"cpu": "50m", "memory": memory}, "limits": {"memory": memory}},
        **pod.overrides.get(name, {}),
        "name": name,
        "image": image,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": _security_context(pod, name),
    }
    set_command(container, argv)
    mount(container, _VOLUME, SHARED_FOLDER)
    return container


def _security_context(pod: Template, name: str) -> Json:
    """Name no user without need, since OpenShift admits only the ids that it gives to a namespace."""
    given = pod.overrides.get(name, {}).get("securityContext", {})
    context: Json = {
        "runAsNonRoot": given.get("runAsUser") != 0,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if pod.spec.get("securityContext", {}).get("runAsUser") == 0:
        # A pod is made root for its task's sake. Our containers have no need of that.
        context |= {"runAsUser": _IMAGES_USER, "runAsGroup": _IMAGES_USER}
    return {**context, **given}
