"""The races and refusals that a real cluster cannot be made to show on demand."""

import hashlib
import math
import threading
import uuid
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArrayNode, ArraySpec, MapPhase, Status, Task
from arraynode.core.jobs import COMMITTED, STOPPED, VANISHED, Attempt, Job, Outcome, Stage, Verdict
from arraynode.core.pod import PodOptions
from arraynode.executors.kubernetes import KubernetesExecutor, backend
from arraynode.executors.kubernetes.manifest import Defaults, build_pod
from arraynode.executors.kubernetes.names import MAP_LABEL, TIMEOUT_ANNOTATION, pod_name
from arraynode.executors.kubernetes.template import COPILOT, PRIMARY_ANNOTATION
from arraynode.executors.table import actions
from arraynode.kube.client import Client
from arraynode.storage.records.archive import Archive
from copilot import storage
from copilot.formats.checksums import checksum_of
from copilot.formats.records import Commit
from copilot.limits import refusals
from tests.executors.one_job import BATCH, JOB, OneJob
from tests.kube.api_server import HANG_UP, PASS, captured_error, forbidden
from tests.storage.driving import stage
from tests.waiting import until


class Bench(OneJob):
    def __init__(self, api, folder):
        self.api, self.executor, self.woken = api, None, []
        task = Task(command=["echo", "{{n}}"], inputs={"n": "int"})
        self.spec = ArraySpec(name="m", task=task, items={"n": range(20)}, output_prefix=str(folder / "run"))
        stage(self.spec)
        self.spec = evolve(self.spec, items=None, pod=PodOptions(image="busybox"))
        self.name = pod_name(self.spec, JOB.key)
        self.archive = Archive(self.spec.output_prefix, writable=True)

    def open(self):
        if self.executor:
            self.executor.close()
        self.executor = KubernetesExecutor(kubeconfig=self.api.kubeconfig, on_change=self.woken.append)
        return self.executor

    def start(self):
        self.open()
        until(lambda: self.seen.ready)
        return self.executor

    def launch(self, *statuses):
        self.start().launch(self.spec, JOB, inherited=False)
        until(lambda: self.name in self.api.pods)
        for status in statuses:
            self.api.become(self.name, status)

    def plant(self, job=JOB):
        self.api.add(build_pod(self.spec, job, Defaults(), {"n": 0}))

    def log(self, stream="stdout"):
        return b"".join(self.archive.log(0, 0, stream))

    def run_map(self):
        node, status = ArrayNode(self.spec, executor=self.open()), Status.initial(self.spec)

        def is_done():
            nonlocal status
            status = node.reconcile(status).status
            return status.done

        until(is_done)
        return status


class Gate:
    """Holds back the answer to a request that has taken effect."""

    def __init__(self):
        self.opened = threading.Event()

    def __call__(self, handle):
        answer = handle()
        self.opened.wait(60)
        return answer


@pytest.fixture
def bench(api, tmp_path, monkeypatch):
    monkeypatch.setattr(actions, "FOLLOW_SECONDS", 0.02)
    monkeypatch.setattr(backend.PodBackend, "poll_seconds", 0.05)
    bench = Bench(api, tmp_path)
    yield bench
    bench.executor.close()
    bench.archive.close()


def test_a_success_is_stored_before_it_is_reported_and_its_pod_stays_until_released(api, bench):
    api.log = b"x" * 200_000
    bench.launch("running", "succeeded")
    assert bench.outcomes() == {0: COMMITTED}
    assert (bench.archive.record(0, 0), bench.log(), list(api.pods)) == (Commit({}), api.log, [bench.name])
    assert bench.archive.record(0, 0).files == {"stdout.log": checksum_of([api.log])}
    bench.executor.release(bench.spec, JOB.key)
    until(lambda: not bench.executor._maps)
    assert (api.pods, bench.seen.jobs, set(bench.woken)) == ({}, {}, {"m"})
    assert [each["verb"] for each in api.requests if each["verb"] != "watch"] == [
        "list",
        "create",
        "log",
        "delete",
    ]


def test_a_failure_is_recorded_with_the_end_of_its_log(bench):
    bench.launch("exit-1")
    assert bench.outcomes() == {0: Outcome(Verdict.USER, "exit code 1")}
    assert bench.archive.record(0, 0).message.endswith("The log ends with:\nthe log")


