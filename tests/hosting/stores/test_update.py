import errno

import pytest
from attrs import evolve

from arraynode import DiskError, MemoryStore
from arraynode.hosting.stores import store as stores
from arraynode.hosting.stores.store import update
from tests.hosting.stores.maps import after_a_round, new


class Flaky(MemoryStore):
    """Its first write is handed to `fault`, which may make it land, and then raises."""

    def __init__(self, saved, fault):
        super().__init__()
        self._maps, self._fault = {"m": saved} if saved else {}, fault

    def write(self, saved, *, replacing):
        if fault := self._fault:
            self._fault = None
            fault(self, saved, replacing)
            raise ConnectionError("no answer")
        super().write(saved, replacing=replacing)


def lost(store, saved, replacing):
    pass


def landed(store, saved, replacing):
    store.write(saved, replacing=replacing)


def lost_then_a_round(store, saved, replacing):
    if replacing:
        update(store, "m", after_a_round)


def landed_then_a_round(store, saved, replacing):
    landed(store, saved, replacing)
    update(store, "m", after_a_round)


def lands_after_the_next_read(store, saved, replacing):
    def read(uid):
        del store.read
        landed(store, saved, replacing)
        return replacing

    store.read = read


FAULTS = [lost, landed, lost_then_a_round, landed_then_a_round, lands_after_the_next_read]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_new_generation_begins_exactly_once(fault):
    store = Flaky(new(), fault)
    update(store, "m", lambda it: evolve(it, status=evolve(it.status, generation=it.status.generation + 1)))
    assert store.status("m").generation == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spec_is_changed_exactly_once(fault):
    store = Flaky(new(), fault)
    update(store, "m", lambda it: evolve(it, spec=evolve(it.spec, retries=it.spec.retries + 1)))
    assert store.read("m").spec.retries == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_map_is_created_exactly_once(fault):
    store = Flaky(None, fault)
    update(store, "m", lambda it: evolve(it, abort_reason="twice") if it else new())
    assert store.read("m").abort_reason is None


def failing(calls, error):
    def fail(*arguments, **keywords):
        calls.append(arguments)
        raise error

    return fail


@pytest.mark.parametrize("method", ["read", "write"])
def test_a_long_outage_is_raised_after_a_few_tries(monkeypatch, method):
    monkeypatch.setattr(stores, "OUTAGE_SECONDS", 0.3)
    setattr(store := MemoryStore(), method, failing(calls := [], ConnectionError("down")))
    with pytest.raises(ConnectionError, match="down"):
        update(store, "m", lambda _: new())
    assert 2 <= len(calls) <= 4


@pytest.mark.parametrize("error", [ValueError("bad"), DiskError(errno.ENOSPC, "full", "maps.db")])
def test_an_error_that_no_wait_mends_is_raised_at_once(error):
    store = MemoryStore()
    store.write = failing(calls := [], error)
    with pytest.raises(type(error)):
        update(store, "m", lambda _: new())
    assert len(calls) == 1


def test_an_error_of_the_change_itself_is_raised_at_once():
    with pytest.raises(ConnectionError):
        update(MemoryStore(), "m", failing(calls := [], ConnectionError()))
    assert len(calls) == 1
