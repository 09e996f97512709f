"""Calls never repeat each other's draws, a seeded program repeats itself, and a copy is the caller's."""

import pytest

OPENING = """
--- lib.py
import random, numpy as np
random.seed(0)
np.random.seed(0)
PLAIN, NESTED = random.Random(0), {"k": np.random.RandomState(0)}
def draw(): return PLAIN.random(), NESTED["k"].rand()
---
import copy, lib, os, pickle, random, numpy as np
class Mine(random.Random): pass
def kinds():
    bits = np.random.Philox(0)
    return [
        random.Random(0), Mine(0), np.random.default_rng(0), np.random.RandomState(0),
        np.random.RandomState(np.random.PCG64(0)), np.random.Generator(bits), np.random.Generator(bits),
    ]
def differ(*maps):
    draws = [row for rows in maps for row in rows]
    assert all(len(set(column)) == len(draws) for column in zip(*draws)), draws
"""
PROGRAMS = {
    "in closures, globals and modules": """
def program(**options):
    global RNG
    RNG, mine = np.random.default_rng(1), kinds()
    lib.PLAIN.seed(0), lib.NESTED["k"].seed(0)
    bound = random.Random(2).random
    def f(x): return *(each.random() for each in mine), RNG.spawn(1)[0].random(), bound(), *lib.draw()
    return arraynode.map(f, range(4), **options), arraynode.map(f, range(4), parallelism=1)
differ(*(first := program(parallelism=2)))
assert program(parallelism=1) == first
""",
    "a copy has the caller's state, which a map that only copies leaves alone": """
mine = kinds()
before = pickle.dumps(mine)
same(lambda x: [(copy.deepcopy(each).random(), pickle.loads(pickle.dumps(each)).random()) for each in mine])
same(lambda x: (mine[0].getstate(), mine[2].bit_generator.state, mine[3].get_state()[1].tolist()))
assert pickle.dumps(mine) == before
""",
    "an item is copied as it is, and a call may seed": """
def f(item):
    lib.PLAIN.seed(5), np.random.seed(1)
    return item.random(), lib.PLAIN.random(), np.random.rand()
same(f, kinds()[:-1])
""",
    "the global generators are each worker's own": """
from numpy.random import rand
from random import random as uniform
system = random.SystemRandom()
f = lambda x: (uniform(), rand(), system.random(), lib.random.random())
differ(arraynode.map(f, [0]), arraynode.map(f, [0]))
""",
    "in setup": """
def start():
    global LATE
    LATE = random.Random(0)
    return {"made": kinds(), "captured": lib.PLAIN}
def f(state, x): return *(each.random() for each in state["made"]), state["captured"].random(), LATE.random()
def program(parallelism):
    lib.PLAIN.seed(0)
    return arraynode.map(f, range(4), setup=start, parallelism=parallelism)
differ(first := program(2))
assert program(1) == first
""",
    "in two maps that are open at once, with concurrency, and in a pool": """
rng = np.random.default_rng(0)
f = lambda x: (rng.random(), *lib.draw())
pairs = list(zip(*[arraynode.imap(f, range(3), parallelism=1) for _ in range(2)], strict=True))
threaded = arraynode.map(f, range(8), concurrency=4, parallelism=1)
with arraynode.Pool(1) as pool:
    pooled = [*pool.map(f, range(3)), *(pool.submit(f, 0).result() for _ in range(3))]
differ(*pairs, threaded, pooled, [f(0)])
""",
    "in a module that only workers import, and drawn from by setup alone": """
open("late.py", "w").write("import random\\nRNG = random.Random(0)")
def f(x):
    import late
    return [late.RNG.random()]
differ(first := arraynode.map(f, range(4), parallelism=2))
assert arraynode.map(f, range(4), parallelism=1) == first
differ(*[arraynode.map(lambda made, x: made, [0], setup=lib.draw) for _ in range(2)])
""",
    "in the method of an item": """
RNG = random.Random(0)
class Walker:
    def step(self): return [RNG.random()]
differ(*[arraynode.map(lambda each: each.step(), [Walker()] * 3, parallelism=1) for _ in range(2)])
""",
    "in a resumed map, where only a second attempt draws other numbers": """
def program(**options):
    rng = random.Random(0)
    def f(x): return 1 / 0 if x == 2 and os.path.exists("broken") else rng.random()
    return arraynode.map(f, range(4), parallelism=1, errors="return", **options), rng.random()
unbroken = program()
os.mkdir("broken")
assert program(dir="kept") != unbroken
os.rmdir("broken")
(draws, next_draw), (resumed, next_resumed) = unbroken, program(dir="kept")
assert [a == b for a, b in zip(draws, resumed)] == [True, True, False, True] and next_draw == next_resumed
assert program(dir="kept") == (resumed, next_resumed)
""",
    "in a task": """
def program(processes):
    rng = random.Random(0)
    def f(x: int) -> list[float]: return [copy.copy(rng).random(), rng.random(), *lib.draw()]
    task, prefix = arraynode.Task.from_function(f), os.path.abspath(str(processes))
    with arraynode.LocalExecutor(processes=processes) as executor, arraynode.Host(executor) as host:
        spec = arraynode.ArraySpec(name="m", task=task, items={"x": range(4)}, output_prefix=prefix)
        run = host.submit(spec)
        run.wait()
        return [each.outputs["result"] for each in run.results()]
first = program(2)
differ([row[1:] for row in first])
assert program(1) == first and {row[0] for row in first} == {random.Random(0).random()}
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_generators(run_program, name):
    run_program(OPENING + PROGRAMS[name])
