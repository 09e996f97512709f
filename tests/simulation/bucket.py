"""Storage for the simulation: a bucket in memory that can fail, and background work that runs when told."""

import json
from collections import deque
from concurrent.futures import Future
from functools import cache
from typing import ClassVar

import fsspec
from attrs import evolve
from fsspec.implementations.memory import MemoryFileSystem

from arraynode import ArraySpec, PodOptions, Task
from arraynode.core.jobs import Attempt
from arraynode.storage.archive import Archive
from arraynode.storage.cache.contents import Hasher
from arraynode.storage.cache.entries import Entries
from arraynode.storage.cache.keys import KEY_BYTES, Keys, Surroundings
from arraynode.storage.prefix import claim_and_stage
from arraynode.storage.staging import listed_items
from copilot import storage
from copilot.formats.records import Commit, Span, write_record
from copilot.formats.table import ItemTable

PREFIX, CACHE = "simulated://prefix", "simulated://cache"
FIRST_WORD = "first"


class Bucket(MemoryFileSystem):
    protocol = "simulated"
    cachable = False
    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]
    writes_left = None
    """If set, the prefix takes that many more writes, and is then out of reach."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("simulated://"))

    def _open(self, path, mode="rb", **options):
        if "r" not in mode and Bucket.writes_left is not None and path.startswith("/prefix/"):
            Bucket.writes_left -= 1
            if Bucket.writes_left < 0:
                raise ConnectionError("injected fault")
        return super()._open(path, mode, **options)


fsspec.register_implementation("simulated", Bucket, clobber=True)


def files(folder):
    root = f"/{folder.removeprefix('simulated://')}/"
    return {name.removeprefix(root): file.getvalue() for name, file in Bucket.store.items() if root in name}


def put_files(folder, contents):
    for name, data in contents.items():
        storage.write_bytes(storage.join(folder, name), data)


def clear(*folders):
    for folder in folders:
        for name in files(folder):
            storage.remove_file(storage.join(folder, name))


def task_that_says(word):
    return Task(command=[word], inputs={"x": "int"}, outputs={"y": "str"})


def with_task(spec, word=FIRST_WORD):
    items = {"x": [100 + index for index in range(spec.size)]}
    return evolve(spec, task=task_that_says(word), items=items, output_prefix=PREFIX)


def run_attempt(attempt):
    """Do as the copilot does, from the stored task and row alone. Returns the output."""
    task = json.loads(files(PREFIX)["task.json"])
    output = f"{task['command'][0]} {ItemTable(PREFIX).row(attempt.index)['x']} attempt {attempt.number}"
    write_record(PREFIX, *attempt, Commit({"y": output}, span=Span(1, 1)), task["uid"])
    return output


def leave_finished_map(spec, note, *, has_owner=True):
    """Fill the spec's prefix as a map does that has succeeded."""
    prefix = spec.output_prefix
    claim_and_stage(spec, listed_items(spec.items, spec.task))
    for index, x in enumerate(spec.items["x"]):
        commit = Commit({"y": f"{spec.task.command[0]} {x} {note}"}, span=Span(1, 1))
        write_record(prefix, index, 0, commit, spec.uid)
    task = json.dumps({"uid": spec.uid, "command": spec.task.command}).encode()
    put_files(prefix, {"results.jsonl": note.encode(), "task.json": task})
    if not has_owner:
        storage.remove_file(storage.join(prefix, "owner.json"))


@cache
def cache_files(indexes):
    """A cache that holds these items' results under the first task."""
    prefix, place = "simulated://earlier", "simulated://filling"
    spec = with_task(ArraySpec(name="earlier", size=max(indexes) + 1, pod=PodOptions()))
    leave_finished_map(spec := evolve(spec, output_prefix=prefix), "cached")
    table = ItemTable(prefix)
    keys = Keys(spec, spec.task, table, Surroundings())
    entries = Entries(place, spec.task, Archive(prefix), lambda: None)
    for index in indexes:
        entries.store(keys.note(index, table.row(index), Hasher())[:KEY_BYTES], Attempt(index, 0))
    found = files(place)
    clear(prefix, place)
    return found


class Background:
    """Makes a node's calls in order, each at once or before a later round. A restart loses the rest."""

    def __init__(self, is_slow, draw_outage):
        self._is_slow, self._draw_outage = is_slow, draw_outage
        self._waiting = deque()

    def __call__(self, call):
        self._waiting.append((call, future := Future()))
        self.run()
        return future

    def run(self):
        while self._waiting and not self._is_slow():
            call, future = self._waiting.popleft()
            Bucket.writes_left = self._draw_outage()
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            finally:
                Bucket.writes_left = None