def test_it_is_not_ready_before_the_first_list_and_wakes_the_map_when_it_is(api, bench):
    api.always["list"] = (503, {})
    bench.executor = KubernetesExecutor(kubeconfig=api.kubeconfig, on_change=bench.woken.append)
    until(lambda: bench.seen.blocked == "the Kubernetes API server is out of reach" and len(api.requests) > 1)
    assert not bench.seen.ready
    assert not bench.executor.is_watching
    bench.woken.clear()
    api.always.clear()
    until(lambda: bench.woken)
    assert bench.seen.ready
    assert bench.executor.is_watching


@pytest.mark.parametrize("call", ["stop", "release"])
def test_a_job_that_is_given_up_during_its_create_is_listed_until_its_pod_is_gone(api, bench, call):
    api.faults["create"] = [gate := Gate()]
    bench.start()
    until(lambda: api.watches)
    api.muted = True
    bench.executor.launch(bench.spec, JOB, inherited=False)
    until(lambda: api.pods)
    getattr(bench.executor, call)(bench.spec, JOB if call == "stop" else JOB.key)
    assert bench.report.stage is Stage.QUEUED
    api.muted = False
    gate.opened.set()
    until(lambda: all(report.stage is Stage.ENDED for report in bench.seen.jobs.values()))
    assert api.pods == {}


def test_a_create_with_no_answer_adopts_the_pod_that_it_made(api, bench):
    api.faults["create"] = [lambda handle: (handle(), HANG_UP)[1]]
    bench.start()
    until(lambda: api.watches)
    api.muted = True
    bench.executor.launch(bench.spec, JOB, inherited=False)
    until(lambda: api.asked("get"))
    api.muted = False
    api.become(bench.name, "succeeded")
    assert (bench.outcomes(), len(api.asked("create"))) == ({0: COMMITTED}, 2)


def test_a_create_with_no_answer_is_awaited_after_a_release(api, bench):
    api.always["create"] = HANG_UP
    bench.start().launch(bench.spec, JOB, inherited=False)
    until(lambda: bench.seen.blocked)
    bench.executor.release(bench.spec, JOB.key)
    polls = bench.executor._polls_begun
    until(lambda: bench.executor._polls_begun > polls + 2)
    assert list(bench.seen.jobs) == [JOB.key]
    bench.plant()
    until(lambda: not bench.seen.jobs)
    assert api.pods == {}


def test_a_create_with_no_answer_is_forgotten_once_it_cannot_take_effect(api, bench, monkeypatch):
    monkeypatch.setattr(backend, "MAY_APPEAR_SECONDS", 0.2)
    api.always["create"] = HANG_UP
    bench.start().launch(bench.spec, JOB, inherited=False)
    until(lambda: api.asked("create"))
    bench.executor.stop(bench.spec, JOB)
    assert bench.outcomes() == {}


@pytest.mark.parametrize("answered", [True, False])
def test_a_pod_that_came_and_went_unseen_has_vanished(api, bench, answered):
    api.faults["create"] = [PASS if answered else (gate := Gate())]
    bench.start()
    until(lambda: api.watches)
    api.muted = True
    bench.executor.launch(bench.spec, JOB, inherited=False)
    until(lambda: api.pods)
    api.remove(bench.name)
    api.compact()
    until(lambda: len(api.watches) > 2)
    if not answered:
        gate.opened.set()
    assert (bench.outcomes(), len(api.asked("create"))) == ({0: VANISHED}, 1)


def test_a_pod_that_is_newer_than_a_list_has_not_vanished(api, bench):
    api.faults["list"] = [PASS, gate := Gate()]
    bench.start()
    until(lambda: api.watches)
    api.compact()
    until(lambda: len(api.asked("list")) == 2)
    api.faults["create"] = [created := Gate()]
    bench.executor.launch(bench.spec, JOB, inherited=False)
    created.opened.set()
    until(lambda: api.pods)
    gate.opened.set()
    until(lambda: len(api.watches) > 2)
    api.become(bench.name, "succeeded")
    assert bench.outcomes() == {0: COMMITTED}


def test_a_strangers_pod_of_the_same_name_is_neither_adopted_nor_deleted(api, bench):
    api.add({"metadata": {"name": bench.name}})
    bench.launch()
    assert bench.outcomes() == {0: Outcome(Verdict.SYSTEM, "its pod's name is taken")}
    bench.executor.release(bench.spec, JOB.key)
    until(lambda: not bench.seen.jobs)
    assert list(api.pods) == [bench.name]


