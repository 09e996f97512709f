"""Each call of a pool sees what the caller has changed since, and keeps the rest."""

import pytest

CHECK = """
def check(function, *arguments):
    got, expected = pool.submit(function, *arguments).result(), function(*arguments)
    assert got == expected, (got, expected)
"""
PROGRAMS = {
    "values of the script": """
import dataclasses, numpy as np
K, TABLE, BIG = 1, {"a": 1}, np.zeros(200_000)
@dataclasses.dataclass
class Row:
    x: int
    unit = 1
def helper(): return K
def f(array): return helper(), dict(TABLE), BIG[777], array[777], Row(1), Row.unit
changes = ["", "K = 2", "TABLE['a'] = 2", "BIG[777] = 2", "Row.unit = 2", "def helper(): return -K", "K = 1"]
with arraynode.Pool(1) as pool:
    for change in changes:
        exec(change)
        check(f, BIG)
""",
    "values of a module": """
--- lib.py
import numpy as np
K, TABLE, BIG, OTHER = 1, {"a": 1}, np.zeros(200_000), 1
class Model:
    unit = 1
    def get(self): return 1
MODEL = Model()
def helper(): return K
def hook(): return 0
def f(): return hook(), helper(), dict(TABLE), BIG[777], MODEL.unit, MODEL.get(), getattr(helper, "level", 0)
--- later.py
X = 1
---
import lib
from lib import TABLE
changes = [
    "", "lib.K = 2", "TABLE['a'] = 2", "lib.BIG[777] = 2", "lib.Model.unit = 2", "lib.MODEL.unit = 3",
    "lib.Model.get = lambda self: 2", "lib.helper.level = 1", "lib.helper = lambda: -1",
    "lib.K = lib.OTHER = 5", "TABLE = lib.TABLE = {}", "N = 1; lib.hook = lambda: N", "N = 2",
]
with arraynode.Pool(1) as pool:
    for change in changes:
        exec(change)
        check(lambda: (lib.f(), dict(TABLE), TABLE is lib.TABLE))
    check(lambda: lib.OTHER)
    import later
    later.X = 2
    check(lambda: later.X)
""",
    "settings": """
import decimal, numpy as np, os
def f(): return decimal.Decimal(1) / 3, np.geterr(), os.environ.get("MODE"), os.getcwd()
changes = [
    "", "decimal.getcontext().prec = 3", "np.seterr(all='raise')", "os.environ['MODE'] = 'a'",
    "del os.environ['MODE']", "os.chdir('..')",
]
with arraynode.Pool(1) as pool:
    for change in changes:
        exec(change)
        check(f)
""",
    "what an initializer made": """
--- lib.py
STATE, DB, K = {}, None, 1
def connect():
    global DB
    DB = STATE["db"] = "connected"
--- nested.py
STATE = {}
def make(): return lambda: STATE.update(a=1), lambda: STATE
---
import decimal, functools, lib, nested, os
MODEL, CACHE, K = None, {}, 1
fill, read = nested.make()
def start():
    global MODEL
    MODEL = CACHE["model"] = os.environ["MODEL"] = "loaded"
    decimal.getcontext().prec = 2
    lib.connect()
    fill()
@functools.cache
def loaded():
    import lib
    return os.urandom(8)
def f(): return MODEL, CACHE, lib.DB, lib.STATE, os.environ["MODEL"], decimal.getcontext().prec, K, lib.K
kept = "loaded", {"model": "loaded"}, "connected", {"db": "connected"}, "loaded", 2
with arraynode.Pool(1, initializer=start) as pool:
    for K in (1, 2):
        lib.K = K
        decimal.Decimal(1) / 3
        assert (got := pool.submit(f).result()) == (*kept, K, K), got
        assert len({pool.submit(lambda: loaded()).result() for _ in range(2)}) == 1
        assert pool.submit(read).result() == {"a": 1}
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_pool_follows_its_caller(run_program, name):
    files, start, script = PROGRAMS[name].rpartition("---\n")
    run_program(files + start + CHECK + script)
