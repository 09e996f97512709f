import pytest

from arraynode import Conflict, MemoryStore, PostgresStore, SqliteStore
from arraynode.testing import StoreContract


class ThreeMethods:
    def __init__(self):
        inner = MemoryStore()
        self.uids, self.read, self.write = inner.uids, inner.read, inner.write


class TestMemory(StoreContract):
    def setup_method(self):
        self.store = MemoryStore()


class TestThreeMethods(StoreContract):
    def setup_method(self):
        self.store = ThreeMethods()


class Lasting(StoreContract):
    @pytest.fixture(autouse=True)
    def _store(self, open_store):
        self.open_store, self.store = open_store, open_store()
        yield
        self.store.close()

    def reopen(self):
        self.store.close()
        self.store = self.open_store()


class TestSqlite(Lasting):
    @pytest.fixture
    def open_store(self, tmp_path):
        return lambda: SqliteStore(tmp_path / "maps.db")


@pytest.mark.postgres
class TestPostgres(Lasting):
    @pytest.fixture
    def open_store(self, url):
        return lambda: PostgresStore(url)


class NeverCompares(MemoryStore):
    def write(self, saved, *, replacing):
        self._maps[saved.spec.uid] = saved


class ComparesOnlyTheStatus(MemoryStore):
    def write(self, saved, *, replacing):
        if replacing and self.status(saved.spec.uid) != replacing.status:
            raise Conflict
        self._maps[saved.spec.uid] = saved


class DeletesBlindly(MemoryStore):
    def delete(self, saved):
        del self._maps[saved.spec.uid]


@pytest.mark.parametrize(
    ("kind", "test"),
    [
        (NeverCompares, StoreContract.test_a_map_is_created_only_once),
        (NeverCompares, StoreContract.test_a_change_to_any_part_is_kept_and_makes_earlier_reads_stale),
        (
            ComparesOnlyTheStatus,
            StoreContract.test_a_change_to_any_part_is_kept_and_makes_earlier_reads_stale,
        ),
        (DeletesBlindly, StoreContract.test_deletion_compares_and_frees_the_uid_or_is_refused),
    ],
)
def test_the_contract_catches_a_store_that_does_not_compare(kind, test):
    contract = StoreContract()
    contract.store = kind()
    with pytest.raises(AssertionError, match="expected Conflict"):
        test(contract)
