"""The agent executor against flytekit's real connector services."""

import gc
import json
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import pytest
from attrs import evolve
from flyteidl.admin import agent_pb2
from flyteidl.core.execution_pb2 import TaskExecution
from flyteidl.core.literals_pb2 import LiteralMap
from flyteidl.core.tasks_pb2 import TaskTemplate

import arraynode
from arraynode import AgentExecutor, AgentOptions, AgentRegistry, ArrayNode, ArraySpec, Status, Task
from arraynode.core.jobs import Attempt
from arraynode.executors.agents import answers
from arraynode.executors.agents.calls import AgentCalls
from arraynode.executors.agents.handles import Handle, read_handle
from arraynode.executors.agents.job import AgentJob, MapInputs
from arraynode.storage.results.flyte_literals import to_literal
from arraynode.testing import ExecutorContract
from copilot.formats.types import parse_type
from copilot.limits import refusals
from tests.executors.agents.connectors import Calculator, Resource, Warehouse, agents_file, running, squared
from tests.executors.agents.servers import ConnectorServer, services
from tests.flyte import tasks
from tests.flyte.serialising import spec_of
from tests.storage.driving import stage
from tests.waiting import until


def make_spec(folder, size=1, name="squares", outputs=None, command=(), **options):
    outputs = {"square": "int"} if outputs is None else outputs
    return ArraySpec(
        name=name,
        task=Task(command=command, inputs={"item": "int"}, outputs=outputs),
        items={"item": list(range(size))},
        output_prefix=str(folder / name),
        **{"agent": AgentOptions("square"), "system_retries": 0, "keep_going": True, **options},
    )


class Host:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.executor, self.skipped_seconds = None, 0

    def server(self, *connectors, **options):
        server = ConnectorServer(*connectors, **options)
        self.stack.callback(server.stop)
        return server

    def connect(self, *servers, **options):
        self.registry = self.stack.enter_context(AgentRegistry(agents_file(self.folder, *servers, **options)))

    def serve(self, connector, **options):
        self.connect(self.server(connector).start(), **options)
        return connector

    def begin(self, size=1, **options):
        self.spec = make_spec(self.folder, size, **options)
        self.status = Status.initial(self.spec)
        self.restart()

    def restart(self):
        if self.executor:
            self.executor.close()
        self.executor = self.stack.enter_context(AgentExecutor(self.registry))
        self.node = ArrayNode(self.spec, executor=self.executor, clock=self.clock)

    def clock(self):
        return time.time() + self.skipped_seconds

    def run_until(self, condition):
        def step():
            self.status = self.node.reconcile(self.status).status
            self.skipped_seconds += any(each.phase.label == "retrying" for each in self.status.subtasks())
            return condition()

        until(step)

    def run_until_running(self, index=0):
        self.run_until(lambda: self.status.subtask(index).phase.label == "running")

    def finish(self):
        self.run_until(lambda: self.status.done)
        return [result.error or result.outputs for result in self.node.results(self.status)]

    def run(self, size=1, **options):
        self.begin(size, **options)
        return self.finish()

    def abort(self):
        self.status = self.node.abort(self.status).status


@pytest.fixture
def host(tmp_path):
    with ExitStack() as stack:
        yield Host(tmp_path, stack)


def squares(size):
    return [{"square": item**2} for item in range(size)]


def literal_map(**typed):
    return LiteralMap(literals={name: to_literal(v, parse_type(kind)) for name, (v, kind) in typed.items()})


def leaving(**typed):
    """An answer that leaves its outputs in outputs.pb."""

    def answer(job):
        Path(job.prefix, "outputs.pb").write_bytes(literal_map(**typed).SerializeToString())
        return Resource(TaskExecution.SUCCEEDED)

    return answer


