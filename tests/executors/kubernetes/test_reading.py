import math
from datetime import datetime

import pytest

from arraynode.core.jobs import Stage, Verdict
from arraynode.executors.kubernetes import log_marks
from arraynode.executors.kubernetes.reading import CANNOT_RUN, read_pod
from arraynode.executors.kubernetes.template import COPILOT, PRIMARY_ANNOTATION, read_template, set_command
from tests.kube.api_server import CAPTURED, captured_pod

QUEUED, UNSCHEDULABLE, STARTING, RUNNING, ENDED = Stage
SUCCESS = (Verdict.COMMITTED, "")
EVICTED = (Verdict.SYSTEM, "evicted")
DELETED = (Verdict.SYSTEM, "its pod was deleted")
PREEMPTED = (Verdict.SYSTEM, "preempted")
OUT_OF_MEMORY = (Verdict.USER, "out of memory")

# The stage; then the verdict and cause, or what it waits for.
PODS = {
    "container-creating-missing-configmap": (STARTING, ""),
    "create-container-config-error": (
        STARTING,
        'the container primary cannot be set up: secret "missing" not found',
    ),
    "deadline-exceeded": (ENDED, (Verdict.USER, "timed out")),
    "deleted-while-running": (ENDED, DELETED),
    "err-image-never-pull": (STARTING, "the image localhost/absent:test cannot be pulled"),
    "err-image-pull": (STARTING, "the image 127.0.0.1:1/x cannot be pulled"),
    "evicted-by-api-exit-0": (ENDED, EVICTED),
    "evicted-by-api-terminating": (RUNNING, EVICTED),
    "evicted-by-api": (ENDED, EVICTED),
    "evicted-emptydir-size-limit": (ENDED, EVICTED),
    "exit-1-termination-message": (ENDED, (Verdict.USER, "exit code 1")),
    "exit-1": (ENDED, (Verdict.USER, "exit code 1")),
    "image-pull-back-off": (STARTING, "the image 127.0.0.1:1/x cannot be pulled"),
    "init-failed": (ENDED, (Verdict.USER, "exit code 3 in container downloader")),
    "invalid-image-name": (STARTING, (Verdict.FATAL, "the image name localhost/UPPER::x is invalid")),
    "oom-killed-child-exit-0": (ENDED, OUT_OF_MEMORY),
    "oom-killed": (ENDED, OUT_OF_MEMORY),
    "pending-just-created": (QUEUED, ""),
    "pod-initializing-init-running": (STARTING, ""),
    "pod-initializing-missing-configmap": (STARTING, ""),
    "preempted-terminating": (RUNNING, PREEMPTED),
    "preempted": (ENDED, PREEMPTED),
    "primary-done-native-sidecar-crash-looping": (ENDED, SUCCESS),
    "primary-done-native-sidecar-done": (ENDED, SUCCESS),
    "primary-done-native-sidecar-exit-1": (ENDED, SUCCESS),
    "primary-done-native-sidecar-killed": (ENDED, SUCCESS),
    "primary-done-plain-sidecar-exit-1": (ENDED, (Verdict.USER, "exit code 1 in container uploader")),
    "primary-done-plain-sidecar-running": (RUNNING, ""),
    "rejected-out-of-cpu": (ENDED, (Verdict.SYSTEM, "its node gave it up (OutOfcpu)")),
    "running": (RUNNING, ""),
    "scheduling-gated": (QUEUED, "not scheduled: Scheduling is blocked due to non-empty scheduling gates"),
    "start-error": (ENDED, (Verdict.FATAL, CANNOT_RUN)),
    "succeeded": (ENDED, SUCCESS),
    "terminating": (RUNNING, DELETED),
    "unschedulable-insufficient-cpu": (
        UNSCHEDULABLE,
        "not scheduled: 0/1 nodes are available: 1 Insufficient cpu",
    ),
    "unschedulable-node-selector": (
        UNSCHEDULABLE,
        "not scheduled: 0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector",
    ),
}


def summary(pod):
    state = read_pod(pod).state
    return state.stage, (state.ending.verdict, state.ending.cause) if state.ending else state.waiting


@pytest.mark.parametrize("name", sorted(path.stem for path in (CAPTURED / "pods").iterdir()))
def test_each_captured_pod_is_read_and_left_unchanged(name):
    pod = captured_pod(name)
    assert summary(pod) == PODS[name]
    assert pod == captured_pod(name)


@pytest.mark.parametrize(("name", "stage"), [("exit-1", ENDED), ("running", RUNNING)])
def test_a_sidecar_has_no_say_once_a_primary_container_is_named(name, stage):
    pod = captured_pod(f"primary-done-plain-sidecar-{name}")
    pod["metadata"]["annotations"] = {PRIMARY_ANNOTATION: "primary"}
    pod["status"]["containerStatuses"].reverse()
    assert summary(pod) == (stage, SUCCESS)


def test_an_exit_is_not_believed_before_the_kubelet_has_had_its_say():
    pod = captured_pod("succeeded")
    pod["status"]["phase"] = "Running"
    assert summary(pod) == (RUNNING, "")
    assert read_pod(pod).state.since == math.inf


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("exit-1-termination-message", "exit code 1 (Error).\nboom"),
        ("evicted-emptydir-size-limit", 'exceeds the limit "1Mi"'),
        ("rejected-out-of-cpu", "didn't have enough resource: cpu"),
        ("start-error", "exec: "),
    ],
)
def test_the_message_has_the_clusters_own_words(name, words):
    assert words in read_pod(captured_pod(name)).state.ending.message


