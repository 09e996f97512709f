import sqlite3
from contextlib import closing

import pytest
from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.task import Task
from arraynode.hosting.folder_store import Damaged, StaleStatus, Store
from arraynode.hosting.plan import Plan

TASK = Task(
    command=["echo", "{{item}}", "\udcff"],
    inputs={"item": "int", "tags": "json"},
    outputs={"n": "int"},
    constants={"tags": {"a": [1, None, "007"]}},
)
SPEC = ArraySpec(name="n", uid="u", size=3, task=TASK, output_prefix="data", min_success_ratio=0.07)
PLAN = Plan(spec=SPEC, items_digest="d", cwd="/")


@pytest.fixture
def path(tmp_path):
    Store.create(tmp_path / "run.db", PLAN)
    return tmp_path / "run.db"


def tamper(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


def test_the_plan_comes_back_as_it_went_in(path):
    with closing(Store(path)) as store:
        assert store.plan() == PLAN


def test_a_save_on_a_stale_read_is_refused(path):
    with closing(Store(path)) as first, closing(Store(path)) as second:
        read = first.status()
        first.save(evolve(read, revision=1, waiting="first"), replacing=read)
        with pytest.raises(StaleStatus):
            second.save(evolve(read, revision=1, waiting="second"), replacing=read)
        assert second.status().waiting == "first"


def test_a_request_to_abort_survives_the_runners_saves(path):
    with closing(Store(path)) as runner, closing(Store(path)) as user:
        read = runner.status()
        user.request_abort("enough")
        runner.save(evolve(read, revision=1), replacing=read)
        assert runner.abort_reason() == "enough"


def test_a_newer_format_is_refused(path):
    tamper(path, "PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="upgrade arraynode"):
        Store(path)


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM run", "DROP TABLE run", "UPDATE run SET plan = '{}'", "UPDATE run SET plan = x'ff'"],
)
def test_a_store_without_its_plan_is_damaged(path, statement):
    tamper(path, statement)
    with closing(Store(path)) as store, pytest.raises(Damaged):
        store.plan()
