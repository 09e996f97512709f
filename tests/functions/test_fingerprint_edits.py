"""Each case is a small project in which `N` stands for the number that is edited."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import pytest

from arraynode.functions.fingerprint import Fingerprint

SCORE = "def score(): return N\n"
TIMED = f"import time\nSTARTED = time.time()\n{SCORE}"
CASES = {
    "attribute": ("import helper\nf = lambda x: helper.score()", TIMED),
    "from": ("from helper import score\nf = lambda x: score()", TIMED),
    "getattr": ("import helper\nf = lambda x: getattr(helper, x)()", SCORE),
    "argument": ("import helper\nuse = lambda m: m.score()\nf = lambda x: use(helper)", SCORE),
    "container": ("import helper\nALL = {'a': [helper]}\nf = lambda x: ALL[x][0].score()", SCORE),
    "either": ("import helper, os\nf = lambda x: (helper if x else os).score()", SCORE),
    "module dict": ("import helper\nf = lambda x: helper.__dict__[x]()", SCORE),
    "module getattr": ("import helper\nf = lambda x: helper.a", "def __getattr__(n): return N"),
    "globals": ("from helper import f", SCORE + "f = lambda x: globals()[x]()"),
    "eval": ("from helper import f", SCORE + "f = lambda x: eval(x)"),
    "sys.modules": ("import sys, helper\nf = lambda x: sys.modules[x].score()", SCORE),
    "import_module": ("import helper\nfrom importlib import import_module as i\nf = lambda x: i(x)", SCORE),
    "inner import": ("import helper\ndef f(x):\n import helper\n return helper.score()", TIMED),
    "inner from": ("import helper\ndef f(x):\n from helper import score\n return score()", TIMED),
    "through unloaded": ("import helper\ndef f(x):\n import a.b.c", SCORE),
    "through a submodule": ("import helper, a\ndef f(x):\n from a import b", SCORE),
    "through a spec": (
        "import helper, importlib.util\nf = lambda x: importlib.util.spec_from_file_location(x)",
        SCORE,
    ),
    "own module by name": (
        "from helper import f",
        SCORE + "def f(x):\n import sys\n return sys.modules[__name__]",
    ),
    "unloaded library": ("import helper\ndef f(x):\n import wave, click, absent\n return N", TIMED),
    "inner as": ("import a.b.c\ndef f(x):\n import a.b.c as m\n return m.score()", TIMED),
    "submodules": ("import a.b.c\nf = lambda x: a.b.c.score()", TIMED),
    "closure": ("def make():\n import helper\n return lambda x: helper.score()\nf = make()", TIMED),
    "setting": ("import helper\nhelper.SCALE = N\nf = lambda x: helper.SCALE", "SCALE = 0"),
    "runpy": ("import runpy\nf = runpy.run_path('helper.py')['f']", SCORE + "f = lambda x: score()"),
    "query": ("LIMIT = N\nf = lambda x: x.query('a < @LIMIT')", ""),
    "registry": ("R = {}\nR['a'] = lambda: N\nf = lambda x: R[x]()", ""),
    "subclasses": ("class A: pass\nclass B(A): n = N\nf = lambda x: A.__subclasses__()", ""),
    "dispatch": ("@functools.singledispatch\ndef f(x): pass\nf.register(int, lambda x: N)\nUSE = 'f(1)'", ""),
    "dispatch method": (
        "class f:\n @functools.singledispatchmethod\n def m(s, x): pass\n @m.register\n"
        " def _(s, x: int): return N\n @m.register\n def _(s, x: str): pass\nUSE = 'f().m(1)'",
        "",
    ),
    "base": ("import helper\nclass f(helper.A): pass", "class A:\n @property\n def p(s): return N"),
    "metaclass": ("class M(type):\n def __call__(c, x): return N\nclass f(metaclass=M): pass", ""),
    "inner class": ("def f(x):\n class A: n = N\n return A", ""),
    "method": ("class A:\n def m(s, x): return s.n()\n def n(s): return N\nf = A().m", ""),
    "callable": ("class A:\n def __call__(s, x): return s.n\nf = A()\nf.n = N", ""),
    "wrapped": ("import contextlib\n@contextlib.contextmanager\ndef f(x): yield N", ""),
    "cache": ("@functools.cache\ndef g(x): return N\nf = lambda x: g(x)\nUSE = 'g(1)'", ""),
    "partial": ("f = functools.partial(lambda x, k: x, k={'a', 'b', 'c', N})", ""),
    "default": ("def f(x, *, k=N): return x in {'a', 'b', 'c'}", ""),
    "setup": ("import helper\nf = abs\nsetup = lambda: helper.score()", TIMED),
    "random": ("from random import random, choice\nf = lambda x: random() + choice(x) + N", ""),
    "seed": ("import random\nR = random.Random(N)\nf = lambda x: R.random()", ""),
    "numpy": ("from numpy.random import rand\nfrom numpy import *\nf = lambda x: sum(sin(rand(N)))", ""),
    "ufunc": ("import numpy\ng = numpy.frompyfunc(lambda x: N, 1, 1)\nf = lambda x: g(x)", ""),
    "lock and logger": (
        "import helper\nf = lambda x: getattr(helper, x)",
        "import logging, threading, queue\nfrom os import environ\n"
        "A = logging.getLogger('a'), threading.Lock(), threading.Event(), queue.Queue(), N",
    ),
    "connection": (
        "from helper import C\nf = lambda x: C",
        "import sqlite3\nC = sqlite3.connect('', timeout=N)",
    ),
    "enum": (
        "import enum\nclass E(enum.Flag):\n A = 4\n B = N\nf = lambda x: E(x)\nUSE = 'E.A | E.B, ~E.A'",
        "",
    ),
    "dataclass": (
        "import dataclasses, typing\nT = typing.TypeVar('T')\n@dataclasses.dataclass(frozen=True)\n"
        "class A(typing.Generic[T]):\n a: list[T] | None = object()\n b: int = N\nf = abs\nitem = A(1, 2)",
        "",
    ),
    "attrs": ("import attrs\n@attrs.frozen\nclass A:\n a: int = N\nf = abs\nitem = A(1)", ""),
    "pydantic": (
        "import pydantic\nclass Q(pydantic.BaseModel):\n a: int = pydantic.Field(0, lt=N)\n"
        " @pydantic.field_validator('a')\n def v(c, a): return a\n"
        "class P(pydantic.BaseModel):\n q: list[Q]\n b: str\nT = pydantic.TypeAdapter(list[P])\n"
        "f = lambda x: T\nitem = P(q=[], b='')\nUSE = 'P(q=[Q()], b=str()).b = str(); P.model_json_schema()'",
        "",
    ),
    "item function": ("import helper\nf = abs\nitem = [lambda: helper.score()]", TIMED),
    "item instance": (
        "import helper\nf = abs\nitem = helper.A()",
        TIMED + "class A:\n m = lambda s: score()",
    ),
    "item array": ("import numpy\nf = abs\nitem = numpy.arange(9000.)\nitem[4000] = N / 2", ""),
    "item frame": ("import pandas\nf = abs\nitem = pandas.DataFrame({'a': ['x', 'y'], 'b': [0, N]})", ""),
    "item path": ("import pathlib\nf = abs\nitem = pathlib.Path('a', str(N))", ""),
    "item sets": ("f = abs\nitem = {frozenset('abc'), frozenset('de'), ('f', N), 'g'}", ""),
    "item deep": ("f = abs\nitem = [N]\nfor _ in range(5000): item = [item]\nitem.append(item)", ""),
}
DRIVER = """
import functools, json, os, sys, types
from arraynode.functions.fingerprint import Fingerprint
def take(scope):
    made = Fingerprint(scope["f"], scope.get("setup"))
    return made.parts | {"item": made.of_item(scope.get("item"))}
