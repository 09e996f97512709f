"""`run --executor agent`, against flytekit's real connector services."""

import json
from collections import Counter

import pytest

from arraynode.core.agent import AgentOptions
from arraynode.core.jobs import Attempt
from arraynode.document.changes import overridden
from arraynode.executors.agents.submission import create_request
from tests.executors.agents.connectors import Calculator, Warehouse, agents_file, running, squared
from tests.executors.agents.servers import ConnectorServer
from tests.executors.local.driving import make_spec
from tests.waiting import until

RUN = "run --dir run --executor agent --agents agents.yaml --task-type square"


def stored(cli):
    return {int(path.parts[-3]) for path in cli.cwd.glob("run/data/*/0/handle.json")}


def test_500_subtasks_end_right_after_a_kill_and_no_stored_job_is_submitted_again(cli):
    warehouse = Warehouse(lambda job: running(job) if job.item >= 200 and job.item % 2 else squared(job))
    with ConnectorServer(warehouse) as server:
        agents_file(cli.cwd, server)
        runner = cli.start(f"{RUN} --range 500 -j 100 --output square:int")
        until(lambda: len(warehouse.jobs) >= 280)
        runner.kill()
        runner.wait()
        before = stored(cli)
        assert before & set(warehouse.live)
        assert len(before) < 500
        warehouse.answer = squared
        cli("resume run")
    assert [(each["attempts"], each["outputs"]) for each in cli.results()] == [
        (1, {"square": item**2}) for item in range(500)
    ]
    submissions = Counter(warehouse.items)
    assert {submissions[item] for item in before} == {1}


def test_an_abort_after_a_kill_leaves_no_remote_job(cli):
    with ConnectorServer(warehouse := Warehouse(running)) as server:
        agents_file(cli.cwd, server)
        runner = cli.start(f"{RUN} --range 50 -j 6")
        until(lambda: len(stored(cli)) == 6)
        runner.kill()
        runner.wait()
        assert "keep running at their agents" in "".join(map(str, vars(cli("status run")).values()))
        assert "`arraynode abort run` ends them" in cli.refused("rm run")
        cli("abort run")
    assert (warehouse.items, warehouse.live) == (list(range(6)), [])
    cli("rm run")
    assert not (cli.cwd / "run").exists()


def test_an_agent_is_given_the_variables_as_they_are(cli):
    spec = make_spec(cli.cwd / "data", ["true"], agent=AgentOptions("square"))
    request = create_request(overridden(spec, env={"A": "{{slot}}"}), Attempt(0, 0), {"item": 0}, "")
    assert request.task_execution_metadata.environment_variables["A"] == "{{slot}}"
    with ConnectorServer(Calculator()) as server:
        agents_file(cli.cwd, server)
        cli(f'{RUN} --range 1 --custom {{"plus":1}} --env A=1')
    assert "another --env" in cli.refused(f'{RUN} --range 1 --custom {{"plus":1}} --env A=2')


def test_outputs_that_are_not_declared_are_printed_and_another_custom_is_another_run(cli):
    with ConnectorServer(Calculator()) as server:
        agents_file(cli.cwd, server)
        done = cli(f'{RUN}:0 --range 3 --custom {{"plus":10}}')
    assert [json.loads(line) for line in done.stdout.splitlines()] == [{"square": n} for n in (10, 11, 14)]
    assert [each["outputs"] for each in cli.results()] == [{"square": n} for n in (10, 11, 14)]
    assert cli("results run --format csv").stdout.splitlines()[:2] == [
        "index,phase,attempts,item,square,error",
        '0,"succeeded",1,0,10,""',
    ]
    assert "another task type or custom" in cli.refused(f"{RUN} --range 3")


def test_a_document_names_the_task_type(cli):
    spec = {
        "items": {"range": 2},
        "outputs": {"square": "int"},
        "agent": {"taskType": "square", "custom": {"plus": 1}},
    }
    document = {
        "apiVersion": "arraynode.dev/v1alpha1",
        "kind": "ArrayNode",
        "metadata": {"name": "a"},
        "spec": spec,
    }
    (cli.cwd / "map.json").write_text(json.dumps(document))
    assert "needs --agents FILE" in cli.refused("run map.json")
    with ConnectorServer(Calculator()) as server:
        agents_file(cli.cwd, server)
        cli("run --dir run map.json --agents agents.yaml")
    assert [each["outputs"] for each in cli.results()] == [{"square": 1}, {"square": 2}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{RUN}:x", "--task-type takes TYPE[:VERSION]"),
        (f"{RUN} --custom [1]", "--custom takes a JSON object"),
        (f'{RUN} --custom {{"id":9007199254740993}}', "custom.id would be rounded"),
        (RUN, "agents.yaml"),
        ("run --dir run --executor agent --agents agents.yaml", "needs --task-type"),
    ],
)
def test_bad_flags_are_refused_and_leave_no_folder(cli, flags, message):
    assert message in cli.refused(f"{flags} --range 1")
    assert not (cli.cwd / "run").exists()