def test_a_pod_that_appears_after_its_job_was_stopped_is_removed(api, bench):
    bench.start().stop(bench.spec, JOB)
    assert bench.outcomes() == {}
    bench.plant()
    until(lambda: not api.pods)
    assert bench.outcomes() == {0: STOPPED}


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [
        (captured_error("403-quota-exceeded"), "the quota quota of namespace demo is used up"),
        ((429, {}, {"Retry-After": "1"}), "the Kubernetes API server asks for fewer requests"),
    ],
)
def test_a_passing_refusal_blocks_the_map_and_spends_nothing(api, bench, refusal, reason):
    api.always["create"], executor = refusal, bench.start()
    for index in range(20):
        executor.launch(bench.spec, Job((Attempt(index, 0),)), inherited=False)
    until(lambda: bench.seen.blocked == reason)
    assert {report.stage for report in bench.seen.jobs.values()} == {Stage.QUEUED}
    api.always.clear()
    until(lambda: len(api.pods) == 20 and not bench.seen.blocked)


@pytest.mark.parametrize(
    ("verb", "refusal", "cause", "creates"),
    [
        ("create", captured_error("403-rbac"), "no permission to create pods", 1),
        ("list", forbidden("list"), "no permission to list pods", 0),
        ("list", (401, {}), "does not accept the credentials", 0),
        ("list", (403, {"message": 'User "system:anonymous" cannot list'}), "log in again", 0),
        ("watch", forbidden("watch"), "no permission to watch pods", 20),
    ],
)
def test_a_missing_permission_fails_the_map_at_once(api, bench, monkeypatch, verb, refusal, cause, creates):
    monkeypatch.setattr(actions, "REPEAT_SECONDS", 0.05)
    api.always[verb], bench.spec = refusal, evolve(bench.spec, keep_going=True)
    status = bench.run_map()
    assert (status.phase, api.pods) == (MapPhase.FAILED, {})
    assert cause in status.reason
    assert len(api.asked("create")) <= creates


def test_a_copilot_that_is_too_old_fails_the_map_at_once_and_is_named(api, bench):
    """The sample is what the copilot of release 0aaa3b5 says to a plan of version 2."""
    said = (Path(__file__).parents[2] / "samples/pod-plan/v1-copilot-given-v2.txt").read_text()
    began = {"startedAt": "2026-01-01T00:00:00Z"}
    states = {"task": {"running": began}, COPILOT: {"terminated": began | {"exitCode": 2, "message": said}}}

    def give_up(create):
        code, pod = create()
        status = {"phase": "Running", "containerStatuses": [{"name": n, "state": states[n]} for n in states]}
        api._emit("MODIFIED", pod | {"metadata": dict(pod["metadata"]), "status": status})
        return code, pod

    api.always["create"] = give_up
    bench.spec = ArraySpec(
        name="m",
        task=Task(command=["true"], inputs={"n": "int"}, outputs={"y": "int"}),
        items={"n": range(5)},
        output_prefix=f"memory://{uuid.uuid4().hex}/run",
        pod=PodOptions(image="busybox", copilot_image="copilot:old"),
        parallelism=1,
        retries=3,
        keep_going=True,
    )
    status = bench.run_map()
    assert (status.phase, len(api.asked("create")), api.pods) == (MapPhase.FAILED, 1, {})
    assert "the copilot's image is too old: build it again" in status.reason


def test_a_denial_just_after_a_restart_is_waited_out_but_not_for_ever(api, bench, monkeypatch):
    monkeypatch.setattr(actions, "REPEAT_SECONDS", 0.05)
    bench.launch("running")
    until(lambda: bench.report.stage is Stage.RUNNING)
    api.faults["watch"] = [forbidden("watch")]
    api.send_to_watches(b"")
    until(lambda: len(api.asked("watch")) == 3 and not bench.seen.blocked)
    assert bench.report.current == 0
    monkeypatch.setattr(refusals, "DOUBT_SECONDS", 0)
    api.always["watch"] = forbidden("watch")
    api.send_to_watches(b"")
    assert (bench.outcomes()[0].verdict, api.pods) == (Verdict.FATAL, {})


@pytest.mark.parametrize("refusal", [(401, {}), forbidden("list")])
def test_an_abort_that_cannot_list_the_pods_of_its_map_waits(api, bench, refusal):
    node, status = ArrayNode(bench.spec, executor=bench.start()), Status.initial(bench.spec)

    def after(make_round):
        nonlocal status
        status = make_round(status).status
        return status

    until(lambda: after(node.reconcile) and api.pods)
    api.always["list"] = refusal
    node = ArrayNode(bench.spec, executor=bench.open())
    until(lambda: bench.seen.refused)
    assert [after(node.reconcile).phase for _ in range(3)] == [MapPhase.RUNNING] * 3
    assert not any(after(node.abort).done for _ in range(5))
    assert status.waiting == bench.seen.blocked
    api.always.clear()
    until(lambda: after(node.abort).done)
    assert api.pods == {}