driver, found = sys.modules["__main__"], {}
for case in os.listdir(root := sys.argv[1]):
    os.chdir(folder := os.path.join(root, case))
    sys.path.insert(0, folder)
    sys.modules["__main__"] = script = types.ModuleType("__main__")
    exec(open("job.py").read(), vars(script))
    first = take(vars(script))
    exec(vars(script).get("USE", ""), vars(script))
    found[case] = first, take(vars(script))
    for name in ("helper", "a", "a.b", "a.b.c"):
        sys.modules.pop(name, None)
    sys.path.remove(folder)
print(json.dumps(found))
"""


def run(script, *arguments, seed=0, cwd=None):
    command = [sys.executable, "-B", "-c", script, *arguments]
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    return json.loads(subprocess.check_output(command, env=environment, cwd=cwd))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The first run, one with edits that the function cannot see, and one with `N` edited."""
    found = []
    for seed, number in enumerate("112"):
        root = tmp_path_factory.mktemp("cases")
        for case, (script, helper) in CASES.items():
            script = f"import functools, time\nNOW = time.time()\nresults = {seed}\n{script}"
            (root / case / "a/b").mkdir(parents=True)
            for file, text in {"job.py": script, "helper.py": helper, "a/b/c.py": helper}.items():
                (root / case / file).write_text("# A comment\n" * seed + re.sub(r"\bN\b", number, text))
        found.append(run(DRIVER, root, seed=seed))
    return found


