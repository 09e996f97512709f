import json
import subprocess
import sys
import threading
import urllib.error

import pytest

import arraynode

FILES = {
    "settings.py": """
import dataclasses, enum, functools, random, sqlite3, threading
from os import environ
random.seed(0)
SCALE, MISSING, LOCK, RNG = 1, object(), threading.Lock(), random.Random(0)
DB = sqlite3.connect(":memory:")
MODEL = bytes(20_000_000)
DATA = None
DEV, PROD = {"name": "dev"}, {"name": "prod"}
CURRENT = DEV
TABLE = {"a": 1, "gone": 2}
class Client:
    limit = 1
    def __init__(self): self.lock, self.url = threading.Lock(), "old"
    def get(self): return "old"
CLIENT = Client()
class Color(enum.Enum): RED = 1
class Refused(Exception): pass
@dataclasses.dataclass
class Point: x: int
@functools.cache
def cached(): return "old"
@functools.singledispatch
def show(x): return "any"
def patched(): return "old"
def calls_patched(table=TABLE): return patched(), table
""",
    "edited.py": "import functools\n@functools.cache\ndef f(): return g()\ndef g(k=1): return k",
    "deleted.py": """
import dataclasses, threading
LOCK = threading.Lock()
@dataclasses.dataclass
class Box: x: int
def f():
    with LOCK: return Box(1)
""",
    "space/pkg/__init__.py": "from .registry import NAMES",
    "space/pkg/registry.py": "NAMES = []",
    "space/pkg/plugin.py": """
from . import NAMES
def f():
    from .late import X
    return X
NAMES.append(f)
""",
    "space/pkg/late.py": "X = 'late'",
    "in_body.py": "X = 1",
    "never_imported.py": "X = 3",
    "of_item.py": "class Item:\n    k = 1",
    "unrelated.py": "import os; os.mkdir('only once')",
}

CALLER = """
import functools, os, pickle, random, shutil, subprocess, sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
import deleted, edited, in_body, of_item, settings, space.pkg.plugin, unrelated
from settings import LOCK, MISSING
from arraynode.functions.packing import Packer

settings.SCALE, settings.CURRENT, settings.DATA = 10, settings.PROD, [1]
settings.TABLE["a"] = 5
del settings.TABLE["gone"]
settings.CLIENT.url, settings.Client.limit, settings.Client.get = "new", 2, lambda self: "new"
settings.patched = lambda: "new"
settings.show.register(int, lambda x: "int")
in_body.X = of_item.Item.k = 2
open("edited.py", "w").write("def g(k=100): return -k")
os.remove("deleted.py")
NOTHING = object()

@functools.cache
def scaled(x): return x * settings.SCALE

def nested(method):
    with ProcessPoolExecutor(1, get_context(method)) as pool:
        return pool.submit(scaled, 2).result()

def check(item):
    import in_body, never_imported
    return {
        "settings": (settings.SCALE, settings.DATA, settings.calls_patched(), settings.show(1)),
        "aliases": (settings.CURRENT is settings.PROD, settings.DEV, LOCK is settings.LOCK),
        "client": (settings.CLIENT.url, settings.CLIENT.limit, settings.CLIENT.get()),
        "rebuilt": (len(settings.MODEL), settings.DB.execute("select 1").fetchone()),
        "installed": settings.environ is os.environ,
        "disk": (edited.f(), deleted.f()),
        "package": (len(space.pkg.NAMES), space.pkg.plugin.f()),
        "body": (in_body.X, never_imported.X),
        "item": (item[0].k, item[1] is MISSING, item[2] is NOTHING),
        "identity": (MISSING, NOTHING, settings.Color.RED, settings.Point(1), settings.Refused),
        "nested": (nested("fork"), nested("spawn")),
    }

WORKER = '''
import pickle, sys
from arraynode.functions.worker.unpacking import Unpacker
packed, item = pickle.load(sys.stdin.buffer)
unpacker = Unpacker(packed)
sys.stdout.buffer.write(unpacker.dump_result(unpacker.function(unpacker.load_item(item))))
'''
if __name__ == "__main__":
    item = of_item.Item(), MISSING, NOTHING
    packer = Packer(check, None, elsewhere=sys.argv[1] == "True")
    request = pickle.dumps((packer.packed, packer.dump_item(item)))
    assert len(request) < 100_000 and b"only once" not in request
    nested = lambda method: 20
    expected = check(item)
    if sys.argv[1] == "True":
        shutil.rmtree(os.getcwd())
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", WORKER]
    got = pickle.loads(subprocess.check_output(command, input=request, cwd=sys.prefix))
    assert got == expected, {key: (got[key], expected[key]) for key in got if got[key] != expected[key]}
"""