def test_a_stream_and_a_chain_run_over_agents(host, tmp_path):
    host.serve(Warehouse())
    first = make_spec(tmp_path, name="first")
    first = evolve(first, items=({"item": item} for item in range(3)), open=True, size=0)
    with AgentExecutor(host.registry) as executor, arraynode.Host(executor) as maps:
        items = {"item": maps.submit(first).outputs("square")}
        second = maps.submit(evolve(make_spec(tmp_path), items=items, open=True, size=0))
        assert second.wait(timeout=30).phase.name == "SUCCEEDED"
        assert list(second.outputs("square")) == [0, 1, 16]


class TestContract(ExecutorContract):
    @pytest.fixture(autouse=True)
    def _serve(self, host):
        def answer(job):
            fate = job.template.custom["fates"][job.item]
            failed = Resource(TaskExecution.RETRYABLE_FAILED)
            return {"succeed": squared(job), "fail": failed, "hang": running(job)}[fate]

        self.host, self.warehouse, self.count = host, host.serve(Warehouse(answer)), 0
        self.executor = host.stack.enter_context(AgentExecutor(host.registry))
        yield
        assert self.warehouse.live == []

    def spec(self, fates):
        self.count += 1
        agent = AgentOptions("square", custom={"fates": list(fates)})
        stage(spec := make_spec(self.host.folder, len(fates), f"map{self.count}", agent=agent))
        return spec

    def wait(self):
        time.sleep(0.01)
        self.host.skipped_seconds += 1

    def clock(self):
        return self.host.clock()

    def restart(self):
        self.executor.close()
        self.executor = self.host.stack.enter_context(AgentExecutor(self.host.registry))

    def runs(self, spec):
        return [job.item for job in self.warehouse.jobs if job.template.id.name == spec.name]


def test_work_goes_to_the_default_agent_until_a_late_one_starts_whose_routes_then_stay(host):
    fallback, special = Warehouse(), Warehouse()
    late = host.server(special)
    host.connect(late, default=host.server(fallback, metadata=False).start())
    assert host.run(2, name="before") == squares(2)

    late.start()
    until(lambda: host.registry.pick("square").agent.endpoint == late.endpoint)
    assert host.run(3, name="during") == squares(3)
    assert (fallback.items, special.items) == ([0, 1], [0, 1, 2])

    late.stop()
    host.begin(name="after")
    host.run_until(lambda: "is down" in host.status.waiting)
    late.start()
    assert host.finish() == squares(1)
    assert (fallback.items, special.items) == ([0, 1], [0, 0, 1, 2])


def test_each_attempt_has_its_own_identity_and_prefix_and_the_typed_interface(host):
    def answer(job):
        return squared(job) if job.identity.retry_attempt else Resource(TaskExecution.RETRYABLE_FAILED)

    warehouse = host.serve(Warehouse(answer))
    host.run(name="other")
    assert host.run(2, retries=1, command=["echo", "{{item}}"]) == squares(2)
    assert len({job.identity.to_flyte_idl().SerializeToString() for job in warehouse.jobs}) == 5
    [last] = [job for job in warehouse.jobs if job.prefix == str(host.folder / "squares/1/1")]
    assert list(last.template.container.args) == ["echo", "1"]
    interface = last.template.interface
    assert (interface.inputs["item"].type.simple, interface.outputs["square"].type.simple) == (1, 1)


def test_a_given_template_is_sent(host):
    warehouse = host.serve(Warehouse())
    template = TaskTemplate(type="square", config={"region": "north"}).SerializeToString()
    assert host.run(agent=AgentOptions("square", template=template)) == squares(1)
    assert warehouse.jobs[0].template.config == {"region": "north"}
    assert host.run(name="bad", agent=AgentOptions("square", template=b"\xff")) == [
        "the agent's template is not a serialised TaskTemplate"
    ]


@pytest.mark.parametrize("metadata", [True, False])
def test_a_synchronous_agent_works_with_and_without_a_metadata_service(host, metadata):
    host.connect(default=host.server(Calculator(), metadata=metadata).start(), isSync=not metadata)
    assert host.run(5) == squares(5)


def test_an_abort_cancels_a_synchronous_call(host):
    calculator = host.serve(Calculator())
    calculator.hangs = True
    host.begin()
    host.run_until(lambda: calculator.in_progress)
    host.abort()
    host.finish()
    until(lambda: not calculator.in_progress)