@pytest.mark.parametrize("case", CASES)
def test_only_the_edit_changes_it(runs, case):
    (first, again), (moved, _), (edited, _) = (each[case] for each in runs)
    assert first != edited
    assert first == again
    assert first == moved


@pytest.mark.parametrize(
    ("case", "name"),
    [("getattr", "helper.score"), ("default", "the function"), ("setting", "helper.SCALE"), ("seed", "R")],
)
def test_the_change_is_named(runs, case, name):
    made = Fingerprint(abs, None)
    made.parts = runs[2][case][0]
    assert made.changes_since(runs[0][case][0], {}) == [name]


def test_items_that_differ_or_cannot_be_read_get_other_keys():
    row, buffer, key = [0], bytearray(b"a"), Fingerprint(abs, None).of_item
    items = [
        [1],
        [1.0],
        [True],
        ["1"],
        [b"1"],
        [[1]],
        (1,),
        {1},
        {1: 1},
        [0.0],
        [-0.0],
        [row, row],
        [[0], [0]],
    ]
    keys = [*map(key, items), key(buffer)]
    buffer[0] = 0
    unreadable = (each for each in row)
    keys += [key(buffer), key(unreadable), key(unreadable)]
    assert len(set(keys)) == len(keys)
    thread = threading.Thread(target=lambda: keys.append(key([1])))
    thread.start()
    thread.join()
    assert keys[-1] == keys[0]


WATCH_IMPORTS = """
from arraynode.functions.worker.imports import ImportWatcher
from arraynode.functions.worker.watcher import SourceWatcher, Watching
watcher, sources = ImportWatcher(), SourceWatcher(Watching())
sources.on_load = watcher.note
sources.start()
"""


def test_files_that_a_worker_loads_are_checked_on_disk(tmp_path, monkeypatch):
    files = ["by_name.py", "by_path.py", "by_spec.py"]
    for file in files:
        (tmp_path / file).write_text("class A: n = 1")
    imports = run(
        f"import importlib.util as u, json, runpy\n{WATCH_IMPORTS}"
        "import by_name, csv, cloudpickle\nrunpy.run_path('by_path.py')\n"
        "s = u.spec_from_file_location('m', 'by_spec.py')\ns.loader.exec_module(u.module_from_spec(s))\n"
        "print(json.dumps(watcher.take()))",
        cwd=tmp_path,
    )
    monkeypatch.chdir(tmp_path)
    made = Fingerprint(abs, None)
    (tmp_path / files[0]).write_text("# A comment\nclass A: n = 1")
    assert made.changes_since(made.parts, imports) == []
    (tmp_path / files[0]).write_text("class A: n = 2")
    (tmp_path / files[1]).write_text("class A: n =")
    (tmp_path / files[2]).unlink()
    assert made.changes_since(made.parts, imports) == files


def test_an_own_extension_counts_by_its_file(tmp_path):
    built = next(Path(sysconfig.get_config_var("DESTSHARED")).glob("_statistics.*"), None)
    if not built:
        pytest.skip("this Python has no extension to copy")
    script = (
        f"import json\n{WATCH_IMPORTS}"
        "from _statistics import _normal_dist_inv_cdf as g\nloaded = watcher.take()\n"
        "from arraynode.functions.fingerprint import *\n"
        "print(json.dumps([Fingerprint(lambda x: g(x), None).parts, loaded]))"
    )
    found = []
    for tail in (b"", b"\0"):
        (tmp_path / built.name).write_bytes(built.read_bytes() + tail)
        found.append(run(script, cwd=tmp_path))
    assert all(before != after for before, after in zip(*found, strict=True))
