"""A worker has the user's modules as the caller has them in memory."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import arraynode

PROGRAMS = {
    "settings that the caller has changed": """
--- settings.py
import argparse, collections, configparser, os, re, time
from os import environ
SCALE, DATA, STARTED, PATTERN, UNWANTED = 1, None, time.time(), re.compile("a"), 1
DEV, PROD = {"name": "dev"}, {"name": "prod"}
CURRENT = DEV
TABLE, TAGS, COUNTS = {"a": 1, "gone": 2}, {"a", "b", ("c", 1)}, collections.defaultdict(lambda: 7)
ARGS, INI = argparse.Namespace(rate=1), configparser.ConfigParser()
def table(table=TABLE): return table
--- user.py
from settings import TABLE, SCALE
def read(): return TABLE, SCALE
---
import os, settings as s, user
s.SCALE, s.CURRENT, s.DATA, s.ADDED, s.ARGS.rate = 10, s.PROD, [1], 3, 2
s.TABLE["a"] = s.COUNTS["x"] = 5
del s.TABLE["gone"], s.UNWANTED
s.TAGS.add("d")
s.INI.read_string("[a]\\nb = 1")
same_anywhere(lambda x: (
    s.SCALE, s.DATA, s.ADDED, s.STARTED, s.table(), user.read(), user.TABLE is s.TABLE, s.TAGS, s.COUNTS["y"],
    s.CURRENT is s.PROD, s.DEV, s.ARGS, s.INI["a"].getint("b"), s.environ is os.environ,
    hasattr(s, "UNWANTED"),
))
""",
    "class attributes and monkeypatches": """
--- lib.py
import functools, threading
class Base:
    limit, gone, seen = 1, 1, []
    def get(self): return "old"
    @property
    def size(self): return 1
    @classmethod
    def make(cls): return cls.limit
    @functools.cached_property
    def lazy(self): return self.limit
    @functools.singledispatchmethod
    def show(self, x): return "any"
    class Options: depth = 1
class Child(Base):
    limit = 1
    def get(self): return super().get() + "!"
class Replaced: kind = "old"
def patched(): return "old"
def calls(k=1): return patched(), k, Replaced.kind
def with_attribute(): return with_attribute.level
with_attribute.level = 1
---
import lib
from unittest import mock
lib.Base.limit, lib.Base.get, lib.Base.Options.depth = 2, lambda self: "new", 5
lib.Base.size, lib.Base.__len__ = property(lambda self: 9), lambda self: 4
lib.Base.seen.append(1)
del lib.Base.gone
lib.calls.__defaults__, lib.with_attribute.level = (2,), 3
class Other: kind = "new"
lib.Replaced = Other
def f(x):
    c = lib.Child()
    return (
        c.get(), c.size, c.make(), lib.Base.make(), c.lazy, c.seen, len(c), hasattr(c, "gone"), c.show(1),
        c.Options.depth, lib.calls(), lib.with_attribute(),
    )
with mock.patch("lib.patched", lambda: "new"):
    same_anywhere(f)
""",
    "an attribute that is set to what a base has": """
--- lib.py
class Base: debug = False
class Child(Base): debug = True
class Pinned(Base): debug = False
class Grandchild(Child): pass
---
import lib
lib.Child.debug = False
same(lambda x: (lib.Child.debug, lib.Grandchild.debug, lib.Pinned.debug))
lib.Base.debug = True
same(lambda x: (lib.Child.debug, lib.Grandchild.debug, lib.Pinned.debug))
""",
    "registries and decorators": """
--- lib.py
import contextlib, functools
HANDLERS = {}
def register(f):
    HANDLERS[f.__name__] = f
    return f
def twice(f):
    @functools.wraps(f)
    def wrapper(x): return 2 * f(x)
    return wrapper
class Counted:
    def __init__(self, f): self.f, self.extra = f, 0; functools.update_wrapper(self, f)
    def __call__(self, x): return self.f(x) + self.extra
class Plugin:
    known = {}
    def __init_subclass__(cls): Plugin.known[cls.__name__] = cls
class Builtin(Plugin): pass
@register
@twice
def first(x): return x
@Counted
def counted(x): return x
@functools.singledispatch
def show(x): return "any"
@contextlib.contextmanager
def opened(): yield LEVEL
def make_counter():
    n = 0
    def add(k):
        nonlocal n
        n += k
    return add, lambda: n