@pytest.mark.parametrize(
    ("answer", "outputs", "expected"),
    [
        (leaving(square=(9, "int")), None, {"square": 9}),
        (leaving(), {"note": "optional[str]"}, {"note": None}),
        (leaving(other=(9, "int")), None, "missing output square: the agent returned other"),
        (leaving(square=("9", "str")), None, "mistyped output square"),
        (
            leaving(data=("/elsewhere/a", "file")),
            {"data": "file"},
            "mistyped output data: '/elsewhere/a' is not under",
        ),
        (
            lambda _: Resource(TaskExecution.FAILED, "no table"),
            None,
            "the agent's job failed for good: no table",
        ),
        (lambda _: Resource(TaskExecution.ABORTED), None, "the agent's job was aborted"),
    ],
)
def test_an_answer_is_checked_against_the_declared_outputs(host, answer, outputs, expected):
    host.serve(Warehouse(answer))
    [found] = host.run(outputs=outputs)
    assert found == expected or found.startswith(expected)


def test_a_file_under_the_attempts_prefix_is_an_output(host):
    def answer(job):
        (path := Path(job.prefix, "rows.csv")).write_text("a\n")
        return leaving(data=(str(path), "file"))(job)

    host.serve(Warehouse(answer))
    assert host.run(outputs={"data": "file"}) == [{"data": str(host.folder / "squares/0/0/rows.csv")}]
    record = json.loads((host.folder / "squares/0/0/outputs.json").read_text())
    assert record["files"] == {"rows.csv": [2, 3723141383]}


def test_outputs_that_were_not_declared_are_kept(host):
    typed = {"a": ([1, None], "list[optional[int]]"), "b": ({"k": 1.5}, "json"), "c": ("s3://b/k", "file")}
    host.serve(Warehouse(leaving(**typed)))
    expected = {name: value for name, (value, _) in typed.items()}
    assert host.run(outputs={}) == [expected]
    assert json.loads((host.folder / "squares/results.jsonl").read_text())["outputs"] == expected
    assert {"started_at", "seconds"} <= json.loads(
        (host.folder / "squares/0/0/outputs.json").read_text()
    ).keys()


def test_only_a_map_with_an_agent_may_have_no_command(tmp_path):
    assert make_spec(tmp_path).task.command == Task().command == ()
    with pytest.raises(ValueError, match="the task has no command"):
        make_spec(tmp_path, agent=None)
    with pytest.raises(ValueError, match="nonsense"):
        Task(inputs={"a": "nonsense"})


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"state": agent_pb2.RETRYABLE_FAILURE}, "user"),
        ({"state": agent_pb2.PERMANENT_FAILURE}, "permanent"),
        ({"state": agent_pb2.PENDING}, None),
        ({"state": agent_pb2.RUNNING}, None),
        ({"state": agent_pb2.SUCCEEDED}, "commit"),
        ({"state": agent_pb2.SUCCEEDED, "phase": TaskExecution.WAITING_FOR_RESOURCES}, None),
        ({"state": agent_pb2.SUCCEEDED, "phase": TaskExecution.FAILED}, "permanent"),
    ],
)
def test_the_state_decides_only_where_there_is_no_phase(tmp_path, fields, kind):
    resource, spec = agent_pb2.Resource(**fields), make_spec(tmp_path, outputs={})
    assert answers.has_ended(resource) == (kind is not None)
    if kind:
        assert getattr(answers.record_of(spec, Attempt(0, 0), resource), "verdict", "commit") == kind


def test_a_job_whose_polls_keep_failing_is_deleted_and_is_a_system_failure(host, monkeypatch):
    monkeypatch.setattr(refusals, "DOUBT_SECONDS", 0.05)

    def answer(_job):
        raise RuntimeError("the warehouse is confused")

    warehouse = host.serve(Warehouse(answer))
    [error] = host.run(retries=5)
    assert error.startswith("the agent answered INTERNAL")
    assert "confused" in error
    assert (warehouse.items, warehouse.live) == ([0], [])


