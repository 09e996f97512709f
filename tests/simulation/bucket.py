"""Storage for the simulation: a bucket in memory that can fail, and background work that runs when told."""

import io
import json
from collections import defaultdict, deque
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import ClassVar
from unittest import mock

import fsspec

from arraynode import ArraySpec, PodOptions, Task, background
from arraynode.core.jobs import Attempt
from arraynode.items.source import Reading
from arraynode.storage.arrivals import intake, stream
from arraynode.storage.cache.entries import Entries
from arraynode.storage.cache.keys import KEY_BYTES, Keys
from arraynode.storage.inputs.staging import listed_items
from arraynode.storage.prefix.owner import claim_and_stage
from arraynode.storage.records.archive import Archive
from arraynode.storage.sources.contents import Hasher
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.formats import segments
from copilot.formats.records import Commit, Span, write_record
from copilot.formats.table import ItemTable
from copilot.sources.observer import MadeFrom
from tests.simulation.checker import Violation

PREFIX, UPSTREAM_PREFIX, CACHE = "simulated://prefix", "simulated://prefix-upstream", "simulated://cache"
FIRST_WORD = "first"
WINDOW = 3


class Bucket:
    """The few calls of fsspec that storage makes. Its own memory file system is several times slower."""

    folders: ClassVar = defaultdict(dict)
    """The files below each top folder, by their names there."""
    writes = 0
    """Rises with each change."""
    writes_left = None
    """If set, the prefixes take that many more writes, and are then out of reach."""
    meet = None
    """If set, it is called before each request and after each change, and may raise."""

    def __init__(self, **options):
        pass

    @staticmethod
    def _strip_protocol(url):
        return url

    @staticmethod
    def _meet():
        if Bucket.meet:
            Bucket.meet()

    def _place(self, url):
        self._meet()
        top, _, name = url.removeprefix("simulated://").partition("/")
        return self.folders[f"simulated://{top}"], name

    def cat_file(self, url, start=None, end=None):
        folder, name = self._place(url)
        if name not in folder:
            raise FileNotFoundError(url)
        return folder[name][start:end]

    def open(self, url, mode):
        stream = io.BytesIO(data := self.cat_file(url))
        stream.size = len(data)
        return stream

    def pipe_file(self, url, data, mode="overwrite"):
        if Bucket.writes_left is not None and url.startswith(PREFIX):
            Bucket.writes_left -= 1
            if Bucket.writes_left < 0:
                raise ConnectionError("injected fault")
        folder, name = self._place(url)
        if mode == "create" and name in folder:
            raise FileExistsError(url)
        folder[name] = bytes(data)
        Bucket.writes += 1
        self._meet()

    def put_file(self, path, url):
        with open(path, "rb", buffering=0) as file:
            self.pipe_file(url, file.read())

    def rm_file(self, url):
        self.cat_file(url)
        folder, name = self._place(url)
        del folder[name]
        Bucket.writes += 1
        self._meet()

    def find(self, url):
        folder, name = self._place(url := url.rstrip("/"))
        start = name and f"{name}/"
        return sorted(f"{url}/{each.removeprefix(start)}" for each in folder if each.startswith(start))

    def ls(self, url, detail):
        root = url.rstrip("/") + "/"
        if not (below := self.find(url)):
            raise FileNotFoundError(url)
        return sorted({root + each.removeprefix(root).partition("/")[0] for each in below})

    def info(self, url):
        folder, name = self._place(url)
        if name not in folder and self.find(url):
            return {"type": "directory", "size": 0}
        return {"type": "file", "size": len(self.cat_file(url))}


fsspec.register_implementation("simulated", Bucket, clobber=True)


def files(folder):
    """The folder itself, so copy it to keep it."""
    return Bucket.folders[folder]


def task_that_says(word, kind="int"):
    return Task(command=[word], inputs={"x": kind}, outputs={"y": "str"})


def first_values(size):
    return [100 + index for index in range(size)]


def run_attempt(prefix, attempt):
    """Do as the copilot does, from the stored task and row alone. Returns the input and the output."""
    try:
        task, x = json.loads(files(prefix)["task.json"]), ItemTable(prefix).row(attempt.index)["x"]
    except ValueError as error:
        raise Violation("an item runs only once its row is stored", repr(error)) from error
    output = f"{task['command'][0]} {x} attempt {attempt.number}"
    write_record(prefix, *attempt, Commit({"y": output}, span=Span(1, 1)), task["uid"])
    return x, output


def leave_finished_map(spec, note, *, has_owner=True):
    """Fill the spec's prefix as a map does that has succeeded."""
    prefix = spec.output_prefix
    claim_and_stage(spec, listed_items(spec.items, spec.task))
    for index, x in enumerate(spec.items["x"]):
        commit = Commit({"y": f"{spec.task.command[0]} {x} {note}"}, span=Span(1, 1))
        write_record(prefix, index, 0, commit, spec.uid)
    task = json.dumps({"uid": spec.uid, "command": spec.task.command}).encode()
    files(prefix).update({"results.jsonl": note.encode(), "task.json": task})
    if not has_owner:
        storage.remove_file(storage.join(prefix, "owner.json"))


@cache
def cache_files(indexes):
    """A cache that holds these items' results under the first task."""
    prefix, place = "simulated://earlier", "simulated://filling"
    task, items = task_that_says(FIRST_WORD), {"x": first_values(max(indexes) + 1)}
    spec = ArraySpec(name="earlier", task=task, items=items, output_prefix=prefix, pod=PodOptions())
    leave_finished_map(spec, "cached")
    table = ItemTable(prefix)
    keys = Keys(spec, spec.task, table, Surroundings())
    entries = Entries(place, spec.task, Archive(prefix), lambda: None)
    for index in indexes:
        entries.store(
            keys.note(index, table.row(index), Hasher())[:KEY_BYTES], Attempt(index, 0), MadeFrom({}, {})
        )
    del Bucket.folders[prefix]
    return Bucket.folders.pop(place)


def settle(future, call):
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
    return future


@contextmanager
def in_miniature():
    """No threads, so that a seed decides all, and limits so low that a few items reach them."""
    with (
        mock.patch.object(background, "in_background", lambda call: settle(Future(), call)),
        mock.patch.object(stream, "WINDOW", WINDOW),
        mock.patch.object(intake, "_ITEMS_AT_ONCE", 3),
        mock.patch.multiple(segments, BLOCK=4, _MAX_BLOCKS=3),
    ):
        yield


class Background:
    """Makes a node's calls in order, each at once or before a later round. A restart loses the rest."""

    def __init__(self, is_slow, draw_outage, start_reader):
        self._start_reader = start_reader
        self._is_slow, self._draw_outage = is_slow, draw_outage
        self._waiting = deque()

    def __call__(self, call):
        if isinstance(reading := getattr(getattr(call, "func", None), "__self__", None), Reading):
            return self._start_reader(reading, call)
        self._waiting.append((call, future := Future()))
        self.run()
        return future

    def run(self):
        while self._waiting and not self._is_slow():
            call, future = self._waiting.popleft()
            Bucket.writes_left = self._draw_outage()
            try:
                settle(future, call)
            finally:
                Bucket.writes_left = None