add, read = make_counter()
LEVEL = 1
--- plugin.py
import lib
@lib.register
def third(x): return x + 3
---
import lib, plugin
@lib.register
@lib.twice
def second(x): return x + OFFSET
class Mine(lib.Plugin): pass
OFFSET, lib.counted.extra, lib.LEVEL = 5, 4, 2
lib.show.register(int, lambda x: "int")
lib.add(3)
def f(x):
    before = lib.read()
    lib.add(x)
    with lib.opened() as level:
        handled = {name: each(x) for name, each in lib.HANDLERS.items()}
        return handled, lib.counted(x), lib.show(x), lib.Plugin.known, level, lib.read() - before
same_anywhere(f)
same(lib.counted)
""",
    "defaults that each import computes anew": """
--- lib.py
import attrs, dataclasses, os, pathlib, time, typing
@dataclasses.dataclass
class Run:
    folder: pathlib.Path = pathlib.Path(f"run-{time.time()}")
    notes: list = dataclasses.field(default_factory=list)
    pid: int = dataclasses.field(default=os.getpid(), kw_only=True)
class Longer(Run): pass
@attrs.define
class Job: started: float = time.time()
class Stamp(typing.NamedTuple): started: float = time.time()
def f(x, started=time.time()): return Run(), Longer(), Job(), Stamp(), started
---
import lib
same(lib.f)
""",
    "objects that pickle alone would not rebuild": """
--- lib.py
import contextvars, sys, threading, types
class Store:
    def __init__(self): self.size, self.lock = 1, threading.Lock()
    def __getstate__(self): return {"size": self.size}
class Forwarding:
    def __init__(self, target): self.target = target
    def __getattr__(self, name): return getattr(self.target, name)
class OutOfContext:
    def __getattr__(self, name): raise RuntimeError(name)
    def __call__(self): pass
def make():
    class Made: level = 1
    return Made
class Module(types.ModuleType): pass
sys.modules[__name__].__class__ = Module
STORE, PROXY, REQUEST, Made = Store(), Forwarding([1]), OutOfContext(), make()
USER = contextvars.ContextVar("user", default="nobody")
def f(item):
    with STORE.lock:
        return STORE.size, PROXY.count(1), Made.level, Later.level, type(item) is Made, Made, USER.get()
---
import lib
lib.STORE.size, lib.Made.level, lib.Later = 2, 2, lib.make()
lib.PROXY.append(1), lib.USER.set("me")
same(lambda item: lib.f(item), [lib.Made()])
""",
    "subclasses that nothing names": """
--- lib.py
class Base: pass
--- plugin.py
import lib
class Plugin(lib.Base): pass
---
import lib, plugin
class Mine(lib.Base): pass
same(lambda x: lib.Base.__subclasses__())
""",
    "caches": """
--- lib.py
import functools
SCALE, _memo = 1, {}
@functools.cache
def cached(x): return x * SCALE
def memo(x, seen={}): return seen.setdefault(x, SCALE), _memo.setdefault(x, SCALE)
class Model:
    @functools.lru_cache(8)
    def score(self, x): return x
---
import functools, lib
lib.memo(1)
lib.SCALE = 3
@functools.lru_cache(None)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
same(lambda x: (lib.cached(x), lib.memo(x), lib.Model().score(x), fib(60), fib.cache_info().maxsize))
""",
    "connections, locks, loggers and clients": """
--- lib.py
import concurrent.futures, contextvars, logging, queue, sqlite3, sys, threading, weakref
LOCK, LOCAL, QUEUE, EVENT = threading.Lock(), threading.local(), queue.Queue(), threading.Event()
DB = sqlite3.connect(":memory:")
CURSOR, EXECUTE = DB.cursor(), DB.execute
THREADS, USER = concurrent.futures.ThreadPoolExecutor(1), contextvars.ContextVar("user", default="nobody")
LOG, HANDLER, NOTES = logging.getLogger("lib"), logging.StreamHandler(), open(__import__("os").devnull, "w")
LOG.addHandler(HANDLER)
ALIVE, OUT = weakref.WeakValueDictionary(), sys.stderr
class Client:
    def __init__(self): self.lock, self.db, self.url = threading.Lock(), DB, "old"
