"""A worker has the caller's settings, passes on its logging, and exits as a script does."""

import pytest

PROGRAMS = {
    "settings": """
import calendar, csv, decimal, locale, numpy as np, socket, sys
decimal.getcontext().rounding = decimal.ROUND_HALF_UP
calendar.setfirstweekday(6), csv.register_dialect("bars", delimiter="|"), csv.field_size_limit(10**6)
locale.setlocale(locale.LC_ALL, "C.UTF-8"), socket.setdefaulttimeout(7), sys.setrecursionlimit(5000)
np.set_printoptions(precision=2)
def f(x):
    return (
        round(decimal.Decimal("0.125"), 2), calendar.firstweekday(), list(csv.reader(["a|b"], "bars")),
        csv.field_size_limit(), locale.setlocale(locale.LC_TIME), socket.getdefaulttimeout(),
        sys.getrecursionlimit(), str(np.ones(1) / 3), np.geterr(),
    )
async def on_the_loop(x): return f(x)
with np.errstate(divide="raise"):
    same(f)
    same(f, concurrency=2)
    assert arraynode.map(on_the_loop, [1], concurrency=2) == [f(1)]
""",
    "a record is handled once, also if a module sets up logging": """
--- lib.py
import logging
logging.basicConfig(filename="log", level="INFO", format="%(message)s")
def f(x): logging.getLogger("lib").info("got %s", x)
---
import lib
arraynode.map(lib.f, [1, 2], parallelism=1)
assert open("log").read() == "got 1\\ngot 2\\n"
""",
    "files are closed whole, after slow exit handlers": """
--- lib.py
FILES = {}
class Writer:
    def __call__(self, text): self.file.write(text)
WRITER = Writer()
---
import atexit, gzip, lib, os, time
def start(folder):
    global OUT
    os.mkdir(folder)
    OUT, lib.FILES["a"], lib.WRITER.file, made = (gzip.open(f"{folder}/{n}", "wt") for n in range(4))
    atexit.register(lambda: (time.sleep(0.5), OUT.write("!")))
    return made
def f(made, x: int) -> None:
    for file in (OUT, lib.FILES["a"], lib.WRITER.file, made):
        file.write(str(x))
arraynode.map(f, [1, 2], setup=lambda: start("map"), parallelism=1)
task = arraynode.Task.from_function(f, setup=lambda at=os.path.abspath("task"): start(at))
with arraynode.LocalExecutor(processes=1) as executor, arraynode.Host(executor) as host:
    spec = arraynode.ArraySpec(name="m", task=task, items={"x": [1, 2]}, output_prefix=os.path.abspath("out"))
    host.submit(spec).wait()
for folder in ("map", "task"):
    got = [gzip.open(f"{folder}/{n}", "rt").read() for n in range(4)]
    assert got == ["12!", "12", "12", "12"], got
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_worker_is_like_its_caller(run_program, name):
    run_program(PROGRAMS[name])
