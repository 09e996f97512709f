"""What every store must do. Subclass the contract in a test module, and pytest runs it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from attrs import evolve

from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.hosting.stores.store import (
    Conflict,
    SavedMap,
    Store,
    delete_map,
    read_existing,
    read_status,
    unfinished_uids,
    update,
)
from arraynode.testing.contracts import expect

_TEXTS = ["a", "A", "a ", "'; DROP TABLE maps; --", "%s %(x)s ? :x \\", "a\0b", "a\0c", "\ud800", "naïve ✓"]


class StoreContract:
    """A subclass sets `self.store` before each test. Optional methods are tested if the store has them."""

    store: Store
    """A store with no maps."""

    def reopen(self) -> None:
        """Replace `self.store` with the one that a restarted host would open. By default it stays."""

    def test_an_empty_store_has_no_maps(self) -> None:
        expect((list(self.store.uids()), self.store.read("m")), ([], None))

    def test_every_part_of_a_map_is_kept(self) -> None:
        submitted = {"z": [1, 0.1, None, True, 2**70], "a": {"": {}}, "texts": _TEXTS}
        saved = evolve(_new("m"), abort_reason="", submitted=submitted)
        self.store.write(saved, replacing=None)
        self.reopen()
        expect(self.store.read("m"), saved)

    def test_any_text_is_data(self) -> None:
        maps = [evolve(_new(text), abort_reason=text) for text in _TEXTS]
        for saved in maps:
            self.store.write(saved, replacing=None)
        self.reopen()
        expect(list(self.store.uids()), _TEXTS)
        expect([self.store.read(text) for text in _TEXTS], maps)

    def test_maps_are_listed_oldest_first_whatever_is_written_later(self) -> None:
        first, *_ = map(self._add, "bca")
        self.store.write(_next(first), replacing=first)
        expect(list(self.store.uids()), ["b", "c", "a"])

    def test_a_change_to_any_part_is_kept_and_makes_earlier_reads_stale(self) -> None:
        self._add("m")
        changes: list[Callable[[SavedMap], SavedMap]] = [
            _next,
            lambda saved: evolve(saved, spec=evolve(saved.spec, parallelism=7)),
            lambda saved: evolve(saved, abort_reason="stop"),
            lambda saved: evolve(saved, submitted={"new": 1}),
        ]
        for change in changes:
            stale = read_existing(self.store, "m")
            self.store.write(changed := change(stale), replacing=stale)
            _expect_error(Conflict, partial(self.store.write, _next(stale), replacing=stale))
            self.reopen()
            expect(self.store.read("m"), changed)

    def test_a_map_is_created_only_once(self) -> None:
        first = self._add("m")
        _expect_error(Conflict, partial(self.store.write, _next(first), replacing=None))
        expect(self.store.read("m"), first)

    def test_a_map_that_is_absent_cannot_be_replaced(self) -> None:
        _expect_error(Conflict, partial(self.store.write, _new("m"), replacing=_new("m")))
        expect(self.store.read("m"), None)

    def test_threads_lose_none_of_each_others_changes(self) -> None:
        def count(_: int) -> None:
            update(self.store, "m", lambda saved: _next(saved or _new("m")))

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(count, range(60)))
        expect(read_existing(self.store, "m").status.revision, 60)

    def test_a_map_is_unfinished_until_it_is_done_and_again_when_retried(self) -> None:
        first, *_ = map(self._add, "bca")
        for done in (False, True, False):
            status = evolve(first.status, phase=MapPhase.ABORTED, done=done)
            self.store.write(evolve(first, status=status), replacing=self.store.read("b"))
            self.reopen()
            is_left_out = done and hasattr(self.store, "unfinished")
            expect(list(unfinished_uids(self.store)), ["c", "a"] if is_left_out else ["b", "c", "a"])

    def test_a_status_is_the_latest_that_was_written(self) -> None:
        saved = self._add("m")
        expect(read_status(self.store, "m"), saved.status)
        self.store.write(_next(saved), replacing=saved)
        expect(read_status(self.store, "m"), _next(saved).status)
        _expect_error(ValueError, partial(read_status, self.store, "absent"))

    def test_deletion_compares_and_frees_the_uid_or_is_refused(self) -> None:
        stale, other = self._add("m"), self._add("other")
        self.store.write(_next(stale), replacing=stale)
        can_delete = hasattr(self.store, "delete")
        _expect_error(Conflict if can_delete else ValueError, partial(delete_map, self.store, stale))
        expect(saved := read_existing(self.store, "m"), _next(stale))
        if not can_delete:
            return
        delete_map(self.store, saved)
        _expect_error(Conflict, partial(delete_map, self.store, saved))
        _expect_error(Conflict, partial(self.store.write, _next(saved), replacing=saved))
        self.reopen()
        expect((self.store.read("m"), list(unfinished_uids(self.store))), (None, ["other"]))
        self.store.write(again := _new("m", size=5), replacing=None)
        expect([self.store.read(uid) for uid in self.store.uids()], [other, again])

    def _add(self, uid: str) -> SavedMap:
        self.store.write(_new(uid), replacing=None)
        return read_existing(self.store, uid)


def _new(uid: str, size: int = 3) -> SavedMap:
    task, items = Task(command=["true"], inputs={"x": "int"}), {"x": list(range(size))}
    spec = ArraySpec(name="contract", uid=uid, task=task, items=items, output_prefix="/unused")
    return SavedMap(spec=ArraySpec.from_dict(spec.to_dict()), status=Status.initial(spec))


def _next(saved: SavedMap) -> SavedMap:
    return evolve(saved, status=evolve(saved.status, revision=saved.status.revision + 1))


def _expect_error(kind: type[Exception], call: Callable[[], object]) -> None:
    try:
        call()
    except kind:
        return
    raise AssertionError(f"expected {kind.__name__}, and nothing was raised")