CLIENT, SERVICES = Client(), {"db": sqlite3.connect(":memory:"), "tries": 1}
_lazy = None
def connection():
    global _lazy
    _lazy = _lazy or sqlite3.connect(":memory:")
    return _lazy
def f(x):
    with LOCK, CLIENT.lock:
        LOG.debug("called")
        NOTES.write("called")
        rows = [each.execute("select 1").fetchone() for each in (CURSOR, SERVICES["db"], connection())]
    return rows, CLIENT.url, CLIENT.db is DB, SERVICES["tries"], THREADS.submit(abs, x).result(), USER.get()
---
import lib
from lib import DB, LOCK
lib.CLIENT.url, lib.SERVICES["tries"] = "new", 2
same_anywhere(lambda x: (lib.f(x), LOCK is lib.LOCK, DB.execute("select 2").fetchone()))
""",
    "packages with relative and late imports": """
--- space/pkg/__init__.py
from .registry import NAMES
from .run import run
--- space/pkg/registry.py
NAMES = []
--- space/pkg/run.py
def run():
    from ..other import cycle_a
    return cycle_a.both()
--- space/pkg/plugin.py
from . import NAMES
def f():
    from .late import X
    return X
NAMES.append(f)
--- space/pkg/late.py
X = "late"
--- space/other/cycle_a.py
from . import cycle_b
def both(): return cycle_b.X
--- space/other/cycle_b.py
import space.other.cycle_a
X = 1
--- in_body.py
X = 1
--- never_imported.py
X = 3
--- of_item.py
class Item: k = 1
--- unrelated.py
import os; os.mkdir("only once")
---
import in_body, of_item, space.pkg.plugin, unrelated
in_body.X = of_item.Item.k = 2
def f(item):
    import in_body, never_imported
    return len(space.pkg.NAMES), space.pkg.plugin.f(), space.pkg.run(), in_body.X, never_imported.X, item.k
same_anywhere(f, [of_item.Item()])
""",
    "modules that are loaded by name or by path": """
--- by_name.py
X = 1
--- far/by_path.py
K = 2
class Box:
    def get(self): return K