@pytest.mark.parametrize(
    ("name", "container"),
    [("exit-1", "primary"), ("init-failed", "downloader"), ("start-error", ""), ("err-image-pull", "")],
)
def test_the_log_is_that_of_the_container_that_tells_why(name, container):
    assert read_pod(captured_pod(name)).log_container == container


@pytest.mark.parametrize("name", ["unschedulable-node-selector", "pod-initializing-init-running", "running"])
def test_a_stage_counts_from_the_end_of_the_second_that_the_pod_names(name):
    pod, began = captured_pod(name), "2030-01-01T00:00:07Z"
    if name == "running":
        pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"] = began
    else:
        (scheduled,) = (each for each in pod["status"]["conditions"] if each["type"] == "PodScheduled")
        scheduled["lastTransitionTime"] = began
    assert read_pod(pod).state.since == datetime.fromisoformat("2030-01-01T00:00:08Z").timestamp()


RUNS = {"running": {"startedAt": "2030-01-01T00:00:00Z"}}


def ended(code, reason="Error", message=""):
    times = dict.fromkeys(("startedAt", "finishedAt"), "2030-01-01T00:00:00Z")
    return {"terminated": {"exitCode": code, "reason": reason, "message": message, **times}}


@pytest.mark.parametrize(
    ("task", "copilot", "expected"),
    [
        (RUNS, {"waiting": {"reason": "ErrImagePull"}}, (STARTING, "the image pilot cannot be pulled")),
        (ended(0), RUNS, (RUNNING, "")),
        (ended(137, "OOMKilled"), RUNS, (RUNNING, "")),
        (ended(137, "OOMKilled"), ended(1), (ENDED, OUT_OF_MEMORY)),
        (
            ended(128, "StartError"),
            RUNS,
            (RUNNING, (Verdict.SYSTEM, "the container primary could not start")),
        ),
        (ended(143), ended(2, message="no such bucket\ndetail"), (ENDED, (Verdict.FATAL, "no such bucket"))),
        (RUNS, ended(3, message="upload failed\ndetail"), (RUNNING, (Verdict.SYSTEM, "upload failed"))),
        (ended(143), ended(4, message="timed out\ndetail"), (ENDED, (Verdict.USER, "timed out"))),
        (ended(143), ended(137, "OOMKilled"), (ENDED, (Verdict.SYSTEM, "the copilot failed: out of memory"))),
        (
            ended(143),
            ended(1, message="Traceback"),
            (ENDED, (Verdict.SYSTEM, "the copilot failed: exit code 1")),
        ),
    ],
)
def test_whichever_of_the_task_and_its_copilot_failed_first_is_blamed(task, copilot, expected):
    pod = captured_pod("running")
    pod["spec"]["containers"].insert(0, {"name": COPILOT, "image": "pilot"})
    states = {COPILOT: copilot, "primary": task}
    pod["status"]["containerStatuses"] = [{"name": name, "state": states[name]} for name in states]
    if "terminated" in task and "terminated" in copilot:
        pod["status"]["phase"] = "Failed"
    assert summary(pod) == expected


def test_a_pod_is_timed_by_its_tasks_container_once_that_has_run():
    pod = captured_pod("succeeded")
    end = pod["status"]["containerStatuses"][0]["state"]["terminated"]
    end.update(startedAt="1970-01-02T00:00:00Z", finishedAt="1970-01-02T00:01:05Z")
    assert read_pod(pod).state.ending.span == (86_400, 65, None, None)
    running, never_ran = (read_pod(captured_pod(name)).state.ending for name in ("running", "start-error"))
    assert (running, never_ran.span) == (None, None)


@pytest.mark.parametrize("is_listed", [True, False], ids=["now", "first release"])
@pytest.mark.parametrize(("name", "stage"), [("exit-1", ENDED), ("running", RUNNING)])
def test_an_injected_container_has_no_say(name, stage, is_listed):
    pod = captured_pod(f"primary-done-plain-sidecar-{name}")
    if is_listed:
        pod["metadata"]["annotations"] = {"arraynode.dev/containers": "primary"}
    for container in pod["spec"]["containers"]:
        if is_listed or container["name"] == "primary":
            container["env"] = [{"name": "ARRAYNODE_INDEX", "value": "0"}]
    assert summary(pod) == (stage, SUCCESS)


def test_an_injected_init_container_that_fails_is_a_system_failure():
    pod = captured_pod("init-failed")
    pod["metadata"]["annotations"] = {"arraynode.dev/containers": "primary"}
    assert summary(pod) == (ENDED, (Verdict.SYSTEM, "the injected container downloader failed"))


def test_no_pod_of_a_sound_node_is_lost_unless_it_is_being_deleted():
    for pod in map(captured_pod, PODS):
        assert bool(read_pod(pod).state.lost) == ("deletionTimestamp" in pod["metadata"])


NO_SH = ended(128, "StartError", 'exec: "/bin/sh": stat /bin/sh: no such file or directory')


@pytest.mark.parametrize(
    ("program", "state", "expected"),
    [
        ("work", NO_SH, (Verdict.FATAL, log_marks.NO_SHELL)),
        ("/bin/sh", NO_SH, (Verdict.FATAL, CANNOT_RUN)),
        (
            "work",
            ended(1, message=f"more\n{log_marks.CUT_SHORT}\nmore"),
            (Verdict.USER, "it left a process that was still writing"),
        ),
    ],
)
def test_a_log_that_cannot_be_proved_whole_is_a_failure_of_its_own(program, state, expected):
    set_command((made := read_template(None)).task, [program])
    log_marks.add_marks(made, "p", None, is_retry=False)
    pod = captured_pod("exit-1")
    pod["metadata"]["annotations"] = made.annotations
    pod["status"]["containerStatuses"][0]["state"] = state
    assert summary(pod) == (ENDED, expected)
