import secrets
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArraySpec, Conflict, DiskError, Host, MapPhase, PostgresStore
from arraynode.hosting.stores.opening import opened_store
from arraynode.hosting.stores.store import update
from arraynode.testing import SimulatedPods
from tests.hosting.stores.maps import after_a_round, expect_the_sample, new
from tests.hosting.stores.postgres_server import PASSWORD, sql

pytestmark = pytest.mark.postgres
TESTS = Path(__file__).parents[2]


@pytest.fixture
def store(url):
    with closing(PostgresStore(url)) as store:
        yield store


def printed(raised):
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("scheme", ["postgresql", "postgres"])
def test_a_host_runs_a_map_in_the_store_that_a_url_names(url, scheme):
    with opened_store(url.replace("postgresql", scheme)) as store, Host(SimulatedPods(), store) as host:
        run = host.submit(ArraySpec(name="m", size=5))
        run.wait()
    assert (run.status.phase, store.unfinished()) == (MapPhase.SUCCEEDED, [])
    with pytest.raises(ValueError, match="is closed"):
        store.delete(store.read("m"))


def test_the_sample_opens_and_goes_on(url):
    sql(url, (TESTS / "samples/host-store/postgres-v1.sql").read_text())
    with opened_store(url) as store:
        expect_the_sample(store)


def test_a_later_format_is_refused(url, store):
    sql(url, "UPDATE arraynode_format SET version = 2")
    with pytest.raises(ValueError, match=r"has version 2.*upgrade arraynode"):
        PostgresStore(url)


def test_replicas_create_the_tables_at_once(url):
    barrier = threading.Barrier(8)

    def start(uid):
        barrier.wait()
        with opened_store(url) as store:
            store.write(new(uid), replacing=None)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(start, "abcdefgh"))
    assert sql(url, "SELECT count(*), min(f.version) FROM arraynode_maps, arraynode_format f") == [(8, 1)]


COUNTER = """
import sys
from arraynode import PostgresStore
from arraynode.hosting.stores.store import update
from tests.hosting.stores.maps import after_a_round, new
store = PostgresStore(sys.argv[1])
print(flush=True)
sys.stdin.read()
for _ in range(50):
    update(store, "m", lambda saved: after_a_round(saved or new()))
"""


def test_processes_lose_none_of_each_others_changes(url, store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": TESTS.parent}
    processes = [subprocess.Popen([sys.executable, "-c", COUNTER, url], **pipes) for _ in range(3)]
    for process in processes:
        with process.stdout:
            process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert store.status("m").revision == 150


def test_a_round_neither_fetches_nor_sends_the_items(url, store):
    store.write(first := new(), replacing=None)
    sql(url, "UPDATE arraynode_maps SET spec = 'unreadable'")
    store.write(after_a_round(store.read("m")), replacing=store.read("m"))
    assert store.read("m").spec is first.spec
    assert sql(url, "SELECT spec FROM arraynode_maps") == [("unreadable",)]
    with opened_store(url) as other:
        assert (other.unfinished(), other.status("m").revision) == (["m"], 1)
        with pytest.raises(ValueError, match="the map 'm' cannot be read"):
            other.read("m")


def test_another_replicas_change_of_the_spec_is_seen(url, store):
    store.write(first := new(), replacing=None)
    with opened_store(url) as other:
        update(other, "m", lambda saved: evolve(saved, spec=evolve(saved.spec, parallelism=7)))
    with pytest.raises(Conflict):
        store.write(after_a_round(first), replacing=first)
    assert (spec := store.read("m").spec).parallelism == 7
    assert store.read("m").spec is spec


def test_a_deleted_maps_space_is_reused(url, store):
    sizes = []
    for uid in "abcd":
        store.write(saved := new(uid, 50_000), replacing=None)
        sizes += sql(url, "SELECT pg_table_size('arraynode_maps')")[0]
        store.delete(saved)
        sql(url, "VACUUM (TRUNCATE false) arraynode_maps")
    assert sizes[-1] < 1.5 * sizes[0]


def test_an_outage_raises_connection_error_and_a_change_waits_it_out(postgres, url, store):
    store.write(saved := new(), replacing=None)
    with opened_store(url) as idle, ThreadPoolExecutor() as threads:
        postgres.stop()
        try:
            for call in store.uids, lambda: store.delete(saved), lambda: PostgresStore(url):
                with pytest.raises(ConnectionError, match=f"127.0.0.1:{postgres.port}") as raised:
                    call()
                assert PASSWORD not in printed(raised)
            change = threads.submit(update, store, "m", after_a_round)
        finally:
            postgres.start()
        change.result()
        assert idle.status("m").revision == 1


@pytest.mark.parametrize(
    ("state", "kind"), [("53100", DiskError), ("25006", ConnectionError), ("42501", ValueError)]
)
def test_a_servers_error_is_told_by_its_code(url, store, state, kind):
    sql(
        url,
        f"CREATE FUNCTION fail() RETURNS trigger AS $$BEGIN RAISE SQLSTATE '{state}'; END$$ LANGUAGE plpgsql;"
        "CREATE TRIGGER fail BEFORE INSERT ON arraynode_maps EXECUTE FUNCTION fail()",
    )
    with pytest.raises(kind, match=state):
        store.write(new(), replacing=None)


def test_a_role_that_may_not_create_tables_uses_those_that_are_there(url, store):
    role, schema = f"r{secrets.token_hex(8)}", url.rpartition("%3D")[2]
    sql(
        url,
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA {schema} TO {role};"
        f"GRANT SELECT ON arraynode_format TO {role};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON arraynode_maps TO {role}",
    )
    with opened_store(url.replace("tests:", f"{role}:")) as limited:
        limited.write(new(), replacing=None)
    assert store.uids() == ["m"]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"login": "tests:hidden"}, "password authentication failed"),
        ({"login": "tests"}, "no password supplied"),
        ({"database": "absent"}, 'database "absent" does not exist'),
        ({"database": "postgres?sslmode=slip"}, "invalid sslmode value"),
        ({"database": "postgres?slip=1"}, "libpq's parameters"),
        ({"login": "tests:hidden%zz"}, "percent-encoded"),
        ({"login": "tests:a@hidden"}, "percent-encoded"),
        ({"login": "tests:a/hidden"}, "percent-encoded"),
    ],
)
def test_a_wrong_url_is_a_clear_error_that_shows_no_password(postgres, parts, words):
    with pytest.raises(ValueError, match=words) as raised:
        PostgresStore(postgres.url(**parts))
    assert "hidden" not in printed(raised)
    assert PASSWORD not in printed(raised)


def test_a_repr_shows_no_password(postgres, store):
    assert repr(store) == f"PostgresStore('postgresql://127.0.0.1:{postgres.port}/postgres')"


def test_the_package_imports_without_the_extra_and_then_names_it(url):
    code = "import sys; sys.modules['psycopg'] = None; from arraynode import *; PostgresStore(sys.argv[1])"
    stderr = subprocess.run([sys.executable, "-c", code, url], capture_output=True, text=True).stderr
    assert stderr.endswith("pip install 'arraynode[postgres]'\n")
