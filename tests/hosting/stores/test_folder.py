import sqlite3
from contextlib import closing

import pytest
from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.hosting.places.place import Place
from arraynode.hosting.run import Run
from arraynode.hosting.settings.local import LocalSettings
from arraynode.hosting.stores.folder import Damaged, FolderStore
from arraynode.hosting.stores.store import Conflict, SavedMap

TASK = Task(
    command=["echo", "{{item}}", "\udcff"],
    inputs={"item": "int", "tags": "json"},
    outputs={"n": "int"},
    constants={"tags": {"a": [1, None, "007"]}},
)
SPEC = ArraySpec(name="n", uid="u", size=3, task=TASK, output_prefix="data", min_success_ratio=0.07)


def saved_in(folder, **changes):
    spec = evolve(SPEC, output_prefix=str(folder / "data"), **changes)
    settings = LocalSettings(items_digest="d", cwd="/", env={"A": "b"})
    return SavedMap(spec=spec, status=Status.initial(spec), settings=settings)


@pytest.fixture
def path(tmp_path):
    FolderStore.create(tmp_path / "run.db", saved_in(tmp_path))
    return tmp_path / "run.db"


def tamper(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


def with_status(saved, **changes):
    return evolve(saved, status=evolve(saved.status, revision=1, **changes))


def test_the_map_comes_back_as_it_went_in(path):
    assert FolderStore(path).saved() == saved_in(path.parent)


def test_a_save_on_a_stale_read_is_refused(path):
    first, second = FolderStore(path), FolderStore(path)
    read = second.read("u")
    first.write(with_status(read, waiting="first"), replacing=read)
    with pytest.raises(Conflict):
        second.write(with_status(read, waiting="second"), replacing=read)
    assert second.read("u").status.waiting == "first"


def test_a_request_to_abort_and_a_scale_survive_the_runners_saves(path):
    runner, user = FolderStore(path), Run(Place(FolderStore(path), "u"))
    for change in (lambda: user.abort("enough"), lambda: user.scale(7)):
        read = runner.read("u")
        change()
        with pytest.raises(Conflict):
            runner.write(with_status(read), replacing=read)
    read = runner.read("u")
    runner.write(with_status(read), replacing=read)
    saved = FolderStore(path).read("u")
    assert (saved.abort_reason, saved.spec.parallelism, saved.status.revision) == ("enough", 7, 1)


def test_a_change_of_the_spec_leaves_the_folders_own_path_out_of_the_file(path):
    run = Run(Place(FolderStore(path), "u"))
    run.scale(7)
    assert run.spec.output_prefix == str(path.parent / "data")
    assert FolderStore(path).saved() == saved_in(path.parent, parallelism=7)
    assert bytes(path.parent) not in path.read_bytes()


def test_a_newer_format_is_refused(path):
    tamper(path, "PRAGMA user_version = 5")
    with pytest.raises(ValueError, match="upgrade arraynode"):
        FolderStore(path)


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM run", "DROP TABLE run", "UPDATE run SET plan = '{}'", "UPDATE run SET plan = x'ff'"],
)
def test_a_store_without_its_plan_is_damaged(path, statement):
    tamper(path, statement)
    with pytest.raises(Damaged):
        FolderStore(path)
