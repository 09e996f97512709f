import sys

import pytest

from arraynode.functions.fingerprint_v1 import fingerprint

SOURCE = """
import functools, threading
LOCK, TABLE = threading.Lock(), {"k": [101]}

class Scale:
    @property
    def factor(self):
        return 102

@functools.cache
def cached(x):
    return cached(x - 1) if x else 103

def make(offset):
    def inner(x, default=104, *, keyword=105, bound=None):
        with LOCK:
            return [TABLE["k"][0] + Scale().factor + cached(y) + offset + 106 for y in x]
    return inner

function, items = functools.partial(make(107), bound=108), [{"n": 109}]
"""


def digest(source):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return fingerprint(scope["function"], scope["items"])


@pytest.mark.parametrize("number", range(101, 110))
def test_every_edit_changes_it(number):
    assert digest(SOURCE.replace(str(number), "0")) != digest(SOURCE)


def test_moved_lines_and_unused_globals_do_not():
    assert digest(f"# A comment\nUNUSED = 1\n{SOURCE}") == digest(SOURCE)


def test_equal_items_of_other_types_or_shapes_differ():
    lists = [[1], [1.0], [True], ["1"], [b"1"], [[1]], [(1,)], [{1}], [1, 2], [2, 1], [[1, 2]]]
    assert len({fingerprint(abs, items) for items in lists}) == len(lists)


def test_digests_are_those_of_the_first_release():
    assert (
        fingerprint(abs, [1, 2.5, "a", b"b", None, {"k": (1, {2, 3})}]) == "8e128674d0182de0ca6c9c9714cd05b7"
    )
    if sys.version_info[:2] == (3, 11):  # Bytecode differs between versions.
        assert digest(SOURCE) == "d37b065373286913944417cee2c76c6d"