def test_a_refusal_of_the_first_list_is_not_held_against_the_pods_of_the_next(api, bench):
    bench.plant()
    api.always["list"], api.faults["watch"] = (401, {}), [gate := Gate()]
    bench.open()
    until(lambda: bench.seen.refused)
    api.always.clear()
    until(lambda: not bench.seen.refused)
    gate.opened.set()
    api.become(bench.name, "succeeded")
    until(lambda: bench.seen.ready)
    assert bench.outcomes() == {0: COMMITTED}


@pytest.mark.parametrize("verb", ["create", "list"])
def test_a_doubtful_refusal_fails_the_map_once_it_has_lasted(api, bench, monkeypatch, verb):
    monkeypatch.setattr(refusals, "DOUBT_SECONDS", 0.05)
    api.always[verb] = 404, b"<html>"
    assert bench.run_map().reason == "the Kubernetes API server answers 404"
    assert len(api.asked(verb)) > 1


def test_no_permission_to_read_logs_is_fatal(api, bench):
    api.always["log"] = forbidden("get", "pods/log")
    bench.launch("succeeded")
    cause = "no permission to get pods/log in namespace demo: grant it with a Role"
    assert bench.outcomes() == {0: Outcome(Verdict.FATAL, cause)}


def test_a_finished_pod_that_may_not_be_deleted_is_waited_for(api, bench):
    api.always["delete"] = forbidden("delete")
    bench.launch("succeeded")
    bench.outcomes()
    bench.executor.release(bench.spec, JOB.key)
    until(lambda: "no permission to delete pods" in bench.seen.blocked)
    assert bench.seen.jobs
    api.always.clear()
    until(lambda: not bench.seen.jobs)
    assert api.pods == {}


@pytest.mark.parametrize(
    ("pod", "cause"),
    [(PodOptions(), "needs an image"), (PodOptions(image="i", namespace="other"), "watches only demo")],
)
def test_a_map_that_cannot_run_fails_before_any_pod(api, bench, pod, cause):
    bench.spec = evolve(bench.spec, pod=pod)
    assert cause in bench.run_map().subtask(0).cause
    assert not api.asked("create")


def test_storage_out_of_reach_holds_the_report_back(bench, monkeypatch):
    def unavailable(*_):
        raise storage.StorageUnavailable("https://key@host is out of reach")

    with monkeypatch.context() as patch:
        patch.setattr(Archive, "save", unavailable)
        bench.launch("succeeded")
        until(lambda: bench.seen.blocked == "storage is out of reach")
        assert (bench.report.stage, bench.report.current, bench.report.outcomes) == (Stage.RUNNING, None, {})
    assert (bench.outcomes(), bench.seen.blocked) == ({0: COMMITTED}, "")


@pytest.mark.parametrize("code", [404, 500])
def test_a_result_that_the_node_will_not_give_is_waited_for(api, bench, monkeypatch, code):
    monkeypatch.setattr(backend, "LOG_TRIES", 1)
    api.always["log"] = (code, {})
    bench.launch("succeeded")
    until(lambda: len(api.asked("log")) > 1)
    assert bench.seen.blocked == f"the log of pod {bench.name} is out of reach"
    api.always.clear()
    assert (bench.outcomes(), bench.log()) == ({0: COMMITTED}, api.log)


@pytest.mark.parametrize("end", ["timeout", "deletion", "removal", "stop"])
def test_a_result_that_never_comes_is_no_success(api, bench, end):
    api.always["log"] = (500, {})
    bench.spec = evolve(bench.spec, start_timeout_seconds=0.01 if end == "timeout" else None)
    bench.launch("succeeded")
    until(lambda: api.asked("log"))
    if end == "deletion":
        api.remove(bench.name)
    elif end == "removal":
        api.log, api.always = b"unable to retrieve container logs for containerd://1", {}
        api.adds_marks = False
    elif end == "stop":
        bench.executor.stop(bench.spec, JOB)
    assert bench.outcomes() == {0: STOPPED if end == "stop" else Outcome(Verdict.SYSTEM, "its log was lost")}


