"""What the finished maps in a SQLite store cost a host that starts on it.

python -m tests.benchmarks.finished_maps STORE    starts one host, and prints its figures as JSON
"""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from attrs import evolve

from arraynode import ArraySpec, Host, MapPhase, SqliteStore, Task
from arraynode.hosting.stores import columns
from arraynode.testing import SimulatedPods
from tests.benchmarks.harness import Pair

MAPS, ITEMS = 10_000, 1_000


def fill(path, prefix):
    """Run one map, and copy its rows under other uids."""
    task, items = Task(command=["nothing"], inputs={"x": "int"}), {"x": list(range(ITEMS))}
    spec = ArraySpec(name="old", uid="the-first", task=task, items=items, output_prefix=prefix, batch=100)
    with closing(SqliteStore(path)) as store, Host(SimulatedPods(run=lambda *_: {}), store) as host:
        assert host.submit(spec).wait().phase is MapPhase.SUCCEEDED
        saved = store.read(spec.uid)
    text = json.dumps(saved.spec.to_dict())
    with closing(sqlite3.connect(path)) as db, db:
        for uid in map(str, range(1, MAPS)):
            copy = text.replace(spec.uid, uid)
            spec_id = db.execute("INSERT INTO specs (spec) VALUES (?)", [copy]).lastrowid
            row = columns.encode(evolve(saved, status=evolve(saved.status, uid=uid)))
            db.execute(
                "INSERT INTO maps VALUES (:uid, :spec_id, :status, :abort_reason, :submitted, :done)",
                row | {"uid": json.dumps(uid), "spec_id": spec_id},
            )
    with closing(SqliteStore(path)) as store:
        assert (len(store.uids()), store.unfinished(), store.read("1").spec.size) == (MAPS, [], ITEMS)


def start(path):
    """The time leaves out the imports. It ends with a new map, whose rounds wait behind any others."""
    started = time.perf_counter()
    with closing(SqliteStore(path)) as store, Host(SimulatedPods(), store) as host:
        assert host.submit(ArraySpec(name="new", size=1)).wait().phase is MapPhase.SUCCEEDED
        seconds = time.perf_counter() - started
        store.delete(store.read("new"))
    # Unlike `ru_maxrss`, this peak does not begin at that of the parent process.
    kibibytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return {"ms": seconds * 1000, "MB": kibibytes * 1024 / 10**6}


@contextmanager
def finished_maps(unit):
    def measure(path):
        return json.loads(subprocess.check_output([sys.executable, "-m", __name__, path]))[unit]

    with tempfile.TemporaryDirectory() as folder:
        fill(f"{folder}/full.db", f"{folder}/prefix")
        SqliteStore(f"{folder}/empty.db").close()
        yield Pair(
            work=f"A host's start and first map, on a store with {MAPS:,} finished maps of {ITEMS:,} items",
            peer_name="an empty one",
            ours=lambda: measure(f"{folder}/full.db"),
            peer=lambda: measure(f"{folder}/empty.db"),
            target_ratio=2,
            unit=unit,
        )


if __name__ == "__main__":
    print(json.dumps(start(sys.argv[1])))
