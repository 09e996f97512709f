"""What a stored spec cannot hold: its stream, and the way to the maps that it refers to."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial

from attrs import evolve

from arraynode.core.spec import ArraySpec, Rows
from arraynode.core.upstream import Outputs
from arraynode.hosting.chains.reducing import reduced
from arraynode.hosting.places.place import Place
from arraynode.hosting.places.refs import open_address
from arraynode.hosting.stores.store import SavedMap, Store, read_existing, read_status
from arraynode.hosting.stores.submitted import ELSEWHERE
from arraynode.items.source import RowSource


def references(spec: ArraySpec) -> dict[str, Outputs]:
    """Return the spec's references to other maps' outputs, by the name of the mapped or constant input."""
    return spec.upstreams | reduced(spec.task)


class Sources:
    """Holds the streams and references of one loop's maps. Any thread may call it. An open map waits until
    its stream is given or given up.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._streams: dict[str, RowSource] = {}
        self._given: dict[str, Rows] = {}
        self._tables: dict[str, str] = {}
        """For each map, the renewal that its stream was given for, once the renewal is known."""
        self._elsewhere: dict[str, dict[str, Outputs]] = {}
        self._downstream: defaultdict[str, set[str]] = defaultdict(set)

    def give_stream(self, uid: str, rows: Rows) -> None:
        """Give a map its stream. If the very same rows are given again, reading goes on where it was. Rows
        that broke off start again, unless they are an iterator, which cannot.
        """
        with self._lock:
            is_iterator = isinstance(rows, Iterator)
            readers = [each for each, given in self._given.items() if given is rows]
            if is_iterator and readers and uid not in readers:
                raise ValueError(f"the map {readers[0]} reads the same iterator: give each map its own")
            stream = self._streams.setdefault(uid, RowSource())
            self._tables.pop(uid, None)
            if not (uid in readers and stream.reading and (is_iterator or not stream.reading.error)):
                self._given[uid] = rows
                stream.give(rows)

    def drop_replaced_stream(self, uid: str) -> bool:
        """Forget the map's stream if another host has given the map a new one. Return whether it did."""
        with self._lock:
            if uid not in self._given:
                return False
            renewal = read_status(self._store, uid).renewal
            if is_replaced := self._tables.setdefault(uid, renewal) != renewal:
                self._streams[uid].pause()
                self._forget_stream(uid)
            return is_replaced

    def is_reading(self, uid: str, rows: Rows) -> bool:
        """Return whether the map was already given this very iterator, which cannot start again."""
        return isinstance(rows, Iterator) and self._given.get(uid) is rows

    def give_references(self, uid: str, elsewhere: dict[str, Outputs]) -> None:
        if elsewhere:
            self._elsewhere[uid] = elsewhere

    def give_up(self, saved: SavedMap) -> bool:
        """Stop waiting for a stream that was not given, and return whether the map was still waiting."""
        if saved.spec.items is not None or not saved.status.open:
            return False
        with self._lock:
            stream = self._streams.setdefault(saved.spec.uid, RowSource())
            if is_awaited := not (stream.reading or stream.is_given_up):
                stream.give_up()
            return is_awaited

    def needs_some(self, saved: SavedMap) -> bool:
        """Return whether the map needs a stream or a reference that only a submit can give a host."""
        return bool(saved.submitted.get(ELSEWHERE)) or (saved.spec.items is None and saved.status.open)

    def lacks(self, saved: SavedMap) -> bool:
        stream = self._streams.get(saved.spec.uid)
        has_no_stream = saved.spec.items is None and saved.status.open and not (stream and stream.reading)
        return has_no_stream or bool(self.missing(saved))

    def missing(self, saved: SavedMap) -> str:
        """Return why the map cannot reach its upstream, or "" if it can."""
        if saved.submitted.get(ELSEWHERE) and saved.spec.uid not in self._elsewhere:
            return f"the map {saved.spec.uid} reads from a map of another host: submit it again"
        return ""

    def bound(self, saved: SavedMap) -> ArraySpec:
        """Return the spec with its stream, and with references that can be read."""
        spec = self.with_references(saved)
        if spec.items is None and saved.status.open and spec.task:
            with self._lock:
                spec = evolve(spec, items=self._streams.setdefault(spec.uid, RowSource()))
        return spec

    def with_references(self, saved: SavedMap) -> ArraySpec:
        spec = saved.spec
        bound = {
            name: each if each.read else evolve(each, read=self._reader(spec.uid, name, each))
            for name, each in references(spec).items()
        }
        if spec.lists and bound.keys() & spec.lists.keys():
            spec = evolve(spec, items={name: bound.get(name, each) for name, each in spec.lists.items()})
        if spec.task and bound.keys() & spec.task.constants.keys():
            constants = {name: bound.get(name, each) for name, each in spec.task.constants.items()}
            spec = evolve(spec, task=evolve(spec.task, constants=constants))
        return spec

    def is_polled(self, saved: SavedMap) -> bool:
        """Return whether the map reads from a map in another store, whose saves wake nobody here."""
        return saved.spec.uid in self._elsewhere or any(
            each.folder for each in references(saved.spec).values()
        )

    def with_upstreams(self, saved: SavedMap) -> list[SavedMap]:
        """Return the map and the unfinished maps in this store that it waits for, however far back."""
        found, left = {saved.spec.uid: saved}, [saved]
        while left:
            downstream = left.pop()
            for name, each in references(downstream.spec).items():
                if each.folder or name in downstream.submitted.get(ELSEWHERE, ()) or each.uid in found:
                    continue
                if not self._is_done(each.uid) and (upstream := self._store.read(each.uid)):
                    found[each.uid] = upstream
                    left.append(upstream)
        return list(found.values())

    def downstream(self, uid: str) -> list[str]:
        """Return the uids of the maps that have been bound to read from the map `uid`."""
        with self._lock:
            return list(self._downstream.get(uid, ()))

    def let_go(self, saved: SavedMap) -> None:
        """Drop what is held for a map that is done, except what a retry can use."""
        uid, status = saved.spec.uid, saved.status
        with self._lock:
            # A submit may have given the stream of the next generation since the map was read.
            if (stream := self._streams.get(uid)) and self._is_done(uid):
                stream.pause()
                if not (status.open and stream.reading):
                    self._forget_stream(uid)
            for each in references(saved.spec).values():
                self._downstream[each.uid].discard(uid)

    def pause(self) -> None:
        with self._lock:
            for stream in self._streams.values():
                stream.pause()

    def _is_done(self, uid: str) -> bool:
        """Return whether the map is done or deleted. Only its status is read, and not its items."""
        try:
            return read_status(self._store, uid).done
        except ValueError:
            return True

    def _forget_stream(self, uid: str) -> None:
        self._streams.pop(uid).reading = None  # An executor may keep the spec that holds the stream.
        self._given.pop(uid, None)
        self._tables.pop(uid, None)

    def _reader(self, uid: str, name: str, outputs: Outputs) -> Callable[[], object] | None:
        if outputs.folder:
            return partial(_read_place, cache(partial(_open_with_data, outputs.folder)), outputs)
        if given := self._elsewhere.get(uid, {}).get(name):
            return given.read
        with self._lock:
            self._downstream[outputs.uid].add(uid)
        return partial(read_existing, self._store, outputs.uid)


def _open_with_data(address: str) -> Place:
    if (place := open_address(address)).spec.task is None:
        place.check_data()
    return place


def _read_place(opened: Callable[[], Place], outputs: Outputs) -> SavedMap:
    if (saved := opened().store.read(outputs.uid)) is None:
        raise ValueError(f"{outputs.folder} now holds another run than the one that this map reads from")
    return saved