def run(folder, files, script, *args):
    for name, text in {**files, "script.py": script}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    done = subprocess.run([sys.executable, "script.py", *args], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_worker_has_what_the_caller_has_in_memory(tmp_path, elsewhere):
    run(tmp_path, FILES, CALLER, str(elsewhere))


def test_workers_draw_different_numbers_unless_they_are_told_a_seed(tmp_path):
    seeded = "import random, numpy as np; random.seed(0); np.random.seed(0)\n"
    seeded += "A, B, C = random.Random(0), np.random.default_rng(0), {'k': np.random.RandomState(0)}"
    script = """
import arraynode, json, numpy as np, seeded
from random import Random, random
from numpy.random import rand
rng = np.random.default_rng(0)
def draw(item):
    free = [random(), rand(), rng.random(), seeded.A.random(), seeded.B.random(), seeded.C["k"].rand()]
    np.random.seed(1)
    return [*free, rand(), item.random()]
print(json.dumps([arraynode.map(draw, [seeded.A])[0] for _ in range(2)]))
"""
    first, second = json.loads(run(tmp_path, {"seeded.py": seeded}, script).stdout)
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 6 + [True] * 2


def test_what_cannot_be_carried_over_is_named(tmp_path):
    module = "MODEL = bytearray(9_000_000)\nDB = None\ndef f(x): return x"
    script = """
import arraynode, mine, sqlite3
mine.MODEL[5], mine.DB = 1, sqlite3.connect(":memory:")
assert arraynode.map(mine.f, [1]) == [1]
"""
    done = run(tmp_path, {"mine.py": module}, script)
    assert "mine.MODEL is too large to send" in done.stderr
    assert "mine.DB cannot be pickled" in done.stderr


def test_a_module_may_map_while_it_is_imported(tmp_path):
    module = "import arraynode\nK = 3\ndef f(x): return x * K\nprint(arraynode.map(f, [1]))"
    assert run(tmp_path, {"mine.py": module}, "import mine").stdout == "[3]\n"


def test_an_exception_keeps_its_type_and_what_can_travel():
    class Response:
        def __init__(self):
            self.status, self.socket = 429, threading.Lock()

    class StatusError(Exception):
        __slots__ = ("tries",)

        def __init__(self, *, response):
            super().__init__("refused")
            self.response, self.tries, self.itself = response, 3, self

    def fail(index):
        raise [
            urllib.error.HTTPError("url", 429, "Slow down", {"Retry-After": "1"}, sys.stdin),
            StatusError(response=Response()),
            ExceptionGroup("both", [KeyError(threading.Lock()), ValueError(1)]),
            FileNotFoundError(2, "No such file", "name"),
            json.JSONDecodeError("bad", "text", 1),
        ][index]

    http, status, group, missing, bad = arraynode.map(fail, range(5), errors="return", parallelism=1)
    assert (type(http), http.code, http.headers) == (urllib.error.HTTPError, 429, {"Retry-After": "1"})
    assert (type(status), status.response.status, status.tries) == (StatusError, 429, 3)
    assert status.itself is status
    assert [type(each) for each in group.exceptions] == [KeyError, ValueError]
    assert (type(missing), str(missing)) == (FileNotFoundError, "[Errno 2] No such file: 'name'")
    assert (bad.pos, str(bad)) == (1, "bad: line 1 column 2 (char 1)")
