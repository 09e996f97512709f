import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from arraynode import SqliteStore
from arraynode.hosting.stores.opening import opened_store
from tests.hosting.stores.maps import expect_the_sample, new

SAMPLES = Path(__file__).parents[2] / "samples/host-store"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_the_sample_of_version_2_opens_and_goes_on(tmp_path):
    with opened_store(shutil.copy(SAMPLES / "v2.db", tmp_path)) as store:
        expect_the_sample(store)


def test_the_upgrade_from_version_1_finds_which_maps_are_done(tmp_path):
    with opened_store(path := shutil.copy(SAMPLES / "v1-finished.db", tmp_path)) as store:
        assert store.unfinished() == ["new"]
    with opened_store(path) as store:
        expect_the_sample(store)


def test_a_damaged_status_does_not_stop_the_upgrade(tmp_path):
    run_sql(path := shutil.copy(SAMPLES / "v1-finished.db", tmp_path), "UPDATE maps SET status = '{'")
    with opened_store(path) as store:
        assert store.unfinished() == ["ended", "new"]
        with pytest.raises(ValueError, match="the map 'ended' cannot be read"):
            store.status("ended")


def test_statuses_and_the_unfinished_are_read_without_any_spec(tmp_path):
    run_sql(path := shutil.copy(SAMPLES / "v2.db", tmp_path), "DROP TABLE specs")
    with opened_store(path) as store:
        assert (store.unfinished(), store.status("ended").done) == (["new"], True)


def test_a_deleted_maps_space_is_reused(tmp_path):
    sizes = []
    for uid in "abc":
        with closing(SqliteStore(tmp_path / "maps.db")) as store:
            store.write(saved := new(uid, 20_000), replacing=None)
            store.delete(saved)
        sizes.append((tmp_path / "maps.db").stat().st_size)
    assert sizes == [sizes[0]] * 3


def test_a_url_of_another_kind_is_not_taken_for_a_path():
    with pytest.raises(ValueError, match=r"begins with postgresql\+psycopg://$"):
        opened_store("postgresql+psycopg://me:secret@127.0.0.1/maps")