def f(x): return Box().get() * x
---
import importlib, importlib.util, sys
importlib.import_module("by_name").X = 2
def load(name):
    spec = importlib.util.spec_from_file_location(name, "far/by_path.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
listed, unlisted = load("listed"), load("unlisted")
sys.modules["listed"], listed.K, unlisted.K = listed, 3, 4
same_anywhere(lambda x: (importlib.import_module("by_name").X, listed.f(x), unlisted.f(x)))
""",
    "files that were edited or deleted after their import": """
--- edited.py
import functools
@functools.cache
def f(): return g()
def g(k=1): return k
class Kept:
    def get(self): return 1
--- broken.py
def f(): return 2
--- raising.py
def f(): return 3
--- fields.py
import dataclasses
@dataclasses.dataclass
class Row: x: int = 1
--- deleted.py
import dataclasses, threading
LOCK = threading.Lock()
@dataclasses.dataclass
class Box: x: int
def f():
    with LOCK: return Box(1)
---
import broken, deleted, edited, fields, os, pathlib, raising
pathlib.Path("edited.py").write_text("def g(k=100): return -k\\nclass Kept:\\n  def got(self): return 2")
pathlib.Path("broken.py").write_text("def f(:")
pathlib.Path("raising.py").write_text("def f(): return 4\\nunfinished")
pathlib.Path("fields.py").write_text(pathlib.Path("fields.py").read_text().replace("x:", "y:"))
os.remove("deleted.py")
same_anywhere(lambda x: (edited.f(), edited.Kept().get(), broken.f(), deleted.f()))
refused("fields.Row", lambda x: fields.Row().x)
refused("unfinished", lambda x: raising.f())
""",
    "a module that was reloaded": """
--- lib.py
class Box:
    def get(self): return 1
def f(x): return x
def removed(x): return 5
---
import importlib, lib, pathlib
from lib import f
box = lib.Box()
pathlib.Path("lib.py").write_text("class Box:\\n  def get(self): return 22\\ndef f(x): return -x")
importlib.reload(lib)
same(lambda x: (f(x), lib.f(x), box.get(), lib.Box().get(), lib.removed(x)))
""",
    "a module that maps while it is imported": """
--- lib.py
import arraynode, dataclasses
K = 3
@dataclasses.dataclass
class Box: x: int
def f(x): return Box(x * K)
RESULTS = arraynode.map(f, [1])
---
import lib
assert lib.RESULTS == [lib.Box(3)]
""",
    "sentinels and identity": """
--- lib.py
import enum
class _Unset: pass
MISSING, UNSET = object(), _Unset()
class Color(enum.Enum): RED = 1
class Refused(Exception): pass
def given(x=MISSING): return x is not MISSING
---
import lib
from lib import MISSING
NOTHING = object()
def f(item, default=NOTHING):
    found = [item is each for each in (MISSING, NOTHING, lib.UNSET, lib.Color.RED)]
    return found, item, lib.given(item), default is NOTHING, lib.Refused
same_anywhere(f, [MISSING, NOTHING, lib.UNSET, lib.Color.RED])
""",
    "a lambda of a module takes only what it uses": """
--- lib.py
import os
os.mkdir("only once")
K = 2
def make(): return lambda x: x * K
---
import lib
same_anywhere(lib.make())
""",
    "a large value that the import builds is not sent": """
--- lib.py
MODEL = bytes(70_000_000)
def f(x): return len(MODEL)
---
import lib, os
from arraynode.functions.packing.packer import Packer
package, files = Packer(is_local=False, shares_disk=False).package(lib.f, None)
assert len(package) + sum(os.path.getsize(each.path) for each in files) < 100_000
same(lib.f)
""",
    "what cannot be carried over is named": """
--- lib.py
MODEL = bytearray(70_000_000)
def size(x): return MODEL[5]
--- small.py
DB = None
def query(x): return DB.execute("select 1").fetchone()
def f(x): return x
---
import lib, small, sqlite3, threading, warnings
lib.MODEL[5], small.DB = 1, sqlite3.connect(":memory:")
refused("lib.MODEL is too large to send", lib.size)
refused("small.DB cannot be pickled", small.query)
DB = small.DB
del small.DB
refused("DB", lambda x: DB)
small.DB = DB
with warnings.catch_warnings(record=True, action="always") as shown:
    same(small.f)
assert "small.DB cannot be pickled" in str(shown[0].message)
""",
    "pools inside a call": """
--- lib.py
SCALE = 1
---
import functools, lib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
lib.SCALE = 10
@functools.cache
def scaled(x): return x * lib.SCALE
def nested(method):
    with ProcessPoolExecutor(1, get_context(method)) as pool:
        return pool.submit(scaled, 2).result()
assert arraynode.map(nested, ["fork", "spawn"], parallelism=1) == [20, 20]
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_map_equals_its_loop(run_program, name):
    run_program(PROGRAMS[name])


def test_a_package_run_with_m_from_a_virtualenv_inside_the_project(tmp_path):
    venv.create(tmp_path / ".venv", symlinks=True)
    installed = next(tmp_path.glob(".venv/lib/*/site-packages"))
    folders = Path(arraynode.__file__).parents[1], sysconfig.get_path("purelib")
    (installed / "outer.pth").write_text("\n".join(map(str, folders)))
    (installed / "library.py").write_text("import os\nPID = os.getpid()")
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/config.py").write_text("K = 1")
    (tmp_path / "pkg/late.py").write_text("from .config import K")
    (tmp_path / "pkg/main.py").write_text("""
import arraynode, dataclasses, library, os
from . import config
@dataclasses.dataclass
class Row: x: int
def f(row):
    from .late import K
    return Row(row.x * K * config.K), library.PID == os.getpid()
config.K = 3
assert arraynode.map(f, [Row(1)]) == [f(Row(1))] == [(Row(9), True)]
""")
    command = [tmp_path / ".venv/bin" / Path(sys.executable).name, "-m", "pkg.main"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


LIMIT = 1


def checked(x):
    assert x < LIMIT
    return x


def test_a_module_that_pytest_has_rewritten(monkeypatch, recwarn):
    monkeypatch.setitem(globals(), "LIMIT", 2)
    passed, failed = arraynode.map(checked, [1, 2], errors="return", parallelism=1)
    assert (passed, type(failed), list(recwarn)) == (1, AssertionError, [])