def test_a_failure_is_recorded_without_a_log_that_the_node_will_not_give(api, bench, monkeypatch):
    monkeypatch.setattr(backend, "LOG_TRIES", 2)
    api.always["log"] = (500, {})
    bench.launch("exit-1")
    assert bench.outcomes() == {0: Outcome(Verdict.USER, "exit code 1")}


@pytest.mark.parametrize(
    ("log", "outcome"),
    [
        ("{begins}1\n2{ends}   ", COMMITTED),
        ("2{ends}", Outcome(Verdict.PERMANENT, "its log was rotated: declare an --output")),
        ("{begins}1\n", Outcome(Verdict.SYSTEM, "the end of its log was lost")),
        ("", Outcome(Verdict.SYSTEM, "the end of its log was lost")),
    ],
)
@pytest.mark.parametrize("command", [["sh", "-c", "work"], ["work"]])
def test_a_log_is_a_result_only_with_both_its_marks(api, bench, log, outcome, command):
    marks = {does: f"arraynode: the log of {bench.name} {does}\n" for does in ("begins", "ends")}
    api.log, api.adds_marks = log.format(**marks).encode(), False
    bench.spec = evolve(bench.spec, task=evolve(bench.spec.task, command=command))
    bench.launch("succeeded")
    assert bench.outcomes() == {0: outcome}
    assert outcome != COMMITTED or bench.log() == b"1\n2"


def test_a_stopped_pod_leaves_its_log_and_no_record(api, bench):
    bench.launch("running")
    until(lambda: bench.report.current == 0)
    bench.executor.stop(bench.spec, JOB)
    assert (bench.outcomes(), bench.log(), bench.archive.record(0, 0)) == ({0: STOPPED}, api.log, None)


def test_a_pod_that_a_sidecar_keeps_alive_is_recorded_and_then_removed(api, bench):
    containers = [{"name": "task"}, {"name": "uploader", "image": "other"}]
    template = {"metadata": {"annotations": {PRIMARY_ANNOTATION: "task"}}, "spec": {"containers": containers}}
    bench.spec = evolve(bench.spec, pod=PodOptions(image="busybox", template=template))
    records = []
    api.faults["delete"] = [lambda handle: (records.append(bench.archive.record(0, 0)), handle())[1]]
    bench.launch("primary-done-plain-sidecar-running")
    assert (bench.outcomes(), records, api.pods) == ({0: COMMITTED}, [Commit({})], {})


def test_a_commit_record_wins_over_the_pods_status(api, bench):
    bench.archive.save(0, 0, None, None, Commit({}))
    bench.launch("evicted-by-api")
    assert bench.outcomes() == {0: COMMITTED}


def test_an_inherited_job_that_had_started_and_has_no_pod_has_vanished(api, bench):
    bench.start().launch(bench.spec, evolve(BATCH, started=True), inherited=True)
    assert (bench.outcomes(), api.asked("create")) == ({0: VANISHED}, [])


def test_a_found_batch_is_followed_and_only_the_item_that_ran_pays_however_often_it_is_judged(api, bench):
    bench.plant(BATCH)
    api.become(bench.name, "running")
    bench.spec = evolve(bench.spec, batch=4)
    bench.start().launch(bench.spec, BATCH, inherited=True)
    until(lambda: bench.report.current == 0)
    bench.archive.save(0, 0, None, None, Commit({}))
    until(lambda: bench.report.current == 1)
    assert bench.report.outcomes == {0: COMMITTED}
    api.become(bench.name, "oom-killed")
    expected = {0: COMMITTED, 1: Outcome(Verdict.USER, "out of memory")}
    assert bench.outcomes() == expected
    bench.start().launch(bench.spec, BATCH, inherited=True)
    assert bench.outcomes() == expected


def test_it_names_the_context_that_it_uses(bench):
    assert (bench.start().context, bench.executor.namespace) == ("test", "demo")


@pytest.mark.parametrize(("timeout", "is_timed"), [(60, False), (90, False), (30, True)])
def test_the_node_times_a_pod_only_under_a_shorter_limit_than_its_copilots(api, bench, timeout, is_timed):
    pod = build_pod(bench.spec, JOB, Defaults(), {"n": 0})
    pod["metadata"]["annotations"][TIMEOUT_ANNOTATION] = "60"
    api.add(pod)
    api.become(bench.name, "running")
    bench.spec = evolve(bench.spec, timeout_seconds=timeout)
    bench.start()
    assert (bench.report.current, math.isfinite(bench.report.since)) == (0, is_timed)