def test_a_job_waits_for_its_own_agent_across_a_restart_and_spends_nothing(host):
    first, other = Warehouse(running), Warehouse()
    own, spare = host.server(first).start(), host.server(other)
    host.connect(own, spare)
    host.begin()
    host.run_until_running()
    own.stop()
    host.run_until(lambda: "has jobs" in host.status.waiting)
    spare.start()
    host.restart()
    host.run_until(
        lambda: any("has jobs" in job.waiting for job in host.executor.observe(host.spec).jobs.values())
    )
    first.answer = squared
    own.start()
    assert host.finish() == squares(1)
    assert (first.items, other.items) == ([0], [])


def test_a_subtask_with_no_route_waits_up_to_its_limit(host):
    host.serve(Warehouse())
    until(lambda: host.registry.routes())
    [error] = host.run(agent=AgentOptions("square", 3, route_timeout_seconds=0.2))
    assert error == "no agent took it in time: no agent serves task type 'square', version 3"


def test_a_type_that_the_default_agent_lacks_waits_for_a_late_agent(host):
    late = host.server(Warehouse())
    host.connect(late, default=host.server(Warehouse(task_type="other")).start())
    host.begin()
    host.run_until(lambda: "NOT_FOUND" in host.status.waiting)
    late.start()
    assert host.finish() == squares(1)


def test_an_agent_that_hangs_holds_up_no_other(host):
    stuck = Warehouse(task_type="stuck")
    stuck.holds_polls = True
    host.connect(host.server(stuck).start(), host.server(Warehouse()).start(), defaultTimeout="10m")
    host.begin(40, name="stuck", agent=AgentOptions("stuck"))
    host.run_until(lambda: len(stuck.jobs) >= 16)
    host.spec = make_spec(host.folder, 20)
    host.node, host.status = ArrayNode(host.spec, executor=host.executor), Status.initial(host.spec)
    assert host.finish() == squares(20)
    stuck.holds_polls = False


@pytest.mark.parametrize("restarts", [False, True])
def test_a_timeout_deletes_the_remote_job(host, restarts):
    warehouse = host.serve(Warehouse(running))
    host.begin()
    host.run_until_running()
    if restarts:
        host.restart()
    host.node.spec = evolve(host.spec, timeout_seconds=0.1)
    assert host.finish() == ["timed out"]
    assert (warehouse.items, warehouse.live) == ([0], [])


def test_a_job_that_succeeded_out_of_sight_does_not_time_out(host):
    warehouse = Warehouse(running)
    host.connect(server := host.server(warehouse).start())
    host.begin()
    host.run_until_running()
    server.stop()
    host.spec = evolve(host.spec, timeout_seconds=0.001)
    host.restart()
    host.run_until(lambda: "has jobs" in host.status.waiting)
    warehouse.answer = squared
    server.start()
    assert host.finish() == squares(1)


def test_an_abort_deletes_the_job_of_a_create_in_flight(host):
    warehouse = host.serve(Warehouse(running))
    warehouse.holds_creates = True
    host.begin(3)
    host.run_until(lambda: len(warehouse.jobs) == 3)
    host.abort()
    host.status = host.node.reconcile(host.status).status
    assert not host.status.done
    warehouse.holds_creates = False
    host.finish()
    assert (host.status.phase.label, warehouse.live) == ("aborted", [])


def test_a_create_that_times_out_is_not_repeated_without_end(host):
    warehouse = host.serve(Warehouse(), timeouts={"CreateTask": "500ms"})
    warehouse.holds_creates = True
    assert host.run()[0].startswith("the agent did not answer in time")
    assert warehouse.items == [0]


def test_a_damaged_handle_is_not_submitted_again(host):
    warehouse = host.serve(Warehouse(running))
    host.begin()
    host.run_until_running()
    (host.folder / "squares/0/0/handle.json").write_text("{")
    host.restart()
    assert host.finish() == ["its stored data is damaged"]
    assert warehouse.items == [0]


