"""Large arrays, memmaps and open files."""

import pytest

PROGRAMS = {
    "large arrays, captured and as items": """
import numpy as np
BIG = np.arange(600_000.0).reshape(1000, -1)
FROZEN, TWINS = BIG.copy(), [np.zeros(200_000), np.zeros(200_000)]
FROZEN.flags.writeable = False
def f(a):
    TWINS[0][0], writeable = 1, (a.flags.writeable, FROZEN.flags.writeable)
    return a.dtype, a.shape, a.tobytes()[-64:], writeable, BIG[5, 5], TWINS[1][0]
dates, records = np.arange(200_000).astype("M8[s]"), np.ones(200_000, "i4,f8")
views = BIG.T, BIG[:, ::2], BIG[::-1], BIG[:0]
same_anywhere(f, [BIG, *views, FROZEN, dates, records, np.ma.masked_less(BIG, 3)])
""",
    "what a call writes to an item reaches no other call": """
import numpy as np
def spoil(a, x):
    a[0] += x
    return a[0]
big = np.zeros(200_000)
assert arraynode.map(spoil, [big] * 3, [1, 2, 3], parallelism=1) == [1, 2, 3] and big[0] == 0
""",
    "a source that fills one array again and again": """
import numpy as np
def source(array):
    for x in range(150):
        array[777] = x
        yield array
assert arraynode.map(lambda a: a[777], source(np.zeros(140_000)), parallelism=1) == list(range(150))
""",
    "memmaps and their views": """
--- lib.py
import numpy as np
OUT = None
def write(x): OUT[3, x] = x
---
import lib, numpy as np
out = lib.OUT = np.lib.format.open_memmap("out.npy", "w+", "i8", (4, 3))
def fill(view, x):
    view[...] = out[0, 0] = x
    lib.write(1)
    return type(view)
views = [out[1], out[2, ::-2], np.asarray(out)[3, :1]]
assert arraynode.map(fill, views, [1, 2, 3], parallelism=1) == list(map(type, views))
assert np.load("out.npy").tolist() == [[3, 0, 0], [1, 1, 1], [2, 0, 2], [3, 1, 0]]
private = np.load("out.npy", "c")
private[0] = 7
same_anywhere(lambda a: a.tolist(), [np.load("out.npy", "r").T, private, out + 1, out[[0, 1]]])
""",
    "a memmap whose file is gone can be read, and refuses a write": """
import numpy as np, os
out = np.memmap("out", "i8", "w+", shape=2)
out[:] = 5
os.remove("out")
same(lambda x: out.tolist())
[error] = arraynode.map(out.fill, [1], errors="return")
assert "read-only" in str(error)
""",
    "open files": """
import gzip, io, sys
out, packed, text = open("out", "w"), gzip.open("out.gz", "wt"), io.StringIO("abc")
refused("out", lambda x: out.write("a"))
refused("out.gz", lambda x: packed.write("a"))
refused("open file", lambda file: file.write("a"), [out])
lines = open("script.py")
refused("script.py", lambda x: lines.readline())
same(lambda file: (file.read(6), text.getvalue(), print(file=sys.stderr)), [open("script.py")])
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_map_equals_its_loop(run_program, name):
    run_program(PROGRAMS[name])
