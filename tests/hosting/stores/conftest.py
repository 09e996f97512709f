import os
import tempfile

import pytest

from tests.hosting.stores.postgres_server import PostgresServer, find_initdb


@pytest.fixture(scope="session")
def postgres():
    if not find_initdb():
        pytest.skip("PostgreSQL's server is not installed")
    # Another user cannot enter pytest's own scratch folders.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PG")]:
            patch.delenv(name)
        patch.setenv("PGPASSFILE", f"{folder}/absent")
        server = PostgresServer(folder)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture
def url(postgres):
    return postgres.new_store_url()