def test_the_sample_handle_reads_and_a_newer_one_is_refused(tmp_path):
    sample = Path(__file__).parents[2] / "samples/agent-handle"
    expected = Handle("warehouse.example.com:443", "query", 2, b'{"job": 7}', 1767225600.5)
    assert read_handle(str(sample), Attempt(3, 1)) == expected
    (tmp_path / "0/0").mkdir(parents=True)
    (tmp_path / "0/0/handle.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="upgrade"):
        read_handle(str(tmp_path), Attempt(0, 0))


def test_a_job_outlasts_a_short_outage_behind_its_agent(host, monkeypatch):
    def answer(job):
        polls.append(job)
        if len(polls) < 20:
            raise ConnectionError("the warehouse is restarting")
        return squared(job)

    polls, real_pause = [], AgentJob.pause
    warehouse = host.serve(Warehouse(answer))
    until(lambda: host.registry.routes())
    monkeypatch.setattr(AgentJob, "pause", lambda job, _: real_pause(job, 0))
    assert (host.run(), warehouse.items) == (squares(1), [0])


def test_a_refused_login_fails_the_map_also_after_a_restart(host, monkeypatch):
    class Refused(grpc.RpcError):
        def code(self):
            return grpc.StatusCode.UNAUTHENTICATED

        def details(self):
            return "who are you?"

    async def refuse(*_):
        raise Refused

    monkeypatch.setattr(AgentCalls, "create", refuse)
    host.serve(Warehouse())
    host.begin(3, parallelism=1)
    host.run_until(lambda: host.status.live)
    admitted = host.status
    host.finish()
    record = json.loads((host.folder / "squares/0/0/error.json").read_text())
    assert (record["verdict"], record["uid"]) == ("fatal", host.spec.uid)

    monkeypatch.undo()
    host.status = admitted
    host.restart()
    host.finish()
    assert host.status.phase.label == "failed"
    assert [each.phase.label for each in host.status.subtasks()].count("succeeded") == 0


@pytest.mark.parametrize("code", [grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED])
def test_an_expired_login_is_waited_for_by_polls_and_submissions(host, monkeypatch, code):
    monkeypatch.setattr(refusals, "DOUBT_SECONDS", 0)
    warehouse = Warehouse(running)
    server = host.server(warehouse).start()
    host.connect(server)
    host.begin(2, parallelism=1)
    host.run_until_running()
    server.refusals.update(GetTask=code, CreateTask=code)
    host.restart()
    host.run_until(lambda: f"has jobs, and answers {code.name}" in host.status.waiting)
    warehouse.answer = squared
    del server.refusals["GetTask"]
    host.run_until(lambda: f"answers {code.name} for square" in host.status.waiting)
    server.refusals.clear()
    assert (host.finish(), warehouse.items) == (squares(2), [0, 1])


def test_a_restarted_host_with_no_job_to_adopt_waits_for_a_login_that_had_worked(host):
    server = host.server(Warehouse()).start()
    host.connect(server)
    host.begin(2, parallelism=1)
    host.run_until(lambda: host.status.subtask(0).phase.label == "succeeded")
    server.refusals["CreateTask"] = grpc.StatusCode.UNAUTHENTICATED
    host.restart()
    host.run_until(lambda: host.status.done or "answers UNAUTHENTICATED for" in host.status.waiting)
    server.refusals.clear()
    assert host.finish() == squares(2)


@pytest.mark.parametrize("fault", ["login", "connector"])
def test_an_abort_waits_until_its_deletion_is_heard(host, fault):
    warehouse = Warehouse(running)
    server = host.server(warehouse).start()
    host.connect(server)
    host.begin()
    host.run_until_running()
    if fault == "login":
        server.refusals["DeleteTask"] = grpc.StatusCode.UNAUTHENTICATED
    else:
        server.tables["_REGISTRY"].clear()
    host.abort()
    host.run_until(lambda: host.status.done or server.calls["DeleteTask"] > 1)
    assert not host.status.done
    server.refusals.clear()
    server.register(warehouse)
    host.finish()
    assert warehouse.live == []


@pytest.mark.parametrize(
    ("length", "error"),
    [(100_000, "the agent answered INTERNAL"), (3 << 20, "a message to or from the agent is too large")],
)
def test_a_long_traceback_is_not_taken_for_a_quota(host, monkeypatch, length, error):
    def answer(_job):
        raise RuntimeError("x" * length)

    monkeypatch.setattr(refusals, "DOUBT_SECONDS", 0)
    monkeypatch.setattr("flytekit.logger.disabled", True)
    host.serve(Warehouse(answer))
    assert host.run()[0].startswith(error)


def test_a_python_task_behind_an_agent_finds_its_inputs_and_checkpoint_and_reports_errors(host, monkeypatch):
    def answer(job):
        subprocess.run(
            [sys.executable, "-m", "flytekit.bin.entrypoint", *job.template.container.args], check=True
        )
        return Resource(TaskExecution.SUCCEEDED)

    monkeypatch.setenv("HOME", str(host.folder))
    monkeypatch.setenv("TMPDIR", str(host.folder))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    template = spec_of(tasks.increment_on_retry).template
    template.type = "square"
    host.serve(Warehouse(answer), defaultTimeout="2m")
    agent = AgentOptions("square", template=template.SerializeToString())
    assert host.run(agent=agent, outputs={}, retries=1) == [{"o0": 1}]
    record = json.loads((host.folder / "squares/0/0/error.json").read_text())
    assert (record["verdict"], record["cause"]) == ("user", "USER:Recoverable")


def test_an_abort_after_a_restart_deletes_the_job_in_the_middle_of_a_batch(host):
    warehouse = host.serve(Warehouse(lambda job: running(job) if job.item else squared(job)))
    host.begin(3, batch=3)
    host.run_until_running(1)
    host.restart()
    host.abort()
    assert host.finish()[0] == {"square": 0}
    assert (warehouse.items, warehouse.live) == ([0, 1], [])


def test_maps_with_one_uid_and_two_prefixes_share_neither_items_nor_names(host):
    warehouse = host.serve(Warehouse(running))
    host.begin()
    host.run_until_running()
    host.spec = evolve(host.spec, items={"item": [7]}, output_prefix=str(host.folder / "other"))
    host.node, host.status = ArrayNode(host.spec, executor=host.executor), Status.initial(host.spec)
    host.run_until_running()
    warehouse.answer = squared
    assert host.finish() == [{"square": 49}]
    assert len({job.identity.node_execution_id.execution_id.name for job in warehouse.jobs}) == 2


def test_nothing_of_a_finished_map_is_kept(host):
    def run(name):
        spec = make_spec(host.folder, 2, name)
        host.node, host.status = ArrayNode(spec, executor=host.executor), Status.initial(spec)
        assert host.finish() == squares(2)

    def is_kept():
        gc.collect()
        return any(
            type(each) is MapInputs and each.prefix.startswith(str(host.folder)) for each in gc.get_objects()
        )

    host.serve(Warehouse())
    host.run()
    threads, descriptors = threading.active_count(), psutil.Process().num_fds()
    for number in range(10):
        run(f"map{number}")
    until(lambda: threading.active_count() <= threads and psutil.Process().num_fds() <= descriptors)
    until(lambda: not is_kept())


@pytest.mark.parametrize("is_sync", [False, True])
def test_an_answer_with_no_resource_is_not_a_job_that_failed(host, monkeypatch, is_sync):
    async def get(*_):
        return agent_pb2.GetTaskResponse()

    async def execute(*_):
        yield agent_pb2.ExecuteTaskSyncResponse()

    monkeypatch.setattr(refusals, "DOUBT_SECONDS", 0)
    monkeypatch.setattr(services.AsyncConnectorService, "GetTask", get)
    monkeypatch.setattr(services.SyncConnectorService, "ExecuteTaskSync", execute)
    host.serve(Calculator() if is_sync else Warehouse(squared))
    assert host.run(retries=3)[0].startswith("the agent answered INTERNAL")
    assert host.status.subtask(0).attempt == 0
