"""docs/examples/airflow_operator.py on a real Airflow, with its scheduler, API server and triggerer.

Airflow has an environment of its own, so only `nox -s airflow` names this file to pytest.
"""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.error import URLError

import pytest

from arraynode import MapPhase, Run
from tests.orchestrators.ledger import Ledger
from tests.orchestrators.processes import free_port, running
from tests.test_docs import blocks
from tests.waiting import until

ROOT = Path(__file__).parents[2]
AIRFLOW = Path(sys.executable).with_name("airflow")
RETRIES = {"restarted": 0, "retried": 1, "failed": 0, "stopped": 0}
"""The DAGs, each with the retries of its one task."""
DAGS = """\
from datetime import timedelta

from airflow.sdk import DAG
from airflow_operator import MapOperator

from tests.orchestrators.ledger import Ledger

for name, retries in {retries!r}.items():
    with DAG(name):
        spec = Ledger("{folder}/" + name, "{folder}/maps/" + name, 3).spec()
        MapOperator(task_id="map", spec=spec, retries=retries, retry_delay=timedelta(0))
"""

pytestmark = pytest.mark.slow


class Airflow:
    def __init__(self, folder, processes):
        self._folder, self._processes, port = folder, processes, free_port()
        self._url = f"http://127.0.0.1:{port}"
        for name in ("dags", "plugins"):
            (folder / name).mkdir()
        shutil.copy(ROOT / "docs/examples/airflow_operator.py", folder / "plugins")
        (folder / "dags/maps.py").write_text(DAGS.format(retries=RETRIES, folder=folder))
        in_the_guide = blocks(ROOT / "docs/guides/orchestrators.md", "py")[1]
        (folder / "dags/guide.py").write_text(in_the_guide.replace("s3://results", f"{folder}/maps"))
        self._env = os.environ | {
            "PATH": f"{AIRFLOW.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "AIRFLOW_HOME": str(folder),
            "AIRFLOW__API__BASE_URL": self._url,
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__PARALLELISM": "2",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "true",
            "AIRFLOW__METRICS__OTEL_ON": "false",
            "AIRFLOW__METRICS__STATSD_ON": "false",
            "AIRFLOW__TRACES__OTEL_ON": "false",
            "DO_NOT_TRACK": "1",
            "SCARF_ANALYTICS": "false",
        }
        for command in ("db", "migrate"), ("dags", "reserialize"):
            subprocess.run([AIRFLOW, *command], env=self._env, cwd=folder, check=True)
        self._start("api-server", "api-server")
        # The servers of logs would listen on every address.
        self._start("scheduler", "scheduler", "--skip-serve-logs")
        self.start_triggerer("first")
        self._token = None
        self._token = until(self._log_in, pause_seconds=0.5)

    def start_triggerer(self, name):
        self.triggerer = self._start(name, "triggerer", "--skip-serve-logs")

    def ledger(self, dag):
        return Ledger(self._folder / dag, f"{self._folder}/maps/{dag}/once", 3)

    def start(self, dag):
        self._request("POST", f"/api/v2/dags/{dag}/dagRuns", {"dag_run_id": "once", "logical_date": None})

    def clear(self, dag):
        self._request("POST", f"/api/v2/dags/{dag}/clearTaskInstances", {"dry_run": False})

    def task(self, dag, method="GET", below="", body=None):
        return self._request(method, f"/api/v2/dags/{dag}/dagRuns/once/taskInstances/map{below}", body)

    def ended_task(self, dag):
        until(lambda: self.task(dag)["state"] in ("success", "failed"), 200, pause_seconds=0.5)
        return self.task(dag)

    def _start(self, name, *arguments):
        return self._processes.enter_context(running([AIRFLOW, *arguments], self._folder / name, self._env))

    def _log_in(self):
        with suppress(URLError, ConnectionError):
            return self._request("GET", "/auth/token")["access_token"]
        return None

    def _request(self, method, path, body=None):
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.load(answer)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    with ExitStack() as processes:
        yield Airflow(tmp_path_factory.mktemp("airflow"), processes)


def start_and_hold(airflow, dag):
    """Return once two items are committed, the third one waits, and no worker of Airflow is busy with it."""
    ledger = airflow.ledger(dag)
    hold = ledger.hold(2)
    airflow.start(dag)
    until(lambda: ledger.committed() == {0, 1} and ledger.executions()[2], pause_seconds=0.2)
    assert airflow.task(dag)["state"] == "deferred"
    return ledger, hold


def test_the_next_triggerer_takes_the_map_over(airflow):
    ledger, hold = start_and_hold(airflow, "restarted")
    airflow.triggerer.terminate()
    airflow.triggerer.wait(60)
    airflow.start_triggerer("second")
    until(lambda: ledger.executions()[2] == 2, pause_seconds=0.2)
    # An abort would have ended generation 0, and the next trigger's refresh would have hidden that.
    assert (ledger.status().phase, ledger.status().generation) == (MapPhase.RUNNING, 0)
    hold.unlink()

    task = airflow.ended_task("restarted")
    assert (task["state"], task["try_number"]) == ("success", 1)
    assert airflow.task("restarted", below="/xcomEntries/return_value")["value"] == ledger.prefix
    ledger.check_results()
    assert ledger.executions() == {0: 1, 1: 1, 2: 2}
    assert {Path(home).name for home in ledger.homes()} == {"first", "second"}


def test_a_second_try_runs_only_what_failed(airflow):
    ledger = airflow.ledger("retried")
    fault = ledger.break_(1)
    airflow.start("retried")
    until(lambda: ledger.executions() and ledger.status().done, pause_seconds=0.05)
    fault.unlink()

    task = airflow.ended_task("retried")
    assert (task["state"], task["try_number"]) == ("success", 2)
    ledger.check_results()
    assert ledger.executions() == {0: 1, 1: 2, 2: 1}


def test_a_failed_map_fails_the_task(airflow):
    airflow.ledger("failed").break_(1)
    airflow.start("failed")
    assert airflow.ended_task("failed")["state"] == "failed"
    assert "the map ended as FAILED: 1 of 3 items" in json.dumps(airflow.task("failed", below="/logs/1"))


def test_a_task_that_is_marked_as_failed_aborts_its_map_and_a_clear_goes_on(airflow):
    ledger, hold = start_and_hold(airflow, "stopped")
    airflow.task("stopped", "PATCH", body={"new_state": "failed"})
    until(lambda: ledger.status().done, 60, pause_seconds=0.2)
    status = ledger.status()
    assert (status.phase, status.reason) == (MapPhase.ABORTED, "the task was stopped in Airflow")

    hold.unlink()
    airflow.clear("stopped")
    assert airflow.ended_task("stopped")["state"] == "success"
    assert ledger.executions() == {0: 1, 1: 1, 2: 2}


def test_the_guides_dag_runs(airflow):
    airflow.start("echo")
    assert airflow.ended_task("echo")["state"] == "success"
    results = Run.open(airflow.task("echo", below="/xcomEntries/return_value")["value"]).results()
    assert [result.outputs for result in results] == [{"stdout": "3\n"}, {"stdout": "4\n"}]