def test_a_template_saved_from_a_batchs_pod_does_not_pass_on_its_attempts(bench):
    saved = build_pod(bench.spec, BATCH, Defaults(), {"n": 0})
    saved["metadata"]["annotations"]["arraynode.dev/attempts"] = "0:0 1:2 3:0"
    bench.spec = evolve(bench.spec, pod=PodOptions(image="busybox", template={"metadata": saved["metadata"]}))
    bench.launch("succeeded")
    bench.outcomes()
    bench.start()
    assert bench.outcomes() == {0: COMMITTED}


def test_a_job_that_is_launched_before_the_first_list_is_created_after_it(api, bench):
    api.faults["list"] = [gate := Gate()]
    bench.executor = KubernetesExecutor(kubeconfig=api.kubeconfig)
    bench.executor.launch(bench.spec, JOB, inherited=False)
    gate.opened.set()
    until(lambda: bench.name in api.pods)


def test_a_final_refusal_is_fatal_and_its_record_has_the_servers_words(api, bench):
    api.always["create"] = _, status = captured_error("422-invalid-pod-name")
    bench.start().launch(bench.spec, JOB, inherited=False)
    assert bench.outcomes() == {0: Outcome(Verdict.FATAL, "the pod is invalid: correct metadata.name")}
    assert bench.archive.record(0, 0).message == status["message"]


@pytest.mark.parametrize(("program", "verdict"), [("echo", Verdict.FATAL), ("tool{{n}}", Verdict.PERMANENT)])
def test_a_missing_program_fails_the_map_only_if_every_item_runs_it(bench, program, verdict):
    bench.spec = evolve(bench.spec, task=evolve(bench.spec.task, command=[program]))
    bench.launch("start-error")
    assert bench.outcomes()[0].verdict is verdict


def test_a_pod_that_ends_and_is_deleted_between_two_polls_keeps_its_ending(api, bench):
    bench.launch("running")
    until(lambda: bench.report.current == 0)
    known = bench.executor._backend._pods
    with bench.executor._lock:
        api.become(bench.name, "exit-1")
        api.remove(bench.name)
        until(lambda: all(pod.is_gone for pod in list(known._pods.values())))
    assert bench.outcomes() == {0: Outcome(Verdict.USER, "exit code 1")}
    until(lambda: not (known._pods or known._unwatched or known._gone_uids))


def plant_with_the_uid_alone(api, bench):
    pod, old_id = build_pod(bench.spec, JOB, Defaults(), {"n": 0}), hashlib.sha256(b"m").hexdigest()[:20]
    pod["metadata"]["name"], pod["metadata"]["labels"][MAP_LABEL] = f"m-{old_id}-0-0", old_id
    api.become(api.add(pod)["metadata"]["name"], "succeeded")


def test_a_new_job_does_not_take_the_result_of_a_pod_that_is_labelled_with_the_uid_alone(api, bench):
    plant_with_the_uid_alone(api, bench)
    bench.launch("exit-1")
    assert bench.outcomes() == {0: Outcome(Verdict.USER, "exit code 1")}


def test_an_inherited_job_adopts_a_pod_that_is_labelled_with_the_uid_alone(api, bench):
    plant_with_the_uid_alone(api, bench)
    bench.start().launch(bench.spec, JOB, inherited=True)
    assert (bench.outcomes(), bench.log(), api.asked("create")) == ({0: COMMITTED}, api.log, [])
    bench.executor.release(bench.spec, JOB.key)
    until(lambda: not api.pods)


def test_a_pod_is_not_that_of_a_map_with_its_uid_and_another_prefix_or_namespace(bench):
    bench.plant()
    executor = bench.start()
    for change in ({"output_prefix": f"{bench.spec.output_prefix}2"}, {"pod": PodOptions(namespace="other")}):
        assert executor.observe(evolve(bench.spec, **change)).jobs == {}
    assert list(bench.seen.jobs) == [JOB.key]


def test_it_uses_a_client_that_it_is_given_and_leaves_it_open(api, bench):
    client, closed = Client(api.kubeconfig), []
    client.close = lambda: closed.append(client)
    bench.executor = KubernetesExecutor(client=client)
    until(lambda: bench.seen.ready)
    bench.executor.close()
    assert (bench.executor.namespace, closed) == ("demo", [])


def test_a_proxys_page_is_not_taken_for_an_items_stdout(api, bench):
    api.faults["log"] = [(200, b"<html>Sign in</html>", {"Content-Type": "text/html"})]
    bench.launch("succeeded")
    assert (bench.outcomes(), bench.log()) == ({0: COMMITTED}, api.log)
